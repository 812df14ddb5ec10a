import io
import struct
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, PngImagePlugin

import tunebook as tb
from tests.helpers import ROOT
from tunebook.data import images

RED, GREEN, BLUE, WHITE = (200, 30, 30), (30, 160, 60), (20, 40, 190), (255, 255, 255)
# 48 wide and 32 high, with a different colour in each quarter.
UPRIGHT = np.array([[RED, GREEN], [BLUE, WHITE]], np.uint8).repeat(16, 0).repeat(24, 1)
# How a camera stores that scene under each EXIF orientation.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.transpose(1, 0, 2),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(UPRIGHT, -1),
}
pillow_heif.register_heif_opener()


def shown(path):
    """The picture as training gets it. The check must agree on its size."""
    picture, _ = images.decode(path.read_bytes())
    report = tb.check(path.parent)
    assert report.problems == []
    assert [(item.width, item.height) for item in report.items] == [picture.size]
    return np.asarray(picture).astype(int)


def assert_upright(picture):
    assert picture.shape == UPRIGHT.shape
    assert np.abs(picture - UPRIGHT)[8::16, 12::24].max() <= 6


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("suffix", ["JPG", "png", "webp", "avif", "heic", "tiff"])
def test_every_format_is_turned_upright(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"photo.{suffix}"
    Image.fromarray(STORED[orientation]).save(path, exif=exif.tobytes())
    assert_upright(shown(path))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("CMYK", "jpg"), ("CMYK", "tif"), ("P", "png"), ("P", "gif"), ("RGBA", "png"), ("RGB", "bmp")],
)
def test_colour_modes(tmp_path, mode, suffix):
    picture = Image.fromarray(UPRIGHT)
    (picture.quantize() if mode == "P" else picture.convert(mode)).save(tmp_path / f"a.{suffix}")
    assert_upright(shown(tmp_path / f"a.{suffix}"))


@pytest.mark.parametrize(
    ("values", "suffix"),
    [
        (np.array([[0, 64, 255]], np.uint8), "png"),
        (np.array([[0, 64 * 257, 65535]], np.uint16), "png"),
        (np.array([[0, 64 * 257, 65535]], ">u2"), "tif"),
        (np.array([[0, 64 / 255, 1]], np.float32), "tif"),
    ],
)
def test_grey_of_any_depth_is_scaled_and_not_clipped(tmp_path, values, suffix):
    Image.fromarray(values).save(tmp_path / f"a.{suffix}")
    assert shown(tmp_path / f"a.{suffix}").tolist() == [[[0] * 3, [64] * 3, [255] * 3]]


def raw_png(width, height, depth, rows):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def test_16_bit_colour(tmp_path):
    rows = b"".join(b"\0" + (row.astype(int) * 257).astype(">u2").tobytes() for row in UPRIGHT)
    (tmp_path / "a.png").write_bytes(raw_png(48, 32, 16, rows))
    assert_upright(shown(tmp_path / "a.png"))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_shows_white_and_not_the_colour_hidden_under_it(tmp_path, mode):
    picture = Image.fromarray(np.array([[[0, 0, 0, a] for a in (0, 128, 255)]], np.uint8))
    (picture.quantize() if mode == "P" else picture.convert(mode)).save(tmp_path / "a.png")
    assert shown(tmp_path / "a.png").tolist() == [[[255] * 3, [127] * 3, [0] * 3]]


