"""`tb.train`: checking a call, and training the user's model in place."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tunebook import urls
from tunebook.backends import frameworks
from tunebook.custom import ancestry, past, prepared, pretrained, weights
from tunebook.custom.describe import BATCH_SIZE, with_ancestor
from tunebook.custom.job import JOB
from tunebook.custom.loading import load_into, read_first, without_adapter
from tunebook.custom.record import CustomConfig, CustomRecord
from tunebook.custom.task import UserCode, completed_by_data, refuse_unusable
from tunebook.errors import TunebookError, tell, warn
from tunebook.launch.claim import claim
from tunebook.launch.finding import find_or_begin, usual_folder
from tunebook.launch.train import launch
from tunebook.runs import checkpoints
from tunebook.runs.job import OpenRun
from tunebook.runs.reader import RunReader
from tunebook.training.config import optimizer_warnings, revise

_NOT_SETTINGS = {
    "backend": "the model's own framework trains it",
    "shard": "a model of your own is not sharded",
}


def train_user_model(
    code: UserCode,
    out: str | os.PathLike[str] | None,
    settings: Mapping[str, Any],
    *,
    background: bool,
    accept_changed_data: bool,
) -> Path:
    """Trains the run in `out`, or goes on with it, and returns its folder. Without `out`, that is
    the one which the same call made before, or else a new one."""
    refuse_unusable(code)
    code = completed_by_data(code, has_previews=settings.get("preview_every") != 0)
    if accept_changed_data and out is None:
        raise TunebookError("accept_changed_data needs `out`, the run that is to take the new data")
    model, config = code.model, _config(code, out, dict(settings))
    code = replace(code, warnings=tuple(_idle(code, config, settings)))
    if config.backend == "torch" and (background or config.workers > 1):
        _refuse_gradient_hooks(model)
    with frameworks.generators_kept(), without_adapter(model) as keep_off:
        if out is None:
            complete = partial(with_ancestor, model)
            folder, run = find_or_begin(JOB, config, code, attach=background, complete=complete)
        else:
            options = {"attach": background, "accept_changed_data": accept_changed_data}
            folder, run = config.out, claim(JOB, config, code, None, **options)
        past.remember(folder, code)
        if not run:
            _bring_up_to_date(folder, code)
        if not background and keep_off() and run and not run.checkpoint:
            tell("The model's earlier LoRA layers were taken off; this run begins without them.")
        if run and background:
            launch(JOB, run, background=True)
        elif run:
            ancestry.recent.append(folder)
            _train_and_wait(run)
    if background:
        return folder
    if (not run or config.workers > 1) and checkpoints.listing(folder):
        load_into(model, RunReader(folder), None, accept_changed_weights=True)
    for warning in weights.idle_layer_warnings(model) if run else ():
        warn(warning)
    return folder


def _bring_up_to_date(folder: Path, code: UserCode) -> None:
    """A call that trains nothing may still have edited what an export holds, such as a generation
    config."""
    record = RunReader(folder).record
    assert isinstance(record, CustomRecord)
    try:
        pretrained.keep(folder, record, code.model, code.tokenizer, code.data)
        warnings = prepared.moved(folder, record.data_version, code.data, code.held_out)
    except TunebookError as error:
        warnings = [f"A merged export will not have this call's config and tokenizer: {error}"]
    for warning in warnings:
        warn(warning)


def _refuse_gradient_hooks(model: Any) -> None:
    """torch leaves a weight's hooks out of any copy of it."""
    for name, weight in model.named_parameters():
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            raise TunebookError(
                f"{name} has a hook on its gradient, which torch does not copy to another process. "
                "Train without `background` and `workers`, or change the gradient in your "
                "optimizer, with its register_step_pre_hook"
            )


