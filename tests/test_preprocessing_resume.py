"""Order, batches, resuming and encoding once, in tunebook.preprocessing."""

import itertools
import json
import multiprocessing
import shutil
import subprocess
import sys
import zlib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, Subset

import tunebook as tb
from tests.resuming import (
    LOADERS,
    assert_a_loader_resumes,
    assert_training_resumes,
    joined,
    loader_of,
    through_json,
)
from tests.video import save_clip
from tunebook import preprocessing as pre
from tunebook.data import clips

BUCKETS = {"video_resolution_buckets": [[2, 16, 24], [2, 24, 16]]}
RANDOM = {"shuffle": True, "reshape_mode": "random_crop"}
WIDE, TALL = "0135", "246"


@pytest.fixture
def folder(tmp_path):
    for name in WIDE + TALL:
        size = (64, 32) if name in WIDE else (32, 64)
        save_clip(tmp_path / f"clips/{name}.mkv", int(name), count=4, size=size, fps=2)
        (tmp_path / f"clips/{name}.txt").write_text(name)
    return tmp_path / "clips"


@pytest.fixture
def decoded(monkeypatch):
    """The clips of which any frame was decoded, in order."""
    names, decode = [], clips.decode
    monkeypatch.setattr(clips, "decode", lambda *a: names.append(a[0].file.stem) or decode(*a))
    return names


def wrapped(source, infinite=False, **config):
    is_folder = isinstance(source, Path)
    files = pre.VideoCaptionFilePairDataset(source, infinite) if is_folder else source
    return pre.wrap_iterable_dataset_for_preprocessing(files, "video", BUCKETS | config)


def plain(item):
    return "".join(item["caption"]), zlib.crc32(item["video"].numpy().tobytes())


def captions(items):
    return ["".join(item["caption"]) for item in items]


def test_the_order_follows_from_the_seed_and_the_epoch(folder):
    dataset = wrapped(folder, shuffle=True)
    epochs = [captions(dataset) for _ in range(3)]
    assert all(sorted(epoch) == list("0123456") for epoch in epochs)
    assert len(set(map(tuple, [*epochs, captions(wrapped(folder, shuffle=True, seed=1))]))) == 4
    dataset.set_epoch(1)
    assert captions(dataset) == captions(dataset) == epochs[1]
    endless = wrapped(folder, infinite=True, shuffle=True)
    assert captions(itertools.islice(endless, 21)) == joined(epochs)


@pytest.mark.parametrize(
    ("remainder", "expected"),
    [
        ("keep", ["01", "24", "35", "6"]),
        ("drop", ["01", "24", "35"]),
        ("repeat", ["01", "24", "35", "62"]),
    ],
)
def test_a_batch_is_of_one_bucket(folder, remainder, expected):
    dataset = wrapped(folder, batch_size=2, remainder=remainder)
    assert (captions(dataset), len(dataset)) == (expected, len(expected))
    alone = {item["caption"]: item["video"] for item in wrapped(folder)}
    dataset, seen = wrapped(folder, batch_size=2, remainder=remainder, shuffle=True), set()
    for batch in itertools.chain(*[dataset] * 8):
        assert torch.equal(batch["video"], torch.stack([alone[name] for name in batch["caption"]]))
        seen.update(batch["caption"])
    assert len(seen) == 7


@pytest.mark.parametrize("world", [2, 3, 7])
@pytest.mark.parametrize("remainder", ["keep", "drop", "repeat"])
def test_ranks_take_equally_many_steps(folder, world, remainder):
    size = None if world == 7 else 2
    config = {"shuffle": True, "batch_size": size, "world_size": world, "remainder": remainder}
    ranks = [wrapped(folder, rank=rank, **config) for rank in range(world)]
    for _ in range(3):
        shares = list(map(captions, ranks))
        assert {len(share) for share in shares} == {len(ranks[0])}
        counts = Counter("".join(joined(shares)))
        assert remainder == "drop" or len(counts) == 7
        assert remainder == "repeat" or set(counts.values()) == {1}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"world_size": 2}, '7 items cannot be shared equally among 2 ranks.*"repeat" or "drop"'),
        ({"world_size": 8, "infinite": True}, "cannot be shared equally"),
        ({"rank": 2, "world_size": 2}, "rank is from 0"),
        ({"remainder": "drop"}, "no effect without batch_size"),
        ({"batch_size": 5, "remainder": "drop"}, "fill no batch"),
    ],
)
def test_a_plan_that_cannot_work_is_refused_at_once(folder, config, cause):
    with pytest.raises(tb.TunebookError, match=cause):
        wrapped(folder, **config)


