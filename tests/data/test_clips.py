"""Reading clips, against the ffmpeg command and against frames that carry their own numbers."""

import json
import os
import shutil
import tracemalloc

import av
import numpy as np
import pytest
from PIL import Image

import tunebook as tb
from tests.video import BUNNY, ffmpeg, gap, moving, numbers, save_clip, shown_by_ffmpeg
from tunebook import cli
from tunebook.data import clips
from tunebook.data.data_file import Window

H264 = ("-c:v", "libx264", "-preset", "veryfast", "-g", 50, "-sc_threshold", 0)
TAGS = ("-color_primaries", "bt709", "-color_trc", "bt709", "-colorspace")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """100 frames of the bunny at 25 fps, with B-frames, and keyframes at 0 and 50."""
    path = tmp_path_factory.mktemp("plain") / "plain.mp4"
    ffmpeg("-i", BUNNY, "-frames:v", 100, "-s", "320x180", *H264, "-movflags", "+faststart", path)
    return path


def every_frame(path, size=None):
    clip = clips.probe(path)
    return clips.read_frames(clip, range(clip.frames), size or clip.size)


def window(path, first, count, fps):
    clip = clips.probe(path)
    return clips.read_frames(clip, clip.numbers(Window(first, count, fps)), clip.size)


def problems(folder):
    return {problem.path: problem.message for problem in tb.check(folder).problems}


SAVED = {
    "plain.mp4": ("-c", "copy"),
    "PHONE.MOV": ("-c", "copy"),
    "fragments.mp4": ("-c", "copy", "-movflags", "frag_keyframe+empty_moov"),
    "late start.mkv": ("-c", "copy", "-output_ts_offset", 10),
    "longer sound.mkv": ("-f", "lavfi", "-i", "sine=d=7", "-c:v", "copy"),
    "camcorder.mts": ("-c", "copy"),
    "old.flv": ("-c", "copy"),
    "unordered stamps.avi": H264,
    "xvid.avi": ("-c:v", "mpeg4", "-bf", 2),
    "packed.avi": ("-c:v", "libxvid", "-bf", 2),
    "patchy stamps.mpg": ("-s", "96x64", "-b:v", "20k"),
    "full range.avi": ("-c:v", "mjpeg"),
    "dvd.mpg": (),
    "old.wmv": (),
    "no count.webm": ("-c:v", "libvpx", "-deadline", "realtime", "-live", 1),
    "10 bits.mp4": ("-pix_fmt", "yuv420p10le", *H264),
    "hevc.mp4": (
        "-c:v",
        "libx265",
        "-preset",
        "ultrafast",
        "-x265-params",
        "keyint=30:log-level=0",
    ),
    "prores.mov": ("-c:v", "prores"),
    "grey.mkv": ("-c:v", "ffv1", "-pix_fmt", "gray"),
    "bt709.mp4": (*H264, *TAGS, "bt709"),
    "full range.mp4": (*H264, "-vf", "scale=out_range=pc", "-color_range", "pc"),
    "odd sides.mkv": ("-c:v", "ffv1", "-s", "321x181"),
    "moving.gif": (),
}


@pytest.mark.parametrize("name", SAVED)
def test_frames_match_the_ffmpeg_commands_from_the_start_and_after_a_seek(plain, tmp_path, name):
    ffmpeg("-i", plain, *SAVED[name], path := tmp_path / name)
    clip = clips.probe(path)
    theirs = shown_by_ffmpeg(path, clip.size)
    assert (clip.frames, clip.seconds) == (len(theirs), pytest.approx(len(theirs) / 25, abs=0.1))
    assert len(theirs) >= 98
    ours = every_frame(path)
    assert gap(ours, theirs) < 1  # newer FFmpeg puts chroma where the file says
    assert np.array_equal(window(path, 61, 35, 25), ours[61:96])
    assert gap(every_frame(path, (96, 64)), shown_by_ffmpeg(path, (96, 64))) < 1


