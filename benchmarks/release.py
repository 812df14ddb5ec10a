"""The same programs under this checkout and under the last release, as whole commands. Needs Linux,
and a clone with its history."""

import compileall
import json
import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

from props import pictures
from racing import CORGI, DDPM, ROOT, afresh, interleaved, main, row, spread, timed

import tunebook as tb

RELEASE, ROUNDS = "481ec74", 3
# Not getrusage, whose peak starts at that of the parent.
PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
_OWN_MODEL = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 1))
loss = lambda model, batch: (model(batch)[:, 0] - batch.sum(1)).square()
tb.train(model, torch.randn(4096, 64), loss, out="run", steps=2000, progress=False)
"""


def _race(programs):
    Path("release").mkdir()
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE, "toolkit"])
    subprocess.run(["tar", "-x", "-C", "release"], input=archive, check=True)
    trees = {"release": Path("release/toolkit").absolute(), "now": ROOT / "toolkit"}
    for tree in trees.values():
        compileall.compile_dir(tree, quiet=1)
    row("program", "seconds", "÷ the release's", "peak memory ÷ the release's")
    for name, code in programs.items():
        turns = {side: partial(_run, tree, code) for side, tree in trees.items()}
        found = interleaved(turns, ROUNDS)
        times, peaks = (found["now"] / found["release"]).T
        row(name, spread(found["now"][:, 0], ".1f"), spread(times), spread(peaks))


def _run(tree, code):
    """Returns the seconds and the peak memory, with an empty cache."""
    for folder in ("run", os.environ["TUNEBOOK_CACHE"]):
        shutil.rmtree(folder, ignore_errors=True)
    os.environ["PYTHONPATH"] = str(tree)
    start = f"import tunebook as tb; assert tb.__file__.startswith({str(tree)!r})"
    seconds, printed = timed("-c", "\n".join([start, code, PEAK]))
    return seconds, int(printed.split()[-1])


def _fit(**values):
    keys = json.loads(json.dumps(values | {"out": "run"}, default=str))
    return f"tb.fit(tb.Config(**{keys!r}), progress=False)"


def training():
    flux = {"model": afresh(tb.sample_model, "flux-dev"), "data": CORGI, "prompt": "a dog"}
    video = {"model": afresh(tb.sample_model, "ltx-video"), "data": tb.sample_data("bunny")}
    songs = {"model": "google-t5/t5-small", "data": tb.sample_data("freedoom")}
    _race(
        {
            "DDPM": _fit(
                model=DDPM,
                data=CORGI,
                steps=15,
                preview_steps=5,
                optimizer="adamw",
                precision="float32",
            ),
            "FLUX.1, torch": _fit(**flux, steps=200),
            "FLUX.1, MLX": _fit(**flux, steps=50, backend="mlx"),
            "LTX-Video": _fit(**video, steps=60, resolution=224, frames=[33], preview_steps=4),
            "MIDI": _fit(**songs, steps=60),
            "Your own model": _OWN_MODEL,
        }
    )


def looking():
    folder = str(pictures(3000, (640, 480)))
    stored = str(shutil.copytree(ROOT / "tests/fixtures/format_7", "stored") / Path("run"))
    _race(
        {
            "Importing": "tb.Config, tb.Run",
            "Checking 3,000 pictures": f"tb.check({folder!r})",
            "Their first page": f"tb.views.plot_dataset({folder!r}).savefig('page.png')",
            "Opening a run": f"tb.Run({stored!r}).metrics()",
            "Its report": f"tb.Run({stored!r}).report('report.html')",
        }
    )


if __name__ == "__main__":
    main(looking, training)
