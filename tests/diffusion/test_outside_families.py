"""A family from a notebook's cell, and the check that holds one to its stock pipeline."""

import os
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
from diffusers.loaders import SanaLoraLoaderMixin

import tunebook as tb
from tests import stock
from tests.helpers import ROOT, assert_same_bits, edit_json
from tests.sana import SOURCE, STOCK_OPTIONS, save_sana
from tunebook import families
from tunebook.diffusion import registry
from tunebook.diffusion.families import sd
from tunebook.launch import inherited, sampling_process


@pytest.fixture(scope="module")
def sana(tmp_path_factory):
    return save_sana(tmp_path_factory.mktemp("sana"))


@pytest.fixture
def cell(monkeypatch):
    """Runs the example as a cell does, with some of its text replaced."""
    monkeypatch.setattr(inherited, "_here", {})

    def run(old="", new=""):
        assert old in SOURCE
        exec(compile(SOURCE.replace(old, new), "<cell>", "exec"), {"__name__": "__main__"})

    return run


def test_the_example_is_short_and_passes_the_check(cell, sana):
    cell()
    assert len(SOURCE.splitlines()) < 80
    page = (ROOT / "docs/families.md").read_text()
    assert SOURCE.partition("\n\n")[2] in page
    assert [name for name in families.__all__ if name not in page] == []
    gaps = families.check(sana, **STOCK_OPTIONS)
    assert max(gaps["samples"], gaps["samples with an exported adapter"]) < 1e-5


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("* timestep_scale", "/ 1000", "its samples differ from the stock pipeline's"),
        ('encoder_attention_mask=batch["text_mask"],', "", "its samples differ"),
        (
            'Flow(families.config(source, "scheduler"))',
            'Diffusion(families.scheduler(source).alphas_cumprod.numpy(), "epsilon")',
            "is not what the sampler expects",
        ),
        ('"text_mask": (TOKENS,)', '"text_mask": (77,)', "and its shapes say"),
        (".sample.float()", ".sample.detach()", "no gradient reaches the adapter"),
        (".sample.float()", ".sample[:, :2]", "`predict` gives"),
        ('"preview_steps": 20,', "", "its defaults lack preview_steps"),
        ("overflows_float16", "is_video", "a video model needs both"),
    ],
)
def test_the_check_finds_an_authors_mistake(cell, sana, old, new, cause):
    cell(old, new)
    with pytest.raises(tb.TunebookError, match=cause):
        families.check(sana, steps=2, **STOCK_OPTIONS)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sd15", {}),
        ("sdxl", {}),
        ("flux-kontext", {"max_area": 32 * 32, "_auto_resize": False}),
        ("z-image", {}),
        ("qwen-image", {"guidance_scale": None, "true_cfg_scale": 4, "negative_prompt": ""}),
        ("ltx-video", {}),
    ],
)
def test_our_own_families_pass_the_check(stand_in, name, options):
    assert families.check(stand_in(name), resolution=32, steps=2, **options)["samples"] < 1e-4


