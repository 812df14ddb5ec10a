import re
import subprocess
import sys

import nbformat
import numpy as np
import pytest
from PIL import Image

import tunebook as tb
from tests.helpers import ROOT, nbval
from tunebook.store.songs import baseline

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
QUICKSTART = ROOT / "notebooks/01_quickstart.ipynb"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_a_committed_notebook_shows_its_pictures_without_being_run(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert sum("image/png" in str(cell.outputs) for cell in cells) > len(cells) / 2
    assert "vnd.jupyter.widget" not in path.read_text()
    assert not re.search(r"(?<![\w/+])/(home|Users|root|tmp|work)/", path.read_text())


def distances(samples, photos):
    """From each sample to the nearest photo: root mean square, in levels out of 255."""
    gaps = samples[:, None].astype(float) - photos[None]
    return np.sqrt(np.square(gaps).mean(axis=(2, 3, 4))).min(axis=1)


@pytest.mark.slow
def test_the_dreambooth_notebook_trains_and_exports_twice_in_a_row(tmp_path):
    for _ in range(2):
        nbval(ROOT / "notebooks/02_dreambooth.ipynb", tmp_path)
    run = tb.Run(tmp_path / "runs/corgi-stand-in-flux-dev")
    assert run.fixed_loss()[500] < 0.9 * run.fixed_loss()[0]
    assert len(list(tmp_path.glob("adapters/**/*.safetensors"))) == 2


@pytest.mark.slow
def test_the_inspection_notebook_finds_both_planted_faults(tmp_path):
    nbval(ROOT / "notebooks/03_inspect_adapters.ipynb", tmp_path)
    assert tb.Run(tmp_path / "runs/puppy").ranking()[0].flags[0] == "far harder than the rest"
    assert "looks like extra/6.jpg" in (tmp_path / "puppy.html").read_text()
    small = tb.load_adapter(tmp_path / "adapters/puppy-rank-8.safetensors")
    assert {small.rank(layer) for layer in small.alphas} == {8}


@pytest.mark.slow
def test_the_comparison_notebook_sweeps_and_trains_nothing_the_second_time(tmp_path):
    logs = []
    for _ in range(2):
        nbval(ROOT / "notebooks/04_compare_runs.ipynb", tmp_path)
        logs.append([path.read_bytes() for path in sorted(tmp_path.glob("runs/*/*/metrics.jsonl"))])
    assert (len(logs[0]), logs[1]) == (3, logs[0])


@pytest.mark.slow
def test_the_video_notebook_trains_and_exports_twice_in_a_row(tmp_path):
    for _ in range(2):
        nbval(ROOT / "notebooks/05_video.ipynb", tmp_path)
    run = tb.Run(tmp_path / "runs/bunny")
    assert run.samples().shape == (1, 33, 160, 288, 3)
    assert tb.load_adapter(tmp_path / "adapters/bunny").family == "ltx"


@pytest.mark.slow
def test_the_quickstart_teaches_the_corgi_and_runs_again_as_the_demo(tmp_path):
    nbval(QUICKSTART, tmp_path)
    run = tb.Run(tmp_path / "runs/corgi")
    assert run.fixed_loss()[150] < 0.6 * run.fixed_loss()[0]
    photos = np.stack([Image.open(f).resize((32, 32)) for f in (ROOT / "data/corgi").iterdir()])
    assert distances(run.samples(150), photos).mean() < distances(run.samples(0), photos).mean() / 2

    subprocess.run([sys.executable, ROOT / "tools/render.py", QUICKSTART, tmp_path], check=True)
    page = (tmp_path / "01_quickstart.html").read_text()
    assert page.count("data:image/png;base64") >= 4
    assert not re.search(r"<script|src=\"http", page)


@pytest.mark.slow
def test_the_midi_notebook_beats_a_bigram_on_held_out_songs_and_runs_again(tmp_path):
    for _ in range(2):
        nbval(ROOT / "notebooks/06_text_to_midi.ipynb", tmp_path)
    run = tb.Run(tmp_path / "runs/freedoom")
    assert run.held_out_loss()[200] < 0.9 * sum(baseline(run.folder)["held_out_loss"])
