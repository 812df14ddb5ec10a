"""The `tunebook` command."""

import argparse
import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tunebook import (
    __version__,
    api,
    cli_adapters,
    cli_data,
    cli_housekeeping,
    cli_import,
    cli_samples,
    lab,
)
from tunebook.backends.memory import keep_freed
from tunebook.errors import TunebookError, printed_warnings, show
from tunebook.run import Run
from tunebook.runs.reader import as_run
from tunebook.runs.tensorboard import TensorboardLog

_RESUME_CHANGES = (
    "steps",
    "data",
    "held_out",
    "masks",
    "controls",
    "epochs",
    "pipeline",
    "offloaded_blocks",
    "class_data",
    "out",
    "model",
    "backend",
    "device",
    "precision",
    "deterministic",
    "micro_batch_size",
    "memory_budget",
    "quantize",
    "ray_address",
    "workers",
    "shard",
)
_BRANCH_CHANGES = {
    **dict.fromkeys(("learning_rate", "weight_decay", "max_grad_norm"), float),
    **dict.fromkeys(("steps", "warmup_steps", "restarts"), int),
    **dict.fromkeys(("schedule", "optimizer", "model", "backend", "device"), str),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    if rest and args.command is not _lab:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.jupyter_options = rest
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show
    with printed_warnings():
        try:
            return int(args.command(args) or 0)
        except (TunebookError, OSError) as error:
            show(f"error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt as interrupt:
            show(str(interrupt) or "interrupted", file=sys.stderr)
            return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tunebook", description="Fine-tune, and see all of it.")
    parser.add_argument("--version", action="version", version=f"tunebook {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: object, summary: str) -> argparse.ArgumentParser:
        # No abbreviations: a later flag could make one ambiguous, and break a script.
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(command=function)
        return added

    train = command("train", _train, "start a run, or carry on with it")
    train.add_argument(
        "config", metavar="CONFIG", help="a TOML or JSON file, or mflux's train.json"
    )

    summary = "encode a config's data into the cache, or carry on with that"
    command("precompute", _precompute, summary).add_argument("config", metavar="CONFIG")

    resume = command("resume", _resume, "go on from a run's newest checkpoint, or from one file")
    resume.add_argument("source", metavar="RUN_OR_CHECKPOINT")
    resume.add_argument("--steps", type=int, help="the new total, to extend the run")
    resume.add_argument("--epochs", type=float, help="the same, in epochs")
    resume.add_argument("--data", help="where the pictures are now")
    resume.add_argument("--held-out", help="where the held-out pictures are now")
    resume.add_argument("--masks", help="where the masks are now")
    resume.add_argument("--controls", help="where the controls are now")
    resume.add_argument("--class-data", help="where the class pictures are now")
    resume.add_argument("--out", help="go on in this new folder, and leave the run as it is")
    resume.add_argument("--model", help="where the model is now")
    resume.add_argument("--pipeline", help="where the rest of a single-file model is now")
    resume.add_argument("--backend", help="torch or mlx")
    resume.add_argument("--quantize", choices=("4", "8", "none"), help="bits of the frozen weights")
    resume.add_argument("--device", help="auto, cpu, mps, cuda or cuda:N")
    resume.add_argument("--precision", help="auto, float32, bfloat16 or float16")
    resume.add_argument(
        "--deterministic", action=argparse.BooleanOptionalAction, help="use repeatable CUDA kernels"
    )
    resume.add_argument("--micro-batch-size", type=int, help="examples in memory at a time")
    resume.add_argument("--memory-budget", help='such as 12GB, or "none"')
    resume.add_argument("--offloaded-blocks", type=int, help="blocks that stay in main memory")
    resume.add_argument("--workers", type=int, help="processes that share each batch")
    resume.add_argument(
        "--shard", action=argparse.BooleanOptionalAction, help="split the frozen model among them"
    )
    resume.add_argument("--ray-address", help='of a cluster, or "none" for one on this machine')
    resume.add_argument(
        "--accept-changed-data", action="store_true", help="go on though files have changed"
    )

    branch = command("branch", _branch, "train a new run from any step of another, with a change")
    branch.add_argument("run", metavar="RUN")
    branch.add_argument("step", metavar="STEP", type=int, help="the last step that the two share")
    branch.add_argument("--out", required=True, help="the new run's folder")
    branch.add_argument("--without", nargs="+", metavar="FILE", help="examples that get no weight")
    for key, kind in _BRANCH_CHANGES.items():
        branch.add_argument(f"--{key.replace('_', '-')}", type=kind)

    cli_import.add_commands(command)
    cli_housekeeping.add_commands(command, _path)
    cli_data.add_commands(command)
    cli_samples.add_commands(command)
    cli_adapters.add_commands(command, _path)

    report = command(
        "report", _write_report, "write a run as one HTML page that needs nothing else"
    )
    report.add_argument("run", metavar="RUN")
    report.add_argument("out", metavar="OUT.html")

    summary = "mirror a run's curves and samples for TensorBoard, for as long as it trains"
    mirror = command("tensorboard", _mirror, summary)
    mirror.add_argument("run", metavar="RUN")
    mirror.add_argument("logdir", metavar="LOGDIR", type=_path)

    summary = "copy the notebooks and samples, then open JupyterLab, which gets any --option=value"
    command("lab", _lab, summary).add_argument(
        "folder", metavar="FOLDER", type=_path, nargs="?", default=Path(), help="default: here"
    )
    return parser


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _train(args: argparse.Namespace) -> None:
    _report(api.fit(args.config))


def _precompute(args: argparse.Namespace) -> None:
    cached = api.precompute(args.config)
    show(f"{cached.folder}: {cached}" if cached.counts else cached)


def _resume(args: argparse.Namespace) -> None:
    changes = {key: value for key in _RESUME_CHANGES if (value := getattr(args, key)) is not None}
    for key in ("quantize", "memory_budget", "ray_address"):
        if changes.get(key) == "none":
            changes[key] = None
    _report(api.resume(args.source, accept_changed_data=args.accept_changed_data, **changes))


def _branch(args: argparse.Namespace) -> None:
    keys = *_BRANCH_CHANGES, "without"
    changes = {key: value for key in keys if (value := getattr(args, key)) is not None}
    _report(Run(args.run).branch(args.step, args.out, **changes))


def _report(run: Run) -> None:
    status, losses = run.status, list(run.fixed_loss().values())
    name = as_run(run).job.wording.fixed_loss
    change = f"; {name} {losses[0]:.4f} -> {losses[-1]:.4f}" if len(losses) > 1 else ""
    show(f"{run.folder}: {status.state} at step {status.step}{change}")


def _write_report(args: argparse.Namespace) -> None:
    show(Run(args.run).report(args.out))


def _mirror(args: argparse.Namespace) -> None:
    mirror = TensorboardLog(as_run(args.run), args.logdir)
    show(mirror.folder)
    mirror.follow()


def _lab(args: argparse.Namespace) -> None:
    lab.open_lab(args.folder, args.jupyter_options)


def program() -> int:
    """Runs the command as a process of its own, whose allocator is ours to tune."""
    keep_freed()
    atexit.register(gc.freeze)  # or Python takes a second to collect torch's modules as it exits
    return main()
