"""What the instruments cost, each against a baseline in the same run."""

import json
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from racing import CORGI

import tunebook as tb
from tunebook.data import images
from tunebook.store import metrics, pictures
from tunebook.widgets.instrument import parts


def seconds(
    work: Callable[[], object], times: int = 5, before: Callable[[], object] = int
) -> float:
    def once() -> float:
        before()
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(times))


def long_run(folder: Path, steps: int) -> tuple[tb.Run, Callable[[], None]]:
    """A real run whose log is then repeated, with an evaluation every 25 steps and samples every
    500; and a function that adds 500 steps."""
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
        os.link(pictures.samples_path(folder, 25), pictures.samples_path(folder, done))

    while done < steps:
        grow()
    record = json.loads((folder / "run.json").read_text())
    record["config"]["steps"] = steps + 20_000
    (folder / "run.json").write_text(json.dumps(record))
    return tb.Run(run.folder), grow


def refreshes() -> None:
    from tunebook.widgets.dashboard import Dashboard

    explore = tb.explore
    kinds = {
        "dashboard": lambda run: Dashboard(run, stop=print, resume=print),
        **{each.__name__: each for each in (explore.loss, explore.batch, explore.ranking)},
        **{each.__name__: each for each in (explore.checkpoints, explore.runs)},
    }
    costs: dict[str, list[float]] = defaultdict(list)
    for steps in (10_000, 1_000_000):
        run, grow = long_run(Path(f"run-{steps}").resolve(), steps)
        print(f"first reading of {steps:,} steps: {seconds(run.metrics, 1):.2f} s")
        for name, make in kinds.items():
            widget = make(run)
            widget._feed.close()  # so that the timed call does all the work
            costs[name].append(seconds(widget.refresh, before=grow))
            costs[f"{name}, with nothing new"].append(seconds(widget.refresh))
            assert not widget.message.value, widget.message.value
    for name, (short, long) in costs.items():
        print(f"refresh of {name}: {short:.4f} s, then {long:.4f} s: {long / short:.2f}×")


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
    opened[0]._feed.close()
    page = next(part for part in parts(opened[0]) if getattr(part, "description", "") == "Page")
    turn = seconds(lambda: (setattr(page, "value", page.value + 100), opened[0].refresh()))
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
    for benchmark in (diffs, paging, refreshes):
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            os.environ["TUNEBOOK_CACHE"] = f"{scratch}/cache"
            benchmark()
