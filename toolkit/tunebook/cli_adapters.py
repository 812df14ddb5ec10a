"""The commands that compare and edit adapters."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tunebook import api
from tunebook.adapters.adapter import Adapter
from tunebook.api import diff
from tunebook.errors import show
from tunebook.runs.adapter_files import as_adapter
from tunebook.runs.export import FORMATS, export
from tunebook.runs.reader import RunReader

Command = Callable[[str, object, str], argparse.ArgumentParser]
_ANY = "a run, a checkpoint, or a peft, diffusers, kohya or mflux adapter"


def add_commands(command: Command, path: Callable[[str], Path]) -> None:
    def writer(
        name: str, function: object, summary: str, many: bool = False
    ) -> argparse.ArgumentParser:
        added = command(name, function, summary)
        count = "+" if many else 1
        added.add_argument("sources", metavar="RUN_OR_ADAPTER", nargs=count, type=path, help=_ANY)
        about = "a folder; or for any format but peft, a .safetensors file"
        if many:  # after a list, a forgotten OUT would make the last adapter the file to write
            added.add_argument("--out", metavar="OUT", type=path, help=about, required=True)
        else:
            added.add_argument("out", metavar="OUT", type=path, help=about)
        usual = "peft" if name == "export" else None
        about = f"default: {usual or 'diffusers'}; comfyui is another name for kohya"
        added.add_argument("--format", choices=FORMATS, default=usual, help=about)
        return added

    one = writer("export", _export, "write an adapter for another library")
    one.add_argument("--step", type=_step, help='of a run: a step or "best"; default: the newest')

    compare = command("diff", _diff, "compare two adapters' updates, layer by layer")
    for name in "ab":
        compare.add_argument(name, metavar=name.upper(), type=path, help=_ANY)
    compare.add_argument("--json", action="store_true", help="print the layers as JSON")

    merge = writer("merge", _merge, "add up adapters' updates", many=True)
    merge.add_argument("--weights", nargs="+", type=float, metavar="W", help="default: 1 for each")

    resize = writer("resize", _resize, "lower an adapter's rank by SVD, and print the error")
    resize.add_argument("--rank", type=int, required=True, help="the most that a layer may have")

    scale = writer("scale", _scale, "scale an adapter, or scale or mute some of its blocks")
    scale.add_argument("--by", type=float, default=1, help="a factor for every layer")
    each = partial(scale.add_argument, dest="blocks", action="append", default=[])
    each("--block", type=_block, metavar="BLOCK=FACTOR", help="as in transformer_blocks.0-5=0.5")
    each("--mute", type=lambda name: (name, 0), metavar="BLOCK", help="the same as BLOCK=0")


def _step(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _block(text: str) -> tuple[str, float]:
    name, _, factor = text.rpartition("=")
    try:
        return name, float(factor if name else "")
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not BLOCK=FACTOR") from None


def _write(adapter: Adapter, args: argparse.Namespace) -> None:
    show(export(adapter, args.out, args.format))


def _export(args: argparse.Namespace) -> None:
    (source,) = args.sources
    _write(as_adapter(source if args.step is None else RunReader(source).adapter(args.step)), args)


def _merge(args: argparse.Namespace) -> None:
    _write(api.merge(args.sources, args.weights), args)


def _resize(args: argparse.Namespace) -> None:
    whole = as_adapter(args.sources[0])
    small, error = api.resize(whole, args.rank)
    _write(small, args)
    shares = {each.name: each.distance / (each.norm_a or 1) for each in diff(whole, small).layers}
    worst = max(shares, key=shares.__getitem__)
    detail = f"; {shares[worst]:.1%} at worst, in {worst}" if error else ""
    show(f"The error is {error:.1%} of the update's norm{detail}")


def _scale(args: argparse.Namespace) -> None:
    _write(api.scale(args.sources[0], args.by, dict(args.blocks)), args)


def _diff(args: argparse.Namespace) -> None:
    difference = diff(args.a, args.b)
    if args.json:
        show(json.dumps(difference.to_dict(), indent=2))
        return
    show(f"{'norm A':>10}{'norm B':>10}{'distance':>10}{'cosine':>8}  layer")
    for each in (*difference.layers, difference.total):
        cosine = f"{each.cosine:.3f}" if each.norm_a and each.norm_b else "-"
        show(f"{each.norm_a:10.4g}{each.norm_b:10.4g}{each.distance:10.4g}{cosine:>8}  {each.name}")
