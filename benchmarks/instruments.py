"""What the instruments cost, each against a baseline in the same run."""

import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from matplotlib.figure import Figure
from PIL import Image
from racing import CORGI

import tunebook as tb
from tunebook.data import images
from tunebook.runs import metrics, samples
from tunebook.views.style import png

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.browser import Lab, chromium
from tests.helpers import TUNEBOOK, serving

# Changes a control, and returns the seconds until the kernel's answer has been painted.
ANSWER = """(control, value) => new Promise((resolve) => {
    const began = performance.now(), root = control.closest(".tunebook");
    const done = () => requestAnimationFrame(() => resolve((performance.now() - began) / 1000));
    const watcher = new MutationObserver(() => (watcher.disconnect(), done()));
    for (const part of root.querySelectorAll(".tb-part")) {
        watcher.observe(part, { subtree: true, childList: true, attributes: true });
    }
    control.value = value;
    control.dispatchEvent(new Event("input", { bubbles: true }));
    control.dispatchEvent(new Event("change", { bubbles: true }));
})"""


def seconds(
    work: Callable[[], object], times: int = 5, before: Callable[[], object] = int
) -> float:
    def once() -> float:
        before()
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(times))


def long_run(folder: Path, steps: int) -> tb.Run:
    """A real run whose log is then repeated, with an evaluation every 25 steps and samples every
    500."""
    keys = {"resolution": 32, "batch_size": 4, "steps": 25, "evaluate_every": 25, "prompt": "a dog"}
    config = tb.Config(
        model=tb.sample_model("sd15"), data=CORGI, out=folder, preview_steps=2, **keys
    )
    run = tb.fit(config, progress=False)
    lines = list(map(json.loads, (folder / metrics.NAME).read_text().splitlines()[1:]))
    chance, done = np.random.default_rng(0), 25

    def grow() -> None:
        nonlocal done
        with (folder / metrics.NAME).open("a") as file:
            for line, jitter in zip(lines, chance.lognormal(0, 0.3, len(lines)), strict=True):
                noisy = {key: line[key] * jitter for key in line.keys() & {"loss", "grad_norm"}}
                file.write(json.dumps(line | noisy | {"step": done + line["step"]}) + "\n")
        done += 25
        if done % 500:
            return grow()
        os.link(samples.path_of(folder, 25, ".png"), samples.path_of(folder, done, ".png"))

    while done < steps:
        grow()
    record = json.loads((folder / "run.json").read_text())
    record["config"]["steps"] = steps
    (folder / "run.json").write_text(json.dumps(record))
    return tb.Run(run.folder)


