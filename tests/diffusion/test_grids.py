"""`run.sample`, against the stock pipelines."""

import shutil

import numpy as np
import pytest
import torch
from diffusers import DDIMPipeline
from peft import PeftModel
from PIL import Image

import tunebook as tb
from tests import stock
from tests.helpers import FRAMEWORKS, python, snapshot, words
from tunebook import cli
from tunebook.diffusion import grids, sampling
from tunebook.diffusion.training import DiffusionSetup
from tunebook.diffusion.views import grids as views
from tunebook.runs.reader import as_run

here = pytest.mark.usefixtures("drawing_here")


def levels_apart(ours, theirs):
    return np.abs(ours.astype(int) - np.asarray(theirs, int)).max()


@here
def test_every_cell_is_the_stock_pipelines_picture_and_the_model_loads_once(
    tune, tmp_path, monkeypatch
):
    run = tb.fit(tune("flux-dev", trigger="sks", learning_rate=0.1, evaluate_every=4))
    loads, learner = [], DiffusionSetup.learner
    monkeypatch.setattr(DiffusionSetup, "learner", lambda *a: loads.append(1) or learner(*a))
    axes = {"steps": [0, 2, "best"], "seeds": np.arange(7, 9), "strengths": [1, 0.5]}
    grid = run.sample(["a [trigger] dog", "a cat"], **axes, preview_steps=3)
    assert (grid.pixels.shape, len(loads)) == ((24, 32, 32, 3), 1)
    assert grid.cells[:2] == [("a sks dog", 0, 7, 1), ("a sks dog", 0, 7, 0.5)]
    assert len({each.tobytes() for each in grid.pixels}) == 20  # the base model has no strength

    pipeline = stock.load(run.config.model)
    for step in (2, 4):
        adapter = run.export(tmp_path / f"at{step}", "diffusers", step)
        pipeline.load_lora_weights(adapter, adapter_name=f"at{step}")
    for (prompt, step, seed, strength), ours in zip(grid.cells, grid.pixels, strict=True):
        pipeline.set_adapters(f"at{step or 2}", strength * bool(step))
        assert levels_apart(ours, stock.draw(pipeline, prompt, seed, (32, 32), 3, 3.5)) <= 1


@here
def test_a_model_that_reads_no_text_draws_as_its_previews_and_ddim_do(configure, tmp_path):
    run = tb.fit(configure())
    assert levels_apart(run.sample().pixels, run.samples(6)) <= 1
    pipeline = DDIMPipeline.from_pretrained(run.config.model)
    adapter = run.export(tmp_path / "peft", step=4)
    pipeline.unet = PeftModel.from_pretrained(pipeline.unet, adapter).merge_and_unload()
    how = {"eta": 1, "num_inference_steps": 2, "use_clipped_model_output": True}
    (theirs,) = pipeline(1, torch.Generator().manual_seed(9), **how).images
    assert levels_apart(run.sample(steps=4, seeds=9).pixels[0], theirs) <= 1


@here
@pytest.mark.slow
def test_a_video_model_draws_clips_and_is_scored(film):
    run = tb.fit(film("wan", steps=2, preview_every=2))
    grid = run.sample()
    assert np.array_equal(grid.pixels, run.samples())
    assert (
        "<video"
        in views.grid_gallery(
            grid.run, grid.request, "step", views.rows(grid.request, "step")
        ).html()
    )
    assert grid.pixels.shape == (1, 9, 32, 64, 3)
    assert run.sample(frames=5).pixels.shape == (1, 5, 32, 64, 3)
    assert run.sample(resolution=32).pixels.shape == (1, 9, 32, 32, 3)
    scores = run.scores("a clip", seeds=[0, 1], steps=2, text_model="")
    assert 0 < scores[2]["copying"] < 1
    tb.resume(run, steps=3, preview_bucket=(5, 32, 32), preview_every=0)
    assert run.sample(steps=[2, 3]).pixels.shape == (2, 5, 32, 32, 3)


