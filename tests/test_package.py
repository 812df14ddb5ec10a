"""Tunebook as it is installed."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import urllib.request
import zipfile
from pathlib import Path

import pytest

import tunebook as tb
from tests.helpers import FRAMEWORKS, ROOT, python, save_config, serving
from tests.sana import EXAMPLE, save_sana
from tunebook import keras


@pytest.mark.slow
def test_a_run_opens_shows_and_exports_with_no_framework(configure, tmp_path):
    code = f"""
import sys
sys.modules.update(dict.fromkeys({FRAMEWORKS}))  # importing any of them now fails
import tunebook as tb
assert "numpy" not in sys.modules
[getattr(tb, name) for name in tb.__all__]
run = tb.Run(sys.argv[1])
run._repr_mimebundle_(), tb.check(run.config.data)._repr_html_(), run.export(sys.argv[2])
E = tb.explore
for instrument in (E.dataset, E.batch, E.loss, E.ranking, E.checkpoints, E.adapters, E.runs):
    assert "image/png" in instrument(run)._repr_mimebundle_() and not instrument(run).failure
tb.resize(tb.merge([run, sys.argv[2]]), 1), run.report(sys.argv[2] + ".html"), run.dataframe()
run.tensorboard(sys.argv[2])
print(run.batch(6).step)
"""
    assert python(code, tb.fit(configure()).folder, tmp_path / "export") == "6\n"


def test_the_docs_list_every_public_name_and_config_key():
    api, keys = ((ROOT / "docs" / page).read_text() for page in ("api.md", "config.md"))
    public = {f"tb.{name}" for name in tb.__all__} | {
        f"tb.views.{name}" for name in tb.views.__all__
    }
    public |= {f"tb.explore.{name}" for name in tb.explore.__all__}
    public |= {f"run.{name}" for name in [*dir(tb.Run), "folder", "url"] if name[0] != "_"}
    assert set(re.findall(r"`(?:await )?((?:tb(?:\.views|\.explore)?|run)\.\w+)", api)) == public
    page = (ROOT / "docs/keras.md").read_text()
    assert [name for name in keras.__all__ if name not in page] == []
    assert set(re.findall(r"^\| `(\w+)` \|", keys, re.MULTILINE)) == set(tb.Config.model_fields)


def test_a_sample_is_copied_once_with_its_credit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tb.sample_data("corgi") / "00.jpg").unlink()
    assert len(tb.check(tb.sample_data("corgi")).items) == 4
    assert "unsplash.com/@alvannee" in (tmp_path / "data/README.md").read_text()
    with pytest.raises(tb.TunebookError, match="nearest valid names are corgi"):
        tb.sample_data("corgy")


def test_a_sample_whose_copy_failed_is_copied_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fsync, room = os.fsync, iter(range(6))

    def filling(descriptor):
        if next(room, None) is None:
            raise OSError(28, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", filling)
    with pytest.raises(tb.TunebookError, match="No space left"):
        tb.sample_data("corgi")
    monkeypatch.setattr(os, "fsync", fsync)
    assert len(tb.check(tb.sample_data("corgi")).items) == 5


@pytest.mark.slow
def test_the_wheel_trains_and_opens_the_lab_outside_the_checkout(configure, tmp_path):
    # The wheel is built from the source archive, so this covers both.
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert "tunebook/py.typed" in zipfile.ZipFile(wheel).namelist()

    # A new environment that borrows our dependencies, but not our editable Tunebook.
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install"]
    subprocess.run([*pip, "--no-deps", "--no-index", wheel], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    (venv / "share").symlink_to(Path(sys.prefix, "share"))
    where = subprocess.check_output([venv / "bin/python", "-c", "import tunebook; print(tunebook)"])
    assert os.fsencode(packages) in where

    tunebook = [venv / "bin/tunebook"]
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/01_quickstart.ipynb").write_text("the user's own changes")
    with serving(tunebook, tmp_path):
        assert (tmp_path / "lab/01_quickstart.ipynb").read_text() == "the user's own changes"
    (tmp_path / "lab/01_quickstart.ipynb").unlink()
    with serving(tunebook, tmp_path) as address:
        contents = address.replace("?", "api/contents/01_quickstart.ipynb?")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert json.load(direct.open(contents))["type"] == "notebook"
        news = address.replace("?", "lab/api/settings/@jupyterlab/apputils-extension:notification?")
        settings = json.load(direct.open(news))
        assert settings["schema"]["properties"]["fetchNews"]["default"] == "false"
        assert not settings["settings"], "the user's own are left alone"
    assert (tmp_path / "lab/data/README.md").exists()

    config = save_config(configure(data=tmp_path / "lab/data/corgi"), tmp_path / "c.json")
    subprocess.run([*tunebook, "train", config], check=True, cwd=tmp_path)
    assert tb.Run(tmp_path / "run").status.state == "finished"

    # A family from another package is found by its entry point.
    subprocess.run([*build[:-1], "--wheel", EXAMPLE], check=True)
    subprocess.run([*pip, "--no-deps", "--no-index", *tmp_path.glob("*sana*.whl")], check=True)
    sana = configure("sana", model=save_sana(tmp_path / "model"), steps=2, adapter="lokr")
    subprocess.run([*tunebook, "train", save_config(sana, config)], check=True, cwd=tmp_path)
    assert tb.Run(sana.out).samples(2).shape == (2, 32, 32, 3)
    assert tb.load_adapter(tb.Run(sana.out).export(tmp_path / "out", "diffusers")).family == "sana"


_LIST_MODULES = "print(*(name for name in sys.modules if name.startswith('tunebook.')))"


@pytest.mark.slow
def test_a_model_of_ones_own_loads_nothing_about_pictures_or_songs(tmp_path):
    code = f"""
