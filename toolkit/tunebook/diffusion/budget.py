"""The memory adviser: the ways to take less memory, and which of them a run needs.

`Adviser.savings` lists them in order. What `memory_budget` chooses, the advice in a warning, the
settings that would fit, and the next one to try after running out all come from that list. The
numbers come from `memory.Footprint`.
"""

import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from tunebook.backends.torch.device import choose_device, half_precision, has_own_memory
from tunebook.backends.weights import by_block
from tunebook.data.buckets import View
from tunebook.diffusion import memory
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.family import Family, checkpointed
from tunebook.diffusion.latent import TextToImage
from tunebook.diffusion.memory import CAPTIONS, CLIPS, PICTURES, PREVIEWS, TRAINING, Need
from tunebook.diffusion.record import DiffusionRecord
from tunebook.errors import TunebookError, amount
from tunebook.training.task import State

_FRAMEWORKS = 10**9  # Python and its libraries, or a GPU's context and workspaces
_USABLE = 0.9  # an allocator keeps some of what is freed
_LOADING = "loading"  # the stage in which the denoiser's weights come to the device
# The user's settings that a budget's choice depends on.
_CIRCUMSTANCES = ("quantize", "allow_quantize", "offloaded_blocks", "workers", "shard")
_CHOICES = ("micro_batch_size", "gradient_checkpointing", "checkpointed_blocks")
_CHECKPOINTING = ("gradient_checkpointing", "checkpointed_blocks")  # one choice, in two spellings

Needs = Mapping[str, Need]  # by stage


@dataclass(frozen=True)
class Saving:
    """One setting that can take less memory."""

    key: str
    values: Sequence[Any]  # that take less than the config's does, the mildest first
    stages: Collection[str]  # whose need it lowers
    is_gradual: bool = False  # then only a budget uses the values before the last
    budget_may_choose: bool = False

    @property
    def advised(self) -> Sequence[Any]:
        return self.values[-1:] if self.is_gradual else self.values


