"""Buckets, windows and captions of clips, and what a run does with them."""

import itertools
import shutil

import numpy as np
import pytest
from PIL import Image

import tunebook as tb
from tests.helpers import assert_same_bits, save_photo
from tests.video import gap, save_clip
from tunebook.data import buckets
from tunebook.diffusion import inputs


def test_windows_are_as_long_as_fits_and_span_the_clip_without_overlap():
    chance = np.random.default_rng(0)
    for _ in range(500):
        own, fps = chance.choice([12, 23.976, 24, 25, 30, 60]), float(chance.choice([8, 16, 24]))
        count, most = int(chance.integers(70, 3000)), int(chance.integers(1, 9))
        found = buckets.spread_windows(count, count / own, (9, 17, 49), fps, most)
        length, moments = found[0].frames, count / own * fps
        assert length == max(n for n in (9, 17, 49) if n <= moments + 0.5)
        assert len(found) == min(most, (moments + 0.5) // length) or moments % 1 == 0.5
        assert (found[0].start, {window.fps for window in found}) == (0, {fps})
        assert all(a.first + length <= b.first for a, b in itertools.pairwise(found))
        assert len(found) == 1 or found[-1].end == pytest.approx(count / own, abs=0.51 / fps)


@pytest.mark.parametrize("own", [16, "24000/1001", 24, 25, 30, 60])
def test_a_clip_with_exactly_a_buckets_frames_is_used_whole(film, tmp_path, own):
    save_clip(tmp_path / "cut/a.mkv", count=17, fps=own)
    plan = tb.plan(film("wan", data=tmp_path / "cut", buckets=[17, 32, 64], fps=16, prompt="a"))
    assert plan.buckets == {(17, 32, 64): ["a.mkv"]}
    assert any("its own rate" in warning for warning in plan.warnings) == (own != 16)


def test_buckets_come_from_resolution_and_frames(film, footage):
    save_photo(footage[0] / "still.png", 0, (90, 90))
    save_clip(footage[0] / "blink.mkv", 7, count=4)
    plan = tb.plan(film("wan", buckets=None, resolution=64, frames=[1, 9, 17], prompt="a"))
    assert plan.buckets == {
        (1, 64, 64): ["still.png"],
        (9, 48, 80): ["wide.mkv"],
        (9, 80, 48): ["tall.mkv"],
        (17, 48, 80): ["long.mkv"],
    }
    assert plan.warnings[0].endswith(
        "blink.mkv: is shorter than every bucket: 4 frames in 0.17 s, and the shortest has 9"
    )
    with pytest.raises(ValueError, match="give one or the other"):
        film("wan", frames=9)


def test_a_short_clip_is_left_out_with_a_warning_and_samples_take_the_usual_shape(film, footage):
    save_clip(footage[0] / "blink.mkv", 7, count=4)
    options = {"buckets": [(17, 64, 32), (9, 32, 64)], "preview_every": 9, "evaluate_every": 9}
    with pytest.warns(tb.TunebookWarning, match="left out.*\n  blink.mkv: is shorter"):
        run = tb.fit(film("ltx-video", **options, prompt="a"))
    assert {path for step in range(1, 5) for path in run.batch(step).paths} == set(footage[1])
    assert run.samples().shape == (1, 9, 32, 64, 3)


def test_random_crops_and_flips_hold_still_through_a_clip(film, tmp_path):
    original = save_clip(tmp_path / "one/a.mkv", size=(96, 32))
    options = {"buckets": [9, 32, 32], "crops": 3, "flip": True, "prompt": "a", "batch_size": 8}
    run = tb.fit(film("ltx-video", data=tmp_path / "one", **options))
    ways = [
        each[:, :, at : at + 32] for each in (original, original[:, :, ::-1]) for at in (0, 32, 64)
    ]
    seen = set()
    for batch in map(run.batch, range(1, 5)):
        for clip, name in zip(batch.pixels, batch.inputs, strict=True):
            seen.add(nearest := min(range(6), key=lambda way: gap(clip, ways[way])))
            middle = Image.open(inputs.input_path(run.folder, name))
            assert np.array_equal(middle, ways[nearest][4])
    assert len(seen) == 6


def test_held_out_clips_are_measured_and_a_changed_clip_is_named(film, footage, stopped_at):
    save_clip(footage[0] / "held/other.mkv", 5)
    config = film("ltx-video", held_out=footage[0] / "held", prompt="a", evaluate_every=2)
    run = stopped_at(config, 2)
    assert list(run.held_out_loss()) == [0, 2]
    save_clip(footage[0] / "wide.mkv", 6)
    with pytest.raises(tb.TunebookError, match=r"wide\.mkv: the clip changed"):
        tb.resume(run)
    with pytest.raises(tb.TunebookError, match=r"fps was 24\.0 and is now 12\.0"):
        tb.resume(run, fps=12)


def test_a_model_of_pictures_ignores_clips_and_takes_a_gifs_first_frame(
    configure, photos, stopped_at
):
    first, second = (Image.open(photos / f"{number}.png") for number in (0, 1))
    first.save(photos / "moving.gif", save_all=True, append_images=[second])
    straight, run = tb.fit(configure("straight")), stopped_at(configure(), 3)
    assert "moving.gif" in run.batch(1).paths + run.batch(2).paths
    save_clip(photos / "0.mkv"), (photos / "live.MOV").write_text("not even whole")
    assert_same_bits(tb.resume(run), straight)
    with pytest.raises(tb.TunebookError, match="is not a video model, so fps does not apply"):
        tb.fit(configure("other", fps=8))


NAMES = ["a.mkv", "more/b é.mkv", "c.png"]
LISTS = {
    "plain": ("a.mkv\nmore/b é.mkv\nc.png\n", "one\nit’s two\nthree\n"),
    "no last newline": ("a.mkv\nmore/b é.mkv\nc.png", "one\nit’s two\nthree\n\n\n"),
    "spaced out": ("\na.mkv\nmore/b é.mkv\n\nc.png", "one\n\nit’s two\n\nthree"),
    "windows": ('".\\a.mkv"\r\nmore\\B é.MKV \r\nc.png\r\n', " one\r\nit’s two\r\nthree\r\n"),
}


@pytest.fixture
def uncaptioned(tmp_path):
    save_clip(tmp_path / NAMES[0], 0), save_clip(tmp_path / NAMES[1], 1)
    save_photo(tmp_path / NAMES[2], 2)
    return tmp_path


def captions(folder):
    report = tb.check(folder)
    by_path = {item.path: item.caption for item in report.items}
    return [by_path[name] for name in NAMES], list(map(str, report.problems))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("form", LISTS)
def test_prompts_go_with_videos_line_by_line(uncaptioned, form, encoding):
    for name, text in zip(("videos.txt", "Prompts.txt"), LISTS[form], strict=True):
        (uncaptioned / name).write_bytes(text.encode(encoding))
    read, problems = captions(uncaptioned)
    assert read == ["one", "it’s two", "three"]
    assert ["as Windows-1252" in each for each in problems] == [True] * 2 * (encoding == "cp1252")


@pytest.mark.parametrize(
    ("prompts", "expected", "problem"),
    [
        ("one\n\nthree", ["one", None, "three"], None),
        ("one\ntwo\n", [None] * 3, "names 3 files and prompt.txt has 2 captions"),
        ("one\ntwo\nand more\nthree", [None] * 3, "names 3 files and prompt.txt has 4 captions"),
    ],
)
def test_lists_that_do_not_line_up_are_never_guessed_at(uncaptioned, prompts, expected, problem):
    (uncaptioned / "videos.txt").write_text("\n".join(NAMES))
    (uncaptioned / "prompt.txt").write_text(prompts)
    found, problems = captions(uncaptioned)
    assert (found, len(problems)) == (expected, bool(problem))
    assert all(problem in each for each in problems)


def test_a_metadata_file_may_call_its_column_video(uncaptioned):
    rows = (f"{number};{name}" for number, name in enumerate([*NAMES, "gone.mp4"]))
    (uncaptioned / "metadata.csv").write_text("\n".join(["Prompt;Video", *rows]))
    found, (problem,) = captions(uncaptioned)
    assert (found, "line 5" in problem) == (["0", "1", "2"], True)


def test_a_run_moved_with_its_clips_resumes(film, footage, stopped_at, tmp_path_factory, tmp_path):
    straight = tb.fit(film("ltx-video", "straight"))
    stopped_at(film("ltx-video"), 2)
    moved = tmp_path_factory.mktemp("moved")
    for name in ("run", "clips"):
        shutil.move(tmp_path / name, moved / name)
    assert_same_bits(tb.resume(moved / "run"), straight)
