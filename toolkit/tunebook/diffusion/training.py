"""A run's model, data and first adapter, put together and checked before any weights load."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from tunebook import backends
from tunebook.adapters.adapter import Adapter
from tunebook.adapters.names import TEXT_ENCODER
from tunebook.backends.memory import release
from tunebook.data.buckets import View, sample_view
from tunebook.data.job import adapter_fingerprint
from tunebook.data.notices import rate_warnings
from tunebook.data.samples import Samples
from tunebook.diffusion import dataset, models
from tunebook.diffusion.checks import (
    caption_warnings,
    idle_settings,
    preview_prompts,
    refuse_idle_experts,
    refuse_large_previews,
    refuse_unsuited,
)
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.dataset import Control, PictureDataset
from tunebook.diffusion.family import Denoiser, Family, Pretrained, SampleRequest, checkpointed
from tunebook.diffusion.inputs import ClassPicture
from tunebook.diffusion.noise import FIXED_DRAWS, squared_error, to_pixels
from tunebook.diffusion.record import DiffusionRecord
from tunebook.errors import TunebookError
from tunebook.runs.adapter_files import read_any
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.migrate import is_failed_sample
from tunebook.training.config import revise
from tunebook.training.lora import A, B, fitted, initial_state
from tunebook.training.streams import Floats
from tunebook.training.task import Arrays, Learner, Pixels, Shapes, State, Task, Track
from tunebook.training.workers import ALONE, Workers
from tunebook.values import MAX_RANK

_LOGGED = ("timestep", "signal", "sigma", "input", "mask_input", "control_input", "caption")


@dataclass(frozen=True)
class DiffusionSetup:
    record: DiffusionRecord
    family: Family
    data: PictureDataset
    warnings: list[str]
    sample_control: Control | None = None

    @property
    def config(self) -> DiffusionConfig:
        config: DiffusionConfig = self.record.config
        return config

    def shapes(self) -> Shapes:
        from tunebook.backends.torch.lora import layers

        return layers(self.family.skeleton())

    def bucket_views(self) -> list[View]:
        return [self.data.centre(bucket) for bucket in self.data.buckets]

    def learner(self, state: State, step: int) -> Learner:
        return backends.make_learner(self.task(state), state, step)

    def task(self, state: State, workers: Workers = ALONE) -> Task:
        config, denoiser = self.config, self._denoiser
        class_state = replace(state, optimizer={}) if self.data.class_pictures else State({})
        return Task(
            config,
            self.data,
            build=partial(denoiser.build, config),
            loss=lambda model, batch: (squared_error(denoiser.predict(model, batch), batch), {}),
            sample=lambda learner: self.sample(learner).files(),
            prepare=partial(self.prepare, class_state, workers),
            log=lambda batch, _: {key: batch[key].tolist() for key in _LOGGED if key in batch},
            memory_advice=self._memory_advice,
            warnings=self.warnings,
            environment=self._environment(),
            data_version=self.record.data_version,
            # A step that keeps every block's activations leaves room for several times its examples
            # where none are kept, which takes a sixth off a UNet's evaluation.
            evaluation_scale=1 if checkpointed(config, 1) else 5,
            memory_limit=config.memory_budget,
        )

    @cached_property
    def _denoiser(self) -> Denoiser:
        return self.family.denoisers[self.config.backend]()

    def _environment(self) -> dict[str, str]:
        if self.config.backend != "mlx":
            return {"quantize": str(self.config.quantize), "diffusers": version("diffusers")}
        keys = ("quantize", "gradient_checkpointing", "checkpointed_blocks")
        return {key: str(getattr(self.config, key)) for key in keys}

    def _memory_advice(self, while_loading: bool) -> str:
        from tunebook.diffusion.savings import next_to_try

        return next_to_try(self, while_loading)

    def prepare(self, state: State, workers: Workers, track: Track) -> list[str]:
        """Fills the cache and the run's inputs, and returns any warnings. No encoder is in memory
        beside the denoiser."""
        if self.sample_control:
            self.sample_control.pixels()  # which leaves a copy in the run
        if self.data.conditioning:
            self.data.conditioning.prepare(track, workers)
        every = self.data.class_pictures
        with workers.share(every) as own:  # a sharded model takes all workers to draw each one
            self._draw_class_pictures(every if self.config.shard else own, state, track)
        return self.data.prepare(track, workers)

    def preview_labels(self) -> list[tuple[int, str]]:
        prompts = preview_prompts(self.record) if self.data.conditioning else [""]
        seeds = range(self.config.seed, self.config.seed + self.config.preview_count)
        return [(seed, prompt) for prompt in prompts for seed in seeds]

    def sample(self, learner: Learner, labels: list[tuple[int, str]] | None = None) -> Samples:
        """Draws a sample for each seed and prompt, by default those of the previews."""
        config, labels = self.config, labels or self.preview_labels()
        view = sample_view(config)
        how = view.size, config.preview_steps, config.preview_guidance, view.window
        requests = (self._prompted(SampleRequest(seed, *how), prompt) for seed, prompt in labels)
        return Samples(np.stack(list(self._draw(learner, requests))), labels, config.fps)

    def _draw_class_pictures(
        self, pictures: Sequence[ClassPicture], state: State, track: Track
    ) -> None:
        inputs, defaults = self.data.inputs, self.record.defaults
        found = ((each, inputs.find(each.input)) for each in pictures)
        absent = [each for each, pixels in found if pixels is None or is_failed_sample(pixels)]
        if not absent:
            return
        prompt = self.config.class_prompt or ""
        how = defaults["preview_steps"], defaults["preview_guidance"]
        requests = (
            self._prompted(SampleRequest(each.seed, each.size, *how), prompt)
            for each in track(absent, "Drawing class pictures")
        )
        nothing = {name: np.zeros_like(weight) for name, weight in state.weights.items()}
        drawn = self._draw(
            self.learner(State(nothing, {}, state.alphas, kind=state.kind), 0), requests
        )
        for pixels, each in zip(drawn, absent, strict=True):
            inputs.put(each.input, pixels)
        release()

    def _prompted(self, request: SampleRequest, prompt: str) -> SampleRequest:
        if not (known := self.data.conditioning):
            return request
        text, blank = (known.read(each, self.sample_control) for each in (prompt, ""))
        return replace(request, text=text, blank=blank)

    def _draw(self, learner: Learner, requests: Iterator[SampleRequest]) -> Iterator[Pixels]:
        def predict(batch: Arrays) -> Floats:
            return self._finite(learner.apply(self._denoiser.predict, batch))

        for picture in self.family.sample(predict, requests, self.config):
            yield to_pixels(self._finite(picture)[None])[0]

    def _finite(self, values: Floats) -> Floats:
        if not np.isfinite(values).all():
            raise TunebookError(
                f"{self.config.model}: a sample is not finite, so it was not kept. In 16 bits, the "
                'model has most likely overflowed: set precision to "float32". Otherwise, lower '
                "preview_guidance or the adapter's strength, or use an earlier checkpoint"
            )
        return values


def make_setup(
    folder: Path | None, record: DiffusionRecord, pretrained: Pretrained
) -> DiffusionSetup:
    from tunebook.backends.torch.device import has_own_memory

    family, is_new = models.load_family(pretrained), not record.has_begun
    if (
        precision := models.safe_precision(record.user_config, pretrained.module)
    ) != record.user_config.precision:
        record = replace(record, user_config=revise(record.user_config, {"precision": precision}))
    # Unlike the other defaults, the back end is each machine's own.
    needs_torch = record.user_config.workers > 1 or record.config.optimizer not in backends.ON_BOTH
    here = {"backend": "torch" if needs_torch else backends.default(family.denoisers)}
    record = replace(
        record,
        defaults={**family.defaults, **_evaluation_draws(record), **record.defaults, **here},
        model_revision=pretrained.revision or record.model_revision,
        model_fingerprint=pretrained.fingerprint,
        model_variants=pretrained.variants,
        family=family.name,
    )
    encoders = family.encoders(record.config)
    refuse_unsuited(record, family, encoders, is_new)
    data = PictureDataset(folder, record, family, encoders)
    if family.frame_step and data.buckets and "preview_bucket" not in record.defaults:
        # Samples take the shape that most clips have.
        fullest = max(data.buckets, key=lambda each: (each[0] > 1, len(data.buckets[each]), each))
        record = replace(record, defaults=record.defaults | {"preview_bucket": fullest})
    if data.buckets and record.epoch_size is None:
        record = replace(record, epoch_size=sum(map(len, data.buckets.values())))
    refuse_large_previews(record.config, family)
    control = None
    if data.has_controls and data.conditioning:
        picture = dataset.preview_control_picture(record, data)
        record = replace(record, preview_control=picture.name)
        control = dataset.as_control(record, picture, data)
        data.conditioning.include(["", *preview_prompts(record)], control)
    warnings = _backend_advice(record.config.backend) + data.framing.warnings
    warnings += [*idle_settings(record, family.is_guided).values(), *rate_warnings(record)]
    if record.user_config.offloaded_blocks and not has_own_memory(record.config):
        warnings.append("offloaded_blocks saves no memory here: only a CUDA GPU has its own")
    if encoders:
        warnings += caption_warnings(record, encoders)
    if encoders and encoders.text_sees_control and record.rules.flattens_control:
        warnings.append(
            "This run began when the text encoder saw each control as a line of text, as it does "
            "in diffusers, and goes on so. A new run gives it rows and columns"
        )
    return DiffusionSetup(record, family, data, warnings, control)


def _evaluation_draws(record: DiffusionRecord) -> dict[str, int]:
    """Sizes a new run's evaluation to its cadence. Two draws for each step take about as long as
    those steps do at batch 1."""
    draws = 2 * (record.user_config.evaluate_every or FIXED_DRAWS)
    return {"evaluation_draws": min(draws, FIXED_DRAWS)}


def assemble(
    folder: Path | None,
    record: DiffusionRecord,
    pretrained: Pretrained,
    checkpoint: Checkpoint | None,
) -> tuple[DiffusionSetup, State]:
    """Returns the job, and the state that it goes on from. It writes nothing."""
    job = make_setup(folder, record, pretrained)
    shapes = job.shapes()
    if checkpoint:
        weights = fitted(checkpoint.state.weights, shapes, str(checkpoint.path))
        state = replace(checkpoint.state, weights=weights)
    else:
        state = initial_state(shapes, job.config)
    if not checkpoint and (path := record.user_config.start_from):
        adapter = read_any(path, job.family.name).as_lora()
        adapter.refuse_extras("which `start_from` cannot use")
        job.warnings.extend(_start_from_warnings(record.user_config, adapter, state))
        state = overlay(state, adapter, shapes, str(path), job.warnings)
        known = replace(job.record, start_fingerprint=adapter_fingerprint(adapter))
        if not record.user_config.targets:  # so that the run's config tells what it trains
            sizes = Counter((adapter.rank(k), alpha) for k, alpha in adapter.alphas.items())
            rank, alpha = sizes.most_common(1)[0][0]
            if rank <= MAX_RANK and alpha > 0:
                known = replace(known, defaults=known.defaults | {"rank": rank, "alpha": alpha})
        job = replace(job, record=known)
    refuse_idle_experts(job.config, shapes, state)
    if record.user_config.memory_budget:
        from tunebook.diffusion import budget

        record, warnings = budget.fit(job.record, job.family, state, job.bucket_views())
        job = replace(job, record=record, warnings=job.warnings + warnings)
    return job, state


def _backend_advice(name: str) -> list[str]:
    backends.load(name)
    if name != "mlx":
        return []
    from tunebook.backends.mlx.learner import advice

    return advice()


def overlay(state: State, start: Adapter, shapes: Shapes, path: str, warnings: list[str]) -> State:
    """Returns the state with the adapter's layers, which keep their own rank and alpha."""
    alphas = {k: alpha for k, alpha in start.alphas.items() if not k.startswith(TEXT_ENCODER)}
    if not alphas:
        raise TunebookError(f"{path}: has only text-encoder layers, which are not trained")
    if left := len(start.alphas) - len(alphas):
        warnings.append(f"{path}: its {left} text-encoder layers are neither used nor kept")
    if start.biases:
        warnings.append(
            f"{path}: its changes to {len(start.biases)} biases are neither used nor kept"
        )
    weights = {layer + end: start.weights[layer + end] for layer in alphas for end in (A, B)}
    return State(
        state.weights | fitted(weights, shapes, path), {}, state.alphas | alphas, kind=start.kind
    )


