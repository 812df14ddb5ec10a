import json
import shutil

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load_file, save

import tunebook as tb
from tests.helpers import FIXTURES, PRETRAINED, save_pipeline
from tunebook.diffusion import models


def test_defaults_come_from_the_model(model, photos, tmp_path):
    config = tb.fit(tb.Config(model=model, data=photos, out=tmp_path / "run", steps=1)).config
    assert (config.resolution, config.backend, config.alpha) == (16, "torch", config.rank)


def test_pickled_weights_are_never_opened(configure, model, tmp_path, monkeypatch):
    pickled = shutil.copytree(model, tmp_path / "pickled")
    weights = pickled / "unet/diffusion_pytorch_model.safetensors"
    torch.save(load_file(weights), weights.with_suffix(".bin"))
    weights.unlink()
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("unpickled"))
    with pytest.raises(tb.TunebookError, match=r"pickled/unet: .*safetensors"):
        tb.fit(configure(model=pickled))


@pytest.mark.parametrize("lost", ["bytes", "a tensor"])
def test_weights_that_are_not_whole_are_named(configure, model, tmp_path, lost):
    cut = shutil.copytree(model, tmp_path / "cut")
    weights = cut / "unet/diffusion_pytorch_model.safetensors"
    fewer = save(dict(list(load_file(weights).items())[1:]))
    weights.write_bytes(weights.read_bytes()[:-100] if lost == "bytes" else fewer)
    with pytest.raises(tb.TunebookError, match="cut/unet: needs whole weights"):
        tb.fit(configure(model=cut))


def test_other_kinds_of_model_are_refused_by_name(configure, tmp_path):
    with pytest.raises(tb.TunebookError, match="other: no such model folder"):
        tb.fit(configure(model=tmp_path / "other"))
    (tmp_path / "other").mkdir()
    with pytest.raises(tb.TunebookError, match=r"other: has no readable model_index\.json"):
        tb.fit(configure(model=tmp_path / "other"))
    (tmp_path / "other/model_index.json").write_text(json.dumps({"_class_name": "AudioPipeline"}))
    with pytest.raises(tb.TunebookError, match="is a AudioPipeline; Tunebook trains DDPMPipeline"):
        tb.fit(configure(model=tmp_path / "other"))
    with pytest.raises(tb.TunebookError, match="RGB in and out"):
        tb.fit(configure(model=save_pipeline(tmp_path / "grey", in_channels=1, out_channels=1)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"resolution": 15}, "multiple of 2"),
        ({"backend": "mlx"}, 'backend "mlx"'),
        ({"resolution": 4096, "preview_count": 11}, "limit of 178 megapixels"),
        ({"workers": 2, "backend": "mlx"}, "MLX trains in one process; set workers to 1"),
        ({"workers": 2, "device": "cuda:1"}, "several workers cannot share device"),
        ({"workers": 2, "shard": True, "quantize": 4}, "choose shard or quantize"),
        ({"workers": 2, "ray_address": "ray://127.0.0.1:10001"}, "run this on a node"),
    ],
)
def test_settings_that_cannot_work_are_refused(configure, changes, cause):
    with pytest.raises(tb.TunebookError, match=cause):
        tb.fit(configure(**changes))


def test_a_model_that_cannot_be_downloaded_says_what_to_check(configure, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(tb.TunebookError, match=r"nobody/nothing: is not a folder .* connection"):
        tb.fit(configure(model="nobody/nothing"))


@pytest.mark.slow
def test_a_downloaded_model_needs_no_network(monkeypatch):
    first = models.locate(PRETRAINED, None)
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("connected"))
    monkeypatch.setattr("huggingface_hub.HfApi.repo_info", lambda *_, **__: pytest.fail("asked"))
    assert models.locate(PRETRAINED, None) == models.locate(PRETRAINED, first.revision) == first
    assert (
        first.revision
        == snapshot_download(PRETRAINED, local_files_only=True, allow_patterns="*.json")[-40:]
    )


@pytest.mark.slow
def test_a_fifth_of_the_default_steps_draw_another_subject_more_alike(
    tmp_path, stopped_at, drawing_here
):
    seldom = {"preview_every": 0, "evaluate_every": 0}  # which changes no weight
    config = tb.Config(model=PRETRAINED, data=FIXTURES / "berry_bowl", out=tmp_path, **seldom)
    scores = stopped_at(config, 30).scores(steps=[0, 30], seeds=range(4), preview_steps=10)
    assert scores[30]["likeness"] > scores[0]["likeness"] + 0.06  # the spread over seeds
    assert "prompt_match" not in scores[30]
