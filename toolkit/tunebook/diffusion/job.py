"""What the engine calls to train a diffusion model. Importing this loads no ML framework."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tunebook.adapters.adapter import Adapter
from tunebook.backends.memory import release
from tunebook.config import Config
from tunebook.data.check import PICTURES, VIDEO, Medium, every_medium
from tunebook.data.examples import resumed_config
from tunebook.data.record import FolderRecord
from tunebook.data.request import FolderJob, for_sampling, refuse_unlike_nodes, reopen_folder_run
from tunebook.data.samples import Labels, Samples
from tunebook.diffusion import models
from tunebook.diffusion.training import assemble, make_job, overlay
from tunebook.errors import listed, warn
from tunebook.launch.local import Context
from tunebook.runs.record import Record
from tunebook.training.task import Learner, Pixels, State, Task, Track
from tunebook.training.workers import ALONE

__all__ = ["FOLDER_JOB", "Sampler", "for_sampling", "make_task", "reopen", "resumed_config"]


def make_task(context: Context) -> tuple[Record, Task, State]:
    record, workers = context.record, context.workers
    if models.lacks_weights(record):
        from tunebook.diffusion.savings import refuse_if_too_large

        refuse_if_too_large(record, context.checkpoint)
    pretrained = models.model_of(record, context.say)
    refuse_unlike_nodes(record, pretrained.fingerprint, workers)
    job, state = assemble(context.folder, record, pretrained, context.checkpoint)
    if record.user_config.memory_budget:  # devices may differ, and workers must cut a batch alike
        fit = min(workers.gather(job.record.memory_fit), key=_memory_needed)
        job = replace(job, record=replace(job.record, memory_fit=fit))
    return job.record, job.task(state, workers), state


def _memory_needed(fit: dict[str, Any]) -> tuple[int, ...]:
    chosen = fit["chosen"]
    held = chosen.get("quantize", 16), -chosen.get("offloaded_blocks", 0)
    return *held, chosen["micro_batch_size"], -chosen["checkpointed_blocks"]


def _media_for(
    config: Config, names: Sequence[str], known: FolderRecord | None
) -> Sequence[Medium]:
    """Returns the media to read. It checks the model only if needed, as that may download."""
    every = every_medium()
    others = [suffix for medium in every if medium is not PICTURES for suffix in medium.suffixes]
    telling = (*others, ".gif", "videos.txt")
    if not any(name.endswith(telling) for name in names):
        return every
    is_video = bool(known.config.fps) if known else models.is_video(config)
    return VIDEO if is_video else [PICTURES]


def _fingerprint(config: Config, record: FolderRecord) -> str:
    return models.of(config, record).fingerprint


def _plan(record: FolderRecord, notes: list[str]) -> Any:
    from tunebook.diffusion.forecast import forecast

    return forecast(record, notes)


def _precompute(record: FolderRecord, track: Track) -> Iterable[Path]:
    job, state = assemble(None, record, models.model_of(record), None)
    for message in job.warnings:
        warn(message)
    if job.data.conditioning is None:
        return []
    for message in job.prepare(state, ALONE, track):
        warn(message)
    return {*job.data.conditioning.entries, *job.data.inputs.entries}


FOLDER_JOB = FolderJob("diffusion", VIDEO, _media_for, _fingerprint, _plan, _precompute)
reopen = partial(reopen_folder_run, FOLDER_JOB)


class Sampler:
    """Draws with any weights outside training, in the process that `launch` keeps for that."""

    def __init__(self, record: FolderRecord) -> None:
        self.record = record
        self._pretrained = models.model_of(record)
        self._job = make_job(record.user_config.out, record, self._pretrained)
        self._shapes = self._job.shapes()
        self._loaded: dict[object, Learner] = {}

    def describe(self, adapter: Adapter) -> tuple[list[str], Labels, bool]:
        """Returns the layers that samples use, the previews' labels, and whether the model reads
        text. Raises if the adapter is for another model."""
        job = self._job
        return (
            list(self._state(adapter).alphas),
            job.preview_labels(),
            job.data.conditioning is not None,
        )

    def read(self, prompts: Sequence[str]) -> list[str]:
        """Takes the prompts that are to come, so that the encoder loads once for all of them.
        Returns any warnings."""
        job = self._job
        warnings = [each for each in job.warnings if each.startswith("preview_guidance")]
        if job.data.conditioning and (encoders := job.family.encoders(job.config)):
            job.data.conditioning.include(prompts, job.sample_control)
            if lost := encoders.lost_words(prompts):
                heading = "some prompts are longer than the encoder takes, and lose these words:"
                warnings.append(listed(heading, [f"{words:.1000}" for words in lost.values()]))
        return warnings

    def draw(self, adapter: Adapter, labels: list[tuple[int, str]] | None) -> Samples:
        """Draws samples. The model stays loaded while layers, ranks and alphas are unchanged."""
        job, state = self._job, self._state(adapter)
        labels = labels or job.preview_labels()
        key = tuple((layer, adapter.rank(layer), alpha) for layer, alpha in state.alphas.items())
        if texts := job.data.conditioning:
            texts.include((prompt for _, prompt in labels), job.sample_control)
        if key not in self._loaded or (texts and not texts.are_encoded()):
            self._loaded.clear()  # no encoder is in memory beside the denoiser
            release()
            if texts:
                texts.prepare()
            self._loaded[key] = job.learner(state, 0)
        self._loaded[key].assign(state.weights)
        return job.sample(self._loaded[key], labels)

    def reproduce(self, pictures: Sequence[Pixels]) -> Sequence[Pixels]:
        """Returns the nearest that the model could draw to these: what its VAE makes of them."""
        from tunebook.diffusion.encoders import round_trip

        if self._job.data.conditioning is None:
            return pictures
        return round_trip(self._pretrained, self._job.config.device, pictures)

    def _state(self, adapter: Adapter) -> State:
        return overlay(State({}), adapter, self._shapes, adapter.name, [])