def test_what_would_pass_in_silence_is_said(folder):
    with pytest.warns(tb.TunebookWarning, match="16×24, 2 frames is never used"):
        wrapped(folder, batch_size=4, remainder="drop")
    with pytest.raises(tb.TunebookError, match="need a source with a length"):
        wrapped(iter([]), shuffle=True)
    preprocessor = pre.initialize_preprocessor(0, 7, 1, {"text": lambda caption: caption})
    with pytest.raises(tb.TunebookError, match="already_sharded=True"):
        preprocessor.consume("text", {}, iter(wrapped(folder, world_size=7)))


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("options", LOADERS)
def test_a_stateful_loader_resumes_anywhere(folder, options, sets_epoch):
    config = RANDOM | {"batch_size": 2, "windows": 2, "rank": 1, "world_size": 2}
    assert_a_loader_resumes(lambda: wrapped(folder, **config), options, sets_epoch, plain)


@pytest.mark.parametrize("options", LOADERS)
def test_an_endless_loader_resumes_in_a_later_epoch(folder, options):
    expected = list(map(plain, itertools.islice(wrapped(folder, True, **RANDOM), 30)))
    first, second = (loader_of(wrapped(folder, True, **RANDOM), **options) for _ in range(2))
    found = list(map(plain, itertools.islice(first, 15)))
    second.load_state_dict(through_json(first.state_dict()))
    assert found + list(map(plain, itertools.islice(second, 15))) == expected


@pytest.mark.parametrize("config", [{"reshape_mode": "random_crop"}, RANDOM])
def test_a_dataset_resumes_by_itself_and_decodes_nothing_that_it_skips(folder, config, decoded):
    dataset, items, states = wrapped(folder, **config), [], []
    for _ in range(2):
        for item in dataset:
            items.append(plain(item)), states.append(through_json(dataset.state_dict()))
    for given, state in enumerate(states, 1):
        pre.media._probe.cache_clear(), decoded.clear()
        resumed = wrapped(folder, **config)
        resumed.load_state_dict(state)
        resumed.set_epoch(state["epoch"])
        rest = items[given : 7 if given <= 7 else 14]
        assert list(map(plain, resumed)) == rest
        assert set(decoded) == {name for name, _ in rest}
    resumed.load_state_dict(dataset.state_dict())
    resumed.set_epoch(2)
    assert list(map(plain, resumed)) == list(map(plain, dataset))


@pytest.mark.slow
def test_a_state_goes_to_a_new_process_with_spawned_workers_and_a_copy_of_the_data(
    folder, tmp_path
):
    dataset = wrapped(folder, shuffle=True)
    list(dataset), next(iter(dataset))
    code = f"""
import json, sys, torch
from tunebook import preprocessing as pre
files = pre.VideoCaptionFilePairDataset(sys.argv[1])
data = pre.wrap_iterable_dataset_for_preprocessing(files, "video", {BUCKETS | {"shuffle": True}})
data.load_state_dict(json.loads(sys.argv[2]))
loader = torch.utils.data.DataLoader(
    data, None, num_workers=1, multiprocessing_context="spawn", persistent_workers=True
)
found = [item["caption"] for item in loader]
data.set_epoch(5)
print(*found, *(item["caption"] for item in loader))
"""
    arguments = shutil.copytree(folder, tmp_path / "copy"), json.dumps(dataset.state_dict())
    printed = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)
    dataset.set_epoch(1)
    expected = captions(dataset)[1:]
    dataset.set_epoch(5)
    assert printed.split() == expected + captions(dataset)


@pytest.mark.slow
def test_forked_ranks_count_their_own_epochs(folder):
    dataset, context = wrapped(folder, shuffle=True), multiprocessing.get_context("fork")
    found = context.SimpleQueue()

    def rank():
        loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork")
        found.put([captions(loader), captions(loader)])

    for _ in range(2):
        process = context.Process(target=rank)
        process.start(), process.join(60)
        assert process.exitcode == 0
    assert found.get() == found.get() == [captions(dataset), captions(dataset)]


