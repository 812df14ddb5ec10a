"""Drawing samples with any adapter, outside training. It needs the model, and not the data.

Another process draws. Widgets work from threads, and loading a model patches torch for the whole
process, which breaks a cell that loads one meanwhile.
"""

import pickle
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunebook.adapters.adapter import Adapter
from tunebook.adapters.edit import scale
from tunebook.core.config import Config, revise
from tunebook.core.errors import TunebookError, require
from tunebook.core.protocols import Samples
from tunebook.launch.background import python
from tunebook.launch.easel import Labels
from tunebook.store import pictures
from tunebook.store.reader import RunReader
from tunebook.store.record import Record

_NO_DATA = dict.fromkeys(["examples", "repeats", "masks", "held_out", "class_prompt", "class_data"])
_IDLE_SECONDS = 600


class Sampler:
    def __init__(self, record: Record, changes: Mapping[str, Any]) -> None:
        """With a run's model and preview settings, on whatever this machine has."""
        record.refuse_keras("samples")
        require("torch", "Drawing samples", "torch", "diffusers")
        here = {"backend": None, "device": "auto", "prompt": record.usual_prompt}
        if changes.keys() & {"resolution", "frames"}:  # which then shape a video model's samples
            here |= {"buckets": None, "preview_bucket": None}
            record = replace(record, defaults=record.defaults | {"preview_bucket": None})
        asked = revise(record.asked, {**_NO_DATA, **here, **changes})
        self._record = replace(record, asked=asked, examples=(), active=(), class_active=())

    @classmethod
    def for_adapter(cls, adapter: Adapter, changes: Mapping[str, Any]) -> "Sampler":
        if not (model := changes.get("model") or adapter.base_model):
            raise TunebookError(f"{adapter.name}: does not name its model; give `model`")
        config = Config(model=model, data=Path(), out=Path(), prompt=adapter.trigger)
        return cls(Record(config), changes)

    def describe(self, adapter: Adapter) -> tuple[list[str], Labels, bool]:
        """As `Easel.describe`. Raises if the adapter is for another model."""
        layers, labels, is_prompted = _helper.ask(self._record, "describe", adapter)
        return layers, labels, is_prompted

    def draw(self, adapter: Adapter, labels: Labels | None = None) -> Samples:
        samples: Samples = _helper.ask(self._record, "draw", adapter, labels)
        return samples


def fill_samples(run: RunReader, steps: Sequence[int]) -> None:
    """Store the previews that training would have drawn at these checkpoints, or at step 0."""
    sampler = Sampler(run._record(), {})
    try:
        for step in steps:
            samples = sampler.draw(run.adapter(step) if step else scale(run.adapter(), 0))
            if run.status.alive:  # and may have gone back to before this step
                raise TunebookError(f"{run.folder}: is training; sample more once it stops")
            pictures.write_samples(run.folder, step, samples)
    finally:
        unload()


class _Helper:
    """One process for all, so that a cell that is run again loads no second FLUX. It starts when
    needed, and ends when idle."""

    def __init__(self) -> None:
        self._guard = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._timer = threading.Timer(_IDLE_SECONDS, self.end)

    def ask(self, record: Record, method: str, *arguments: object) -> Any:
        with self._guard:
            self._timer.cancel()
            if self._process is None or self._process.poll() is not None:
                self.end()
                command, environment = python("from tunebook.launch.easel import main; main()")
                pipe = subprocess.PIPE
                self._process = subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True
                )
            assert self._process.stdin
            assert self._process.stdout
            try:
                pickle.dump((record, method, arguments), self._process.stdin)
                self._process.stdin.flush()
                answer = pickle.load(self._process.stdout)
            except BaseException as error:
                self.end()  # after an interrupt too, or its answer would go to the next question
                if isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                    raise TunebookError(
                        "the process that draws samples ended without warning, most likely out "
                        "of memory; try quantize=4, or a lower resolution"
                    ) from error
                raise
            self._timer = threading.Timer(_IDLE_SECONDS, self.end)
            self._timer.daemon = True
            self._timer.start()
        if isinstance(answer, TunebookError):
            raise answer
        return answer

    def end(self) -> None:
        """Give the model's memory back."""
        with self._guard:
            process, self._process = self._process, None
            if process:
                with suppress(OSError), process:
                    process.kill()


_helper = _Helper()
unload = _helper.end
