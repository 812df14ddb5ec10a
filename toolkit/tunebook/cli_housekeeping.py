"""The commands that list runs, and that show and prune the cache."""

import argparse
import json
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tunebook.errors import TunebookError, amount, counted, printable, show
from tunebook.runs import cache, checkpoints, record
from tunebook.runs.reader import RunReader
from tunebook.values import Bytes

Command = Callable[[str, object, str], argparse.ArgumentParser]
_DEEPEST = 4  # folders down: a sweep's runs in `runs` are three


def add_commands(command: Command, path: Callable[[str], Path]) -> None:
    listing = command("ls", _list, "list the runs in a folder, the latest first")
    listing.add_argument(
        "folder", metavar="FOLDER", type=path, nargs="?", default=Path(), help="default: here"
    )
    listing.add_argument("--json", action="store_true", help="print them as JSON")

    shown = command("cache", _cache, "show the size of the cache, or prune it")
    shown.add_argument(
        "--older-than", type=_days, metavar="DAYS", help="delete what is so long unused"
    )
    shown.add_argument("--keep", type=_size, metavar="SIZE", help="keep the last used, such as 5GB")
    shown.add_argument("--clear", action="store_true", help="delete all of it")


def _days(text: str) -> float:
    if not (days := float(text)) >= 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of days")
    return days


def _size(text: str) -> int:
    try:
        return int(TypeAdapter(Bytes).validate_python(text))
    except ValidationError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 5GB") from None


def _runs_in(folder: Path) -> Iterator[Path]:
    for parent, folders, _ in os.walk(folder, followlinks=True):
        here = Path(parent)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if record.is_run(here) or (here / checkpoints.FOLDER).is_dir():
            yield here
            folders[:] = (name for name in folders if record.is_run(here / name))
        elif len(here.relative_to(folder).parts) == _DEEPEST:
            folders.clear()


def _facts(folder: Path) -> dict[str, Any]:
    changed = datetime.fromtimestamp(folder.stat().st_mtime).isoformat(" ", "seconds")
    facts = {"folder": str(folder), "changed": changed, "bytes": cache.measure(folder).size}
    try:
        now = (run := RunReader(folder)).status
    except TunebookError as error:
        return facts | {"state": "unreadable", "message": str(error)}
    losses = list((run.held_out_loss() or run.fixed_loss()).values())
    own = {"state": now.state, "step": now.step, "steps": now.steps, "model": run.config.model}
    return facts | own | {"loss": losses[-1] if losses else None, "message": now.message}


def _list(args: argparse.Namespace) -> None:
    if not args.folder.is_dir():
        raise TunebookError(f"{args.folder}: no such folder")
    runs = sorted(map(_facts, _runs_in(args.folder)), key=lambda own: own["changed"], reverse=True)
    if args.json:
        show(json.dumps(runs, indent=2))
        return
    if not runs:
        show(f"{args.folder}: has no runs within {_DEEPEST} folders")
        return
    rows = [("run", "state", "step", "loss", "model", "size", "changed")]
    for own in runs:
        step = "/".join(str(own[key]) for key in ("step", "steps") if own.get(key) is not None)
        loss = "" if own.get("loss") is None else f"{own['loss']:.4f}"
        model, size = os.path.basename(own.get("model", "")), amount(own["bytes"])
        rows.append((own["folder"], own["state"], step, loss, model, size, own["changed"][:-3]))
    _table(rows)
    for own in (own for own in runs if own["state"] == "unreadable"):
        show(own["message"])


def _table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[" ".join(printable(cell).splitlines()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        show("  ".join(map(str.ljust, row, widths)).rstrip())


def _cache(args: argparse.Namespace) -> None:
    if args.clear or args.keep is not None or args.older_than is not None:
        gone = cache.prune(0 if args.clear else args.older_than, args.keep)
        show(f"Deleted {counted(len(gone), 'item')}, {amount(sum(each.size for each in gone))}")
    entries = cache.entries()
    show(f"{cache.folder()}: {amount(sum(each.size for each in entries))}")
    kinds = sorted({each.path.parent.name for each in entries})
    sizes = ([each.size for each in entries if each.path.parent.name == kind] for kind in kinds)
    _table(
        [(f"  {k}", f"{len(own):,}", amount(sum(own))) for k, own in zip(kinds, sizes, strict=True)]
    )
