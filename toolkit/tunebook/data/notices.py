"""Messages about settings that take no effect, or not the one that their user may expect."""

from tunebook.config import Config, is_single_file
from tunebook.data.record import FolderRecord
from tunebook.training.config import optimizer_warnings


def idle_settings(record: FolderRecord, is_guided: bool = False) -> list[str]:
    """Returns a warning for each setting that another one, or the model, leaves without effect.
    `is_guided` is whether the model draws with guidance."""
    asked, config = record.user_config, record.config
    has_prior = asked.class_prompt or config.class_data
    causes = {
        "guidance": not (is_guided and record.family == "flux")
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
        "held_out_share": asked.held_out and "held_out names the files that are held out",
        "gradient_checkpointing": asked.checkpointed_blocks is not None
        and "checkpointed_blocks takes its place",
        "epochs": record.steps_for(asked) != config.steps and "steps takes its place",
        "evaluation_draws": not (config.evaluate_every or config.keep_checkpoints)
        and asked.evaluation_draws != record.defaults.get("evaluation_draws")
        and "evaluate_every is 0",
        "restarts": config.schedule == "constant" and "the schedule is constant",
        **dict.fromkeys(
            ("keep_tags", "tag_variants"),
            not (asked.shuffle_tags or asked.tag_dropout) and "no tags are shuffled or dropped",
        ),
        "allow_quantize": (not asked.memory_budget and "there is no memory_budget")
        or (asked.quantize and "quantize takes its place"),
        **dict.fromkeys(
            ("pipeline", "v_prediction"),
            not is_single_file(asked.model) and "the model is not a single file",
        ),
        **dict.fromkeys(("shard", "ray_address"), asked.workers == 1 and "there is one worker"),
    }
    found = [
        f"{key} = {value!r} has no effect: {cause}"
        for key, cause in causes.items()
        if cause and (value := getattr(asked, key)) != Config.model_fields[key].default
    ]
    found += optimizer_warnings(asked, config.optimizer)
    if (rate := asked.learning_rate) and asked.optimizer != "prodigy" and 0.5 <= rate <= 2:
        found.append(
            f"learning_rate = {rate:g} is taken as the optimizer's own rate, where "
            f'{record.defaults["learning_rate"]:g} is usual. A rate near 1 is for "prodigy"'
        )
    return found


def untrained_prompt(record: FolderRecord) -> list[str]:
    """Returns a note if samples are drawn with a `prompt` that is in no caption."""
    asked = record.user_config
    if not asked.prompt or asked.trigger or record.trigger == asked.prompt:
        return []
    return [
        f'prompt "{asked.prompt:.100}" is not trained, since every file has a caption without it. '
        "`trigger` puts words into each caption"
    ]
