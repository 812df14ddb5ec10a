"""Wrong safetensors files are refused in little memory, before any slow work."""

import json
import math
import os
import struct
import tracemalloc
import zipfile

import pytest

import tunebook as tb


def tensors(shapes, dtype="F32", size=4):
    """Returns a header whose tensors lie end to end, and the number of their bytes."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + size * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    return header, end


PAIR, SIZE = tensors({"x.lora_A.weight": [1, 1], "x.lora_B.weight": [1, 1]})
FACTS = {"format": 1, "base_model": "m", "alphas": {"x": 1}}
LONG = "a" * 60


def changed(**entry):
    return PAIR | {"x.lora_A.weight": PAIR["x.lora_A.weight"] | entry}, SIZE


def noted(key, value, file=(PAIR, SIZE)):
    text = value if isinstance(value, str) else json.dumps(value)
    return file[0] | {"__metadata__": {key: text}}, file[1]


WRONG = {
    "an infinite shape": changed(shape=[math.inf]),
    "a negative shape": changed(shape=[-1, -1]),
    "a shape that its bytes cannot fill": changed(shape=[10**10, 1]),
    "countless axes": changed(shape=[10**9] * 100_000),
    "infinite offsets": changed(data_offsets=[0, math.inf]),
    "a dtype that is a list": changed(dtype=["F32"]),
    "tensors on the same bytes": (dict.fromkeys(PAIR, PAIR["x.lora_A.weight"]), 4),
    "a list for a header": ([], 0),
    "millions of values": (PAIR | {"y": [[]] * 2_000_000}, SIZE),
    "metadata that is a list": (PAIR | {"__metadata__": ["ab"]}, SIZE),
    "metadata that is a number": (PAIR | {"__metadata__": {"tunebook": 1}}, SIZE),
    "half a character": noted("modelspec.trigger_phrase", "\ud800"),
    "nested facts": noted("tunebook", "[" * 300_000),
    "facts that are a list": noted("tunebook", []),
    "an alpha that is text": noted("tunebook", FACTS | {"alphas": {"x": "1"}}),
    "an alpha that is NaN": noted("tunebook", FACTS | {"alphas": {"x": math.nan}}),
    "a kind that is a list": noted("tunebook", FACTS | {"kind": []}),
    "layers of no kind": noted("tunebook", FACTS | {"kind": None}),
    "a family that is a list": noted("tunebook", FACTS | {"family": []}),
    "our own weights in BF16": noted(
        "tunebook", FACTS, tensors(dict.fromkeys(PAIR, (1, 1)), "BF16", 2)
    ),
    "our own weights that do not fit": noted(
        "tunebook", FACTS, tensors(dict.fromkeys(PAIR, (1, 2)))
    ),
    "a nested config": noted("lora_adapter_metadata", "[" * 300_000),
    "an alpha past any float": noted("lora_adapter_metadata", {"lora_alpha": 10**400}),
    "an infinite alpha": noted("lora_adapter_metadata", {"lora_alpha": math.inf}),
    # Matching this would take 2**60 steps, so the test ends only if it is never tried.
    "a pattern that takes for ever": noted(
        "lora_adapter_metadata",
        {"lora_alpha": 1, "alpha_pattern": {"(a+)+b": 2}},
        tensors({f"{LONG}.lora_A.weight": [1, 1], f"{LONG}.lora_B.weight": [1, 1]}),
    ),
    "a whole change of a huge rank": tensors({"diffusion_model.head.head.diff": [20_000, 1]}),
}


def assert_refused_cheaply(path):
    tb.load_adapter  # noqa: B018, so that importing it is not measured
    tracemalloc.start()
    try:
        with pytest.raises(tb.TunebookError, match=path.name):
            tb.load_adapter(path)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def written(folder, header, size):
    raw, path = json.dumps(header).encode(), folder / "a.safetensors"
    path.write_bytes(struct.pack("<Q", len(raw)) + raw + bytes(size))
    return path


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_header_is_refused(tmp_path, fault):
    assert_refused_cheaply(written(tmp_path, *WRONG[fault]))


def test_countless_axes_are_not_multiplied(tmp_path, monkeypatch):
    """Their product would take seconds, and too little memory to be noticed."""
    lengths, prod = [0], math.prod

    def counted(factors):
        lengths.append(len(factors := list(factors)))
        return prod(factors)

    monkeypatch.setattr(math, "prod", counted)
    assert_refused_cheaply(written(tmp_path, *WRONG["countless axes"]))
    assert max(lengths) <= 32


def test_a_file_is_lora_unless_it_names_another_kind(tmp_path):
    adapter = tb.load_adapter(written(tmp_path, *noted("tunebook", FACTS)))
    assert adapter.kind == "lora"
    assert b"kind" not in adapter.to_bytes()
    with pytest.raises(
        tb.TunebookError, match=r'a\.safetensors: .* "other".* only lora, dora, lokr; upgrade'
    ):
        tb.load_adapter(written(tmp_path, *noted("tunebook", FACTS | {"kind": "other"})))


@pytest.mark.parametrize("name", ["a.safetensors", "a.zip"])
def test_a_pipe_is_refused_and_not_waited_for(tmp_path, name):
    os.mkfifo(tmp_path / name)
    assert_refused_cheaply(tmp_path / name)


def test_a_small_checkpoint_that_unpacks_to_a_large_one_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("0000001_adapter.safetensors", bytes(80 << 20))
    assert_refused_cheaply(tmp_path / "a.zip")