def swapped_profile():
    """sRGB with its red and blue primaries exchanged: a stored red then means blue."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("RGB", s) for s in ("jpg", "png", "webp", "avif", "heic")] + [("RGBA", "png"), ("P", "png")],
)
def test_an_embedded_profile_is_applied(tmp_path, mode, suffix):
    picture = Image.fromarray(UPRIGHT[..., ::-1])
    picture = picture.quantize() if mode == "P" else picture.convert(mode)
    picture.save(tmp_path / f"a.{suffix}", icc_profile=swapped_profile())
    assert_upright(shown(tmp_path / f"a.{suffix}"))


@pytest.mark.parametrize("broken", [{"icc_profile": b"rubbish"}, {"exif": b"Exif\0\0MM\0*\xff"}])
@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_a_broken_profile_or_exif_is_ignored_as_viewers_do(tmp_path, broken):
    Image.fromarray(UPRIGHT).save(tmp_path / "a.jpg", **broken)
    assert_upright(shown(tmp_path / "a.jpg"))


def test_content_decides_the_format_and_a_large_jpeg_keeps_its_size(tmp_path):
    Image.new("RGB", (1601, 1203), RED).save(tmp_path / "a.png", "JPEG")
    assert shown(tmp_path / "a.png").shape == (1203, 1601, 3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF"])
@pytest.mark.parametrize("kept", [0.002, 0.5, 0.95])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_file_cut_short_is_a_problem_in_every_format(tmp_path, kind, kept, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)  # as many notebooks do
    buffer = io.BytesIO()
    noise = np.random.default_rng(0).integers(0, 256, (160, 160, 3), np.uint8)
    Image.fromarray(noise).save(buffer, kind)
    (tmp_path / f"a.{kind}").write_bytes(buffer.getvalue()[: int(buffer.tell() * kept)])
    report = tb.check(tmp_path)
    assert (report.items, len(report.problems)) == ([], 1)
    assert "cut short" in report.problems[0].message


def test_a_jpeg_that_ends_in_zeros_is_a_problem_only_if_the_picture_is_cut(tmp_path):
    whole = (ROOT / "data/corgi/00.jpg").read_bytes()
    (tmp_path / "padded.jpg").write_bytes(whole + bytes(4096))
    (tmp_path / "cut.jpg").write_bytes(whole[:15_000].ljust(len(whole), b"\0"))
    assert [problem.path for problem in tb.check(tmp_path).problems] == ["cut.jpg"]


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_picture_past_the_limit_is_refused_from_its_header(tmp_path, side):
    (tmp_path / "a.png").write_bytes(raw_png(side, side, 8, b""))
    assert "limit of 150 megapixels" in tb.check(tmp_path).problems[0].message


def test_heic_without_its_decoder_names_the_extra(tmp_path, monkeypatch):
    Image.fromarray(UPRIGHT).save(tmp_path / "07.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(images, "_heif", images._heif.__wrapped__)
    assert (
        str(tb.check(tmp_path).problems[0]) == '07.heic: no HEIC decoder; install the "heic" extra'
    )


def test_the_crop_is_the_centre_square_and_is_not_stretched():
    stripes = np.array([[RED, GREEN, BLUE]], np.uint8).repeat(90, 0).repeat(90, 1)
    assert (images.crop(Image.fromarray(stripes), (16, 16))[:, 3:-3] == GREEN).all()


def test_megabytes_of_text_in_a_png_are_no_damage(tmp_path):
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "<edit>crop</edit>" * 300_000, zip=True)
    notes.add_text("workflow", "node " * 1_000_000, zip=True)
    Image.fromarray(UPRIGHT).save(tmp_path / "a.png", pnginfo=notes)
    assert_upright(shown(tmp_path / "a.png"))


def test_an_mpo_is_its_first_picture(tmp_path):
    other = [Image.fromarray(STORED[3])]
    Image.fromarray(UPRIGHT).save(tmp_path / "a.mpo", save_all=True, append_images=other)
    assert_upright(shown(tmp_path / "a.mpo"))


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_and_no_more(tmp_path, progressive):
    Image.open(ROOT / "data/corgi/00.jpg").save(file := tmp_path / "a.jpg", progressive=progressive)
    whole, expected = file.read_bytes(), shown(file)
    file.write_bytes(whole[:-2])
    assert np.array_equal(shown(file), expected)
    for cut in (40, 400, len(whole) // 2):
        file.write_bytes(whole[:-cut])
        assert "cut short" in tb.check(tmp_path).problems[0].message


def test_a_large_picture_is_thinned_out_where_a_small_one_is_enough(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_LARGE", 1000)
    large = Image.fromarray(UPRIGHT).convert("RGBA").resize((3072, 2048), Image.Resampling.NEAREST)
    large.save(file := tmp_path / "a.png", compress_level=1)
    small, size = images.decode(file.read_bytes(), at_least=64)
    assert (small.size, size) == ((1536, 1024), (3072, 2048))
    assert_upright(np.asarray(small)[::32, ::32].astype(int))
    assert images.decode(file.read_bytes())[0].size == size


def verdict(read, raw):
    try:
        return read(raw)
    except ValueError as error:
        return str(error)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"restart_marker_blocks": 3},
        {"progressive": True},
        {"format": "MPO", "save_all": True, "append_images": [Image.fromarray(STORED[3])]},
    ],
)
def test_a_damaged_jpeg_is_checked_as_decoding_all_of_it_would_judge_it(options):
    chance, file = np.random.default_rng(0), io.BytesIO()
    noise = Image.fromarray(chance.integers(0, 256, (40, 56, 3), np.uint8))
    noise.save(file, **{"format": "JPEG"} | options)
    whole, verdicts = file.getvalue(), set()
    with images.strict():
        for at in chance.integers(0, len(whole), 150):
            for damaged in (
                whole[:at],
                whole[:at] + b"\xff\xd9",
                whole[:at] + whole[at + 30 :],
                whole[:at] + chance.bytes(2) + whole[at + 2 :],
                whole[:at] + b"\xff" + chance.bytes(1) + whole[at + 2 :],
            ):
                expected = verdict(lambda raw: images.decode(raw, at_least=64)[1], damaged)
                assert verdict(images.checked_size, damaged) == expected
                verdicts.add(expected)
    assert (56, 40) in verdicts
    assert any("damaged" in found for found in verdicts)
