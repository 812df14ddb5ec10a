"""A text-to-MIDI run's encoder, songs and first weights, put together and checked."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tunebook import backends, models
from tunebook.adapters.adapter import MIDI, Adapter
from tunebook.core.errors import TunebookError, listed
from tunebook.core.protocols import Arrays, Learner, Samples, Shapes, State, Track
from tunebook.core.settings import Settings
from tunebook.core.team import ALONE, Team
from tunebook.data.check import NO_MIDI
from tunebook.data.songbook import Songbook
from tunebook.data.songs import FEWEST_TO_SPLIT
from tunebook.launch.limits import refuse_all_but_midi
from tunebook.launch.notices import idle_settings
from tunebook.models import composing, midi, t5
from tunebook.music import files, roll
from tunebook.music.facts import Written
from tunebook.music.lessons import Recipe
from tunebook.music.vocab import in_words
from tunebook.store.record import Record


@dataclass(frozen=True)
class MidiJob:
    record: Record
    settings: Settings
    recipe: Recipe
    encoder_folder: Path
    data: Songbook
    warnings: list[str]

    def shapes(self) -> Shapes:
        return midi.shapes(self.recipe, t5.width(self.encoder_folder))

    def first_state(self, start: Adapter | None, name: str) -> State:
        if start is None:
            return State(midi.initial_weights(self.settings.seed, self.shapes()), {}, {})
        return State(self.fitted(start.weights, name), {}, {})

    def fitted(self, weights: Arrays, name: str) -> Arrays:
        if {key: weight.shape for key, weight in weights.items()} != self.shapes():
            raise TunebookError(
                f"{name}: is not a text-to-MIDI decoder with this model, vocab, decoder_width "
                "and decoder_layers"
            )
        return weights

    def learner(self, state: State, step: int) -> Learner:
        network = midi.network(self.recipe, t5.width(self.encoder_folder))
        return backends.choose("torch")[0](network, self.settings, state, step)

    def prepare(self, _: State, track: Track, team: Team = ALONE) -> list[str]:
        """Fill the cache and the run's inputs, and return any warnings."""
        self.data.prepare(track, team)
        warnings, captions = [], self.data.captions
        if self.data.lost:
            warnings.append(f"the tokens leave out or change these: {in_words(self.data.lost)}")
        own = {text: path for text, path in captions.items() if not isinstance(text, Written)}
        words = t5.tokenizer(self.encoder_folder) if own else None
        faults = {f"{own[text]}: {fault}": 0 for text in own if (fault := t5.misread(words, text))}
        if faults:
            warnings.append(listed("the model misses some of a caption of these:", list(faults)))
        return warnings

    def sample(self, learner: Learner) -> Samples:
        return self.draw(learner.state().weights)

    def draw(self, weights: Arrays) -> Samples:
        settings, recipe = self.settings, self.recipe
        seeds = range(settings.seed, settings.seed + settings.preview_count)
        labels = [(seed, prompt) for prompt in settings.preview_prompts or () for seed in seeds]
        model, texts = composing.decoder(recipe, weights), self.data.texts
        scores = [
            recipe.vocab.decode(composing.compose(model, recipe, texts[prompt]["text"], seed))
            for seed, prompt in labels
        ]
        rolls = np.stack([roll.thumbnail(score, recipe.beats) for score in scores])
        return Samples(rolls, labels, midi=[files.dump(score) for score in scores])


def make_midi_job(folder: Path | None, record: Record, pretrained: models.Pretrained) -> MidiJob:
    refuse_all_but_midi(record.asked)
    if record.asked.shard:
        raise TunebookError(
            "shard splits a frozen model, and a text-to-MIDI decoder is trained whole"
        )
    examples = record.in_use
    if not all(example.notes for example in examples):
        raise TunebookError(f"{record.asked.data}: {NO_MIDI}, which {record.asked.model} trains on")
    is_described = record.asked.prompt or all(example.caption for example in examples)
    own = [record.usual_prompt] if record.usual_prompt else []
    prompts = {"preview_prompts": own if own and is_described else [*own, *midi.PROMPTS]}
    record = replace(
        record,
        defaults={**midi.DEFAULTS, **prompts, **record.defaults, "backend": "torch"},
        model_revision=pretrained.revision or record.model_revision,
        model_fingerprint=pretrained.fingerprint,
        family=MIDI,
    )
    settings, recipe = Settings.of(record.config), Recipe.of(record.config)
    warnings = idle_settings(record)
    if recipe.held_out_share and examples and not any(example.held_out for example in examples):
        warnings.append(
            "no song is held out, so nothing shows when the model learns them by heart. A share "
            f"needs {FEWEST_TO_SPLIT} songs or more; with fewer, name a `held_out` folder"
        )
    data = Songbook(folder, record, settings, t5.encoder(pretrained))
    return MidiJob(record, settings, recipe, pretrained.folder, data, warnings)
