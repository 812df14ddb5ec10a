"""The `tunebook` command.

Each command is a function, below the arguments that it is called with. It imports what it uses
when it runs, so that no command waits for another's modules.
"""

import argparse
import atexit
import gc
import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, get_args

from tunebook import __version__
from tunebook.errors import TunebookError, amount, counted, printable, printed_warnings, show
from tunebook.urls import is_url

if TYPE_CHECKING:
    from tunebook.run import Run


def program() -> int:
    """Runs the command as a process of its own, whose allocator is ours to tune."""
    from tunebook.backends.memory import keep_freed

    keep_freed()
    atexit.register(gc.freeze)  # or Python takes a second to collect torch's modules as it exits
    return main()


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, by default the process's own, and returns its exit status."""
    words = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show
    with printed_warnings():
        try:
            return _call(words)
        except (TunebookError, OSError) as error:
            show(f"error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt as interrupt:
            show(str(interrupt) or "interrupted", file=sys.stderr)
            return 130


def _call(words: Sequence[str]) -> int:
    parser = _parser(words)
    parsed, unknown = parser.parse_known_args(words)
    arguments = vars(parsed)
    function = arguments.pop("function")
    if function is _lab:
        arguments["jupyter_options"] = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return int(function(**arguments) or 0)


# Declaring a command

_Argument = Callable[[argparse.ArgumentParser], object]  # adds itself to a command's parser
_Function = TypeVar("_Function", bound=Callable[..., int | None])


class _Command(NamedTuple):
    summary: str
    arguments: Sequence[_Argument]
    function: Callable[..., int | None]


_COMMANDS: dict[str, _Command] = {}


def _command(name: str, summary: str, *arguments: _Argument) -> Callable[[_Function], _Function]:
    """Makes a function a command. It gets, by name, only the flags that the user gave."""

    def register(function: _Function) -> _Function:
        _COMMANDS[name] = _Command(summary, arguments, function)
        return function

    return register


def _parser(words: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tunebook", description="Fine-tune, and see all of it.")
    parser.add_argument("--version", action="version", version=f"tunebook {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,  # a later flag could make one ambiguous, and break a script
        )
        subparser.set_defaults(function=command.function)
        if name in words:  # adding an argument may import a module
            for add_to in command.arguments:
                add_to(subparser)
    return parser


def _argument(name: str, **options: Any) -> _Argument:
    """Declares an argument, as argparse's `add_argument` takes it."""
    return lambda parser: parser.add_argument(name, **options)


def _setting(key: str, help: str | None = None, **options: Any) -> _Argument:
    """Declares the flag for a config key. Its type is the field's, unless `options` give one."""

    def add_to(parser: argparse.ArgumentParser) -> None:
        from tunebook.config import Config

        field_type = Config.model_fields[key].annotation
        while inner := get_args(field_type):  # from `Annotated[int, ...] | None` to `int`
            field_type = inner[0]
        parsing: dict[str, Any] = {}
        if field_type is bool:
            parsing["action"] = argparse.BooleanOptionalAction
        elif field_type in (int, float):
            parsing["type"] = field_type
        parser.add_argument(f"--{key.replace('_', '-')}", help=help, **parsing | options)

    return add_to


def _json_flag(help: str) -> _Argument:
    return _argument("--json", dest="as_json", action="store_true", help=help)


def _path(text: str) -> Path:
    if is_url(text):
        raise argparse.ArgumentTypeError("should be a path on this machine, and not an address")
    return Path(os.path.expanduser(text))


def _source(text: str) -> Path:
    """Returns the path of a run or an adapter, which may be given by its address."""
    from tunebook.runs.remote.replica import local_path

    return local_path(text)


_RUN = _argument("folder", metavar="RUN")
_FOLDER_OR_HERE = _argument(
    "folder", metavar="FOLDER", type=_path, nargs="?", default=Path(), help="default: here"
)
_MODEL = _setting("model", "where the model is now")
_DEVICE = _setting("device", "auto, cpu, mps, cuda or cuda:N")


# Training


@_command(
    "train",
    "start a run, or carry on with it",
    _argument("config", metavar="CONFIG", help="a TOML or JSON file, or mflux's train.json"),
)
def _train(config: str) -> None:
    from tunebook.api import fit

    _show_outcome(fit(config))


@_command(
    "precompute",
    "encode a config's data into the cache, or carry on with that",
    _argument("config", metavar="CONFIG"),
)
def _precompute(config: str) -> None:
    from tunebook.api import precompute

    cached = precompute(config)
    show(f"{cached.folder}: {cached}" if cached.counts else cached)


@_command(
    "resume",
    "go on from a run's newest checkpoint, or from one file",
    _argument("source", metavar="RUN_OR_CHECKPOINT"),
    _setting("steps", "the new total, to extend the run"),
    _setting("epochs", "the same, in epochs"),
    _setting("data", "where the pictures are now"),
    _setting("held_out", "where the held-out pictures are now"),
    _setting("masks", "where the masks are now"),
    _setting("controls", "where the controls are now; once for each folder", action="append"),
    _setting("class_data", "where the class pictures are now"),
    _setting("out", "go on in this new folder, and leave the run as it is"),
    _setting("mirror", 'a second home for the run, or "none"'),
    _MODEL,
    _setting("pipeline", "where the rest of a single-file model is now"),
    _setting("backend", "torch or mlx"),
    _setting("quantize", "bits of the frozen weights", choices=("4", "8", "none")),
    _DEVICE,
    _setting("precision", "auto, float32, bfloat16 or float16"),
    _setting("deterministic", "use repeatable CUDA kernels"),
    _setting("compile", "compile the model's blocks"),
    _setting("micro_batch_size", "examples in memory at a time"),
    _setting("memory_budget", 'such as 12GB, or "none"', type=str),
    _setting("offloaded_blocks", "blocks that stay in main memory"),
    _setting("workers", "processes that share each batch"),
    _setting("shard", "split the frozen model among them"),
    _setting("ray_address", 'of a cluster, or "none" for one on this machine'),
    _argument("--accept-changed-data", action="store_true", help="go on though files have changed"),
)
def _resume(source: str, accept_changed_data: bool = False, **changes: Any) -> None:
    from tunebook.api import resume

    for key in ("quantize", "memory_budget", "ray_address", "mirror"):
        if changes.get(key) == "none":
            changes[key] = None
    _show_outcome(resume(source, accept_changed_data=accept_changed_data, **changes))


@_command(
    "branch",
    "train a new run from any step of another, with a change",
    _RUN,
    _argument("step", metavar="STEP", type=int, help="the last step that the two share"),
    _argument("--out", required=True, help="the new run's folder"),
    _argument("--without", nargs="+", metavar="FILE", help="examples that get no weight"),
    *map(_setting, ("learning_rate", "weight_decay", "max_grad_norm", "steps", "warmup_steps")),
    *map(_setting, ("restarts", "schedule", "optimizer", "model", "backend", "device")),
    _setting("mirror", "a second home for the branch"),
)
def _branch(folder: str, step: int, out: str, **changes: Any) -> None:
    from tunebook.run import Run

    _show_outcome(Run(folder).branch(step, out, **changes))


def _show_outcome(run: "Run") -> None:
    from tunebook.runs.reader import as_run

    status, losses = run.status, list(run.fixed_loss().values())
    name = as_run(run).job.wording.fixed_loss
    change = f"; {name} {losses[0]:.4f} -> {losses[-1]:.4f}" if len(losses) > 1 else ""
    show(f"{run.folder}: {status.state} at step {status.step}{change}")


@_command(
    "import",
    "turn a kohya, ai-toolkit or mflux config into Tunebook's",
    _argument("config", metavar="THEIR_CONFIG", type=_path, help="a TOML, JSON or YAML file"),
    _argument("out", metavar="OUT.toml", type=_path),
)
def _import(config: Path, out: Path) -> None:
    from tunebook.importers.convert import convert

    show(convert(config, out))


# Housekeeping


@_command(
    "pull",
    "copy a mirror or a run on an ssh host, or bring such a copy up to date",
    _argument("url", metavar="URL", help="such as s3://bucket/run or ssh://user@host/~/runs/dog"),
    _argument("out", metavar="FOLDER", nargs="?", help="default: its own name in runs/"),
)
def _pull(url: str, out: str | None = None) -> None:
    from tunebook.run import Run

    _show_outcome(Run(url).pull(out))


@_command(
    "ls",
    "list the runs in a folder, the latest first",
    _argument("folder", metavar="FOLDER_OR_URL", nargs="?", default=".", help="default: here"),
    _json_flag("print them as JSON"),
)
def _ls(folder: str, as_json: bool = False) -> None:
    from tunebook.runs.listing import MAX_DEPTH, list_runs

    runs = list_runs(folder)
    if as_json:
        show(json.dumps(runs, indent=2))
        return
    if not runs:
        show(f"{folder}: has no runs within {MAX_DEPTH} folders")
        return
    rows = [("run", "state", "step", "loss", "model", "size", "changed")]
    for run in runs:
        step = "/".join(str(run[key]) for key in ("step", "steps") if run.get(key) is not None)
        loss = "" if run.get("loss") is None else f"{run['loss']:.4f}"
        model, size = os.path.basename(run.get("model", "")), amount(run["bytes"])
        rows.append((run["folder"], run["state"], step, loss, model, size, run["changed"][:-3]))
    _show_table(rows)
    for run in runs:
        if run["state"] == "unreadable":
            show(run["message"])


def _days(text: str) -> float:
    if not (days := float(text)) >= 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of days")
    return days


def _size(text: str) -> int:
    from pydantic import TypeAdapter, ValidationError

    from tunebook.values import Bytes

    try:
        return int(TypeAdapter(Bytes).validate_python(text))
    except ValidationError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 5GB") from None


@_command(
    "cache",
    "show the size of the cache, or prune it",
    _argument("--older-than", type=_days, metavar="DAYS", help="delete what is so long unused"),
    _argument("--keep", type=_size, metavar="SIZE", help="keep the last used, such as 5GB"),
    _argument("--clear", action="store_true", help="delete all of it"),
)
def _cache(older_than: float | None = None, keep: int | None = None, clear: bool = False) -> None:
    from tunebook.runs import cache

    if clear or keep is not None or older_than is not None:
        deleted = [entry.size for entry in cache.prune(0 if clear else older_than, keep)]
        show(f"Deleted {counted(len(deleted), 'item')}, {amount(sum(deleted))}")
    by_category: dict[str, list[int]] = {}
    for entry in cache.entries():
        by_category.setdefault(entry.path.parent.name, []).append(entry.size)
    show(f"{cache.folder()}: {amount(sum(map(sum, by_category.values())))}")
    categories = sorted(by_category.items())
    _show_table(
        [(f"  {name}", f"{len(sizes):,}", amount(sum(sizes))) for name, sizes in categories]
    )


def _show_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[" ".join(printable(cell).splitlines()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        show("  ".join(map(str.ljust, row, widths)).rstrip())


# Data folders


@_command(
    "check",
    "list every problem in a folder; exit with 1 if there is one",
    _argument("folder", metavar="FOLDER"),
    _json_flag("print items and problems as JSON"),
    _argument(
        "--look", action="store_true", help="also find what does not belong, copies and blur"
    ),
    _argument("--resolution", type=int, help="that --look compares sizes with; 512"),
    _argument("--image-model", help="for --look, in place of DINOv2"),
)
def _check(folder: str, as_json: bool = False, **options: Any) -> int:
    from tunebook.workshop import check

    report = check(folder, **options)
    show(json.dumps(report.to_dict(), indent=2) if as_json else report)
    return 1 if report.problems else 0


@_command(
    "caption",
    "have a model caption the pictures that have none",
    _argument("folder", metavar="FOLDER"),
    _argument("--trigger", help='words that begin each caption, such as "sks dog"'),
    _argument("--instruction", help="what the model is asked about each picture"),
    _argument("--model", help="a vision-language model, by hub name or folder"),
    _argument("--overwrite", action="store_true", help="replace captions that a person wrote too"),
)
def _caption(folder: str, **options: Any) -> None:
    from tunebook.workshop import caption

    for name, text in caption(folder, **options).items():
        show(f"{name}: {text}")


# Samples

_SAMPLING = (
    _RUN,
    _argument("prompts", metavar="PROMPT", nargs="*"),
    _argument("--steps", nargs="+", help='checkpoints; 0 is the base model, or "best"'),
    _argument("--seeds", nargs="+", type=int),
    _setting("resolution", "the side of a sample"),
    _setting("preview_steps", "denoising steps"),
    _setting("preview_guidance"),
    _setting(
        "preview_control",
        "what samples start from; once for each control",
        metavar="PICTURE",
        action="append",
    ),
    _setting("quantize", "bits of the frozen weights", choices=("4", "8")),
    _MODEL,
    _DEVICE,
)


@_command(
    "sample",
    "draw a grid of samples, which the run keeps",
    *_SAMPLING,
    _argument("--strengths", nargs="+", type=float, default=1.0),
    _argument("--out", metavar="GRID.png", help="also write the labelled grid there"),
)
def _sample(
    folder: str, prompts: list[str] | None = None, out: str | None = None, **options: Any
) -> None:
    from tunebook.run import Run

    run = Run(folder)
    grid = run.sample(prompts or None, **options)
    for cell in grid.cells:
        file = grid.path(cell, ".mp4" if run.config.fps else ".png")
        show(
            f"{file}: step {cell.step}, seed {cell.seed}, strength {cell.strength:g} {cell.prompt}"
        )
    if out:
        show(grid.save(out))


@_command(
    "scores",
    "score each checkpoint's samples, and recommend one",
    *_SAMPLING,
    _argument("--image-model", help="in place of DINOv2"),
    _argument("--text-model", help='in place of SigLIP, or "" for no prompt match'),
    _json_flag("print the scores as JSON"),
)
def _scores(
    folder: str, prompts: list[str] | None = None, as_json: bool = False, **options: Any
) -> None:
    from tunebook.run import Run
    from tunebook.runs.reader import as_run

    run = Run(folder)
    by_step = run.scores(prompts or None, **options)
    if as_json:
        show(json.dumps(by_step, indent=2))
        return
    for step, scores in by_step.items():
        names = (name for name in scores if not name.endswith("_spread"))
        cells = (f"{name} {scores[name]:.3f} ± {scores[name + '_spread']:.3f}" for name in names)
        show(f"step {step:>5}  " + "  ".join(cells))
    from tunebook.views.scores import recommend

    if chosen := recommend(as_run(run)):
        show(chosen.reason)


# Adapters

_ANY_ADAPTER = "a run, a checkpoint, or a peft, diffusers, kohya or mflux adapter"
_ANY_OUT = "a folder; or for any format but peft, a .safetensors file"
_SOURCE = _argument("source", metavar="RUN_OR_ADAPTER", type=_source, help=_ANY_ADAPTER)
_OUT = _argument("out", metavar="OUT", type=_path, help=_ANY_OUT)


_BASE = _argument(
    "--base",
    metavar="MODEL",
    help="for DoRA or a merged model, the base's folder, file or hub name; default: its own",
)


def _format_flag(default: str = "diffusers, or peft for LoKr", *more: str) -> _Argument:
    def add_to(parser: argparse.ArgumentParser) -> None:
        from tunebook.runs.export import FORMATS

        help = f"default: {default}; comfyui and kohya differ only for DoRA"
        parser.add_argument("--format", choices=[*FORMATS, *more], help=help)

    return add_to


def _step(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


@_command(
    "export",
    "write an adapter for another library, or a merged model",
    _SOURCE,
    _OUT,
    _format_flag("peft, or diffusers if it has text-encoder layers", "merged"),
    _BASE,
    _argument("--step", type=_step, help='of a run: a step or "best"; default: the newest'),
)
def _export(
    source: Path, out: Path, format: str | None = None, step: Any = None, base: str | None = None
) -> None:
    from tunebook.runs.adapter_files import as_adapter
    from tunebook.runs.export import MERGED, export, usual_format
    from tunebook.runs.reader import RunReader

    if format == MERGED:
        from tunebook.run import Run

        show(Run(source).export(out, format, step, base=base))
        return
    adapter = as_adapter(source if step is None else RunReader(source).adapter(step), base=base)
    show(export(adapter, out, format or usual_format(adapter)))


@_command(
    "diff",
    "compare two runs' settings and code, and two adapters' updates layer by layer",
    _argument("a", metavar="A", type=_source, help=_ANY_ADAPTER),
    _argument("b", metavar="B", type=_source, help=_ANY_ADAPTER),
    _json_flag("print the layers as JSON"),
    _BASE,
)
def _diff(a: Path, b: Path, as_json: bool = False, base: str | None = None) -> None:
    from tunebook.api import diff
    from tunebook.runs.record import is_run

    changes = _changes(a, b) if is_run(a) and is_run(b) else {}
    for line in () if as_json else (line for lines in changes.values() for line in lines):
        show(line)
    try:
        difference = diff(a, b, base=base)
    except TunebookError as error:
        if not any(changes.values()):
            raise
        cause = f"Their weights are not compared: {error}"
        show(json.dumps(changes | {"error": cause}, indent=2) if as_json else cause)
        return
    if as_json:
        show(json.dumps(difference.to_dict() | changes, indent=2))
        return
    show(f"{'norm A':>10}{'norm B':>10}{'distance':>10}{'cosine':>8}  layer")
    for row in (*difference.layers, difference.total):
        cosine = f"{row.cosine:.3f}" if row.norm_a and row.norm_b else "-"
        show(f"{row.norm_a:10.4g}{row.norm_b:10.4g}{row.distance:10.4g}{cosine:>8}  {row.name}")


def _changes(a: Path, b: Path) -> dict[str, list[str]]:
    """Returns lines that say what made two runs differ."""
    from tunebook.runs.provenance import code_diff, other_differences
    from tunebook.runs.reader import RunReader
    from tunebook.views.settings import differences

    runs = [RunReader(a), RunReader(b)]
    old, new = (run.record.provenance for run in runs)
    settings = [f"{key}: {was} -> {now}" for key, (was, now) in differences(runs).items()]
    code = list(code_diff(old.code, new.code))
    return {"settings": [*settings, *other_differences(old, new)], "code": code}


@_command(
    "merge",
    "add up adapters' updates",
    _argument("sources", metavar="RUN_OR_ADAPTER", nargs="+", type=_source, help=_ANY_ADAPTER),
    # A flag, since after a list a forgotten OUT would make the last adapter the file to write.
    _argument("--out", metavar="OUT", type=_path, help=_ANY_OUT, required=True),
    _format_flag(),
    _argument("--weights", nargs="+", type=float, metavar="W", help="default: 1 for each"),
    _argument("--rank", type=int, help="cut each layer to this rank; default: the exact sum"),
    _BASE,
)
def _merge(
    sources: list[Path],
    out: Path,
    format: str | None = None,
    weights: list[float] | None = None,
    rank: int | None = None,
    base: str | None = None,
) -> None:
    from tunebook.api import merge
    from tunebook.runs.export import export

    show(export(merge(sources, weights, rank=rank, base=base), out, format))


@_command(
    "resize",
    "lower an adapter's rank by SVD, and print the error",
    _SOURCE,
    _OUT,
    _format_flag(),
    _argument("--rank", type=int, required=True, help="the most that a layer may have"),
    _BASE,
)
def _resize(
    source: Path, out: Path, rank: int, format: str | None = None, base: str | None = None
) -> None:
    from tunebook.api import diff, resize
    from tunebook.runs.adapter_files import as_adapter
    from tunebook.runs.export import export

    original = as_adapter(source, whole=False, base=base)
    resized, error = resize(original, rank)
    show(export(resized, out, format))
    layers = diff(original, resized).layers
    errors = {layer.name: layer.distance / (layer.norm_a or 1) for layer in layers}
    worst = max(errors, key=errors.__getitem__)
    detail = f"; {errors[worst]:.1%} at worst, in {worst}" if error else ""
    show(f"The error is {error:.1%} of the update's norm{detail}")


def _block_factor(text: str) -> tuple[str, float]:
    name, _, factor = text.rpartition("=")
    try:
        return name, float(factor if name else "")
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not BLOCK=FACTOR") from None


def _blocks_flag(name: str, **options: Any) -> _Argument:
    """Declares a flag that adds to one list of blocks, in which the last factor for each wins."""
    return _argument(name, dest="blocks", action="append", default=[], **options)


@_command(
    "scale",
    "scale an adapter, or scale or mute some of its blocks",
    _SOURCE,
    _OUT,
    _format_flag(),
    _argument("--by", type=float, default=1, help="a factor for every layer"),
    _blocks_flag(
        "--block",
        type=_block_factor,
        metavar="BLOCK=FACTOR",
        help="as in transformer_blocks.0-5=0.5",
    ),
    _blocks_flag(
        "--mute", type=lambda name: (name, 0), metavar="BLOCK", help="the same as BLOCK=0"
    ),
    _BASE,
)
def _scale(
    source: Path,
    out: Path,
    by: float,
    blocks: list[tuple[str, float]],
    format: str | None = None,
    base: str | None = None,
) -> None:
    from tunebook.api import scale
    from tunebook.runs.export import export

    show(export(scale(source, by, dict(blocks), base=base), out, format))


# Looking at runs


@_command(
    "report",
    "write a run as one HTML page that needs nothing else",
    _RUN,
    _argument("out", metavar="OUT.html"),
    _argument("--code", action="store_true", help="include the source that trained it"),
)
def _report(folder: str, out: str, code: bool = False) -> None:
    from tunebook.run import Run

    show(Run(folder).report(out, code=code))


@_command(
    "tensorboard",
    "copy a run's curves and samples for TensorBoard, for as long as it trains",
    _RUN,
    _argument("logdir", metavar="LOGDIR", type=_path),
)
def _tensorboard(folder: str, logdir: Path) -> None:
    from tunebook.runs.reader import as_run
    from tunebook.runs.tensorboard import TensorboardLog

    log = TensorboardLog(as_run(folder), logdir)
    show(log.folder)
    log.follow()


@_command(
    "lab",
    "copy the notebooks and samples, then open JupyterLab, which gets any --option=value",
    _FOLDER_OR_HERE,
)
def _lab(folder: Path, jupyter_options: list[str]) -> None:
    from tunebook.lab import open_lab

    open_lab(folder, jupyter_options)
