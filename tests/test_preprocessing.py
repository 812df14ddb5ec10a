"""tunebook.preprocessing, used as another training loop would use it."""

import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

import tunebook as tb
from tests.helpers import ROOT, save_photo
from tests.video import BUNNY, gap, numbers, save_clip, shown_by_ffmpeg
from tunebook import preprocessing
from tunebook.data import clips
from tunebook.preprocessing import (
    PRECOMPUTED_DATA_DIR,
    ImageCaptionFilePairDataset,
    InMemoryDistributedDataPreprocessor,
    PrecomputedDistributedDataPreprocessor,
    VideoCaptionFilePairDataset,
    find_files,
    initialize_preprocessor,
    wrap_iterable_dataset_for_preprocessing,
)

COUNT = 5
# A clip's corner has its seed in blue, and its caption is that number.
PROCESSORS = {
    "condition": lambda caption: {"clip": int(caption)},
    "latent": lambda video: {"clip": int(in_bytes(video)[0, 0, 0, 2]), "latent": video[:, :, ::8]},
}
both_ways = pytest.mark.parametrize("on_disk", [False, True])


def in_bytes(video):
    return ((video.movedim(-3, -1) + 1) * 127.5).round().byte().numpy()


def bucketed(source, infinite=False, **config):
    files = VideoCaptionFilePairDataset(source, infinite) if isinstance(source, Path) else source
    config = {"video_resolution_buckets": [[2, 32, 64]]} | config
    return wrap_iterable_dataset_for_preprocessing(files, "video", config)


@pytest.fixture
def folder(tmp_path):
    for number in range(COUNT):
        save_clip(tmp_path / f"clips/{number}.mkv", number, count=4, fps=2)
        (tmp_path / f"clips/{number}.txt").write_text(str(number))
    return tmp_path / "clips"


@pytest.fixture
def make(tmp_path, on_disk):
    def preprocessor(count, rank=0, world=1, functions=PROCESSORS, **options):
        return initialize_preprocessor(rank, world, count, functions, tmp_path, on_disk, **options)

    return preprocessor


def pairs(consume, stream):
    conditions = consume("condition", {}, stream, cache_samples=True)
    latents = consume("latent", {}, stream, use_cached_samples=True, drop_samples=True)
    return zip(conditions, latents, strict=True)


def served(found):
    """The clips' numbers, once each condition is seen to be its latent's own."""
    found = [(condition["clip"], latent["clip"]) for condition, latent in found]
    assert all(condition == latent for condition, latent in found)
    return [number for number, _ in found]


@both_ways
def test_rounds_stay_paired_and_a_finite_dataset_ends_cleanly(make, folder, on_disk):
    preprocessor, stream, rounds = make(2), iter(bucketed(folder)), []
    kind = (
        PrecomputedDistributedDataPreprocessor if on_disk else InMemoryDistributedDataPreprocessor
    )
    assert isinstance(preprocessor, kind)
    for _ in range(4):
        assert preprocessor.requires_data
        found, wants = [], []
        for pair in pairs(preprocessor.consume, stream):
            found.append(pair), wants.append(preprocessor.requires_data)
        assert wants == [at == len(found) - 1 for at in range(len(found))]
        rounds.append(served(found))
    assert rounds == [[0, 1], [2, 3], [4], []]


@both_ways
def test_kinds_stay_paired_without_the_cache_flags_and_over_one_cache(make, folder):
    preprocessor, stream = make(2), iter(bucketed(folder, infinite=True))
    for expected, flags in (([0, 1], {}), ([2, 3], {}), ([4, 0], {"cache_samples": True})):
        latents = preprocessor.consume("latent", {}, stream, **flags)
        conditions = preprocessor.consume("condition", {}, stream, **flags)
        assert served(zip(conditions, latents, strict=True)) == expected
    assert served(pairs(preprocessor.consume, stream)) == [1, 2]
    for _ in range(2):
        preprocessor.consume("condition", {}, stream)
    with pytest.raises(tb.TunebookError, match="would not be paired"):
        preprocessor.consume("latent", {}, stream)


@both_ways
def test_consume_once_cycles_and_an_item_may_be_taken_apart(make, folder):
    preprocessor, seen = make(9), []
    for condition, latent in itertools.islice(
        pairs(preprocessor.consume_once, iter(bucketed(folder))), 23
    ):
        seen += served([(condition, latent)])
        assert latent["latent"].abs().max() <= 1
        latent.pop("latent").mul_(100)
        assert not preprocessor.requires_data
    assert seen == [number % COUNT for number in range(23)]


@both_ways
@pytest.mark.parametrize("world", [2, 3, 5])
@pytest.mark.parametrize("source", ["finite", "infinite", "foreign"])
def test_ranks_share_the_data_out_and_decode_only_their_own(
    make, folder, monkeypatch, world, source, on_disk
):
    dataset = (
        list(bucketed(folder)) if source == "foreign" else bucketed(folder, source == "infinite")
    )
    reads, read = [], clips.read_frames
    monkeypatch.setattr(
        clips, "read_frames", lambda *a: reads.append(int(a[0].file.stem)) or read(*a)
    )
    # Every rank writes before any reads.
    ranks = [pairs(make(4, rank, world).consume, iter(dataset)) for rank in range(world)]
    shares = [served(each) for each in ranks]
    assert sorted(itertools.chain(*map(set, shares))) == list(range(COUNT))
    assert source != "infinite" or {len(share) for share in shares} == {4}
    encoded = [n for share in shares for n in (dict.fromkeys(share) if on_disk else share)]
    assert reads == ([] if source == "foreign" else encoded)


