"""Small real inputs, and ways to compare runs."""

import itertools
import json
import os
import socket
import subprocess
import sys
import time
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

import nbformat
import numpy as np
import pytest
from matplotlib.text import Text
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell
from PIL import Image

from tunebook.adapters.adapter import Adapter
from tunebook.views.style import png

ROOT = Path(__file__).parents[1]
FIXTURES = Path(__file__).parent / "fixtures"
PRETRAINED = "google/ddpm-cifar10-32"
FAMILIES = ("sd15", "sdxl", "flux-dev", "flux-schnell", "flux2-klein", "z-image", "qwen-image")
FRAMEWORKS = ("torch", "diffusers", "peft", "transformers", "mlx", "tensorflow", "keras", "ray")
VIDEO_FAMILIES = ("ltx-video", "wan")
# On a CPU, MLX compiles its kernels into a folder that two processes cannot fill at once.
ON_MLX = [pytest.mark.slow, pytest.mark.xdist_group("mlx")]
TUNEBOOK = [sys.executable, "-m", "tunebook"]


def save_pipeline(folder, seed=0, prediction_type="epsilon", **unet):
    """A random-weight DDPM pipeline, saved by diffusers. Its dropout must never fire."""
    import torch
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    torch.manual_seed(seed)
    shape = {
        "sample_size": 16,
        "block_out_channels": (8, 16),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        "dropout": 0.1,
    }
    scheduler = DDPMScheduler(prediction_type=prediction_type)
    DDPMPipeline(UNet2DModel(**shape | unet), scheduler).save_pretrained(folder)
    return folder


def save_photo(path, seed, size=(40, 30)):
    path.parent.mkdir(parents=True, exist_ok=True)
    blobs = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(blobs).resize(size, Image.Resampling.BICUBIC).save(path)
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def update(adapter, layer):
    """A layer's dense update."""
    a, b = (adapter.weights[f"{layer}.lora_{end}.weight"] for end in "AB")
    return adapter.alphas[layer] / len(a) * b.reshape(len(b), -1) @ a.reshape(len(a), -1)


def distance(ours, theirs):
    """Between two sets of arrays, as a share of the second's size."""
    assert ours.keys() == theirs.keys()
    error = sum(np.square(ours[key] - theirs[key], dtype=float).sum() for key in ours)
    return np.sqrt(error / sum(np.square(each, dtype=float).sum() for each in theirs.values()))


def save_config(config, path):
    path.write_text(config.model_dump_json())
    return path


def members(checkpoint):
    """The bytes of the adapter, the optimizer state and any buffers."""
    with zipfile.ZipFile(checkpoint) as archive:
        names = [name for name in archive.namelist() if name.endswith(".safetensors")]
        assert len(names) in (2, 3)
        return {name: archive.read(name) for name in names}


def curve(folder):
    """Every line of the log, less the clock."""
    folder = getattr(folder, "folder", folder)  # a remote run's path is its address
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if k not in ("time", "seconds")} for line in lines]


def assert_same_bits(run, straight):
    last = max(straight.checkpoints())
    assert run.status.state == "finished"
    assert members(run.checkpoints()[last]) == members(straight.checkpoints()[last])
    assert curve(run) == curve(straight)
    assert run.sample_steps() == straight.sample_steps()
    for step in straight.sample_steps():
        assert np.array_equal(run.samples(step), straight.samples(step))
    assert all(weight.any() for weight in run.adapter().weights.values()), "nothing was trained"


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def until(condition, seconds=120, poll=0.02):
    """Wait for a true value, and return it. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(poll)
    return value


@contextmanager
def at_most_calls(limit):
    """Fails if the block calls more functions than this. Unlike a time, that holds anywhere."""
    calls = 0

    def count(_frame, event, _argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        yield
    finally:
        sys.setprofile(None)
    assert calls <= limit


def logged_steps(folder):
    log = Path(folder, "metrics.jsonl")
    return log.read_bytes().count(b'"grad_norm"') if log.exists() else 0


def python(code, *arguments, **options):
    """What a fresh interpreter prints."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def shortened(source, shorter):
    """Returns a notebook's text. `shorter` has pieces of its code that set the length of a run,
    and what to put in their place."""
    text = source.read_text()
    for piece, other in shorter.items():
        old, new = (json.dumps(each)[1:-1] for each in (piece, other))
        assert old in text, piece
        text = text.replace(old, new)
    return text


