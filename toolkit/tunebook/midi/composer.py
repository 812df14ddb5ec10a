"""Turning prompts into music with a trained run, and drawing the previews that it lacks."""

import math
import numbers
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunebook.adapters.adapter import Adapter
from tunebook.errors import TunebookError, require, warn
from tunebook.launch import sampling_process
from tunebook.midi import score, t5
from tunebook.midi.music import Midi
from tunebook.midi.score import Score, notes_of
from tunebook.midi.songs import FRAME, TEMPERATURE, MidiRecord, Recipe, record_of
from tunebook.midi.vocab import Tokens, in_words
from tunebook.runs import checkpoints
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.reader import RunReader, as_run
from tunebook.training.config import revise
from tunebook.training.task import Files


class Composer:
    """A trained text-to-MIDI model. Call it with a prompt.

    `source` is a run or a checkpoint file, and `step` picks a run's checkpoint, by default its
    best. It needs none of the songs, but does need the run's T5, which `model` locates if it has
    moved.

    Example: `Composer("runs/songs")("low bass, busy", seed=1).save("bass.mid")`
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        step: int | None = None,
        *,
        model: str | os.PathLike[str] | None = None,
    ) -> None:
        checkpoint = _checkpoint(source, step)
        record = checkpoint.record
        if not isinstance(record, MidiRecord):
            raise TunebookError(f"{os.fspath(source)}: is not a text-to-MIDI run")
        require("torch", "Composing", "torch", "transformers")
        from tunebook.midi.model import load_decoder

        user_config = revise(record.user_config, {"model": model} if model else {})
        found = t5.encoder_of(replace(record, user_config=user_config))
        self._encoder, self._tokenizer = t5.load(found.folder), t5.tokenizer(found.folder)
        self._recipe, self._name = Recipe.of(record.config), checkpoint.adapter.name
        self._decoder = load_decoder(self._recipe, checkpoint.state.weights)
        self.step, self._prompts = checkpoint.step, record.config.preview_prompts or ("",)

    def __repr__(self) -> str:
        return f"<Composer: {self._name}>"

    def __call__(
        self, prompt: str, *, seed: int = 0, temperature: float = TEMPERATURE, accompany: Any = None
    ) -> Midi:
        """Returns one phrase for a prompt.

        The same `seed` gives the same phrase, and a lower `temperature` a more predictable one.
        `accompany` is a Midi or a file to play along with; the result takes its tempo and includes
        it.
        """
        from tunebook.midi.model import compose

        if not isinstance(prompt, str):
            raise TunebookError(f"the prompt should be text, not {prompt!r:.60}")
        if not isinstance(seed, numbers.Integral) or seed < 0:
            raise TunebookError(f"seed is a whole number from 0 up, not {seed!r}")
        if not isinstance(temperature, int | float) or not 0 <= temperature < math.inf:
            raise TunebookError(f"temperature is a number from 0 up, not {temperature!r}")
        for fault in t5.misread(self._tokenizer, prompt):
            warn(f"the prompt {fault}")
        backing = None if accompany is None else Midi.read(accompany)
        text = t5.embed(self._encoder, self._tokenizer, prompt)["text"]
        given = None if backing is None else self._start(backing)
        tokens = compose(self._decoder, self._recipe, text, seed, temperature, given)
        phrase = self._recipe.vocab.decode(tokens)
        return Midi.read(phrase if backing is None else score.together(backing, phrase))

    def _start(self, backing: Score) -> Tokens:
        tokens, lost = self._recipe.vocab.encode(replace(backing, notes=notes_of(0)), backing)
        if len(tokens) >= (most := self._recipe.sequence_length):
            raise TunebookError(
                f"the accompaniment has {len(tokens) - FRAME:,} notes in its first bars, and this "
                f"run's sequence_length leaves room for {most - FRAME - 1:,}; give one part of it"
            )
        if unheard := {cause: n for cause, n in lost.items() if cause not in backing.unread}:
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
    return run.checkpoint(run.best_step() if step is None else step)


def fill_samples(run: RunReader, steps: Sequence[int]) -> None:
    """Stores the previews that training would have drawn at these checkpoints."""
    require("torch", "Drawing samples", "torch", "diffusers")
    stored = record_of(run)
    no_data = {"examples": None, "held_out": None, "prompt": stored.usual_prompt}
    config = revise(
        stored.user_config,
        no_data | {"device": "auto", "optimizer": "adamw", "optimizer_args": None},
    )
    record = replace(stored, user_config=config, examples=(), active=())

    def draw(adapter: Adapter, strength: float) -> Files:
        assert strength == 1, "a whole model has no adapter to weaken"
        return sampling_process.ask(Sampler, record, Sampler.draw, adapter)

    sampling_process.fill_samples(run, steps, draw)


class Sampler:
    """Draws with any weights, in the process that `launch` keeps for that."""

    def __init__(self, record: MidiRecord) -> None:
        from tunebook.midi.training import set_up_training

        self._setup = set_up_training(None, record)

    def draw(self, adapter: Adapter) -> Files:
        return self._setup.draw(adapter.weights).files()
