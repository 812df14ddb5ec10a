"""`tb.train`: any torch or MLX model, with the user's own data and loss."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tunebook.backends import frameworks
from tunebook.custom import past, weights
from tunebook.custom.job import CustomJob, refuse_unusable
from tunebook.custom.kind import CustomConfig
from tunebook.custom.loading import load_into, without_adapter
from tunebook.custom.request import CustomRequest
from tunebook.errors import TunebookError, tell, warn
from tunebook.launch.claim import Claim, claim
from tunebook.launch.dispatch import launch
from tunebook.run import Run
from tunebook.runs import checkpoints
from tunebook.runs.reader import RunReader
from tunebook.training.config import optimizer_warnings, revise

_NOT_SETTINGS = {
    "backend": "the model's own framework trains it",
    "shard": "a model of your own is not sharded",
}


def train(
    model: Any,
    data: Any,
    loss: Callable[[Any, Any], Any],
    *,
    out: str | os.PathLike[str],
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    targets: Any = None,
    also_train: str | Sequence[str] | None = None,
    held_out: Any = None,
    collate: Callable[[list[Any]], Any] | None = None,
    optimizer: Any = None,
    sample: Callable[[Any], Any] | None = None,
    show: Callable[[Any], Any] | None = None,
    background: bool = False,
    accept_changed_data: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Trains your own model, and returns the `Run`. Called again, it attaches to the run in `out`,
    or goes on from its last checkpoint, to the same bits as if it had never stopped. If the code
    was edited meanwhile, it refuses a run that has finished, and marks the step if it trains on.

    Example:
        def loss(model, batch):
            inputs, labels = batch
            return cross_entropy(model(inputs), labels, reduction="none")

        run = tb.train(model, data, loss, out="runs/mine", steps=200)

    Args:
        model: A `torch.nn.Module` or an `mlx.nn.Module`. It is trained in place, except with
            `background`; then `run.load_into(model)` gives it the result.
        data: Anything with a length and an index, such as a list or a dataset.
        loss: `loss(model, batch)` gives a number for each example, or those numbers and a dict of
            metrics, which become curves. For a mean over tokens, see `tb.weighted`.
        out: The run's folder.
        steps: The total of optimizer steps. The default is 1,000, and a higher one extends a run.
        batch_size: Examples in a step. The default is 8.
        learning_rate: The default is the optimizer's own, or else 0.001.
        targets: The ends of the names of layers that get LoRA, such as `["q_proj", "v_proj"]`, at
            `rank` and `alpha`, or "all-linear". A transformers model's new head trains too.
            Without `targets`, whatever is trainable is trained.
        also_train: Layers or weights that train in full beside LoRA, such as `["classifier"]`.
        held_out: A dataset that is measured and never trained on.
        collate: `collate(examples)` makes a batch. The default stacks them.
        optimizer: A name such as "muon", or a function: `optimizer(parameters)` makes one. The
            default is "adamw".
        sample: `sample(model)` gives text, a picture, a sound as `(waveform, sample_rate)`, or a
            list or a dict of those, for the dashboard.
        show: `show(example)` gives the same, for the batch viewer and the ranking.
        background: Whether to train in a process that outlives this one, and return at once.
        accept_changed_data: Whether to go on though the data is not what the run began with.
        progress: Whether to show a progress bar.
        **settings: Any of `seed`, `rank`, `alpha`, `schedule`, `restarts`, `warmup_steps`,
            `weight_decay`, `betas`, `ema_decay`, `max_grad_norm`, `checkpoint_every`,
            `keep_checkpoints`, `evaluate_every`, `preview_every`, `micro_batch_size`, `precision`,
            `device`, `deterministic`, `workers` and `ray_address`.
    """
    if isinstance(optimizer, str):
        optimizer, settings = None, settings | {"optimizer": optimizer}
    job = CustomJob(model, data, loss, held_out, collate, optimizer, sample, show)
    refuse_unusable(job)
    named = {"steps": steps, "batch_size": batch_size, "learning_rate": learning_rate}
    layers = {"targets": targets, "also_train": also_train or None}
    config = _config(model, out, {**named, **layers, **settings})
    if config.backend == "torch" and (background or config.workers > 1):
        _refuse_gradient_hooks(model)
    with frameworks.generators_kept(), without_adapter(model) as keep_off:
        request = CustomRequest(
            job, config, accept_changed_data, _idle(job, config, settings), progress
        )
        claimed = claim(request, attach=background)
        past.remember(config.out, job)
        if not background and keep_off() and claimed and not claimed.start.checkpoint:
            tell("The model's earlier LoRA layers were taken off; this run begins without them.")
        if claimed and not claimed.start.checkpoint:
            _tell_of_weights_in_full(claimed.start.record.facts.get(weights.IN_FULL, ()))
        if claimed and background:
            launch(claimed, job.make_task, background=True)
        elif claimed:
            _train_and_wait(job, claimed, progress)
    run = Run(config.out)
    if not background and (not claimed or config.workers > 1) and run.checkpoints():
        load_into(model, run, None, accept_changed_weights=True)
    for warning in weights.idle_layer_warnings(model) if claimed and not background else ():
        warn(warning)
    return run