@both_ways
@pytest.mark.parametrize("infinite", [False, True])
def test_a_rank_with_nothing_fails_clearly(make, folder, infinite):
    with pytest.raises(tb.TunebookError, match="rank 6 of 8 has no items"):
        make(2, 6, 8).consume("latent", {}, iter(bucketed(folder, infinite)))
    own = make(2, 6, 8, already_sharded=True)
    assert served(pairs(own.consume, iter(bucketed(folder, infinite)))) == [0, 1]


@both_ways
def test_an_item_comes_back_as_it_was_without_the_models(make, folder):
    whole = torch.arange(12.0).view(3, 4).bfloat16()
    item = {"t": whole.T, "shared": [whole, whole[0]], "pair": (1, float("inf")), 7: None}
    item |= {"array": np.arange(3, dtype=np.int16)[::-1], "n": np.float32(2), "at": Path("é")}

    def process(**given):
        assert isinstance(given["vae"], torch.nn.Module)
        return given | item | {"device": given["generator"].device.type}

    models, generator = {"vae": torch.nn.Identity()}, torch.Generator().manual_seed(4)
    preprocessor = make(1, functions={"latent": process})
    (found,) = preprocessor.consume("latent", models, iter(bucketed(folder)), generator)
    assert repr({key: found.pop(key) for key in item}) == repr(item)
    assert found.pop("video").shape == (2, 3, 32, 64)
    assert found == {
        "path": str(folder / "0.mkv"),
        "caption": "0",
        "fps": 2,
        "start": 0,
        "device": "cpu",
    }


@pytest.mark.parametrize("on_disk", [True])
def test_files_are_safetensors_and_json_and_a_stale_or_foreign_one_is_never_served(
    make, folder, tmp_path
):
    saved = tmp_path / PRECOMPUTED_DATA_DIR
    for rank in (0, 1):
        old = make(3, rank, 2).consume("condition", {}, iter(bucketed(folder)))
    (saved / "condition-9.pt").write_bytes(pickle.dumps({"clip": 9}))
    stream = iter(bucketed(folder))
    next(stream)
    new = make(2).consume("condition", {}, stream)
    first, second = find_files(saved, "condition-*.safetensors")
    assert find_files(tmp_path, "*.pt", depth=1) == [str(saved / "condition-9.pt")]
    with safetensors.safe_open(first, "pt") as file:
        assert "clip" in json.dumps(json.loads(file.metadata()["tunebook_item"]))
    with pytest.raises(tb.TunebookError, match=r"rank1-000000\.safetensors: cannot be read"):
        next(old)
    Path(first).write_bytes(Path(second).read_bytes())
    with pytest.raises(
        tb.TunebookError, match=r"rank0-000000\.safetensors: is not what was written"
    ):
        next(new)
    assert list(new) == [{"clip": 2}]


@pytest.mark.parametrize("on_disk", [True])
def test_a_failed_write_leaves_no_half_file(make, folder, tmp_path, monkeypatch):
    with pytest.raises(tb.TunebookError, match=r"item\['a'\]\[0\] is a set, which only pickle"):
        make(1, functions={"x": lambda: {"a": [{1}]}}).consume("x", {}, iter(bucketed(folder)))

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(tb.TunebookError, match="No space left"):
        make(1).consume("latent", {}, iter(bucketed(folder)))
    assert not any((tmp_path / PRECOMPUTED_DATA_DIR).iterdir())


def test_each_way_to_reshape_matches_the_ffmpeg_command():
    def first(**config):
        dataset = bucketed([{"video": BUNNY}], video_resolution_buckets=[[3, 72, 72]], **config)
        video = next(iter(dataset))["video"]
        assert (video.dtype, video.is_contiguous()) == (torch.float32, True)
        return in_bytes(video)

    def theirs(size):
        return shown_by_ffmpeg(BUNNY, size, "trim=end_frame=3", ":in_color_matrix=bt709")

    wide, lefts = theirs((128, 72)), set()
    assert gap(first(), theirs((72, 72))) < 1
    assert gap(first(reshape_mode="center_crop"), wide[:, :, 28:100]) < 1
    for seed in (0, 0, 1, 2):
        ours = first(reshape_mode="random_crop", seed=seed)
        (left,) = (at for at in range(57) if gap(ours, wide[:, :, at : at + 72]) < 1)
        lefts.add(left)
    assert len(lefts) == 3