@pytest.mark.slow
def test_a_grid_is_drawn_during_training_changes_nothing_and_shows_with_no_framework(
    configure, at_step, tmp_path, capsys
):
    config, drawn = configure(), []
    at_step(5, lambda: drawn.append(tb.Run(config.out).sample(steps=[2, None], seeds=[3, 4])))
    run = tb.fit(config)
    assert drawn[0].request.steps == (2, 4)
    assert run.adapter().to_bytes() == tb.fit(configure("straight")).adapter().to_bytes()
    code = f"""
import sys
sys.modules.update(dict.fromkeys({FRAMEWORKS}))
import tunebook as tb
from tunebook import cli
run = tb.Run(sys.argv[1])
viewer = tb.explore.samples(run)
print(run.sample(steps=[2, 4], seeds=[3, 4]).pixels.sum(), str(viewer.get_state()).count("<img"))
cli.main(["sample", sys.argv[1], "--steps", "4", "--seeds", "3", "--out", sys.argv[2]])
"""
    copy = shutil.copytree(run.folder, tmp_path / "laptop/copy")
    counts, file, _ = python(code, copy, tmp_path / "grid.png").splitlines()
    assert counts == f"{drawn[0].pixels.sum()} 4"
    assert np.array_equal(Image.open(file.partition(": ")[0]), drawn[0].pixels[2])
    assert Image.open(tmp_path / "grid.png").width == 900


@here
def test_samples_follow_their_checkpoints_and_a_damaged_one_is_drawn_again(configure):
    run = tb.fit(configure())
    grid = run.sample(steps=[2, 6], seeds=0)
    early, late = grid.pixels
    grid.path(grid.cells[0]).write_bytes(b"cut short")
    assert np.array_equal(run.sample(steps=2, seeds=0).pixels[0], early)

    with pytest.warns(tb.TunebookWarning, match="going back"):
        tb.resume(run.checkpoints()[4], steps=5)
    assert [sampling.is_drawn(grid.run, grid.request, cell) for cell in grid.cells] == [True, False]
    assert "not sampled" in words(
        views.grid_gallery(
            grid.run, grid.request, "step", views.rows(grid.request, "step")
        ).figure()
    )
    aside = as_run(run.folder / "_set_aside/1")
    assert np.array_equal(grids.Grid(aside, sampling.stored_requests(aside)[1]).pixels[1], late)
    run.prune(1)
    assert np.array_equal(run.sample(steps=2, seeds=0).pixels[0], early)


@here
def test_a_sample_is_not_kept_if_its_run_went_back_while_it_was_drawn(configure, monkeypatch):
    run, sample = tb.fit(configure(preview_every=0)), DiffusionSetup.sample

    def go_back(*arguments):
        with pytest.warns(tb.TunebookWarning, match="going back"):
            tb.resume(run.checkpoints()[4])
        return sample(*arguments)

    monkeypatch.setattr(DiffusionSetup, "sample", go_back)
    with pytest.raises(tb.TunebookError, match="went back to before step 6"):
        run.sample()
    assert not (run.folder / "grids").exists()


@here
def test_the_labels_say_what_varies_and_text_stays_text(tune):
    run, prompt = tb.fit(tune("sd15", steps=2)), r"<b>$5 or $\frac$</b>"
    with pytest.warns(tb.TunebookWarning, match="lose these words"):
        grid = run.sample([prompt, "long " * 50], seeds=range(9), preview_steps=1)
    every = views.rows(grid.request, "seed")
    assert [len(row) for row in every] == [8, 1, 8, 1]
    said = words(views.grid_gallery(grid.run, grid.request, "seed", every).figure()).splitlines()
    assert {f"{prompt}, step 2", "seed 0", "seed 8"} <= set(said)
    assert "<b>" not in views.grid_gallery(grid.run, grid.request, "seed", every).html()


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"prompts": ["a dog"]}, "reads no text"),
        ({"steps": [3]}, "no checkpoint at step 3; the nearest are 2, 4, 6"),
        ({"steps": []}, "steps: .*at least 1"),
        ({"steps": "last"}, "steps"),
        ({"seeds": [-1]}, "seeds"),
        ({"strengths": [float("nan")]}, "strengths"),
        ({"seeds": range(4000), "steps": [2, 4]}, "limit of 4,096"),
        ({"seeds": range(10**12)}, "limit of 4,096"),
        ({"preview_step": 3}, "nearest valid names are preview_steps"),
        ({"preview_steps": 0}, "preview_steps"),
        ({"resolution": 15}, "multiple of 2"),
    ],
)
@here
def test_what_cannot_be_drawn_is_refused_and_leaves_nothing(configure, asked, cause):
    run = tb.fit(configure(preview_every=0, evaluate_every=0))
    before = snapshot(run.folder)
    with pytest.raises(tb.TunebookError, match=cause):
        run.sample(**asked)
    assert snapshot(run.folder) == before


def test_another_kind_of_run_says_that_it_has_no_grids(tmp_path, capsys):
    model = torch.nn.Linear(1, 1)
    run = tb.train(model, torch.ones(4, 1), lambda m, x: m(x)[:, 0], out=tmp_path / "own", steps=1)
    for command in ("sample", "scores"):
        assert cli.main([command, str(run.folder)]) == 1
        assert "which has no sample grids or scores" in capsys.readouterr().err
