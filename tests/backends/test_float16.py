"""float16, whose loss is scaled so that small gradients survive."""

import zipfile

import numpy as np
import pytest
import safetensors.numpy

import tunebook as tb
from tests.helpers import assert_same_bits, distance
from tunebook.diffusion import loss as diffusion_loss


def optimizer_state(run, step):
    with zipfile.ZipFile(run.checkpoints()[step]) as archive:
        return safetensors.numpy.load(archive.read(f"{step:07d}_optimizer.safetensors"))


def gradients(run):
    """After one step, AdamW's first moments are a tenth of the gradients."""
    return {k: v for k, v in optimizer_state(run, 1).items() if k.endswith("lora_B.weight.exp_avg")}


@pytest.mark.parametrize("family", ["sd15", "sdxl", "flux-dev", "flux2-klein"])
def test_losses_and_gradients_are_near_those_of_float32(tune, family):
    full, half = (tb.fit(tune(family, p, precision=p, steps=1)) for p in ("float32", "float16"))
    assert half.metrics()["loss"] == pytest.approx(full.metrics()["loss"], rel=0.01)
    assert 0 < distance(gradients(half), gradients(full)) < 0.05


@pytest.mark.parametrize("family", ["ltx-video", "wan"])
def test_video_losses_and_gradients_are_near_those_of_float32(film, family):
    full, half = (tb.fit(film(family, p, precision=p, steps=1)) for p in ("float32", "float16"))
    assert half.metrics()["loss"] == pytest.approx(full.metrics()["loss"], rel=0.01)
    assert 0 < distance(gradients(half), gradients(full)) < 0.05


def test_gradients_too_small_for_float16_survive(configure, monkeypatch):
    """A loss this faint has the gradients of a mean over a clip's millions of values."""

    plain = diffusion_loss.squared_error
    monkeypatch.setattr(diffusion_loss, "squared_error", lambda *given: 1e-5 * plain(*given))
    full, half = (tb.fit(configure(p, precision=p, steps=1)) for p in ("float32", "float16"))
    assert distance(gradients(half), gradients(full)) < 0.05


def test_a_step_that_overflows_is_trained_and_the_scale_lasts_through_a_resume(
    configure, stopped_at, monkeypatch
):

    plain = diffusion_loss.squared_error
    monkeypatch.setattr(diffusion_loss, "squared_error", lambda *given: 1e4 * plain(*given))
    monkeypatch.setattr("tunebook.backends.torch.learner._GROW_EVERY", 5)
    full = tb.fit(configure("full"))
    half = tb.fit(configure("half", precision="float16"))
    assert optimizer_state(half, 2)["loss_scale"] < 2**12
    assert np.isfinite(half.metrics()["grad_norm"]).all()
    assert half.metrics()["grad_norm"] == pytest.approx(full.metrics()["grad_norm"], rel=0.02)
    assert_same_bits(tb.resume(stopped_at(configure(precision="float16"), 3)), half)


def test_a_loss_that_no_scale_mends_stops_the_run(configure, monkeypatch):

    plain = diffusion_loss.squared_error
    monkeypatch.setattr(diffusion_loss, "squared_error", lambda *given: 1e12 * plain(*given))
    with pytest.raises(tb.TunebookError, match="step 1: the gradient is not finite"):
        tb.fit(configure(precision="float16"))