def test_a_long_clip_gives_windows_at_its_true_speed(tmp_path):
    save_clip(path := tmp_path / "long.mkv", count=300, size=(64, 64), fps=30)
    source, buckets = [{"video": path}], [[5, 32, 32], [3, 32, 32]]
    (own,) = bucketed(source, video_resolution_buckets=buckets)
    assert (numbers(in_bytes(own["video"])), own["fps"]) == ([0, 1, 2, 3, 4], 30)
    found = list(bucketed(source, video_resolution_buckets=buckets, fps=10, windows=2))
    assert [numbers(in_bytes(each["video"])) for each in found] == [
        [0, 3, 6, 9, 12],
        [285, 288, 291, 294, 297],
    ]
    assert [each["start"] for each in found] == [0, 9.5]


def test_what_cannot_be_used_is_named_once_and_never_hangs(folder):
    save_clip(folder / "1.mkv", count=1)
    (folder / "2.mkv").write_bytes((folder / "2.mkv").read_bytes()[:-500])
    save_photo(folder / "5.png", 0), (folder / "5.txt").write_text("5")
    with pytest.warns(tb.TunebookWarning) as warned:
        found = list(itertools.islice(bucketed(folder, infinite=True, id_token="sks"), 8))
    assert [(each["caption"], len(each["video"])) for each in found] == [
        *(("sks 0", 2), ("sks 3", 2), ("sks 4", 2), ("sks 5", 1))
    ] * 2
    short, cut = (str(warning.message) for warning in warned)
    assert "1.mkv: is left out, since it is shorter than every bucket" in short
    assert "2.mkv: is left out, since it is cut short" in cut
    (folder / "5.png").unlink(), (folder / "5.txt").unlink()
    files = VideoCaptionFilePairDataset(folder, infinite=True)
    for source in (files, itertools.cycle([{"video": folder / "0.mkv"}])):
        with pytest.warns(tb.TunebookWarning), pytest.raises(tb.TunebookError, match="no item can"):
            next(iter(bucketed(source, video_resolution_buckets=[[9, 8, 8]])))


def test_pictures_from_files_pil_images_and_tensors(photos):
    save_photo(photos / "4.png", 4, (30, 60))
    opened = [Image.open(photos / f"{number}.png") for number in range(5)]
    sizes = [(32, 16)] * 4 + [(16, 32)]
    theirs = [p.resize(s, Image.Resampling.BICUBIC) for p, s in zip(opened, sizes, strict=True)]
    tensors = [torch.from_numpy(np.array(picture)).permute(2, 0, 1) for picture in opened]
    given = opened, tensors, [each / 127.5 - 1 for each in tensors]
    sources = [ImageCaptionFilePairDataset(photos), VideoCaptionFilePairDataset(photos)]
    sources += [[{"image": x, "caption": f"caption {n}"} for n, x in enumerate(g)] for g in given]
    for source in sources:
        config = {"image_resolution_buckets": [[16, 32], [32, 16]]}
        found = list(wrap_iterable_dataset_for_preprocessing(source, "image", config))
        assert [each["caption"] for each in found] == [f"caption {n}" for n in range(5)]
        assert all(map(np.array_equal, (in_bytes(each["image"]) for each in found), theirs))


class Relabelled(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return (item | {"caption": item["caption"] + "!"} for item in self.source)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda files: files, list, Relabelled])
def test_a_data_loaders_workers_give_each_item_once(folder, wrap):
    dataset = bucketed(wrap(VideoCaptionFilePairDataset(folder)))
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert sorted(item["caption"][0] for item in loader) == list("01234")


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_random_crops_are_new_in_each_epoch(folder, workers):
    dataset = bucketed(folder, video_resolution_buckets=[[2, 32, 16]], reshape_mode="random_crop")
    loader = DataLoader(dataset, COUNT, num_workers=workers)
    ((first,), (second,)) = list(loader), list(loader)
    assert not torch.equal(first["video"], second["video"])


def test_a_module_may_be_the_processor_and_builds_no_graph(folder):
    class Encoder(torch.nn.Conv2d):
        def forward(self, video):
            return {"latent": super().forward(video)}

    preprocessor = initialize_preprocessor(0, 1, 1, {"latent": Encoder(3, 4, 8, 8)})
    (item,) = preprocessor.consume("latent", {}, iter(bucketed(folder)))
    assert (item["latent"].shape, item["latent"].requires_grad) == ((2, 4, 4, 8), False)
    with pytest.raises(tb.TunebookError, match="item 0: a tensor is uint8, or"):
        list(bucketed([{"video": torch.full((2, 3, 8, 8), 200.0)}]))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"reshape_mod": "bicubic"}, "nearest valid names are reshape_mode"),
        ({"reshape_mode": "zoom"}, "center_crop"),
        ({"video_resolution_buckets": [[32, 32]]}, "video_resolution_buckets.0"),
        ({"video_resolution_buckets": None}, "needs video_resolution_buckets"),
    ],
)
def test_a_bad_config_is_refused_at_once(folder, config, cause):
    with pytest.raises(tb.TunebookError, match=cause):
        bucketed(folder, **config)


def test_the_docs_list_every_name():
    page = (ROOT / "docs/preprocessing.md").read_text()
    assert [name for name in preprocessing.__all__ if f"`{name}" not in page] == []
