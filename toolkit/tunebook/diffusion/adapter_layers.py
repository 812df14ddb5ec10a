"""Which layers a diffusion run's adapter has: those of its config, of `start_from`, or of a
checkpoint, and which of them train."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from tunebook.adapters.adapter import Adapter
from tunebook.adapters.names import TEXT_ENCODER
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.family import Family
from tunebook.errors import TunebookError
from tunebook.training import kinds
from tunebook.training.lora import fitted, initial_state
from tunebook.training.task import Shapes, State
from tunebook.values import MAX_RANK

_CLIP_TARGETS = ("q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2")  # as in kohya's scripts


def shapes_of(family: Family, with_text: bool) -> Shapes:
    """Returns the denoiser's layers, and if asked, those of the text encoders."""
    from tunebook.backends.torch.lora import layers
    from tunebook.diffusion import text_encoders

    return {**layers(family.skeleton()), **(text_encoders.layers(family) if with_text else {})}


def has_text_layers(layers: Iterable[str]) -> bool:
    return any(layer.startswith(TEXT_ENCODER) for layer in layers)


def live_parts(family: Family, config: DiffusionConfig) -> tuple[str, ...]:
    """Returns the text encoders that train."""
    return family.clip_parts if config.text_encoder_learning_rate else ()


def targeted(shapes: Shapes, config: DiffusionConfig) -> State:
    """Returns the denoiser's layers that the config asks for, before step 1."""
    return initial_state({k: v for k, v in shapes.items() if not has_text_layers([k])}, config)


def first_state(
    shapes: Shapes, config: DiffusionConfig, live: Collection[str], given: State
) -> State:
    """Returns the adapter before step 1. The layers that were `given` to start from keep their own
    rank and alpha, and a `live` encoder that has some of them gets no others."""
    state = targeted(shapes, config)
    bare = [part for part in live if not within(given, [part]).alphas]
    if of_clip := {k: v for k, v in shapes.items() if k.partition(".")[0] in bare}:
        for_clip = config.model_copy(update={"targets": _CLIP_TARGETS})
        state = joined(state, initial_state(of_clip, for_clip))
    state = joined(state, given)
    if not divided(state, live)[0].alphas:
        raise TunebookError(
            f"{config.start_from}: has only text-encoder layers. Give `targets` for the denoiser, "
            "or train CLIP's with text_encoder_learning_rate"
        )
    return state


def state_of(adapter: Adapter, shapes: Shapes, name: str, warnings: list[str]) -> State:
    """Returns the layers of an adapter from anywhere, as a model with these layers takes them."""
    unknown = {k for k in adapter.alphas if k.startswith(TEXT_ENCODER) and k not in shapes}
    if len(unknown) == len(adapter.alphas):
        raise TunebookError(f"{name}: this model has no layer {min(unknown)}; is it for another?")
    if unknown:
        warnings.append(
            f"{name}: {len(unknown)} of its text-encoder layers, such as {min(unknown)}, are not "
            "in this model, and are neither used nor kept"
        )
    if adapter.biases:
        count = len(adapter.biases)
        warnings.append(f"{name}: its changes to {count} biases are neither used nor kept")
    alphas = {layer: alpha for layer, alpha in adapter.alphas.items() if layer not in unknown}
    weights = fitted(kinds.of_layers(adapter.weights, alphas), shapes, name)
    return State(weights, alphas=alphas, kind=adapter.kind)


def joined(state: State, other: State) -> State:
    """Returns the layers of both. Where both have one, it is the other's."""
    kept = _only(state, lambda layer: layer not in other.alphas)
    return replace(state, weights=kept.weights | other.weights, alphas=state.alphas | other.alphas)


def within(state: State, parts: Collection[str]) -> State:
    """Returns the layers that are in these parts of the pipeline."""
    return _only(state, lambda layer: layer.partition(".")[0] in parts)


def divided(state: State, live: Collection[str]) -> tuple[State, State]:
    """Returns the layers that are in the model, and those of the text encoders that are not."""

    def is_fixed(layer: str) -> bool:
        return layer.startswith(TEXT_ENCODER) and layer.partition(".")[0] not in live

    fixed = _only(state, is_fixed)
    return _only(state, lambda layer: not is_fixed(layer)), replace(fixed, optimizer={})


def _only(state: State, is_wanted: Callable[[str], bool]) -> State:
    def wanted(values: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in values.items() if is_wanted(kinds.split_name(k)[0])}

    alphas = {layer: alpha for layer, alpha in state.alphas.items() if is_wanted(layer)}
    return replace(
        state,
        weights=wanted(state.weights),
        alphas=alphas,
        buffers=wanted(state.buffers),
        unaveraged=wanted(state.unaveraged),
    )


def defaults_from(start: Adapter, config: DiffusionConfig) -> dict[str, Any]:
    """Returns the config values that tell what a run trains if it begins with this adapter."""
    kind = start.kind or ""
    if config.adapter not in (None, kind):
        raise TunebookError(
            f"{config.start_from}: is a {kinds.TITLES[kind]} adapter, and goes on as one. Leave "
            f'out adapter = "{config.adapter}", or `start_from`'
        )
    defaults: dict[str, Any] = {} if kind == kinds.LORA else {"adapter": kind}
    defaults |= {"clip_skip": start.clip_skip} if start.clip_skip else {}
    sizes = Counter((start.rank(layer), alpha) for layer, alpha in start.alphas.items())
    (rank, alpha), _ = sizes.most_common(1)[0]
    if not config.targets and rank <= MAX_RANK and alpha > 0:
        defaults |= {"rank": rank, "alpha": alpha}
    return defaults


def overruled_by_start(
    config: DiffusionConfig, start: Adapter, shapes: Shapes, filled: DiffusionConfig
) -> list[str]:
    """Returns a warning for each `rank` or `alpha` of the user's `config` that the starting
    adapter's layers override. With `targets`, only the layers that those match count."""
    wanted = targeted(shapes, filled)
    layers = [layer for layer in start.alphas if layer in wanted.alphas or not config.targets]
    in_start: dict[str, set[float]] = {
        "rank": {start.rank(layer) for layer in layers},
        "alpha": {start.alphas[layer] for layer in layers},
    }
    asked = Adapter(wanted.weights, wanted.alphas, "")
    in_targets: dict[str, set[float]] = {
        "rank": {asked.rank(layer) for layer in layers if config.targets},
        "alpha": {asked.alphas[layer] for layer in layers if config.targets},
    }
    cures = {"rank": "tb.resize lowers an adapter's rank", "alpha": "tb.scale changes its strength"}
    tables = [target for target in config.targets or () if not isinstance(target, str)]
    scope = "applies only to the layers that targets adds" if config.targets else "has no effect"
    return [
        f"{key} = {value:g} {scope}: the layers of {config.start_from} keep their own {key} of "
        f"{', '.join(f'{kept:g}' for kept in sorted(values)[:5])}; {cures[key]}"
        for key, values in in_start.items()
        for value in dict.fromkeys(getattr(table, key) for table in (config, *tables))
        if value and values - {value} and (value in in_targets[key] or not config.targets)
    ]
