"""The commands that draw and score samples."""

import argparse
import json
from collections.abc import Callable
from typing import Any

from tunebook.errors import show
from tunebook.run import Run
from tunebook.runs.reader import as_run

_SETTINGS = (
    *("resolution", "preview_steps", "preview_guidance", "preview_control"),
    *("quantize", "model", "device"),
)


def add_commands(command: Callable[[str, object, str], argparse.ArgumentParser]) -> None:
    sample = command("sample", _sample, "draw a grid of samples, which the run keeps")
    scores = command("scores", _scores, "score each checkpoint's samples, and recommend one")
    for each in (sample, scores):
        each.add_argument("run", metavar="RUN")
        each.add_argument("prompts", metavar="PROMPT", nargs="*")
        each.add_argument("--steps", nargs="+", help='checkpoints; 0 is the base model, or "best"')
        each.add_argument("--seeds", nargs="+", type=int)
        each.add_argument("--resolution", type=int, help="the side of a sample")
        each.add_argument("--preview-steps", type=int, help="denoising steps")
        each.add_argument("--preview-guidance", type=float)
        each.add_argument("--preview-control", metavar="PICTURE", help="what samples start from")
        each.add_argument("--quantize", choices=("4", "8"), help="bits of the frozen weights")
        each.add_argument("--model", help="where the model is now")
        each.add_argument("--device", help="auto, cpu, mps, cuda or cuda:N")
    sample.add_argument("--strengths", nargs="+", type=float, default=1.0)
    sample.add_argument("--out", metavar="GRID.png", help="also write the labelled grid there")
    scores.add_argument("--image-model", help="in place of DINOv2")
    scores.add_argument("--text-model", help='in place of SigLIP, or "" for no prompt match')
    scores.add_argument("--json", action="store_true", help="print the scores as JSON")


def _given(args: argparse.Namespace, *own: str) -> dict[str, Any]:
    keys = ("steps", "seeds", *_SETTINGS, *own)
    return {key: value for key in keys if (value := getattr(args, key)) is not None}


def _sample(args: argparse.Namespace) -> None:
    run = Run(args.run)
    grid = run.sample(args.prompts or None, **_given(args, "strengths"))
    for cell in grid.cells:
        file = grid.path(cell, ".mp4" if run.config.fps else ".png")
        show(
            f"{file}: step {cell.step}, seed {cell.seed}, strength {cell.strength:g} {cell.prompt}"
        )
    if args.out:
        show(grid.save(args.out))


def _scores(args: argparse.Namespace) -> None:
    run = Run(args.run)
    scores = run.scores(args.prompts or None, **_given(args, "image_model", "text_model"))
    if args.json:
        show(json.dumps(scores, indent=2))
        return
    for step, own in scores.items():
        names = (name for name in own if not name.endswith("_spread"))
        said = (f"{name} {own[name]:.3f} ± {own[name + '_spread']:.3f}" for name in names)
        show(f"step {step:>5}  " + "  ".join(said))
    from tunebook.views.scores import recommend

    if chosen := recommend(as_run(run)):
        show(chosen.reason)
