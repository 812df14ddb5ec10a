"""The commands that check and caption a data folder."""

import argparse
import json
from collections.abc import Callable

from tunebook import workshop
from tunebook.errors import show


def add_commands(command: Callable[[str, object, str], argparse.ArgumentParser]) -> None:
    check = command("check", _check, "list every problem in a folder; exit with 1 if there is one")
    check.add_argument("folder", metavar="FOLDER")
    check.add_argument("--json", action="store_true", help="print items and problems as JSON")
    check.add_argument(
        "--look", action="store_true", help="also find what does not belong, copies and blur"
    )
    check.add_argument("--resolution", type=int, help="that --look compares sizes with; 512")
    check.add_argument("--image-model", help="for --look, in place of DINOv2")

    caption = command("caption", _caption, "have a model caption the pictures that have none")
    caption.add_argument("folder", metavar="FOLDER")
    caption.add_argument("--trigger", help='words that begin each caption, such as "sks dog"')
    caption.add_argument("--instruction", help="what the model is asked about each picture")
    caption.add_argument("--model", help="a vision-language model, by hub name or folder")
    caption.add_argument(
        "--overwrite", action="store_true", help="replace captions that a person wrote too"
    )


def _check(args: argparse.Namespace) -> int:
    options = {key: getattr(args, key) for key in ("look", "resolution", "image_model")}
    report = workshop.check(args.folder, **options)
    show(json.dumps(report.to_dict(), indent=2) if args.json else report)
    return 1 if report.problems else 0


def _caption(args: argparse.Namespace) -> None:
    options = {key: getattr(args, key) for key in ("trigger", "instruction", "model", "overwrite")}
    for name, text in workshop.caption(args.folder, **options).items():
        show(f"{name}: {text}")
