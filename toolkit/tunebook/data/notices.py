"""Warnings of settings that take no effect, or not the one that their user may expect."""

from collections.abc import Mapping

from tunebook.data.record import FolderRecord
from tunebook.training.config import optimizer_warnings


def idle_settings(record: FolderRecord, job_causes: Mapping[str, object]) -> dict[str, str]:
    """Returns a warning, by its key, for each setting that another one leaves without effect.

    `job_causes` says the same of the job's own settings: why each has no effect, or else a false
    value.
    """
    given, config = record.user_config, record.config
    has_own_draws = given.evaluation_draws != record.defaults.get("evaluation_draws")
    is_evaluated = config.evaluate_every or config.keep_checkpoints
    causes = {
        **job_causes,
        "preview_prompts": given.preview_every == 0 and "preview_every is 0",
        "held_out_share": given.held_out and "held_out names the files that are held out",
        "evaluation_draws": has_own_draws and not is_evaluated and "evaluate_every is 0",
        "restarts": config.schedule == "constant" and "the schedule is constant",
        **dict.fromkeys(("shard", "ray_address"), given.workers == 1 and "there is one worker"),
    }
    return {
        key: f"{key} = {value!r} has no effect: {cause}"
        for key, cause in causes.items()
        if cause and (value := getattr(given, key)) != type(given).model_fields[key].default
    }


def rate_warnings(record: FolderRecord) -> list[str]:
    """Returns a warning for each of the user's settings that does not suit the optimizer."""
    given = record.user_config
    found = optimizer_warnings(given, record.config.optimizer)
    if (rate := given.learning_rate) and given.optimizer != "prodigy" and 0.5 <= rate <= 2:
        found.append(
            f"learning_rate = {rate:g} is taken as the optimizer's own rate, where "
            f'{record.defaults["learning_rate"]:g} is usual. A rate near 1 is for "prodigy"'
        )
    return found
