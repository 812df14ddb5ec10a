"""A run's model, data and first adapter, put together and checked before any weights load.

`assemble` makes the `DiffusionSetup`, whose `task` is what the training loop runs.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tunebook import backends
from tunebook.adapters.adapter import Adapter
from tunebook.adapters.names import TEXT_ENCODER
from tunebook.backends.memory import release
from tunebook.data.buckets import sample_view
from tunebook.data.job import adapter_fingerprint, rate_warnings, read_start
from tunebook.data.samples import Labels, Samples
from tunebook.diffusion import models, preview_controls
from tunebook.diffusion.adapter_layers import (
    defaults_from,
    divided,
    first_state,
    has_text_layers,
    live_parts,
    overruled_by_start,
    shapes_of,
    state_of,
)
from tunebook.diffusion.checks import (
    caption_warnings,
    idle_settings,
    negative_prompt,
    preview_prompts,
    refuse_idle_experts,
    refuse_large_previews,
    refuse_unsuited,
)
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.dataset import Conditioning, Control, PictureDataset
from tunebook.diffusion.family import (
    Denoiser,
    Encoders,
    Family,
    Predict,
    Pretrained,
    SampleRequest,
    checkpointed,
    control_keys,
)
from tunebook.diffusion.inputs import ClassPicture
from tunebook.diffusion.loss import loss
from tunebook.diffusion.noise import FIXED_DRAWS, to_pixels
from tunebook.diffusion.record import DiffusionRecord
from tunebook.errors import TunebookError
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.migrate import is_failed_sample
from tunebook.runs.paths import one_or_tuple
from tunebook.training.config import revise
from tunebook.training.kinds import MAGNITUDE
from tunebook.training.lora import fitted
from tunebook.training.task import Arrays, Learner, Pixels, State, Task, Track
from tunebook.training.workers import ALONE, Workers

if TYPE_CHECKING:
    from tunebook.diffusion.budget import Adviser, Needs

_AT_ONCE = 8  # samples


@dataclass(frozen=True)
class DiffusionSetup:
    """A run's model and data, which can be made into a training task or draw samples."""

    record: DiffusionRecord
    pretrained: Pretrained
    base_family: Family  # with none of the adapter's layers on its text encoders
    family: Family
    data: PictureDataset
    fixed_layers: State  # of the text encoders that only fill the cache
    warnings: list[str]
    sample_control: Control | None = None
    # The settings with which it fits the free memory. They alter no bit, so no run stores them.
    fitted: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def config(self) -> DiffusionConfig:
        return self.record.config.model_copy(update=self.fitted)

    def learner(self, state: State, step: int) -> Learner:
        return backends.make_learner(self.task(state), state, step)

    def task(self, state: State, workers: Workers = ALONE) -> Task:
        config, denoiser = self.config, self._denoiser
        class_state = replace(state, optimizer={}) if self.data.class_pictures else State({})
        return Task(
            config,
            self.data,
            build=partial(denoiser.build, config),
            loss=partial(loss, config, denoiser.predict),
            learning_rate_of=_learning_rate_of,
            fixed_layers=self.fixed_layers,
            sample=lambda learner: self.sample(learner).files(),
            prepare=partial(self.prepare, class_state, workers),
            log=lambda batch, _: _logged(batch),
            memory_advice=lambda while_loading: self.adviser(State({})).next_to_try(while_loading),
            savings=self._savings,
            has_few_shapes=not self.family.trims_text,
            warnings=self.warnings,
            environment=self._environment(),
            data_version=self.record.data_version,
            # A step that keeps every block's activations leaves room for several times its examples
            # where none are kept, which takes a sixth off a UNet's evaluation. The free memory has
            # no say in this, since it would change their last bits.
            evaluation_scale=1 if checkpointed(self.record.config, 1) else 5,
            memory_limit=config.memory_budget,
        )

    def _savings(self) -> Iterator[Callable[[Any], None]]:
        """Yields the plans after this one, in strides that reach the last in a few tries."""
        if self.config.shard:  # the other workers are waiting within the pass
            return
        configs = [self.config.model_copy(update=plan) for plan in self.adviser(State({})).plans()]
        left = [config for config in configs if _frugality(config) > _frugality(self.config)]
        stride = max(len(configs) // 8, 1)
        for config in left[::-1][::stride][::-1]:
            yield partial(self._save_memory, config)

    def _save_memory(self, config: DiffusionConfig, model: Any) -> None:
        from tunebook.diffusion import parts

        parts.save_memory(model, config, parts.offloaded_weights(self.family.skeleton(), config))
        keys = [key for key in ("checkpointed_blocks", "offloaded_blocks") if getattr(config, key)]
        settings = " and ".join(f"{key} = {getattr(config, key)}" for key in keys)
        self.warnings.append(
            f"A pass ran out of memory, and was taken again with {settings}, to the same result."
        )

    @cached_property
    def _denoiser(self) -> Denoiser:
        return self.family.denoisers[self.config.backend]()

    def _environment(self) -> dict[str, str]:
        if self.config.backend != "mlx":
            return {"quantize": str(self.config.quantize), "diffusers": version("diffusers")}
        keys = ("quantize", "gradient_checkpointing", "checkpointed_blocks")
        return {key: str(getattr(self.config, key)) for key in keys}

    def adviser(self, adapter: State) -> "Adviser":
        from tunebook.diffusion.budget import Adviser  # which most runs never need

        return Adviser(self.record, self.family, self.data.batch_views, adapter)

    def what_would_fit(self, adviser: "Adviser") -> str:
        """Returns a sentence with settings under which this run would fit its device."""

        def estimate(changes: Mapping[str, Any]) -> "Needs":
            # Another resolution gives other buckets, and so another shape of samples.
            defaults = {k: v for k, v in self.record.defaults.items() if k != "preview_bucket"}
            user_config = revise(self.record.user_config, changes)
            record = replace(self.record, user_config=user_config, defaults=defaults)
            family = models.load_family(self.pretrained)
            setup = make_setup(None, record, self.pretrained, family, self.fixed_layers)
            if self.fitted:
                setup = _fitted_to_free_memory(setup, adviser.adapter, ALONE)
            return setup.adviser(adviser.adapter).needs(setup.config)

        return adviser.what_would_fit(adviser.needs(self.config), estimate)

    def prepare(self, state: State, workers: Workers, track: Track) -> list[str]:
        """Fills the cache and the run's inputs, and returns any warnings. No encoder is in memory
        beside the denoiser."""
        for control in self.sample_control.in_order if self.sample_control else ():
            control.pixels()  # which leaves a copy in the run
        if self.data.conditioning:
            self.data.conditioning.prepare(track, workers)
        pictures = self.data.class_pictures
        with workers.share(pictures) as share:  # a sharded model takes all workers to draw each one
            self._draw_class_pictures(pictures if self.config.shard else share, state, track)
        return self.data.prepare(track, workers)

    def preview_labels(self) -> list[tuple[int, str]]:
        prompts = preview_prompts(self.record) if self.data.conditioning else [""]
        seeds = range(self.config.seed, self.config.seed + self.config.preview_count)
        return [(seed, prompt) for prompt in prompts for seed in seeds]

    def sample(self, learner: Learner, labels: Labels | None = None) -> Samples:
        """Draws a sample for each seed and prompt, by default those of the previews."""
        config, labels = self.config, labels or self.preview_labels()
        view = sample_view(config)
        template = SampleRequest(
            0, view.size, config.preview_steps, config.preview_guidance, view.window
        )
        blank = self.encoded(negative_prompt(config))
        requests = (
            replace(template, seed=seed, text=self.encoded(prompt), blank=blank)
            for seed, prompt in labels
        )
        return Samples(np.stack(list(self._draw(learner, requests, _AT_ONCE))), labels, config.fps)

    def _draw_class_pictures(
        self, pictures: Sequence[ClassPicture], state: State, track: Track
    ) -> None:
        inputs, defaults = self.data.inputs, self.record.defaults
        found = ((picture, inputs.find(picture.input)) for picture in pictures)
        absent = [
            picture for picture, pixels in found if pixels is None or is_failed_sample(pixels)
        ]
        if not absent:
            return
        # They are the base model's, whatever the run has put on its text encoders.
        base = replace(self, family=self.base_family)
        encoders = base.family.encoders(self.config)
        assert encoders
        conditioning, texts = Conditioning(encoders), (self.config.class_prompt or "", "")
        conditioning.include(texts, self.sample_control)
        text, blank = (conditioning.read(words, self.sample_control) for words in texts)
        steps, guidance = defaults["preview_steps"], defaults["preview_guidance"]
        requests = (
            SampleRequest(picture.seed, picture.size, steps, guidance, None, text, blank)
            for picture in track(absent, "Drawing class pictures")
        )
        layers, _ = divided(state, live=())
        zeros = {
            k: np.zeros_like(v) for k, v in layers.weights.items() if not k.endswith(MAGNITUDE)
        }
        learner = base.learner(State(zeros, {}, layers.alphas, kind=state.kind), 0)
        drawn = base._draw(learner, requests, 1)  # so that its bits depend on no other picture
        for pixels, picture in zip(drawn, absent, strict=True):
            inputs.put(picture.input, pixels)
        release()

    def encoded(self, prompt: str) -> Arrays:
        conditioning = self.data.conditioning
        return conditioning.read(prompt, self.sample_control) if conditioning else {}

    def _draw(
        self, learner: Learner, requests: Iterator[SampleRequest], at_once: int
    ) -> Iterator[Pixels]:
        import torch

        from tunebook.backends.torch.device import choose_device

        is_torch = self.config.backend == "torch"
        device = choose_device(self.config.device if is_torch else "cpu")
        # A sampler may clip what is infinite, and asking after each pass would wait for the device.
        is_finite = torch.ones((), dtype=torch.bool, device=device)

        def predict(batch: Mapping[str, Any]) -> Any:
            if is_torch:
                prediction = learner.apply(self._denoiser.predict, batch)
            else:
                arrays = {key: rows.numpy() for key, rows in batch.items() if torch.is_tensor(rows)}
                prediction = torch.from_numpy(learner.apply(self._denoiser.predict, arrays))
            is_finite.logical_and_(prediction.isfinite().all())
            return prediction

        for picture in self.family.sample(Predict(predict, device, at_once), requests, self.config):
            if not (is_finite and np.isfinite(picture).all()):
                raise TunebookError(
                    f"{self.config.model}: a sample is not finite, so it was not kept. In 16 bits, "
                    'the model has most likely overflowed: set precision to "float32". Otherwise, '
                    "lower preview_guidance or the adapter's strength, or use an earlier checkpoint"
                )
            yield to_pixels(picture[None])[0]


def _logged(batch: Arrays) -> dict[str, Any]:
    """Returns what the log keeps of a batch, from which it can be shown again."""
    controls = control_keys("control_input", batch)
    keys = ("timestep", "signal", "sigma", "input", "mask_input", *controls, "caption")
    return {key: batch[key].tolist() for key in keys if key in batch}


def _learning_rate_of(config: DiffusionConfig, weight: str) -> float | None:
    return config.text_encoder_learning_rate if weight.startswith(TEXT_ENCODER) else None


def _frugality(config: DiffusionConfig) -> tuple[int, int]:
    return config.offloaded_blocks or 0, checkpointed(config, sys.maxsize)


def assemble(
    folder: Path | None,
    record: DiffusionRecord,
    pretrained: Pretrained,
    checkpoint: Checkpoint | None,
    workers: Workers = ALONE,
) -> tuple[DiffusionSetup, State]:
    """Returns a run's setup, and the adapter that it goes on from. It writes nothing."""
    family, user_config = models.load_family(pretrained), record.user_config
    start, is_new = None, not record.has_begun
    if user_config.start_from and not checkpoint:
        start = read_start(user_config, family.name, pretrained.revision).as_layers()
        start.refuse_extras("which `start_from` cannot use")
    record, warnings = _with_model(record, pretrained, family, start), list[str]()
    config, source = record.config, checkpoint.state if checkpoint else start or State({})
    live = live_parts(family, config)
    shapes = shapes_of(family, bool(live) or has_text_layers(source.alphas))
    if checkpoint:
        weights = fitted(checkpoint.state.weights, shapes, str(checkpoint.path))
        state = replace(checkpoint.state, weights=weights)
    elif start is None:
        state = first_state(shapes, config, live, State({}))
    else:
        warnings += overruled_by_start(user_config, start, shapes, config)
        given = state_of(start, shapes, str(config.start_from), warnings)
        state = first_state(shapes, config, live, given)
    state, fixed = divided(state, live)
    setup = make_setup(folder, record, pretrained, family, fixed, is_new)
    setup.warnings.extend(warnings)
    refuse_idle_experts(setup.config, shapes, state)

    if user_config.memory_budget:
        setup = _fitted_to_budget(setup, state, workers)
    elif setup.config.backend == "torch":  # MLX rounds a checkpointed block otherwise
        setup = _fitted_to_free_memory(setup, state, workers)
    return setup, state


def make_setup(
    folder: Path | None,
    record: DiffusionRecord,
    pretrained: Pretrained,
    family: Family,
    fixed: State,
    is_new: bool = False,
) -> DiffusionSetup:
    """Checks a run's model against its data. The setup's record has what the run learns of both.
    `fixed` has the adapter's layers on the text encoders that do not train."""
    from tunebook.diffusion import text_encoders

    record = _with_model(record, pretrained, family, None)
    base_family, family = text_encoders.for_run(family, record.config, fixed)
    encoders = family.encoders(record.config)
    refuse_unsuited(record, family, encoders, is_new)
    data = PictureDataset(folder, record, family, encoders)
    record, control = _with_data(record, family, data)
    if data.conditioning and control:
        texts = ["", negative_prompt(record.config), *preview_prompts(record)]
        data.conditioning.include(texts, control)
    warnings = _warnings(record, family, encoders, data)
    return DiffusionSetup(record, pretrained, base_family, family, data, fixed, warnings, control)


def _with_model(
    record: DiffusionRecord, pretrained: Pretrained, family: Family, start: Adapter | None
) -> DiffusionRecord:
    """Returns the record with which model and starting adapter it has, and their defaults."""
    from tunebook.backends.torch.device import precision_for
    from tunebook.backends.torch.lora import layers

    user_config = record.user_config
    # Two draws for each step between evaluations take about as long as those steps do at batch 1.
    draws = min(2 * (user_config.evaluate_every or FIXED_DRAWS), FIXED_DRAWS)
    # A run keeps the defaults that it began with, but the back end is each machine's own.
    defaults = {**family.defaults, "evaluation_draws": draws, **record.defaults}
    if start is not None:  # so that its config tells what it trains
        defaults |= defaults_from(start, user_config)
    config = replace(record, defaults=defaults).config
    needs_torch = (
        config.workers > 1 or config.torch_only or config.optimizer not in backends.ON_BOTH
    )
    defaults["backend"] = "torch" if needs_torch else backends.default(family.denoisers)
    precision = models.safe_precision(user_config, pretrained.registration)
    if record.may_narrow_on_cpu:
        chosen = {"precision": precision, "backend": user_config.backend or defaults["backend"]}
        precision = precision_for(revise(user_config, chosen), lambda: layers(family.skeleton()))
    if precision != user_config.precision:
        user_config = revise(user_config, {"precision": precision})
    return replace(
        record,
        user_config=user_config,
        defaults=defaults,
        family=family.name,
        family_code=record.family_code or pretrained.registration.code,
        model_revision=pretrained.revision or record.model_revision,
        model_fingerprint=pretrained.fingerprint,
        model_pipeline=pretrained.published,
        model_variants=pretrained.variants,
        start_fingerprint=record.start_fingerprint if start is None else adapter_fingerprint(start),
    )


def _with_data(
    record: DiffusionRecord, family: Family, data: PictureDataset
) -> tuple[DiffusionRecord, Control | None]:
    """Returns the record with what follows from its buckets, and the samples' control if any."""
    config, defaults, epoch_size = record.config, dict(record.defaults), record.epoch_size
    counts = {bucket: len(indices) for bucket, indices in data.buckets.items()}
    if counts and epoch_size is None:
        epoch_size = sum(counts.values())
    if counts and family.frame_step and "preview_bucket" not in defaults:
        # Samples take the shape that most clips have.
        fullest = max(counts, key=lambda bucket: (bucket[0] > 1, counts[bucket], bucket))
        defaults["preview_bucket"] = fullest
        config = revise(config, {"preview_bucket": config.preview_bucket or fullest})
    refuse_large_previews(config, family)

    control, control_name = None, record.preview_control
    if data.has_controls and data.conditioning:
        view = sample_view(config)
        pictures = preview_controls.pictures(record, data, view.size, family.multiple)
        control = preview_controls.as_control(record, pictures, data, view, family.multiple)
        control_name = one_or_tuple([picture.name for picture in pictures])
    record = replace(record, defaults=defaults, epoch_size=epoch_size, preview_control=control_name)
    return record, control


def _fitted_to_budget(setup: DiffusionSetup, state: State, workers: Workers) -> DiffusionSetup:
    """Returns the setup with the settings that its `memory_budget` chooses."""
    from tunebook.diffusion.budget import most_frugal

    adviser = setup.adviser(state)
    # Devices may differ, and workers must cut a batch alike.
    record = replace(setup.record, memory_fit=most_frugal(workers.gather(adviser.fit_budget())))
    warnings = setup.warnings + adviser.budget_warnings(record.config)
    return replace(setup, record=record, warnings=warnings)


def _fitted_to_free_memory(setup: DiffusionSetup, state: State, workers: Workers) -> DiffusionSetup:
    """Returns the setup with no more blocks checkpointed or offloaded than need be."""
    from tunebook.backends.torch.device import has_own_memory

    config, user_config = setup.config, setup.record.user_config
    is_given = (user_config.gradient_checkpointing, user_config.checkpointed_blocks) != (None, None)
    if not has_own_memory(config) and (is_given or not config.gradient_checkpointing):
        return setup  # there is nothing to gain, and an estimate takes a second or two
    plans = workers.gather(setup.adviser(state).first_plan_that_fits())
    return replace(setup, fitted=max(plans, key=lambda p: _frugality(config.model_copy(update=p))))


def _warnings(
    record: DiffusionRecord, family: Family, encoders: Encoders | None, data: PictureDataset
) -> list[str]:
    from tunebook.backends.torch.device import has_own_memory

    warnings = _backend_advice(record.config.backend) + data.framing.warnings
    warnings += [*idle_settings(record, family).values(), *rate_warnings(record)]
    if record.user_config.offloaded_blocks and not has_own_memory(record.config):
        warnings.append("offloaded_blocks saves no memory here: only a CUDA GPU has its own")
    if encoders:
        warnings += caption_warnings(record, encoders)
    if encoders and encoders.text_sees_control and record.rules.flattens_control:
        warnings.append(
            "This run began when the text encoder saw each control as a line of text, as it does "
            "in diffusers, and goes on so. A new run gives it rows and columns"
        )
    return warnings


def _backend_advice(name: str) -> list[str]:
    backends.load(name)
    if name != "mlx":
        return []
    from tunebook.backends.mlx.learner import advice

    return advice()