def _refuse_gradient_hooks(model: Any) -> None:
    """torch leaves a weight's hooks out of any copy of it."""
    for name, weight in model.named_parameters():
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            raise TunebookError(
                f"{name} has a hook on its gradient, which torch does not copy to another process. "
                "Train without `background` and `workers`, or change the gradient in your "
                "optimizer, with its register_step_pre_hook"
            )


def _tell_of_weights_in_full(names: Sequence[str]) -> None:
    if layers := weights.layers_of(names):
        more = f" and {len(layers) - 4:,} more" if len(layers) > 4 else ""
        tell(f"Trained in full, beside LoRA: {', '.join(layers[:4])}{more}.")


def _train_and_wait(job: CustomJob, claimed: Claim, progress: bool) -> None:
    """After an error, the model is left as the last checkpoint has it, or as it was given, so that
    the same call can go on with it."""
    model, config = job.model, claimed.start.record.user_config
    is_new_full_run = not claimed.start.checkpoint and not config.targets
    weights_at_risk = frameworks.of(model).trainable(model) if is_new_full_run else ()
    snapshot = frameworks.ModelSnapshot(model, weights_at_risk)
    try:
        launch(claimed, job.make_task, progress=progress)
    except BaseException:
        job.end_watch()
        snapshot.restore()
        if checkpoints.listing(config.out):
            load_into(model, RunReader(config.out), None, accept_changed_weights=True)
        raise
    else:
        job.end_watch()
        if config.ema_decay and checkpoints.listing(config.out):  # the average is the result
            load_into(model, RunReader(config.out), None, accept_changed_weights=True)
    finally:
        snapshot.restore_modes()


def _config(model: Any, out: str | os.PathLike[str], settings: dict[str, Any]) -> CustomConfig:
    for key in settings.keys() & _NOT_SETTINGS.keys():
        raise TunebookError(f"{key} does not apply to tb.train: {_NOT_SETTINGS[key]}")
    if not isinstance(out, str | os.PathLike) or not os.fspath(out).strip():
        raise TunebookError(f"out should name a folder for the run, not {out!r}")
    name = str(getattr(model, "name_or_path", "") or type(model).__name__)
    known = {"model": name, "out": os.path.realpath(os.path.expanduser(out))}
    base = CustomConfig.model_validate(known | {"precision": "float32"})
    config = revise(base, settings | {"backend": frameworks.name_of(model)})
    if not config.targets and (config.rank or config.alpha):
        raise TunebookError(
            "rank and alpha are for LoRA; name its layers in `targets`, or leave them out"
        )
    if config.also_train and not config.targets:
        raise TunebookError(
            "also_train adds to the LoRA layers in `targets`. Name those, or leave it out: then "
            "whatever is trainable is trained"
        )
    if (config.backend, config.precision) == ("mlx", "float16"):
        raise TunebookError('MLX has no loss scaling for float16; set precision to "bfloat16"')
    return config


def _idle(job: CustomJob, config: CustomConfig, settings: Mapping[str, Any]) -> list[str]:
    """Returns a warning for each setting that was given, and has no effect."""
    causes = {
        "weight_decay": job.optimizer is not None and "`optimizer` sets its own",
        "betas": job.optimizer is not None and "`optimizer` sets its own",
        "restarts": config.schedule in (None, "constant") and "the schedule is constant",
        "preview_every": job.sample is None and "there is no `sample` function",
        "ray_address": config.workers == 1 and "there is one worker",
    }
    idle = [
        f"{key} has no effect: {cause}"
        for key, cause in causes.items()
        if cause and settings.get(key)
    ]
    idle += optimizer_warnings(config, config.optimizer)
    return idle + ["`sample` is never called: preview_every is 0"] * bool(
        job.sample and config.preview_every == 0
    )