@pytest.mark.slow
def test_a_family_from_a_cell_trains_and_draws_in_other_processes(
    cell, sana, tune, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    cell()
    settings = {"model": sana, "preview_every": 4, "memory_budget": "8 GB", "adapter": "dora"}
    run = tb.start(tune("sd15", **settings))
    sweep = tb.sweep(unnamed := tune("sd15", model=sana, out=None), rank=[1])
    run.wait()
    sweep.wait()
    assert [each.status.step for each in sweep] == [4]
    assert_same_bits(run, tb.fit(tune("sd15", "here", **settings)))
    try:
        grid = run.sample("caption 0", progress=False).pixels.squeeze()
    finally:
        sampling_process.unload()
    assert np.abs(grid.astype(int) - run.samples(4)[0]).max() <= 1

    pipeline = stock.load(sana)
    pipeline.load_lora_weights(run.export(tmp_path / "export", "diffusers"))
    theirs = stock.draw(pipeline, "caption 0", 0, (32, 32), 2, 4.5, **STOCK_OPTIONS)
    assert np.abs(grid - theirs).max() < 0.6

    assert tb.sweep(unnamed, rank=[1]).folder == sweep.folder
    cell("TOKENS = 300", "TOKENS = 30")
    (later := tb.sweep(unnamed, rank=[1])).stop()
    assert later.folder != sweep.folder


@pytest.mark.usefixtures("drawing_here")
def test_an_edit_to_the_cell_is_another_run_with_other_encodings(
    cell, sana, tune, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    config = tune("sd15", model=sana, out=None, steps=2)
    cell()
    first = tb.fit(config)
    drawn = first.sample("caption 0", progress=False).pixels
    cell("TOKENS = 300", "TOKENS = 300  # as it was trained")
    assert tb.fit(config).folder == first.folder

    cell('"text": states,', '"text": -states,')
    second = tb.fit(config)
    assert "the code of the family sana is not what it was" in "".join(capsys.readouterr())
    assert second.metrics()["loss"][0] != first.metrics()["loss"][0]
    sampling_process._loaded.clear()  # as the process that draws is ended
    with pytest.warns(tb.TunebookWarning, match="these samples are the present code's"):
        assert not np.array_equal(first.sample("caption 0", progress=False).pixels, drawn)
    assert "family code" in tb.compare([first, second]).dataframe()
    with pytest.raises(tb.TunebookError, match="other code of the family sana"):
        first.branch(1, tmp_path / "branch")
    with pytest.warns(tb.TunebookWarning, match="goes on from step 2 with other code"):
        tb.resume(first, steps=3)


def test_what_a_family_itself_fills_is_no_edit(cell, sana, tune, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    head = "def predict(timestep_scale, transformer, batch):\n"
    cell(head, f"calls = []\n{head}    calls.append(1)\n")
    config = tune("sd15", model=sana, out=None, steps=1)
    assert tb.fit(config).folder == tb.fit(config).folder


@pytest.mark.usefixtures("cell", "drawing_here")
def test_a_family_in_the_place_of_ours_is_never_mixed_with_it(tune):
    ours = tb.fit(tune("sd15", "ours", steps=1))
    drawn = ours.sample("a", progress=False).pixels

    @families.register("StableDiffusionPipeline")
    def load(source):
        return replace(sd.load(source), name="unguided", guide=None)

    theirs = tb.fit(tune("sd15", "theirs", steps=1))
    sampling_process._loaded.clear()
    with pytest.warns(tb.TunebookWarning, match="these samples are the present code's"):
        assert not np.array_equal(ours.sample("a", progress=False).pixels, drawn)
    inherited._here.clear()
    assert np.array_equal(ours.sample("a", progress=False).pixels, drawn)
    for attempt in (lambda: theirs.sample("a"), lambda: tb.resume(theirs, steps=2)):
        with pytest.raises(tb.TunebookError, match="unguided, which is not Tunebook's own"):
            attempt()


def test_a_pipeline_with_no_loader_or_an_absent_part_is_checked_too(
    cell, sana, tmp_path, monkeypatch
):
    cell()
    model = shutil.copytree(sana, tmp_path / "model")
    edit_json(model / "model_index.json", text_encoder_2=[None, None], tokenizer_2=[None, None])
    for mixin in (SanaLoraLoaderMixin, *SanaLoraLoaderMixin.__bases__):
        monkeypatch.delattr(mixin, "load_lora_weights")
    assert (
        families.check(model, steps=2, **STOCK_OPTIONS)["samples with an exported adapter"] < 1e-5
    )
    with pytest.raises(tb.TunebookError, match="use_resolution_binning=False"):
        families.check(model, steps=2)


def test_a_run_opens_and_exports_without_its_family_and_imports_nothing(
    cell, sana, tune, tmp_path, monkeypatch
):
    cell()
    folder = tb.fit(tune("sd15", model=sana, steps=1)).folder
    inherited._here.clear()
    (tmp_path / "named_family.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    edit_json(folder / "run.json", family="named_family")
    run = tb.Run(folder)
    assert run.batch(1).noised.shape[1] == 4
    assert tb.load_adapter(run.export(tmp_path / "export", "diffusers")).alphas
    with pytest.raises(tb.TunebookError, match=r"is a SanaPipeline.*run the cell that has it"):
        tb.resume(run, steps=2)
    assert "named_family" not in sys.modules


def test_a_package_that_is_installed_while_the_kernel_runs_is_found(cell, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    os.utime(tmp_path, (0, 0))  # so that the install below is later by any clock
    assert registry.from_outside() == []
    (installed := tmp_path / "late-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: late\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[tunebook.families]\nLatePipeline = late\n")
    assert registry.from_outside() == ["LatePipeline"]