import sys, torch, tunebook as tb
loss = lambda model, batch: model(batch).square()[:, 0]
run = tb.train(model := torch.nn.Linear(2, 1), torch.ones(8, 2), loss, out="run", steps=2)
run.branch(1, "branch", learning_rate=0.1).config, run.metrics(), run.at(1)
assert not {{"av", "symusic", "matplotlib"}} & sys.modules.keys()
{_LIST_MODULES}
"""
    packages = {name.split(".")[1] for name in python(code, cwd=tmp_path).split()}
    assert "custom" in packages
    assert not packages & {"config", "data", "diffusion", "midi", "importers", "hub", "views"}


@pytest.mark.slow
def test_pictures_train_without_the_other_jobs(configure, tmp_path):
    code = f"import sys, tunebook as tb; tb.fit(sys.argv[1]); {_LIST_MODULES}"
    modules = python(code, save_config(configure(steps=1), tmp_path / "config.json")).split()
    others = tuple(f"tunebook.{name}." for name in ("midi", "custom", "keras", "views"))
    # These give `tb.Config` its keys for songs, and tell whether a folder holds a T5.
    expected = {"tunebook.midi.config", "tunebook.midi.t5"}
    assert {name for name in modules if name.startswith(others)} == expected


@pytest.mark.slow
def test_the_job_in_the_docs_trains_resumes_and_shows(tmp_path):
    copy = shutil.copytree(ROOT / "toolkit/tunebook", tmp_path / "source/tunebook")
    page = (ROOT / "docs/development.md").read_text()
    (copy / "slope.py").write_text(re.findall(r"# slope.py\n(.*?)```", page, re.DOTALL)[0])
    with (copy / "jobs.py").open("a") as jobs:
        jobs.write("def _slope():\n    from tunebook.slope import JOB\n    return JOB\n")
        jobs.write("register('slope', _slope)\n")
    code = """
import pathlib, pytest, tunebook as tb
from tunebook.launch.claim import claim
from tunebook.launch.train import launch
from tunebook.slope import JOB

def config(steps):
    return JOB.config(model="a line", out=pathlib.Path("run").absolute(), steps=steps)

points = [[x, 3 * x] for x in range(-2, 3)]
launch(JOB, claim(JOB, config(30), points))
assert claim(JOB, config(30), points) is None
with pytest.raises(tb.TunebookError, match="was trained on other data\\s+other points"):
    claim(JOB, config(150), points[1:])
launch(JOB, claim(JOB, config(150), points), background=True)
(run := tb.Run("run")).wait()
assert run._repr_mimebundle_()["image/png"] and "<img" in run.report("run.html").read_text()
print(run.adapter().weights["weight"].item())
"""
    printed = python(code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(copy.parent)})
    assert float(printed) == pytest.approx(3, abs=0.05)