@dataclass(frozen=True)
class Adviser:
    """Answers how a run can take less memory. It loads no weights."""

    record: DiffusionRecord
    family: Family
    views: Sequence[View]  # one input of each bucket
    adapter: State

    def savings(self, config: DiffusionConfig) -> list[Saving]:
        """Returns the ways to take less memory than `config`, those that cost the least first."""
        # A model that works on pixels is small, and always stays whole and in float32.
        is_latent = isinstance(self.family, TextToImage)
        weights = (_LOADING, TRAINING, PREVIEWS) if is_latent else ()
        gradual = partial(Saving, is_gradual=True, budget_may_choose=True)
        return [
            gradual("micro_batch_size", _smaller_slices(config), [TRAINING]),
            gradual(*self._more_checkpointing(config), [TRAINING]),
            Saving("preview_every", [0] if config.preview_every else [], [PREVIEWS]),
            Saving("precision", _lower_precisions(config), [*weights, CAPTIONS]),
            Saving(
                "quantize", _fewer_bits(config), weights, budget_may_choose=config.allow_quantize
            ),
            gradual("offloaded_blocks", self._more_offloading(config), weights),
            Saving(
                "resolution",
                _lower_resolutions(config) if is_latent else [],
                [PICTURES, CLIPS, TRAINING, PREVIEWS],
            ),
        ]

    def _more_checkpointing(self, config: DiffusionConfig) -> tuple[str, Sequence[int]]:
        if config.checkpointed_blocks is None:
            return "gradient_checkpointing", [] if config.gradient_checkpointing else [True]
        blocks = self._footprint.block_count
        return "checkpointed_blocks", range(config.checkpointed_blocks + 1, blocks + 1)

    def _more_offloading(self, config: DiffusionConfig) -> Sequence[int]:
        if config.shard or not has_own_memory(config):
            return []
        shapes = {name: tuple(w.shape) for name, w in self.family.skeleton().named_parameters()}
        return range((config.offloaded_blocks or 0) + 1, len(by_block(shapes)) + 1)

    def _user_keys(self, key: str) -> list[str]:
        """Returns the keys by which the user has set a saving, and so kept a budget from it."""
        keys = _CHECKPOINTING if key in _CHECKPOINTING else (key,)
        return [key for key in keys if getattr(self.record.user_config, key) is not None]

    @cached_property
    def _footprint(self) -> memory.Footprint:
        return memory.Footprint.of(self.family, self.record.config, self.adapter, self.views)

    def needs(self, config: DiffusionConfig) -> dict[str, Need]:
        """Returns the memory that each stage of the run takes with these settings."""
        return self._footprint.needs(config)

    def plans(self) -> list[dict[str, int]]:
        """Returns the settings that alter no bit on torch and that the user has left alone, from
        the fastest to the most frugal. They begin with what any budget has chosen."""
        config, footprint = self.record.config, self._footprint
        plans: list[dict[str, int]] = [{}]
        if not self._user_keys("checkpointed_blocks"):
            counts = range(config.checkpointed_blocks or 0, footprint.block_count + 1)
            plans = [{"checkpointed_blocks": count} for count in counts]
        # Compiled code is cut in two around an offloaded layer, and rounds otherwise.
        if (
            self._user_keys("offloaded_blocks")
            or config.compile
            or not isinstance(self.family, TextToImage)
        ):
            return plans
        for count in self._more_offloading(config):
            plan = plans[-1] | {"offloaded_blocks": count}
            if footprint.offloaded(config.model_copy(update=plan)) > _usable(
                memory.free_main_memory()
            ):
                break
            plans.append(plan)
        return plans

    def first_plan_that_fits(self) -> dict[str, int]:
        """Returns the fastest plan that fits the free memory, or else the most frugal.
        Previews that nothing would make room for do not slow the training."""
        config, plans = self.record.config, self.plans()
        available = _usable(memory.free(config))

        def fits(plan: dict[str, int], stages: Collection[str]) -> bool:
            needs = self._footprint.needs(config.model_copy(update=plan))
            return all(needs[stage].total <= available for stage in stages if stage in needs)

        stages = [TRAINING, PREVIEWS] if fits(plans[-1], [PREVIEWS]) else [TRAINING]
        return next((plan for plan in plans if fits(plan, stages)), plans[-1])

    def fit_budget(self) -> dict[str, Any]:
        """Returns the run's `memory_fit`. A choice stands for as long as the config that it was
        made for does, whatever a later release would estimate."""
        config, user_config = self.record.config_before_budget, self.record.user_config
        circumstances = {
            "memory_budget": min(config.memory_budget or 0, memory.available(config)[1]),
            **{key: getattr(user_config, key) for key in (*_CIRCUMSTANCES, *_CHOICES)},
            "backend": config.backend,
            "precision": memory.precision(config),
            "bucket": list(self._footprint.bucket),
        }
        if self.record.memory_fit.get("for") == circumstances:
            return self.record.memory_fit
        return {"for": circumstances, "chosen": self._choose(config)}

    def _choose(self, config: DiffusionConfig) -> dict[str, int]:
        """Returns the cheapest settings that fit the budget, or else those that take the least."""
        footprint = self._footprint
        if not self._user_keys("checkpointed_blocks"):  # the budget overrules the family's default
            config = config.model_copy(update={"checkpointed_blocks": 0})
        options = {
            saving.key: saving.values
            for saving in self.savings(config)
            if saving.budget_may_choose and saving.stages and not self._user_keys(saving.key)
        }
        sizes = [config.slice_size, *options.pop("micro_batch_size", ())]
        counts = [
            checkpointed(config, footprint.block_count),
            *options.pop("checkpointed_blocks", ()),
        ]
        # The bytes of a step: with the fewest checkpointed blocks first, since each is computed
        # twice, and then with the fewest slices.
        steps = {(size, n): size * footprint.working[n] for n in counts for size in sizes}

        # The other savings shrink the frozen weights, each on top of those before it.
        placements: list[dict[str, int]] = [{}]
        for key, values in options.items():
            placements += [placements[-1] | {key: value} for value in values]
        available = room(config)
        spare = [available - footprint.held(config.model_copy(update=p)) for p in placements]
        # Previews that nothing would make room for get a warning, and do not slow the training.
        previews = footprint.previews.total if footprint.previews else 0
        needed = max(min(steps.values()), previews if previews <= max(spare) else 0)
        first_fit = next((index for index, left in enumerate(spare) if needed <= left), -1)

        size, count = min(steps, key=lambda step: max(steps[step], spare[first_fit]))
        return placements[first_fit] | {"micro_batch_size": size, "checkpointed_blocks": count}

    def budget_warnings(self, config: DiffusionConfig) -> list[str]:
        """Returns a warning for each way in which the config that a budget chose does not fit."""
        warnings = self.shortfalls(config)
        offloaded, main_memory = self._footprint.offloaded(config), memory.main_memory()
        if offloaded > _usable(main_memory):
            cure = "" if config.quantize == 4 else "; quantize = 4 makes them smaller"
            warnings.append(
                f"the offloaded blocks take {amount(offloaded)} of this machine's "
                f"{amount(main_memory)}{cure}"
            )
        budget, (device, whole) = config.memory_budget or 0, memory.available(config)
        if budget > whole:
            warnings.append(f"memory_budget is {amount(budget)}, and {device} has {amount(whole)}")
        return warnings

    def shortfalls(self, config: DiffusionConfig) -> list[str]:
        """Returns a warning, with advice, for each stage that needs more than there is room for."""
        available = room(config)
        limit = f"{memory.available(config)[0]} has {amount(available)}"
        if budget := config.memory_budget:
            limit = (
                f"a memory_budget of {amount(budget)} leaves {amount(available)} after its reserve"
            )
        return [
            f"{stage} needs about {amount(need.total)}, and {limit}; try "
            + ", or ".join(self._cures(config, stage))
            for stage, need in self._footprint.needs(config).items()
            if need.total > available
        ]

    def _cures(self, config: DiffusionConfig, stage: str) -> list[str]:
        """Returns, in words, the savings that would lower a stage's need."""
        cures = []
        for saving in self.savings(config):
            if stage not in saving.stages:
                continue
            user_keys = self._user_keys(saving.key)
            if saving.key == "resolution":  # any will do, so it needs no value
                cures.append("a lower resolution")
            elif not saving.values:
                continue
            elif saving.budget_may_choose and not user_keys:
                if not config.memory_budget:  # with one, it is already as low as helps
                    cures.append("memory_budget")
            elif saving.budget_may_choose and config.memory_budget:
                cures.append(f"leaving out {' and '.join(user_keys)}")
            else:
                cures.append(_as_toml({saving.key: saving.values[-1]}))
        return list(dict.fromkeys(cures)) or ["more memory"]

    def next_to_try(self, while_loading: bool) -> str:
        """Returns the advice for a run that has run out of memory."""
        stage = _LOADING if while_loading else TRAINING
        for saving in self.savings(self.record.config):
            if stage in saving.stages and saving.values:
                action = "start a new run" if saving.key == "resolution" else "resume"
                return f"{action} with {_as_toml({saving.key: saving.advised[0]})}"
        return "use a device with more memory, a smaller model, or smaller pictures or clips"

    def what_would_fit(self, needs: Needs, estimate: Callable[[Mapping[str, Any]], Needs]) -> str:
        """Returns a sentence with the first savings that together leave the device a reserve.
        `estimate` gives what the run `needs` with some settings changed."""
        config = self.record.config
        whole = memory.available(config)[1]
        available = _usable(min(whole, config.memory_budget or whole))
        untried = [(saving, value) for saving in self.savings(config) for value in saving.advised]
        changes: dict[str, Any] = {}
        while too_large := [s for s in _on_device(needs) if needs[s].total > available]:
            # Training comes first, since what shrinks it may make room for the other stages too.
            stage = TRAINING if TRAINING in too_large else too_large[0]
            helpful = [(saving, value) for saving, value in untried if stage in saving.stages]
            if not helpful:
                if changes:
                    return f"It would not fit even with {_as_toml(changes)}"
                return "Nothing would fit"
            saving, value = helpful[0]
            untried.remove(helpful[0])
            try:
                needs = estimate(changes | {saving.key: value})
            except TunebookError:  # such as quantize, where its extra is not installed
                continue
            changes[saving.key] = value
        return f"It would fit with {_as_toml(changes)}"