def controls() -> None:
    """The baseline draws the same view as a matplotlib figure, and sends it nowhere."""
    views, root = tb.views, Path.cwd()
    windows = ["5 steps", "20 steps", "100 steps", "1,000 steps", "10,000 steps"]
    for steps in (10_000, 1_000_000):
        run = long_run(root / f"lab/run-{steps}", steps)
        print(f"first reading of {steps:,} steps: {seconds(run.metrics, 1):.2f} s")
        far = [steps * share // 10 for share in range(1, 6)]
        cases = [
            ("run", "Samples up to step", far, lambda run, at: views.plot_samples(run, at)),
            ("run", "Batch of step", far, views.plot_batch),
            ("loss", "Smoothing", windows, lambda run, _: views.plot_training(run, smoothing=20)),
            ("ranking", "From step", far, lambda run, at: views.plot_ranking(run, first_step=at)),
            (
                "checkpoints",
                "From step",
                far,
                lambda r, at: views.plot_checkpoints(r, first_step=at),
            ),
            (
                "runs",
                "Along",
                ["minutes", "step"] * 2 + ["minutes"],
                lambda r, x: views.plot_runs(r, x=x),
            ),
        ]
        codes = [f"tb.explore.{name}(run)" for name, *_ in cases[2:]]
        start = f"import tunebook as tb\nrun = tb.Run('{run.folder.name}')\nrun"
        with chromium() as page, serving(TUNEBOOK, root) as address:
            lab = Lab(page, address, root)
            board, *others = lab.open(f"{steps}.ipynb", start, *codes)
            page.set_viewport_size({"width": 900, "height": 6000})
            lab.run_all()
            others[-1].locator(".tunebook").wait_for()
            for cell, (name, label, values, draw) in zip(
                [board, board, *others], cases, strict=True
            ):
                ours, figures = [], []
                for value in values:
                    page.wait_for_timeout(3000)  # for the saved picture, which is drawn meanwhile
                    figures.append(seconds(partial(draw_png, draw, run, value), 1))
                    ours.append(cell.get_by_label(label, exact=True).evaluate(ANSWER, value))
                new, old = statistics.median(ours), statistics.median(figures)
                print(f"{name}, {label}: {new:.3f} s; the figure {old:.2f} s, {old / new:.1f}×")
        shutil.rmtree(root / "CONFIG")  # or JupyterLab opens this notebook again


def draw_png(draw: Callable[..., Figure], *arguments: object) -> None:
    png(draw(*arguments))


def paging() -> None:
    (folder := Path("photos")).mkdir()
    chance = np.random.default_rng(0)
    for number in range(10_000):
        blobs = Image.fromarray(chance.integers(0, 256, (6, 8, 3), np.uint8))
        blobs.resize((640, 480)).save(folder / f"{number:05}.jpg")
        (folder / f"{number:05}.txt").write_text(f"picture {number}")
    whole = seconds(lambda: tb.check(folder), 1)
    read, read_bytes = [], images.read_bytes
    images.read_bytes = lambda path: (read.append(path), read_bytes(path))[1]
    opened = []
    first = seconds(lambda: opened.append(tb.explore.dataset(folder)), 1)
    pages = iter(range(100, 600, 100))
    turn = seconds(lambda: (opened[0].set_value("Page", next(pages)), opened[0].refresh()))
    opened[0].close()
    print(f"tb.check of 10,000 pictures: {whole:.1f} s; six pages read {len(read)} of them")
    for name, cost in {"first page": first, "another page": turn}.items():
        print(f"{name}: {cost:.2f} s, {cost / whole:.2f}×")
    survey = seconds(lambda: tb.views.plot_dataset(folder, show="near-duplicates"), 1)
    print(f"near-duplicates among all: {survey:.1f} s, {survey / whole:.2f}×")


def flux_layers() -> dict[str, tuple[int, int]]:
    """Outputs and inputs of every linear layer in FLUX.1's 57 blocks."""
    w = 3072
    attention = dict.fromkeys(["attn.to_q", "attn.to_k", "attn.to_v"], (w, w))
    double = attention | {f"attn.add_{x}_proj": (w, w) for x in "qkv"}
    double |= {"attn.to_out.0": (w, w), "attn.to_add_out": (w, w)}
    for end in ("", "_context"):
        double |= {f"ff{end}.net.0.proj": (4 * w, w), f"ff{end}.net.2": (w, 4 * w)}
        double[f"norm1{end}.linear"] = 6 * w, w
    single = attention | {"proj_mlp": (4 * w, w), "proj_out": (w, 5 * w), "norm.linear": (3 * w, w)}
    stacks = ("transformer_blocks", 19, double), ("single_transformer_blocks", 38, single)
    return {
        f"{s}.{n}.{k}": shape
        for s, count, own in stacks
        for n in range(count)
        for k, shape in own.items()
    }


def diffs() -> None:
    for dtype in (torch.bfloat16, torch.float32):
        files = [Path(f"{name}.safetensors") for name in "ab"]
        for file in files:
            tensors = {}
            for layer, (rows, columns) in flux_layers().items():
                for end, shape in {"A": (16, columns), "B": (rows, 16)}.items():
                    tensors[f"transformer.{layer}.lora_{end}.weight"] = torch.randn(shape).to(dtype)
            safetensors.torch.save_file(tensors, file)
        bare = seconds(lambda files=files: [safetensors.torch.load(f.read_bytes()) for f in files])
        read = seconds(lambda files=files: list(map(tb.load_adapter, files)))
        pair = list(map(tb.load_adapter, files))
        work = seconds(lambda pair=pair: tb.diff(*pair))
        print(
            f"{dtype}, {files[0].stat().st_size / 1e6:.0f} MB each: diff {work:.2f} s; "
            f"load_adapter {read:.2f} s, {work / read:.2f}×; safetensors alone {bare:.2f} s, "
            f"{work / bare:.2f}×; both of ours, {(read + work) / bare:.2f}×"
        )


if __name__ == "__main__":
    every = {each.__name__: each for each in (controls, paging, diffs)}
    for benchmark in map(every.__getitem__, sys.argv[1:] or every):
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            os.environ["TUNEBOOK_CACHE"] = f"{scratch}/cache"
            benchmark()