@pytest.mark.slow
def test_a_dataset_whose_workers_have_the_position_gives_no_false_state(folder):
    dataset = wrapped(folder)
    next(iter(DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork")))
    with pytest.raises(tb.TunebookError, match="StatefulDataLoader"):
        dataset.state_dict()


def test_a_state_of_other_data_or_settings_is_refused(folder):
    state = wrapped(folder, shuffle=True).state_dict()
    with pytest.raises(tb.TunebookError, match="seed was 0, and is 1"):
        wrapped(folder, shuffle=True, seed=1).load_state_dict(state)
    with pytest.raises(tb.TunebookError, match="not what state_dict"):
        wrapped(folder, shuffle=True).load_state_dict({"data": state})
    for change in (
        lambda: (folder / "3.txt").write_text("another"),
        lambda: save_clip(folder / "3.mkv", 9, count=4, fps=2),
    ):
        state, _ = wrapped(folder).state_dict(), change()
        with pytest.raises(tb.TunebookError, match="the data is not the same"):
            wrapped(folder).load_state_dict(state)


def test_a_stream_of_ones_own_resumes_unless_its_items_are_others(folder):
    files = list(pre.VideoCaptionFilePairDataset(folder))
    first, same, other = (wrapped(iter(source)) for source in (files, files, files[::-1]))
    list(itertools.islice(first, 2))
    same.load_state_dict(first.state_dict()), other.load_state_dict(first.state_dict())
    assert captions(same) == list("23456")
    with pytest.raises(tb.TunebookError, match="of other data"):
        captions(other)


class Loop:
    """The loop in the docs, with encoders that draw from each sort of generator."""

    def __init__(self, data, save_dir=None, count=3, ranks=(0, 1), once=False, **options):
        self.data, self.encoded, self.vae = data, [], torch.nn.Identity()
        functions = {"condition": self.condition, "latent": self.latent}
        self.preprocessor = pre.initialize_preprocessor(
            *ranks, count, functions, save_dir, bool(save_dir), **options
        )
        self.consume = self.preprocessor.consume_once if once else self.preprocessor.consume
        self.generator = torch.Generator().manual_seed(3)

    def condition(self, caption):
        return {"caption": caption}

    def latent(self, video, path, vae, generator):
        self.encoded.append(Path(path).stem)
        return {"video": video + torch.rand(()) + torch.rand((), generator=generator)}

    def step(self):
        if self.preprocessor.requires_data:
            self.conditions = self.consume("condition", {}, self.data, cache_samples=True)
            self.latents = self.consume(
                "latent", {"vae": self.vae}, self.data, self.generator, use_cached_samples=True
            )
        return plain(next(self.conditions) | next(self.latents))

    def steps(self, count):
        return [self.step() for _ in range(count)]


@pytest.mark.parametrize("config", [{}, {"shuffle": True}, {"shuffle": True, "batch_size": 2}])
@pytest.mark.parametrize("world", [1, 2])
def test_precomputation_encodes_and_decodes_each_clip_once(
    folder, tmp_path, monkeypatch, config, world
):
    loops = [
        Loop(iter(wrapped(folder, True, **config)), tmp_path, ranks=(rank, world))
        for rank in range(world)
    ]
    decoded, read = [], clips.read_frames
    monkeypatch.setattr(clips, "read_frames", lambda *a: decoded.append(a[0].file.stem) or read(*a))
    given = "".join(name for loop in loops for name, _ in loop.steps(18))
    assert sorted(set(given)) == sorted(decoded) == list("0123456")
    assert sorted(name for loop in loops for name in loop.encoded) == list("0123456")


def test_precomputation_encodes_a_loaders_items_once(folder, tmp_path):
    loop = Loop(iter(loader_of(wrapped(folder, True, shuffle=True))), tmp_path)
    assert (len(set(loop.steps(18))), len(loop.encoded)) == (7, 7)


def test_a_changed_clip_caption_bucket_model_or_file_is_encoded_again(folder, tmp_path):
    loop = Loop(None, tmp_path, count=7)

    def again(**config):
        loop.data, loop.encoded = iter(wrapped(folder, **config)), []
        found, fresh = loop.steps(7), Loop(iter(wrapped(folder, **config)), tmp_path / "fresh", 7)
        assert found == fresh.steps(7)
        return "".join(loop.encoded)

    assert (again(), again(shuffle=True)) == ("0123456", "")
    save_clip(folder / "3.mkv", 9, count=4, fps=2)
    assert again() == "3"
    (folder / "4.txt").write_text("another")
    assert again() == "4"
    assert again(video_resolution_buckets=[[2, 16, 24], [2, 32, 16]]) == TALL
    Path(pre.find_files(tmp_path / pre.PRECOMPUTED_DATA_DIR, "latent-*")[0]).write_bytes(b"")
    assert again() == "0"
    for seed, expected in ((0, "0123456"), (0, ""), (1, "0123456")):
        torch.manual_seed(seed)
        loop.vae = torch.nn.Linear(2, 2)
        assert again() == expected


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [(RANDOM, {}, "with random_crop"), ({}, {"max_bytes": 0}, "reached max_bytes")],
)
def test_what_is_not_kept_is_said_and_does_not_fill_the_disk(
    folder, tmp_path, config, options, cause
):
    loop = Loop(iter(wrapped(folder, True, **config)), tmp_path, **options)
    with pytest.warns(tb.TunebookWarning, match=cause) as warned:
        loop.steps(18)
    files = pre.find_files(tmp_path / pre.PRECOMPUTED_DATA_DIR, "latent-*")
    assert (len(warned), len(loop.encoded), len(files)) == (1, 18, 3)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    ("config", "options"),
    [({}, {}), ({"batch_size": 2}, {}), ({}, {"ranks": (1, 2)}), ({}, {"once": True})],
)
def test_a_preprocessor_resumes_at_any_step(folder, tmp_path, on_disk, config, options):
    def make():
        data = wrapped(folder, True, **({"shuffle": True} if on_disk else RANDOM), **config)
        return Loop(iter(data), on_disk and tmp_path, **options)

    expected, state = make().steps(12), make().preprocessor.state_dict()
    for step in range(10):  # each from the state of the resume before
        loop = make()
        loop.preprocessor.load_state_dict(through_json(state))
        assert loop.step() == expected[step]
        if not options:
            in_round = "".join(name for name, _ in expected[step : step // 3 * 3 + 3])
            assert set(loop.encoded) == set(in_round)
        state = loop.preprocessor.state_dict()
        assert loop.steps(2) == expected[step + 1 : step + 3]
    with pytest.raises(tb.TunebookError, match="num_items was 3, and is 4"):
        Loop(None, on_disk and tmp_path, 4, **options).preprocessor.load_state_dict(state)


def test_in_memory_each_use_has_its_own_draws_and_the_loops_are_left_alone(folder):
    loop, before = Loop(iter(wrapped(folder, True))), torch.get_rng_state()
    assert len(set(loop.steps(14))) == 14
    assert torch.equal(before, torch.get_rng_state())


def test_a_look_at_the_dataset_does_not_move_a_preprocessors_state(folder):
    dataset = wrapped(folder, shuffle=True)
    straight, resumed = Loop(iter(dataset)), Loop(iter(wrapped(folder, shuffle=True)))
    straight.steps(3), next(iter(dataset))
    resumed.preprocessor.load_state_dict(straight.preprocessor.state_dict())
    assert resumed.steps(4) == straight.steps(4)


def test_an_offloaded_model_may_be_a_component(folder, tmp_path):
    loop = Loop(iter(wrapped(folder, True)), tmp_path)
    loop.vae = torch.nn.Linear(2, 2, device="meta")
    assert (len(loop.steps(18)), len(loop.encoded)) == (18, 7)


def test_a_preprocessor_resumes_between_two_epochs(folder):
    datasets = [wrapped(folder, shuffle=True) for _ in range(2)]
    straight = Loop(iter(datasets[0]))
    straight.steps(7)
    with pytest.raises(StopIteration):
        straight.step()
    resumed = Loop(iter(datasets[1]))
    resumed.preprocessor.load_state_dict(through_json(straight.preprocessor.state_dict()))
    straight.data = iter(datasets[0])
    assert resumed.steps(7) == straight.steps(7)


@pytest.mark.parametrize("options", LOADERS[:2])
@pytest.mark.parametrize("steps", [4, 6])
def test_a_preprocessor_resumes_behind_a_stateful_loader(folder, options, steps):
    loaders = [loader_of(wrapped(folder, True, **RANDOM), **options) for _ in range(3)]
    straight = Loop(iter(loaders[0]))
    straight.steps(steps)
    state = through_json(straight.preprocessor.state_dict())
    loaders[1].load_state_dict(state["data"])
    resumed, forgetful = Loop(iter(loaders[1])), Loop(iter(loaders[2]))
    resumed.preprocessor.load_state_dict(state), forgetful.preprocessor.load_state_dict(state)
    assert resumed.steps(6) == straight.steps(6)
    with pytest.raises(tb.TunebookError, match=r"loader\.load_state_dict"):
        forgetful.step()
    for loop in (straight, resumed, forgetful) if options else ():
        loop.data._shutdown_workers()  # which takes seconds if the garbage collector does it
    lost = Loop(iter(list(wrapped(folder))))
    lost.step()
    with pytest.raises(tb.TunebookError, match="no position to save"):
        lost.preprocessor.state_dict()


def video_loss(model, batch):
    video = batch.get("latent", batch)["video"]
    return (model(video.mT.mean(-1).mean(-1)) - video[:, :, :, 0, 0]).square().mean((1, 2))


def linear():
    return torch.nn.Linear(3, 3)


@pytest.mark.parametrize("options", [{}, pytest.param({"loaders": 1}, marks=pytest.mark.slow)])
def test_clips_of_several_buckets_train_and_resume(folder, tmp_path, options):
    def make():
        return wrapped(folder, reshape_mode="random_crop")

    options |= {"batch_size": 2, "held_out": Subset(wrapped(folder), [6, 0, 1])}
    run = assert_training_resumes(linear, make, video_loss, tmp_path, **options)
    batches = [set(map(str, run.batch(step).indices)) for step in range(1, 9)]
    assert {batch <= set(WIDE) for batch in batches} == {False, True}
    dataset = make()
    assert len({plain(dataset[0]) for _ in range(20)}) > 1


def test_precomputed_clips_train_and_resume(folder, tmp_path):
    loops = []

    def make():
        loops.append(loop := Loop(None, tmp_path))
        return loop.preprocessor.precompute(wrapped(folder), {"vae": loop.vae}, loop.generator)

    assert_training_resumes(linear, make, video_loss, tmp_path, batch_size=2)
    assert {"".join(loop.encoded) for loop in loops} == {"0123456"}


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"batch_size": 2}, "Take shuffle, batch_size"), ({"infinite": True}, "leave out infinite")],
)
def test_training_refuses_settings_that_it_would_ignore(folder, tmp_path, config, cause):
    with pytest.raises(tb.TunebookError, match=cause):
        tb.train(linear(), wrapped(folder, **config), video_loss, out=tmp_path / "run")