@pytest.mark.parametrize("degrees", [90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_a_phones_clip_is_upright(plain, tmp_path, degrees, is_mirrored):
    with av.open(str(plain)) as source, av.open(str(tmp_path / "phone.mp4"), "w") as turned:
        stream = turned.add_stream_from_template(source.streams.video[0])
        stream.set_display_rotation(degrees, hflip=is_mirrored)
        for packet in (packet for packet in source.demux(video=0) if packet.size):
            packet.stream = stream
            turned.mux(packet)
    size = (320, 180) if degrees == 180 else (180, 320)
    (item,) = tb.check(tmp_path).items
    assert (item.width, item.height) == size
    assert gap(every_frame(item.file), shown_by_ffmpeg(item.file, size)) < 1
    assert gap(every_frame(item.file, (32, 64)), shown_by_ffmpeg(item.file, (32, 64))) < 1.5


@pytest.mark.parametrize(
    ("name", "options"),
    [("stream.mp4", ("-vf", "setsar=4/3", *H264)), ("box.mkv", ("-c", "copy", "-aspect", "64:27"))],
)
def test_pixels_that_are_not_square_are_widened(plain, tmp_path, name, options):
    ffmpeg("-i", plain, *options, path := tmp_path / name)
    assert clips.probe(path).size == (427, 180)
    assert gap(every_frame(path), shown_by_ffmpeg(path, (427, 180))) < 1


@pytest.mark.parametrize(
    ("size", "matrix", "tag"),
    [
        ("1280x720", "bt709", None),
        ("720x1280", "bt709", None),
        ("720x576", "bt601", None),
        ("1280x720", "bt601", "smpte170m"),
        ("320x180", "bt709", "bt709"),
    ],
)
def test_a_colour_comes_back_with_its_tag_or_as_players_guess(tmp_path, size, matrix, tag):
    source = ("-f", "lavfi", "-i", f"color=0x20C040:s={size}:d=0.1,format=rgb24")
    coding = ("-vf", f"scale=out_color_matrix={matrix},format=yuv420p", *H264)
    ffmpeg(*source, *coding, *((*TAGS, tag) if tag else ()), path := tmp_path / "green.mp4")
    # With the other matrix, green is 25 levels out.
    assert np.abs(every_frame(path, (8, 8)) - np.array([0x20, 0xC0, 0x40])).max() <= 2


def test_a_copy_of_an_avi_a_second_track_and_late_sound(plain, tmp_path):
    ffmpeg("-i", plain, "-c", "copy", "-bsf:v", "h264_mp4toannexb", raw := tmp_path / "raw.h264")
    ffmpeg("-r", 25, "-i", raw, "-c", "copy", tmp_path / "unordered.mp4")
    other = ("-f", "lavfi", "-i", "color=s=32x32:d=1", "-i", plain, "-map", 0, "-map", 1)
    chosen = ("-c:v:1", "copy", "-disposition:0", 0, "-disposition:1", "default")
    ffmpeg(*other, *chosen, tmp_path / "two.mkv")
    theirs = shown_by_ffmpeg(tmp_path / "unordered.mp4", (320, 180))
    assert gap(window(tmp_path / "unordered.mp4", 60, 30, 25), theirs[60:90]) < 1
    assert np.array_equal(every_frame(tmp_path / "two.mkv"), every_frame(plain))
    sound = ("-itsoffset", 100, "-f", "lavfi", "-i", "sine=d=1")
    ffmpeg("-f", "lavfi", "-i", "color=s=32x32:d=120", *sound, late := tmp_path / "late.flv")
    assert len(window(late, 2990, 10, 25)) == 10


def test_a_webms_transparency_lies_on_white(tmp_path):
    source = ("-f", "lavfi", "-i", "color=black@0.5:s=32x32:d=0.2,format=yuva420p")
    ffmpeg(*source, "-c:v", "libvpx-vp9", path := tmp_path / "glass.webm")
    assert np.abs(every_frame(path) - 127.5).max() < 2


@pytest.mark.parametrize(
    ("curve", "primaries"),
    [("arib-std-b67", "bt2020"), ("smpte2084", "bt2020"), ("bt709", "smpte432")],
)
def test_hdr_and_wide_colours_come_back_and_highlights_keep_their_order(
    plain, tmp_path, curve, primaries
):
    wide = f"zscale=min=170m:pin=709:tin=709:rin=tv:t={curve}:p={primaries}:m=2020_ncl:npl=203"
    tags = ("-color_trc", curve, "-color_primaries", primaries, "-colorspace", "bt2020nc")
    tags += (*H264, "-qp", 0)
    ffmpeg(
        "-i",
        plain,
        "-frames:v",
        2,
        "-vf",
        f"{wide},format=yuv444p10le",
        *tags,
        path := tmp_path / "a.mov",
    )
    original = shown_by_ffmpeg(plain, (80, 45))[:2]
    unmapped, middling = shown_by_ffmpeg(path, (80, 45)), original.max(axis=-1) < 180
    errors = [
        np.abs(each - original.astype(int))[middling].mean()
        for each in (every_frame(path, (80, 45)), unmapped)
    ]
    assert errors[0] < min(errors[1] / 2, 4)

    ramp = "nullsrc=s=256x16:d=0.04,format=yuv420p10le,geq=lum=64+X*876/255:cb=512:cr=512"
    ffmpeg("-f", "lavfi", "-i", ramp, *tags, path := tmp_path / "ramp.mov")
    greys = every_frame(path)[0, 8, 16 : 210 if curve == "smpte2084" else 256 : 16, 1].astype(int)
    assert np.diff(greys).min() > 0
    assert greys[-1] > 235


def test_a_gif_keeps_its_delays_and_lies_on_white(tmp_path):
    pictures = [Image.fromarray(frame).convert("RGBA") for frame in moving(0, 3, (16, 16))]
    for picture in pictures:
        picture.paste((0, 0, 0, 0), (8, 8, 16, 16))
    path, options = tmp_path / "a.gif", {"duration": [100, 500, 200], "disposal": 2}
    pictures[0].save(path, save_all=True, append_images=pictures[1:], **options)
    clip = clips.probe(path)
    assert clip.seconds == 0.8
    assert clip.numbers(Window(0, 8, 10)) == [0, 1, 1, 1, 1, 1, 2, 2]
    assert every_frame(path)[:, 10:, 10:].min() == 255
    pictures[0].save(tmp_path / "still.gif")
    assert [item.frames for item in tb.check(tmp_path).items] == [3, None]


@pytest.mark.parametrize(
    ("own", "fps", "expected"),
    [
        (60, 30, range(0, 80, 2)),  # whose stamps are rounded to milliseconds
        (60, 15, range(0, 160, 4)),
        (24, 16, [n * 3 // 2 for n in range(40)]),
        (25, 16, [round(n * 25 / 16 - 0.05) for n in range(40)]),
        (12, 24, [n // 2 for n in range(40)]),
        ("24000/1001", 24, range(40)),
    ],
)
def test_motion_keeps_its_speed_at_another_rate(tmp_path, own, fps, expected):
    save_clip(path := tmp_path / "a.mkv", count=160, size=(8, 8), fps=own)
    assert numbers(window(path, 0, 40, fps)) == list(expected)


def test_a_late_window_of_an_ntsc_clip_repeats_no_frame(tmp_path):
    save_clip(path := tmp_path / "a.mkv", count=700, size=(8, 8), fps="30000/1001")
    for first in (430, 480, 500, 560):  # where the two rates are half a frame apart
        assert set(np.diff(numbers(window(path, first, 97, 30)))) == {1}


def test_a_variable_rate_is_followed_by_time(tmp_path):
    times = [*range(0, 1000, 20), *range(1000, 2000, 200), *range(2000, 3000, 20)]
    save_clip(path := tmp_path / "a.mkv", size=(8, 8), times=times, fps=50)
    on_screen = [max(n for n, time in enumerate(times) if time <= 100 * k) for k in range(30)]
    assert numbers(window(path, 0, 30, 10)) == on_screen
    assert numbers(window(path, 11, 12, 10)) == on_screen[11:23]


def test_an_mp4_trimmed_by_stream_copy_has_the_frames_that_play(plain, tmp_path, capsys):
    ffmpeg("-ss", 0.6, "-i", plain, "-c", "copy", path := tmp_path / "trimmed.mp4")
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == 100
    assert cli.main(["check", str(tmp_path), "--json"]) == 0
    facts = {"caption": None, "width": 320, "height": 180, "frames": 85, "seconds": 3.4}
    assert json.loads(capsys.readouterr().out)["items"] == [{"path": "trimmed.mp4", **facts}]
    assert np.array_equal(every_frame(path), every_frame(plain)[15:])


@pytest.mark.parametrize("name", ["plain.mp4", "camcorder.mts"])
def test_a_clip_that_begins_between_keyframes_starts_where_it_can_be_shown(plain, tmp_path, name):
    ffmpeg("-i", plain, "-ss", 0.6, "-c", "copy", "-copyinkf", path := tmp_path / name)
    assert np.array_equal(every_frame(path), every_frame(plain)[50:])


@pytest.mark.parametrize(
    "name",
    [
        *("plain.mp4", "fragments.mp4", "PHONE.MOV", "late start.mkv", "longer sound.mkv"),
        *("no count.webm", "xvid.avi", "moving.gif"),
    ],
)
def test_a_clip_that_is_cut_short_is_listed(plain, tmp_path, name):
    first = ("-movflags", "+faststart") * (name == "plain.mp4")
    ffmpeg("-i", plain, *SAVED[name], *first, path := tmp_path / name)
    raw = path.read_bytes()
    with av.open(str(path)) as container:
        between_frames = [p.pos for p in container.demux(video=0) if p.size][70]
    cuts = {"half": raw[: len(raw) // 2], "nearly whole": raw[: int(len(raw) * 0.98)]}
    if name != "moving.gif":  # which has no length, so that is just a shorter one
        cuts["between frames"] = raw[:between_frames]
    if name.endswith(("mp4", "mkv", "MOV", "avi")):
        cuts["stopped download"] = cuts["half"].ljust(len(raw), b"\0")
    if name.endswith("avi"):
        cuts["hole"] = (
            raw[: len(raw) // 2] + bytes(len(raw) // 8) + raw[len(raw) // 2 + len(raw) // 8 :]
        )
    for cut, content in cuts.items():
        (tmp_path / f"{cut}{path.suffix}").write_bytes(content)
    found = problems(tmp_path)
    assert {key.removesuffix(path.suffix) for key in found} == set(cuts)
    assert all("cut short" in message for message in found.values()), found


def test_what_is_no_clip_is_listed_all_at_once_with_the_cause(plain, tmp_path, monkeypatch):
    ffmpeg("-f", "lavfi", "-i", "sine=d=1", tmp_path / "sound.mp4")
    cover = ("-i", BUNNY.with_name("yawn.jpg"), "-c:v", "copy", "-disposition:v", "attached_pic")
    ffmpeg("-f", "lavfi", "-i", "sine=d=1", *cover, tmp_path / "index.mp4")
    (tmp_path / "empty.mov").touch()
    (tmp_path / "page.mp4").write_text("<html>Sign in to download</html>")
    (tmp_path / "playlist.mp4").write_text("ffconcat version 1.0\nfile whole.mp4\n")
    (tmp_path / "gone.mkv").symlink_to("nowhere")
    (tmp_path / "script.ts").write_text("Greeting.show();\n" * 50)
    ffmpeg("-i", plain, "-frames:v", 1, *H264, "-colorspace", "ycgco", tmp_path / "rare.mp4")
    os.mkfifo(tmp_path / "pipe.mp4")
    save_clip(tmp_path / "sliver.mkv", size=(400, 4))
    save_clip(tmp_path / "endless.mkv", count=101, size=(8, 8))
    monkeypatch.setattr(clips, "MAX_FRAMES", 100)
    shutil.copy(plain, tmp_path / "whole.mp4"), shutil.copy(plain, tmp_path / "whole again.mp4")
    causes = {"sound.mp4": "no video stream", "index.mp4": "no video stream", "empty.mov": "empty"}
    causes |= {"page.mp4": "not a video", "playlist.mp4": "not a video", "gone.mkv": "broken link"}
    causes |= {"pipe.mp4": "not an ordinary file", "sliver.mkv": "limit of 32 times"}
    causes |= {"endless.mkv": "limit of 100 frames", "whole.mp4": "duplicate of whole again.mp4"}
    causes["rare.mp4"] = "colour matrix"
    found = problems(tmp_path)
    assert found.keys() == causes.keys()
    assert [name for name, cause in causes.items() if cause not in found[name]] == []


def test_odd_names_tags_and_trailers_do_not_matter(plain, tmp_path):
    ffmpeg("-i", plain, "-c", "copy", "-metadata", "title=caf#", tagged := tmp_path / "tag.mkv")
    tagged.write_bytes(tagged.read_bytes().replace(b"caf#", b"caf\xe9") + b"more")
    for number, name in enumerate(["concat:a|b.mp4", "100%d é.v2.MP4", os.fsdecode(b"\xe9.mp4")]):
        (tmp_path / name).write_bytes(
            plain.read_bytes() + b"\xff\xff\xff\xffSEFT" + bytes(300 * number)
        )
    report = tb.check(tmp_path)
    assert ([item.frames for item in report.items], report.problems) == ([100] * 4, [])


def test_damage_midway_is_an_error_and_never_a_frozen_picture(plain, tmp_path):
    with av.open(str(plain)) as container:
        places = [packet.pos for packet in container.demux(video=0) if packet.size]
    raw = bytearray(plain.read_bytes())
    raw[places[20] : places[40]] = bytes(places[40] - places[20])
    (path := tmp_path / "hole.mp4").write_bytes(raw)
    with pytest.raises(ValueError, match="damaged"):
        window(path, 10, 35, 25)
    assert np.array_equal(window(path, 55, 9, 25), window(plain, 55, 9, 25))


def test_only_what_a_window_needs_is_decoded_and_kept(monkeypatch, plain, tmp_path):
    ffmpeg("-stream_loop", 9, "-i", plain, "-c", "copy", path := tmp_path / "long.mp4")
    clip, decoded, decode = clips.probe(path), [], clips.decode

    def spy(*arguments):
        for number, frame in decode(*arguments):
            decoded.append(number)
            yield number, frame

    monkeypatch.setattr(clips, "decode", spy)
    tracemalloc.start()
    pixels = clips.read_frames(clip, clip.numbers(Window(760, 30, 25)), (160, 90))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert decoded == list(range(750, 790))
    assert peak < 1.3 * pixels.nbytes
    decoded.clear()
    apart = clips.read_frames(clip, [10, 910], (160, 90))
    assert (len(decoded), np.array_equal(*apart)) == (22, True)


@pytest.mark.parametrize("second", ["64x128", "256x64", "64x32"])
def test_a_clip_whose_shape_changes_midway_is_not_stretched(tmp_path, second):
    square = "drawbox=x=(iw-16)/2:y=(ih-16)/2:w=16:h=16:c=white:t=fill"
    for size in ("128x64", second):
        source = ["-f", "lavfi", "-i", f"color=black:s={size}:r=8:d=1"]
        ffmpeg(*source, "-vf", square, "-c:v", "libvpx", tmp_path / f"{size}.webm")
    (tmp_path / "list.txt").write_text(f"file 128x64.webm\nfile {second}.webm\n")
    ffmpeg("-f", "concat", "-i", tmp_path / "list.txt", "-c", "copy", tmp_path / "a.webm")
    for lit in every_frame(tmp_path / "a.webm")[[0, -1], ..., 0] > 128:
        assert 16 <= lit.any(0).sum() == pytest.approx(lit.any(1).sum(), abs=1)
