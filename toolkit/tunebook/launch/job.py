"""A run's model, data and first adapter, put together and checked before any weights load."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tunebook import backends, models
from tunebook.adapters.adapter import MIDI
from tunebook.backends.memory import release
from tunebook.core.lora import fitted, initial_state
from tunebook.core.noise import Pixels, to_pixels
from tunebook.core.protocols import (
    Family,
    Learner,
    Request,
    Samples,
    Shapes,
    State,
    Track,
)
from tunebook.core.settings import Settings
from tunebook.core.team import ALONE, Team
from tunebook.core.values import MAX_RANK
from tunebook.data import texts
from tunebook.data.buckets import View
from tunebook.data.dataset import PictureData
from tunebook.data.prior import ClassPicture
from tunebook.launch import notices
from tunebook.launch.limits import refuse_large_previews, refuse_unsuited
from tunebook.launch.start_from import fingerprint, overlay
from tunebook.store.adapter_files import read_any
from tunebook.store.checkpoints import Checkpoint
from tunebook.store.record import Record

if TYPE_CHECKING:  # it imports torch
    from tunebook.launch.midi_job import MidiJob


@dataclass(frozen=True)
class Job:
    record: Record
    settings: Settings
    family: Family
    data: PictureData
    warnings: list[str]

    def shapes(self) -> Shapes:
        from tunebook.backends.torch.lora import layers

        return layers(self.family.skeleton())

    def bucket_views(self) -> list[View]:
        return [self.data.views(members[0])[0] for members in self.data.buckets.values()]

    def learner(self, state: State, step: int) -> Learner:
        make, _ = backends.choose(self.settings.backend)
        return make(self.family.networks[self.settings.backend](), self.settings, state, step)

    def prepare(self, state: State, track: Track, team: Team = ALONE) -> list[str]:
        """Fill the cache and the run's inputs, and return any warnings. No encoder is in memory
        beside the denoiser."""
        if self.data.texts:
            self.data.texts.prepare(track, team)
        every = self.data.class_pictures
        with team.share(every) as own:  # a sharded model takes all workers to draw each one
            self._draw_class_pictures(every if self.settings.shard else own, state, track)
        return self.data.prepare(track, team)

    def preview_labels(self) -> list[tuple[int, str]]:
        prompts = texts.preview_prompts(self.record) if self.data.texts else [""]
        seeds = range(self.settings.seed, self.settings.seed + self.settings.preview_count)
        return [(seed, prompt) for prompt in prompts for seed in seeds]

    def sample(self, learner: Learner, labels: list[tuple[int, str]] | None = None) -> Samples:
        """A sample for each seed and prompt, by default those of the previews."""
        settings, labels = self.settings, labels or self.preview_labels()
        how = (
            settings.sample_size,
            settings.preview_steps,
            settings.preview_guidance,
            settings.sample_window,
        )
        requests = (self._prompted(Request(seed, *how), prompt) for seed, prompt in labels)
        return Samples(np.stack(list(self._draw(learner, requests))), labels, settings.fps)

    def _draw_class_pictures(
        self, pictures: Sequence[ClassPicture], state: State, track: Track
    ) -> None:
        inputs, defaults = self.data.inputs, self.record.defaults
        absent = [each for each in pictures if inputs.find(each.input) is None]
        if not absent:
            return
        prompt = self.settings.class_prompt or ""
        how = defaults["preview_steps"], defaults["preview_guidance"]
        requests = (
            self._prompted(Request(each.seed, each.size, *how), prompt)
            for each in track(absent, "Drawing class pictures")
        )
        nothing = {name: np.zeros_like(weight) for name, weight in state.weights.items()}
        drawn = self._draw(self.learner(State(nothing, {}, state.alphas), 0), requests)
        for pixels, each in zip(drawn, absent, strict=True):
            inputs.put(each.input, pixels)
        release()

    def _prompted(self, request: Request, prompt: str) -> Request:
        known = self.data.texts
        return replace(request, text=known[prompt], blank=known[""]) if known else request

    def _draw(self, learner: Learner, requests: Iterator[Request]) -> Iterator[Pixels]:
        for picture in self.family.sample(learner.predict, requests, self.settings):
            yield to_pixels(np.nan_to_num(picture[None]))[0]


def make_job(folder: Path | None, record: Record, pretrained: models.Pretrained) -> Job:
    family = pretrained.family()
    # Unlike the other defaults, the back end is each machine's own.
    here = {"backend": "torch" if record.asked.workers > 1 else backends.default(family.networks)}
    record = replace(
        record,
        defaults={**family.defaults, **record.defaults, **here},
        model_revision=pretrained.revision or record.model_revision,
        model_fingerprint=pretrained.fingerprint,
        model_variants=pretrained.variants,
        family=family.name,
    )
    settings = Settings.of(record.config)
    encoders = family.encoders(settings)
    refuse_unsuited(record, settings, family, encoders)
    data = PictureData(folder, record, settings, family, encoders)
    if family.frame_step and data.buckets and "preview_bucket" not in record.defaults:
        # Samples take the shape that most clips have.
        fullest = max(data.buckets, key=lambda each: (each[0] > 1, len(data.buckets[each]), each))
        record = replace(record, defaults=record.defaults | {"preview_bucket": fullest})
        settings = Settings.of(record.config)
    refuse_large_previews(settings, family)
    warnings = backends.choose(settings.backend)[1] + data.framing.warnings
    warnings += notices.idle_settings(record, family)
    if encoders:
        warnings += texts.caption_warnings(record, settings, encoders)
    return Job(record, settings, family, data, warnings)


def assemble(
    folder: Path | None,
    record: Record,
    pretrained: models.Pretrained,
    checkpoint: Checkpoint | None,
) -> "tuple[Job | MidiJob, State]":
    """The job, and the state that it goes on from. Writes nothing."""
    if pretrained.module == MIDI:
        return _assemble_midi(folder, record, pretrained, checkpoint)
    job = make_job(folder, record, pretrained)
    shapes = job.shapes()
    if checkpoint:
        weights = fitted(checkpoint.state.weights, shapes, str(checkpoint.path))
        state = replace(checkpoint.state, weights=weights)
    else:
        state = initial_state(shapes, job.settings)
    if not checkpoint and (path := record.asked.start_from):
        adapter = read_any(path, job.family.name).as_lora()
        job.warnings.extend(notices.beside_start(record.asked, adapter, state))
        state = overlay(state, adapter, shapes, str(path), job.warnings)
        known = replace(job.record, start_fingerprint=fingerprint(adapter))
        if not record.asked.targets:  # so that the run's config tells what it trains
            sizes = Counter((adapter.rank(k), alpha) for k, alpha in adapter.alphas.items())
            rank, alpha = sizes.most_common(1)[0][0]
            if rank <= MAX_RANK and alpha > 0:
                known = replace(known, defaults=known.defaults | {"rank": rank, "alpha": alpha})
        job = replace(job, record=known)
    if record.asked.memory_budget:
        from tunebook.launch import budget

        record, warnings = budget.fit(job.record, job.family, state, job.bucket_views())
        job = Job(record, Settings.of(record.config), job.family, job.data, job.warnings + warnings)
    return job, state


def _assemble_midi(
    folder: Path | None,
    record: Record,
    pretrained: models.Pretrained,
    checkpoint: Checkpoint | None,
) -> "tuple[MidiJob, State]":
    from tunebook.launch.midi_job import make_midi_job

    job = make_midi_job(folder, record, pretrained)
    if checkpoint:
        job.fitted(checkpoint.state.weights, str(checkpoint.path))
        return job, checkpoint.state
    start = read_any(path) if (path := record.asked.start_from) else None
    known = replace(job.record, start_fingerprint=fingerprint(start) if start else None)
    return replace(job, record=known), job.first_state(start, str(path))
