"""A trained run, ready to turn prompts into music."""

import math
import numbers
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunebook.core.config import revise
from tunebook.core.errors import TunebookError, require, warn
from tunebook.launch.download import model_of
from tunebook.midi.scores import Midi
from tunebook.music import phrases
from tunebook.music.lessons import FRAME, TEMPERATURE, Recipe
from tunebook.music.score import Score, notes_of
from tunebook.music.vocab import Tokens, in_words
from tunebook.store import checkpoints
from tunebook.store.checkpoints import Checkpoint
from tunebook.store.reader import as_run


class Composer:
    """From a run's `step`, by default its best, or from a checkpoint file. It needs the run's T5,
    which `model` may say the place of, and none of its songs."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        step: int | None = None,
        *,
        model: str | os.PathLike[str] | None = None,
    ) -> None:
        checkpoint = _checkpoint(source, step)
        record = checkpoint.record
        if not record.is_midi:
            raise TunebookError(f"{os.fspath(source)}: is not a text-to-MIDI run")
        require("torch", "Composing", "torch", "transformers")
        from tunebook.models import composing, t5

        asked = revise(record.asked, {"model": model} if model else {})
        found = model_of(replace(record, asked=asked))
        self._encoder, self._tokenizer = t5.load(found.folder), t5.tokenizer(found.folder)
        self._recipe, self._name = Recipe.of(record.config), checkpoint.adapter.name
        self._decoder = composing.decoder(self._recipe, checkpoint.state.weights)
        self.step, self._prompts = checkpoint.step, record.config.preview_prompts or ("",)

    def __repr__(self) -> str:
        return f"<Composer: {self._name}>"

    def __call__(
        self, prompt: str, *, seed: int = 0, temperature: float = TEMPERATURE, accompany: Any = None
    ) -> Midi:
        """One phrase. With `accompany`, it is at that music's tempo, and the result holds both."""
        from tunebook.models import composing, t5

        if not isinstance(prompt, str):
            raise TunebookError(f"the prompt should be text, not {prompt!r:.60}")
        if not isinstance(seed, numbers.Integral) or seed < 0:
            raise TunebookError(f"seed is a whole number from 0 up, not {seed!r}")
        if not isinstance(temperature, int | float) or not 0 <= temperature < math.inf:
            raise TunebookError(f"temperature is a number from 0 up, not {temperature!r}")
        if fault := t5.misread(self._tokenizer, prompt):
            warn(f"the prompt {fault}")
        backing = None if accompany is None else Midi.read(accompany)
        text = t5.embed(self._encoder, self._tokenizer, prompt)["text"]
        given = None if backing is None else self._start(backing)
        tokens = composing.compose(self._decoder, self._recipe, text, seed, temperature, given)
        own = self._recipe.vocab.decode(tokens)
        return Midi.read(own if backing is None else phrases.together(backing, own))

    def _start(self, backing: Score) -> Tokens:
        tokens, lost = self._recipe.vocab.encode(replace(backing, notes=notes_of(0)), backing)
        if len(tokens) >= (most := self._recipe.sequence_length):
            raise TunebookError(
                f"the accompaniment has {len(tokens) - FRAME:,} notes in its first bars, and this "
                f"run's sequence_length leaves room for {most - FRAME - 1:,}; give one part of it"
            )
        if unheard := {kind: n for kind, n in lost.items() if kind not in backing.unread}:
            warn(f"the model does not hear these in the accompaniment: {in_words(unheard)}")
        return tokens[:-1]


def _checkpoint(source: str | os.PathLike[str], step: int | None) -> Checkpoint:
    if not isinstance(source, str | os.PathLike):
        raise TunebookError(f"give a run or a checkpoint file, not {source!r:.60}")
    if (path := Path(source).expanduser()).is_file():
        checkpoint = checkpoints.read(path.absolute())
        if step not in (None, checkpoint.step):
            raise TunebookError(f"{path}: is of step {checkpoint.step}; give the run for another")
        return checkpoint
    run = as_run(source)
    saved = run.checkpoints()
    chosen = (run.best_step() or max(saved, default=None)) if step is None else step
    if chosen is None or chosen not in saved:
        raise run._lacks("checkpoint", step, list(saved))
    return checkpoints.read(saved[chosen])