def _smaller_slices(config: DiffusionConfig) -> list[int]:
    """Returns the sizes that cut a slice into two even parts, three, and so on."""
    whole = config.slice_size
    return sorted({math.ceil(whole / count) for count in range(2, whole + 1)}, reverse=True)


def _lower_precisions(config: DiffusionConfig) -> list[str]:
    half = half_precision(choose_device(config.device))
    # Where "auto" is float16, a run has float32 because float16 would not do.
    would_overflow = half == "float16" and config.precision == "float32"
    return [half] if half and memory.precision(config) == "float32" and not would_overflow else []


def _fewer_bits(config: DiffusionConfig) -> list[int]:
    return [] if config.shard else [bits for bits in (8, 4) if bits < (config.quantize or 16)]


def _lower_resolutions(config: DiffusionConfig) -> list[int]:
    if not isinstance(config.resolution, int):
        return []
    sides = (config.resolution * quarters // 4 // 64 * 64 for quarters in (3, 2))
    return [side for side in sides if side >= 256]


def most_frugal(fits: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Returns the `memory_fit` that takes the least, of those that a run's workers have made."""

    def appetite(fit: dict[str, Any]) -> tuple[int, ...]:
        chosen = fit["chosen"]
        weights = chosen.get("quantize", 16), -chosen.get("offloaded_blocks", 0)
        return *weights, chosen["micro_batch_size"], -chosen["checkpointed_blocks"]

    return min(fits, key=appetite)


def room(config: DiffusionConfig) -> int:
    """Returns the bytes that the run's models and activations may take."""
    whole, budget = memory.available(config)[1], config.memory_budget
    return _usable(min(budget, whole)) if budget else whole


def peak(needs: Needs) -> int:
    """Returns the largest need of a stage that must run on the device."""
    return max(needs[stage].total for stage in _on_device(needs))


def _on_device(needs: Needs) -> list[str]:
    """Returns the stages but that of the text encoders, which on CUDA fall back to the CPU."""
    return [stage for stage in needs if stage != CAPTIONS]


def _usable(size: int) -> int:
    """Returns what is left of so many bytes after the reserve."""
    return max(int(size * _USABLE) - _FRAMEWORKS, 0)


def _as_toml(changes: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {json.dumps(value)}" for key, value in changes.items())