def _start_from_warnings(
    user_config: DiffusionConfig, start: Adapter, targeted: State
) -> list[str]:
    """Returns a warning for each `rank` or `alpha` that the starting adapter's layers override.
    With `targets`, only the layers in `targeted` count."""
    layers = [
        layer for layer in start.alphas if layer in targeted.alphas or not user_config.targets
    ]
    own: dict[str, set[float]] = {
        "rank": {start.rank(layer) for layer in layers},
        "alpha": {start.alphas[layer] for layer in layers},
    }
    cures = {"rank": "tb.resize lowers an adapter's rank", "alpha": "tb.scale changes its strength"}
    tables = [target for target in user_config.targets or () if not isinstance(target, str)]
    given: dict[str, set[float]] = {
        "rank": {len(targeted.weights[layer + A]) for layer in layers if user_config.targets},
        "alpha": {targeted.alphas[layer] for layer in layers if user_config.targets},
    }
    scope = (
        "applies only to the layers that targets adds" if user_config.targets else "has no effect"
    )
    return [
        f"{key} = {value:g} {scope}: the layers of {user_config.start_from} keep their own {key} of "
        f"{', '.join(f'{each:g}' for each in sorted(values)[:5])}; {cures[key]}"
        for key, values in own.items()
        for value in dict.fromkeys(getattr(each, key) for each in (user_config, *tables))
        if value and values - {value} and (value in given[key] or not user_config.targets)
    ]