def test_training_goes_on_after_the_clips_have_moved(folder, tmp_path):
    def train(clips, steps):
        torch.manual_seed(0)
        return tb.train(linear(), wrapped(clips), video_loss, out=tmp_path / "run", steps=steps)

    train(folder, 2)
    assert train(shutil.copytree(folder, tmp_path / "moved"), 4).status.step == 4


@pytest.mark.parametrize("reached", ["by name", "through a helper", "inside a component"])
def test_a_changed_model_that_is_no_component_is_not_served_old_latents(folder, tmp_path, reached):
    vae, calls = torch.nn.Linear(1, 1), []

    def by_name(caption):
        calls.append(caption)
        return vae.bias.item()

    def in_pipeline(caption, pipeline):
        calls.append(caption)
        return pipeline.vae.bias.item()

    function = {"by name": by_name, "inside a component": in_pipeline}.get(
        reached, lambda caption: by_name(caption)
    )
    preprocessor = pre.initialize_preprocessor(0, 1, 7, {"latent": function}, tmp_path, True)
    data, components = iter(wrapped(folder, True)), {"pipeline": SimpleNamespace(vae=vae)}
    for bias, encodings in ((1, 7), (1, 7), (2, 14)):
        torch.nn.init.constant_(vae.bias, bias)
        assert list(preprocessor.consume("latent", components, data)) == [bias] * 7
        assert len(calls) == encodings


def test_a_notebooks_global_model_counts_too(folder, tmp_path):
    cell = {"vae": torch.nn.Linear(1, 1)}
    exec("def encode(caption):\n    return [vae.bias.item() for _ in range(1)][0]", cell)
    preprocessor = pre.initialize_preprocessor(0, 1, 7, {"latent": cell["encode"]}, tmp_path, True)
    data = iter(wrapped(folder, True))
    for _ in range(2):
        cell["vae"] = torch.nn.Linear(1, 1)
        assert set(preprocessor.consume("latent", {}, data)) == {cell["vae"].bias.item()}
