"""Messages about settings that take no effect, or not the one that their user may expect."""

from collections.abc import Mapping

from tunebook.adapters.adapter import Adapter
from tunebook.core.config import DEFINING, PATHS, Config, with_defaults
from tunebook.core.lora import A
from tunebook.core.protocols import Family, State
from tunebook.store.record import Record


def idle_settings(record: Record, family: Family | None = None) -> list[str]:
    """Returns a warning for each setting that another one, or the model, leaves without effect."""
    asked, config = record.asked, record.config
    is_guided = family is not None and family.defaults.get("preview_guidance", 0) > 1
    has_prior = asked.class_prompt or config.class_data
    causes = {
        "guidance": not (is_guided and family and family.name == "flux")
        and "only FLUX.1 dev is told a guidance while it trains",
        "preview_guidance": not is_guided
        and (asked.preview_guidance or 0) > 1
        and "this model draws without guidance",
        "preview_prompts": asked.preview_every == 0 and "preview_every is 0",
        "class_images": (
            config.class_data and f"the class pictures are those in {config.class_data}"
        )
        or (not asked.class_prompt and "there is no class_prompt to draw"),
        "prior_weight": not has_prior and "there is neither class_prompt nor class_data",
        "held_out_share": asked.held_out and "held_out names the songs that are held out",
        "gradient_checkpointing": asked.checkpointed_blocks is not None
        and "checkpointed_blocks takes its place",
        **dict.fromkeys(("shard", "ray_address"), asked.workers == 1 and "there is one worker"),
    }
    found = [
        f"{key} = {value!r} has no effect: {cause}"
        for key, cause in causes.items()
        if cause and (value := getattr(asked, key)) != Config.model_fields[key].default
    ]
    if 0.5 <= (asked.learning_rate or 0) <= 2:
        usual = record.defaults["learning_rate"]
        found.append(
            f"learning_rate = {asked.learning_rate:g} is taken as AdamW's own rate, where "
            f"{usual:g} is usual. A rate near 1 is for Prodigy, which Tunebook does not have"
        )
    return found


def readings(config: Config) -> list[str]:
    """Returns, for a plan, how settings were read that other trainers read another way."""
    if not isinstance(config.resolution, tuple) or len(set(config.resolution)) == 1:
        return []
    width, height = config.resolution
    return [
        f"resolution = [{width}, {height}] is one size, {width} wide and {height} high, and not "
        "two resolutions. For buckets of every shape, give one number"
    ]


def untrained_prompt(record: Record) -> list[str]:
    """Returns a note if samples are drawn with a `prompt` that is in no caption."""
    asked = record.asked
    if not asked.prompt or asked.trigger or record.trigger == asked.prompt or record.is_midi:
        return []
    return [
        f'prompt "{asked.prompt:.100}" is not trained, since every file has a caption without it. '
        "`trigger` puts words into each caption"
    ]


def beside_start(asked: Config, start: Adapter, targeted: State) -> list[str]:
    """Returns a warning for a `rank` or an `alpha` that layers of the starting adapter do not get,
    though they are among the `targeted` ones, or none is."""
    layers = [layer for layer in start.alphas if layer in targeted.alphas or not asked.targets]
    own: dict[str, set[float]] = {
        "rank": {start.rank(layer) for layer in layers},
        "alpha": {start.alphas[layer] for layer in layers},
    }
    cures = {"rank": "tb.resize lowers an adapter's rank", "alpha": "tb.scale changes its strength"}
    tables = [target for target in asked.targets or () if not isinstance(target, str)]
    given: dict[str, set[float]] = {
        "rank": {len(targeted.weights[layer + A]) for layer in layers if asked.targets},
        "alpha": {targeted.alphas[layer] for layer in layers if asked.targets},
    }
    scope = "applies only to the layers that targets adds" if asked.targets else "has no effect"
    return [
        f"{key} = {value:g} {scope}: the layers of {asked.start_from} keep their own {key} of "
        f"{', '.join(f'{each:g}' for each in sorted(values)[:5])}; {cures[key]}"
        for key, values in own.items()
        for value in dict.fromkeys(getattr(each, key) for each in (asked, *tables))
        if value and values - {value} and (value in given[key] or not asked.targets)
    ]


def unmade_changes(record: Record, config: Config, paths: Mapping[str, object]) -> list[str]:
    """Returns the settings in which a config differs from a run that it cannot change now. A
    path counts only if it differs from the one in `paths`."""
    now, wanted = record.config, with_defaults(config, record.defaults | record.chosen)
    keys = [key for key in Config.model_fields if key not in (*DEFINING, *PATHS, "out")]
    changed = [
        key
        for key in keys
        if getattr(config, key) != getattr(record.asked, key)
        and getattr(wanted, key) != getattr(now, key)
        and (key != "steps" or config.steps)
    ]
    changed += [key for key, path in paths.items() if getattr(config, key) != path]
    return [f"{key} = {getattr(wanted, key)}" for key in changed]
