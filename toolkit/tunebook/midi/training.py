"""A text-to-MIDI run's encoder, songs and first weights, put together and checked."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.adapters.adapter import Adapter
from tunebook.data.job import idle_settings, rate_warnings
from tunebook.data.samples import Samples
from tunebook.errors import TunebookError, listed
from tunebook.midi import files, t5
from tunebook.midi.batches import MidiDataset
from tunebook.midi.config import MidiConfig
from tunebook.midi.model import (
    compose,
    initial_weights,
    load_decoder,
    phrase_losses,
    skeleton,
    weight_shapes,
)
from tunebook.midi.score import DRUMS, Score
from tunebook.midi.songs import FEWEST_TO_SPLIT, RECIPE_DEFAULTS, MidiRecord, Recipe
from tunebook.midi.t5 import encoder_of
from tunebook.midi.vocab import in_words
from tunebook.training.task import Arrays, Outcome, Pixels, Shapes, State, Task, Track
from tunebook.training.workers import ALONE, Workers

_DEFAULTS = {
    **RECIPE_DEFAULTS,
    "steps": 300,
    "batch_size": 32,
    "learning_rate": 4e-3,
    "max_grad_norm": 1,
    "schedule": "cosine",
    "warmup_steps": 30,
    "caption_variants": True,
    "checkpoint_every": 100,
    "evaluate_every": 50,
    "preview_every": 100,
    "preview_count": 1,
    "optimizer": "muon",
}
_PROMPTS = ("low bass", "high synth lead", "mid-range piano", "busy drums")
_LOGGED = ("caption", "phrase", "backing", "semitones", "louder", "row", "offset")


@dataclass(frozen=True)
class TrainingSetup:
    """A run's record with its defaults filled in, and the data and encoder that it trains with."""

    record: MidiRecord
    recipe: Recipe
    encoder_folder: Path
    data: MidiDataset
    warnings: list[str]

    @property
    def config(self) -> MidiConfig:
        config: MidiConfig = self.record.config
        return config

    def shapes(self) -> Shapes:
        return weight_shapes(self.recipe, t5.width(self.encoder_folder))

    def first_state(self, start: Adapter | None, name: str) -> State:
        """Returns random first weights, or those of `start`, which an error calls by `name`."""
        if start is None:
            return State(initial_weights(self.config.seed, self.shapes()), {}, {})
        return State(self.check_shapes(start.weights, name), {}, {})

    def check_shapes(self, weights: Arrays, name: str) -> Arrays:
        """Returns the weights, or raises if they are not of this run's decoder."""
        if {key: weight.shape for key, weight in weights.items()} != self.shapes():
            raise TunebookError(
                f"{name}: is not a text-to-MIDI decoder with this model, vocab, decoder_width "
                "and decoder_layers"
            )
        return weights

    def task(self, workers: Workers = ALONE) -> Task:
        def build(state: State, device: Any, dtype: Any) -> Any:
            decoder = skeleton(self.recipe, t5.width(self.encoder_folder))
            return decoder.to_empty(device=device).eval()

        return Task(
            self.config,
            self.data,
            build=build,
            loss=lambda model, batch: (phrase_losses(model, batch), {}),
            sample=lambda learner: self.draw(learner.state().weights).files(),
            prepare=partial(self.prepare, workers),
            log=_logged,
            memory_advice=self._memory_advice,
            warnings=self.warnings,
            data_version=self.record.data_version,
        )

    def _memory_advice(self, while_loading: bool) -> str:
        if self.config.slice_size > 1 and not while_loading:
            return "resume with micro_batch_size = 1"
        return "start a new run with a lower sequence_length or decoder_width"

    def prepare(self, workers: Workers, track: Track) -> list[str]:
        """Fills the cache and the run's inputs, and returns any warnings."""
        self.data.prepare(track, workers)
        warnings, written = [], self.data.written
        if self.data.lost:
            warnings.append(f"the tokens leave out or change these: {in_words(self.data.lost)}")
        tokenizer = t5.tokenizer(self.encoder_folder) if written else None
        faults = {
            f"{written[text]}: {fault}": 0
            for text in written
            for fault in t5.misread(tokenizer, text)
        }
        if faults:
            warnings.append(listed("the model misses some of a caption of these:", list(faults)))
        return warnings

    def draw(self, weights: Arrays) -> Samples:
        """Returns the previews for these weights, as piano rolls with their MIDI files."""
        config, recipe = self.config, self.recipe
        seeds = range(config.seed, config.seed + config.preview_count)
        labels = [(seed, prompt) for prompt in config.preview_prompts or () for seed in seeds]
        model, texts = load_decoder(recipe, weights), self.data.texts
        scores = [
            recipe.vocab.decode(compose(model, recipe, texts[prompt]["text"], seed))
            for seed, prompt in labels
        ]
        rolls = np.stack([thumbnail(score, recipe.beats) for score in scores])
        sources = {f"_{number}.mid": files.dump(score) for number, score in enumerate(scores, 1)}
        return Samples(rolls, labels, sources=sources)


