"""Each thing is encoded once, for all runs, and only while the denoiser is out of memory."""

import shutil
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tunebook as tb
from tests.helpers import assert_same_bits, save_photo
from tunebook.backends.torch import frozen
from tunebook.diffusion import latent, parts
from tunebook.errors import DamagedError
from tunebook.runs import arrays


@pytest.fixture
def encoded(monkeypatch):
    """Gives what has been encoded since it was last called: (texts, number of pictures)."""
    inputs = []

    def counting(encode):
        def spy(*arguments):
            *rest, items = arguments
            return encode(*rest, (inputs.append(item) or item for item in items))

        return spy

    for name in ("encode_texts", "encode_pixels"):
        monkeypatch.setattr(latent, name, counting(getattr(latent, name)))

    def since():
        texts = sorted(item for item in inputs if isinstance(item, str))
        count = len(inputs) - len(texts)
        inputs.clear()
        return texts, count

    return since


def test_a_second_run_on_a_copy_of_the_data_loads_no_encoder(tune, photos, tmp_path, monkeypatch):
    options = {"flip": True, "caption_dropout": 0.2, "class_prompt": "a dog", "class_images": 2}
    first = tb.fit(tune("flux-schnell", "first", **options))
    monkeypatch.setattr(parts, "load", lambda _, part, *rest: pytest.fail(f"{part} was loaded"))
    data = shutil.copytree(photos, tmp_path / "copy")
    assert_same_bits(tb.fit(tune("flux-schnell", data=data, **options)), first)
    tb.fit(tune("flux-schnell", "other", seed=9, rank=4, batch_size=1, **options))


def test_a_change_misses_for_just_what_it_touches(tune, photos, stand_in, encoded, tmp_path):
    model, names = shutil.copytree(stand_in("sd15"), tmp_path / "model"), iter(range(99))
    captions = ["", *(f"caption {index}" for index in range(5))]

    def misses(**changes):
        tb.fit(tune("sd15", str(next(names)), model=model, steps=1, **changes))
        return encoded()

    def retrain(file):
        save_file({k: w + 0.01 for k, w in load_file(model / file).items()}, model / file)

    assert misses() == (captions, 5)
    (photos / "1.txt").write_text("caption 1 again")
    save_photo(photos / "2.png", 99)
    assert misses() == (["caption 1 again"], 1)
    (photos / "1.txt").write_text("caption 1")
    assert misses(resolution=48) == ([], 5)
    assert misses(flip=True) == ([], 5)
    assert misses(precision="bfloat16") == (captions, 0)
    retrain("unet/diffusion_pytorch_model.safetensors")
    assert misses() == ([], 0)
    retrain("vae/diffusion_pytorch_model.safetensors")
    assert misses() == ([], 5)
    retrain("text_encoder/model.safetensors")
    assert misses() == (captions, 0)


def flip_a_bit(raw):
    return raw[:-30] + bytes([raw[-30] ^ 1]) + raw[-29:]


@pytest.mark.parametrize("damage", [lambda raw: b"", lambda raw: raw[:-20], flip_a_bit])
def test_a_damaged_entry_is_rebuilt(tune, cache, encoded, damage):
    first = tb.fit(tune("sd15", "first"))
    entries = [min((cache / kind).iterdir()) for kind in ("texts", "latents", "pictures")]
    for entry in entries:
        entry.write_bytes(damage(entry.read_bytes()))
    encoded()
    assert_same_bits(tb.fit(tune("sd15", "second")), first)
    texts, pictures = encoded()
    assert (len(texts), pictures) == (1, 1)
    tb.fit(tune("sd15", "third"))
    assert encoded() == ([], 0)


