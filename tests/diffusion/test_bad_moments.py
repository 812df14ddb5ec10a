"""A model that overflows, a cache that is cleared, and a checkpoint that is pruned meanwhile."""

import multiprocessing
import os
import shutil
import signal

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import tunebook as tb
from tunebook.data import samples
from tunebook.diffusion import sampling
from tunebook.runs import arrays, atomic
from tunebook.runs.cache import prune
from tunebook.runs.reader import as_run

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
CLASS_PICTURE = {"class_prompt": "a dog", "class_images": 1, "resolution": (16, 16), "steps": 1}


@pytest.fixture(scope="module")
def overflowing(stand_in, tmp_path_factory):
    """A Z-Image whose activations pass float16's limit, as the real one's do."""
    model = shutil.copytree(stand_in("z-image"), tmp_path_factory.mktemp("wide") / "model")
    wide = ("feed_forward.w1.weight", "feed_forward.w3.weight")  # a norm follows them
    weights = load_file(model / WEIGHTS)
    save_file(
        {k: v * (1000 if k.endswith(wide) else 1) for k, v in weights.items()}, model / WEIGHTS
    )
    return model


def test_a_sample_that_is_not_finite_is_never_kept(tune, overflowing, drawing_here):
    config = tune("z-image", model=overflowing, precision="float16", **CLASS_PICTURE)
    with pytest.raises(tb.TunebookError, match=r"a sample is not finite.*float32"):
        tb.fit(config)
    assert not list(config.out.glob("inputs/class_*"))
    run = tb.resume(config.out, precision="float32")
    assert run.batch(1).pixels[-1].std() > 1
    with pytest.raises(tb.TunebookError, match="a sample is not finite"):
        run.sample(precision="float16")
    with pytest.raises(tb.TunebookError, match="a sample is not finite"):
        tb.fit(tune("z-image", "previews", model=overflowing, precision="float16", preview_every=1))
    assert tb.Run(config.out.with_name("previews")).sample_steps() == []


def test_grey_pictures_from_an_earlier_release_are_drawn_again(tune, cache, drawing_here):
    first = tb.fit(tune("sd15", "first", **CLASS_PICTURE))
    grid = first.sample()
    drawn = grid.pixels
    pictures, generated = cache.glob("pictures/*.png"), first.batch(1).pixels[-1]
    (cached,) = (
        file for file in pictures if np.array_equal(samples.read_strip(file)[0], generated)
    )
    for file in (cached, grid.path(grid.cells[0])):
        file.write_bytes(samples.encode_strip(np.full_like(samples.read_strip(file), 128)))
    assert (grid.pixels == 128).all()
    assert np.array_equal(first.sample().pixels, drawn)
    second = tb.fit(tune("sd15", "second", **CLASS_PICTURE))
    assert np.array_equal(second.batch(1).pixels, first.batch(1).pixels)


@pytest.mark.parametrize(
    ("family", "precision"),
    [("z-image", "float32"), ("qwen-image", "float32"), ("sd15", "float16")],
)
def test_auto_is_float16_only_for_models_that_fit_in_it(tune, monkeypatch, family, precision):
    def as_on_a_t4(name, device):
        return "float16" if name == "auto" else name

    for module in ("backends.torch.device", "backends.torch.learner", "diffusion.latent"):
        monkeypatch.setattr(f"tunebook.{module}.choose_precision", as_on_a_t4)
    run = tb.fit(tune(family, precision="auto", steps=1))
    assert as_run(run).checkpoint().environment["precision"] == precision
    assert run.config.precision == "auto"


@pytest.mark.parametrize("kind", ["texts", "latents"])
def test_a_single_file_run_goes_on_whenever_the_cache_is_cleared(
    tune, stand_in, tmp_path, monkeypatch, at_step, kind
):
    file = shutil.copy(stand_in("flux-schnell") / WEIGHTS, tmp_path / "flux.safetensors")
    how = {"model": file, "pipeline": stand_in("flux-schnell"), "steps": 2, "preview_every": 2}
    write, written = arrays.write, []

    def write_and_clear(entry, content):
        write(entry, content)
        written.append(entry.parent.name)
        if written[-1] == kind and written.count(kind) == 2:
            prune(0, None)

    monkeypatch.setattr(arrays, "write", write_and_clear)
    at_step(2, lambda: prune(0, None))
    run = tb.fit(tune("flux-schnell", **how))
    assert written.count(kind) > 2
    straight = tb.fit(tune("flux-schnell", "straight", **how))
    assert np.array_equal(run.metrics()["loss"], straight.metrics()["loss"])
    assert np.array_equal(run.samples(2), straight.samples(2))


def test_a_killed_conversion_is_swept_and_a_live_one_is_not(cache):
    def killed():
        with atomic.folder(cache / "models" / ("a" * 32)) as scratch:
            atomic.write(scratch / "weights", b"half")
            os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=killed)
    process.start(), process.join()
    assert list(cache.glob("models/.*/*/weights"))
    with atomic.folder(live := cache / "models" / ("b" * 32)) as scratch:
        atomic.write(scratch / "weights", b"whole")
        prune(0, None)
    assert list((cache / "models").iterdir()) == [live]
    assert (live / "weights").read_bytes() == b"whole"


def test_samples_are_of_checkpoints_that_are_pruned_as_the_model_loads(
    tune, stopped_at, monkeypatch, drawing_here
):
    config = tune("sd15", steps=4, checkpoint_every=1, keep_checkpoints=2, preview_every=1)
    run, ask = stopped_at(config, 2), sampling.ask

    def train_on_then_ask(sampler, record, method, *arguments):
        if method is sampler.read:
            tb.resume(run)
            for step in (1, 2):  # whichever was spared as the best
                run.checkpoints().get(step, run.folder / "none").unlink(missing_ok=True)
        return ask(sampler, record, method, *arguments)

    monkeypatch.setattr(sampling, "ask", train_on_then_ask)
    grid = run.sample(steps=[1, None])
    assert list(run.checkpoints()) == [3, 4]
    assert np.array_equal(grid.pixels, np.concatenate([run.samples(1), run.samples(2)]))