def _train_and_wait(run: OpenRun[CustomRecord, UserCode]) -> None:
    """After an error, the model is left as the last checkpoint has it, or as it was given, so that
    the same call can go on with it."""
    code, config = run.inputs, run.record.config
    model = code.model
    # The run writes this before it begins, so the weights need no copy in memory.
    first, snapshot = config.out / checkpoints.FIRST_WEIGHTS, frameworks.ModelSnapshot(model)
    try:
        launch(JOB, run, progress=code.progress)
    except BaseException:
        has_begun = bool(code.watches)
        code.end_watch()
        snapshot.restore()
        if checkpoints.listing(config.out):
            load_into(model, RunReader(config.out), None, accept_changed_weights=True)
        elif has_begun and not config.targets:
            frameworks.of(model).load(model, first_weights := read_first(first))
            if not first_weights:
                warn(f"{first} is gone, so the model is left partly trained; make it again")
        raise
    else:
        code.end_watch()
        if config.ema_decay and checkpoints.listing(config.out):  # the average is the result
            load_into(model, RunReader(config.out), None, accept_changed_weights=True)
    finally:
        snapshot.restore_modes()


def _config(
    code: UserCode, out: str | os.PathLike[str] | None, settings: dict[str, Any]
) -> CustomConfig:
    model = code.model
    name = pretrained.name_of(model, code.tokenizer) or type(model).__name__
    out = usual_folder(name) if out is None else out
    for key in settings.keys() & _NOT_SETTINGS.keys():
        raise TunebookError(f"{key} does not apply to tb.train: {_NOT_SETTINGS[key]}")
    if not isinstance(out, str | os.PathLike) or not os.fspath(out).strip():
        raise TunebookError(f"out should name a folder for the run, not {out!r}")
    known = {"model": name, "out": urls.out_folder(out)}
    base = CustomConfig.model_validate(known | {"precision": "float32"})
    config = revise(base, settings | {"backend": frameworks.name_of(model)})
    if config.epochs and config.steps:
        raise TunebookError("steps and epochs both say how long to train; give one")
    if config.epochs:
        steps = config.epochs * len(code.data) / (config.batch_size or BATCH_SIZE)
        config = revise(config, {"steps": math.ceil(round(steps, 6))})
    if not config.targets and (config.rank or config.alpha):
        raise TunebookError(
            "rank and alpha are for LoRA; name its layers in `targets`, or leave them out"
        )
    for key in ("adapter", "lora_dropout", "lokr_factor", "lokr_full_rank"):
        if getattr(config, key) and not config.targets:
            raise TunebookError(f"{key} needs `targets`, which names the layers to adapt")
    if config.optimizer_args and code.optimizer is not None:
        raise TunebookError("optimizer_args is for a named optimizer; give them in your function")
    if config.backend == "mlx" and config.torch_only:
        raise TunebookError(f"{config.torch_only[0]} needs a torch model, and this one is MLX's")
    if config.also_train and not config.targets:
        raise TunebookError(
            "also_train adds to the LoRA layers in `targets`. Name those, or leave it out: then "
            "whatever is trainable is trained"
        )
    if (config.backend, config.precision) == ("mlx", "float16"):
        raise TunebookError('MLX has no loss scaling for float16; set precision to "bfloat16"')
    return config


def _idle(code: UserCode, config: CustomConfig, settings: Mapping[str, Any]) -> list[str]:
    """Returns a warning for each setting that was given, and has no effect."""
    causes = {
        "weight_decay": code.optimizer is not None and "`optimizer` sets its own",
        "betas": code.optimizer is not None and "`optimizer` sets its own",
        "restarts": config.schedule in (None, "constant") and "the schedule is constant",
        "preview_every": code.sample is None and "there is no `sample` function",
        "ray_address": config.workers == 1 and "there is one worker",
    }
    idle = [
        f"{key} has no effect: {cause}"
        for key, cause in causes.items()
        if cause and settings.get(key)
    ]
    idle += optimizer_warnings(config, config.optimizer)
    if code.sample and config.preview_every == 0:
        idle.append("`sample` is never called: preview_every is 0")
    if code.evaluate and config.evaluate_every == 0 and not config.keep_checkpoints:
        idle.append("`evaluate` is never called: evaluate_every is 0")
    return idle