def test_a_run_outlives_its_cache_and_its_inputs_being_deleted_under_it(
    tune, cache, at_step, monkeypatch
):
    loaders, load = set(), parts.load
    monkeypatch.setattr(
        parts, "load", lambda *own: loaders.add(threading.get_ident()) or load(*own)
    )
    straight, config = tb.fit(tune("sd15", "straight", steps=6)), tune("sd15", steps=6)
    at_step(2, lambda: [shutil.rmtree(folder) for folder in (cache, config.out / "inputs")])
    assert_same_bits(tb.fit(config), straight)
    assert loaders == {threading.get_ident()}, "an encoder loaded during a step"


def test_encoders_are_freed_before_the_denoiser_loads(tune, monkeypatch):
    loaded, alive_at = [], []

    def watching(load, name):
        def spy(*arguments):
            alive_at.append((name(arguments), {n for n, model in loaded if model() is not None}))
            loaded.append((name(arguments), weakref.ref(model := load(*arguments))))
            return model

        return spy

    monkeypatch.setattr(parts, "load", watching(parts.load, lambda arguments: arguments[1]))
    monkeypatch.setattr(frozen, "load", watching(frozen.load, lambda _: "denoiser"))
    tb.fit(tune("flux-schnell", class_prompt="a dog", class_images=1))
    assert alive_at == [
        ("text_encoder", set()),
        ("text_encoder_2", {"text_encoder"}),
        ("denoiser", set()),
        ("vae", {"denoiser"}),  # to decode the class pictures
        ("vae", set()),
        ("denoiser", set()),
    ]


def test_an_encoder_that_the_device_refuses_stays_on_the_cpu(tune, cache, monkeypatch):
    def refuse(*_, **__):
        raise torch.OutOfMemoryError

    first = tb.fit(tune("flux-schnell", "first"))
    shutil.rmtree(cache)
    monkeypatch.setattr("transformers.T5EncoderModel.to", refuse)
    assert_same_bits(tb.fit(tune("flux-schnell")), first)


def test_stop_is_heard_while_encoding_and_what_was_done_is_kept(tune, encoded, monkeypatch):
    config, write = tune("sd15"), arrays.write

    def write_then_stop(*arguments):
        write(*arguments)
        assert tb.Run(config.out).status.message.startswith("Encoding captions")
        tb.Run(config.out).stop(wait=False)

    with monkeypatch.context() as patch:
        patch.setattr(arrays, "write", write_then_stop)
        assert tb.fit(config).status.state == "stopped"
    assert len(encoded()[0]) == 1
    assert tb.fit(config).status.state == "finished"
    assert len(encoded()[0]) == 5


@pytest.mark.slow
def test_no_picture_or_encoding_stays_in_memory(tune, tmp_path):
    def peak(count):
        for index in range(count):
            save_photo(tmp_path / f"{count}/{index}.png", index).with_suffix(".txt").write_text(
                f"{index}"
            )
        config = tune(
            "flux-schnell", f"run {count}", data=tmp_path / str(count), resolution=128, steps=2
        )
        tracemalloc.start()  # NumPy reports its arrays to it
        try:
            tb.fit(config)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # imports
    one_example = 128 * 128 * 3 + 256 * 32 * 4 + 2 * 4 * 32 * 32 * 4
    assert peak(100) - peak(10) < 90 * one_example / 10


def test_arrays_come_back_bit_for_bit_and_bfloat16_takes_half_the_room(tmp_path):
    full = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    half = (full.view(np.uint32) & 0xFFFF0000).view(np.float32)
    for name, values in (("full", full.T), ("half", half)):
        arrays.write(tmp_path / name, {"x": values})
        assert np.array_equal(arrays.read(tmp_path / name)["x"], values)
    assert (tmp_path / "half").stat().st_size < 0.55 * (tmp_path / "full").stat().st_size
    raw = (tmp_path / "full").read_bytes()
    for place in range(0, 200, 3):
        (tmp_path / "full").write_bytes(raw[:place] + bytes([raw[place] ^ 4]) + raw[place + 1 :])
        with pytest.raises(DamagedError):
            arrays.read(tmp_path / "full")