def nbval(source, folder, times=1, shorter=None, check="pass"):
    """Runs a notebook from top to bottom, so many times in one kernel, `shortened` by `shorter`.
    `check` is run as a last cell, to look at the notebook's variables. Then each cell that is said
    to work after a restart is run alone, in a new kernel."""
    notebook = json.loads(shortened(source, shorter or {}))
    cells = enumerate([*notebook["cells"] * times, new_code_cell(check)])
    notebook["cells"] = [cell | {"id": str(number)} for number, cell in cells]
    (copy := Path(folder, f"checked_{source.name}")).write_text(json.dumps(notebook))
    options = ["--nbval-lax", "--nbval-current-env", "--nbval-cell-timeout=1200"]
    subprocess.run([sys.executable, "-m", "pytest", *options, copy], check=True, cwd=folder)
    for code in promised_after_a_restart(notebook["cells"][: len(notebook["cells"]) // times]):
        alone = nbformat.v4.new_notebook(cells=[new_code_cell(code)])
        NotebookClient(alone, kernel_name="python3").execute(cwd=str(folder))  # raises if it fails
        shown = [output.get("data", {}) for output in alone.cells[0].outputs]
        assert any("application/vnd.jupyter.widget-view+json" in data for data in shown), code


def promised_after_a_restart(cells):
    """The code of each cell that comes after a text which speaks of a restart."""
    return [
        "".join(cell["source"])
        for text, cell in itertools.pairwise(cells)
        if text["cell_type"] == "markdown" and "restart" in "".join(text["source"])
    ]


def serving(tunebook, folder):
    """The address of `tunebook lab` on folder/lab."""
    return serving_command([*tunebook, "lab", folder / "lab"], folder)


@contextmanager
def serving_command(command, folder):
    """The address of a Jupyter server on loopback, with settings of its own."""
    private = {f"JUPYTER_{kind}_DIR": str(folder / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*command, "--no-browser", "--ip=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(command, env=os.environ | private, cwd=folder) as server:
        try:

            def announced():
                assert server.poll() is None, "JupyterLab exited"
                with suppress(ValueError, OSError):
                    (file,) = folder.glob(f"RUNTIME/*server-{server.pid}.json")
                    facts = json.loads(file.read_text())
                    socket.create_connection(("127.0.0.1", facts["port"])).close()
                    return facts

            facts = until(announced)
            yield f"{facts['url']}?token={facts['token']}"
        finally:
            server.terminate()


def step_line(step, **changes):
    """A line of the log, for a batch of two."""
    numbers = {"loss": 0.5, "grad_norm": 1.0, "learning_rate": 0.1, "seconds": 2.0, "time": step}
    lists = {"example": [0, 1], "timestep": [10, 900], "example_loss": [0.9, 0.1]}
    return {"step": step, **numbers, **lists} | changes


def random_adapter(seed, layers, **facts):
    """`layers` gives each name's (outputs, inputs, rank, alpha), and a kernel if it has one."""
    chance, weights = np.random.default_rng(seed), {}
    for name, (rows, columns, rank, _, *kernel) in layers.items():
        shapes = {"A": (rank, columns, *kernel), "B": (rows, rank, *[1] * len(kernel))}
        for end, shape in shapes.items():
            weights[f"{name}.lora_{end}.weight"] = chance.standard_normal(shape, np.float32)
    return Adapter(weights, {name: float(own[3]) for name, own in layers.items()}, "", **facts)


def words(figure):
    """All that a figure says, once drawn."""
    png(figure)
    return "\n".join(text.get_text() for text in figure.findobj(Text) if text.get_text())


def save_photos(folder, seeds, size=(64, 64)):
    for seed in seeds:
        save_photo(folder / f"{seed:03}.png", seed, size)
    return folder