def set_up_training(folder: Path | None, record: MidiRecord) -> TrainingSetup:
    """Finds the T5 and gives the run its defaults. With no `folder`, nothing is stored in a run."""
    if record.user_config.backend == "mlx":
        raise TunebookError(
            f'{record.user_config.model}: backend "mlx" does not train MIDI; use "torch"'
        )
    pretrained = encoder_of(record)
    if record.user_config.shard:
        raise TunebookError(
            "shard splits a frozen model, and a text-to-MIDI decoder is trained whole"
        )
    examples = record.in_use
    is_described = record.user_config.prompt or all(example.caption for example in examples)
    usual = [record.usual_prompt] if record.usual_prompt else []
    prompts = {"preview_prompts": usual if usual and is_described else [*usual, *_PROMPTS]}
    record = replace(
        record,
        defaults={**_DEFAULTS, **prompts, **record.defaults, "backend": "torch"},
        model_revision=pretrained.revision or record.model_revision,
        model_fingerprint=pretrained.fingerprint,
        family="midi",
    )
    recipe = Recipe.of(record.config)
    warnings = [*idle_settings(record, {}).values(), *rate_warnings(record)]
    if recipe.held_out_share and examples and not any(example.held_out for example in examples):
        warnings.append(
            "no song is held out, so nothing shows when the model learns them by heart. A share "
            f"needs {FEWEST_TO_SPLIT} songs or more; with fewer, name a `held_out` folder"
        )
    data = MidiDataset(folder, record, t5.encoder(pretrained))
    return TrainingSetup(record, recipe, pretrained.folder, data, warnings)


def _logged(batch: Arrays, outcome: Outcome) -> dict[str, Any]:
    """Returns what the log keeps of a step. Its loss weights each phrase by its length."""
    loss = float((outcome.losses * batch["weight"]).mean(dtype=np.float64))
    return {"loss": loss} | {key: batch[key].tolist() for key in _LOGGED}


_LOWEST, _PITCHES, _SIDE = 16, 96, 192
_PAPER, _LINE, _MIDDLE_C = (247, 247, 247), (228, 228, 228), (190, 190, 190)
_NOTE, _DRUM = (0, 114, 178), (213, 94, 0)


def thumbnail(score: Score, beats: float) -> Pixels:
    """Returns a (192, 192, 3) piano roll. Its pitch range is fixed, so rolls can be compared."""
    picture, tall = np.full((_SIDE, _SIDE, 3), _PAPER, np.uint8), _SIDE // _PITCHES

    def row(pitch: int) -> int:
        return (_PITCHES - 1 - min(max(pitch - _LOWEST, 0), _PITCHES - 1)) * tall

    picture[:, (np.arange(0, beats, score.metres[0][1]) / beats * _SIDE).astype(int)] = _LINE
    picture[row(60)] = _MIDDLE_C
    for start, duration, pitch, _, instrument, _ in score.notes.tolist():
        left, top = int(start / beats * _SIDE), row(pitch)
        width = 2 if instrument == DRUMS else max(int(duration / beats * _SIDE) - 1, 2)
        picture[top : top + tall + 1, left : left + width] = _DRUM if instrument == DRUMS else _NOTE
    return picture
