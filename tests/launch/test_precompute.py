"""Filling the cache ahead of a run."""

import shutil
import signal
import subprocess

import numpy as np
import pytest

import tunebook as tb
from tests.helpers import TUNEBOOK, assert_same_bits, save_config, save_photo, snapshot, until
from tests.video import save_clip
from tunebook import cli
from tunebook.data import clips
from tunebook.diffusion import latent, parts


@pytest.fixture
def work(monkeypatch):
    """The parts that were loaded, and a "read" or an "encode" for each window or picture."""
    done, load, read, to_floats = [], parts.load, clips.read_frames, latent.from_pixels
    monkeypatch.setattr(parts, "load", lambda *a: done.append(a[1]) or load(*a))
    monkeypatch.setattr(clips, "read_frames", lambda *a: done.append("read") or read(*a))
    monkeypatch.setattr(latent, "from_pixels", lambda *a: done.append("encode") or to_floats(*a))
    return done


def test_a_run_then_decodes_and_encodes_nothing_and_has_the_same_bits(film, footage, cache, work):
    save_photo(footage[0] / "still.png", 0)
    straight = tb.fit(film("wan", "straight", prompt="a still"))
    shutil.rmtree(cache)
    config = film("wan", prompt="a still")
    cached = tb.precompute(config, progress=False)
    assert cached.counts == {"clips": 4, "latents": 5, "pictures": 5, "texts": 5}
    assert sum(cached.sizes.values()) == sum(map(len, snapshot(cache).values()))
    assert not config.out.exists()
    work.clear()
    assert tb.precompute(config, progress=False) == cached
    assert_same_bits(tb.fit(config), straight)
    assert work == []


def test_it_serves_pictures_and_class_pictures_too(tune, configure, work):
    config = tune("sd15", class_prompt="a dog", class_images=2)
    assert tb.precompute(config, progress=False).counts["latents"] == 5 + 2
    work.clear()
    tb.fit(config)
    assert work == []
    assert "no encoders" in repr(tb.precompute(configure("pixels")))


def test_only_what_changed_is_made_again(film, footage, cache, work):
    def made(family="ltx-video", **changes):
        work.clear()
        tb.precompute(film(family, **changes), progress=False)
        return work.count("read"), work.count("encode"), "text_encoder" in work

    assert made() == (4, 4, True)
    (footage[0] / "tall.txt").write_text("another caption")
    assert made() == (0, 0, True)
    save_clip(footage[0] / "wide.mkv", seed=8)
    assert made() == (1, 1, False)
    assert made(flip=True) == (4, 4, False)
    assert made(fps=25, windows=1) == (3, 3, False)
    assert made("wan") == (4, 4, True)
    shutil.rmtree(cache), made()
    for kind in ("latents", "clips", "pictures"):
        path = min((cache / kind).iterdir())
        raw = bytearray(path.read_bytes())
        raw[len(raw) // 2] ^= 1
        path.write_bytes(raw)
        assert made() == (1, 1, False)


def test_crops_of_a_window_share_one_decoding(film, work):
    tb.precompute(film("ltx-video", buckets=[9, 32, 32], crops=3, flip=True), progress=False)
    assert (work.count("read"), work.count("encode")) == (4, 4 * 6)


def test_a_runs_damaged_latent_is_taken_from_the_cache_or_made_again(film, stopped_at, cache):
    straight = tb.fit(film("ltx-video", "straight"))
    for name in ("cached", "uncached"):
        run = stopped_at(film("ltx-video", name), 1)
        for path in run.folder.glob("inputs/*.safetensors"):
            path.write_bytes(path.read_bytes()[:-1])
        if name == "uncached":
            shutil.rmtree(cache)
        assert_same_bits(tb.resume(run), straight)


@pytest.mark.slow
def test_the_command_carries_on_after_a_kill(film, tmp_path, cache, work, capsys):
    save_clip(tmp_path / "long/a.mkv", count=9 * 60)
    config = film("wan", data=tmp_path / "long", windows=60, prompt="a")
    command = ["precompute", str(save_config(config, tmp_path / "c.json"))]
    with subprocess.Popen([*TUNEBOOK, *command], stderr=subprocess.PIPE, text=True) as process:
        until(lambda: len(list(cache.glob("latents/[!.]*"))) >= 3)
        process.send_signal(signal.SIGKILL)
        assert "Encoding clips" in process.stderr.read()
    before = len(list(cache.glob("latents/[!.]*")))
    assert cli.main(command) == 0
    assert 0 < work.count("encode") == 60 - before
    assert "latents: 60" in capsys.readouterr().out
    assert np.isfinite(tb.fit(config).metrics()["loss"]).all()
