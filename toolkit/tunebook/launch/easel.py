"""The body of the process that draws samples outside training."""

import os
import pickle
import sys
import traceback
from contextlib import suppress

from tunebook.adapters.adapter import Adapter
from tunebook.backends.memory import release
from tunebook.core.errors import TunebookError
from tunebook.core.protocols import Learner, Samples, State
from tunebook.launch.download import model_of
from tunebook.launch.job import make_job
from tunebook.launch.start_from import overlay
from tunebook.store.record import Record

Labels = list[tuple[int, str]]  # seeds and prompts


class Easel:
    def __init__(self, record: Record) -> None:
        self.record = record
        self._job = make_job(record.asked.out, record, model_of(record))
        self._shapes = self._job.shapes()
        self._loaded: dict[object, Learner] = {}

    def describe(self, adapter: Adapter) -> tuple[list[str], Labels, bool]:
        """The layers that samples use, the previews' labels, and whether the model reads text."""
        job = self._job
        return list(self._state(adapter).alphas), job.preview_labels(), job.data.texts is not None

    def draw(self, adapter: Adapter, labels: Labels | None) -> Samples:
        """The model stays loaded for the next adapter with the same layers, ranks and alphas."""
        job, state = self._job, self._state(adapter)
        labels = labels or job.preview_labels()
        key = tuple((layer, adapter.rank(layer), alpha) for layer, alpha in state.alphas.items())
        texts = job.data.texts
        must_encode = texts is not None and texts.include(prompt for _, prompt in labels)
        if must_encode or key not in self._loaded:
            self._loaded.clear()  # no encoder is in memory beside the denoiser
            release()
            if texts:
                texts.prepare(lambda items, _: items)
            self._loaded[key] = job.learner(state, 0)
        self._loaded[key].assign(state.weights)
        return job.sample(self._loaded[key], labels)

    def _state(self, adapter: Adapter) -> State:
        return overlay(State({}, {}, {}), adapter, self._shapes, adapter.name, [])


class MidiEasel:
    def __init__(self, record: Record) -> None:
        from tunebook.launch.midi_job import make_midi_job

        self.record, self._job = record, make_midi_job(None, record, model_of(record))

    def draw(self, adapter: Adapter, _: object) -> Samples:
        return self._job.draw(adapter.weights)


def main() -> None:
    """Answer the parent's requests until it closes the pipe, or dies."""
    answers = os.fdopen(os.dup(1), "wb")
    easel: Easel | MidiEasel | None = None
    os.dup2(2, 1)  # what a library prints is no answer
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            record, method, arguments = pickle.load(sys.stdin.buffer)
            try:
                if easel is None or easel.record != record:
                    easel = None
                    easel = (MidiEasel if record.is_midi else Easel)(record)
                answer = getattr(easel, method)(*arguments)
            except Exception as error:
                is_known = isinstance(error, TunebookError)
                answer = TunebookError(str(error) if is_known else traceback.format_exc())
            pickle.dump(answer, answers)
            answers.flush()
