"""Decoding a picture as a viewer shows it: upright, in sRGB, on white."""

import io
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path

import numpy as np
from PIL import (
    ExifTags,
    Image,
    ImageCms,
    ImageFile,
    ImageOps,
    PngImagePlugin,
    UnidentifiedImageError,
)

from tunebook.data.data_file import Size
from tunebook.data.folders import read_hashed
from tunebook.training.task import Pixels

MAX_PIXELS = 150_000_000
MAX_BYTES = 1 << 30
_HEIC = {".heic", ".heif", ".hif"}
SUFFIXES = _HEIC | {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif"}
SUFFIXES |= {".bmp", ".gif", ".tif", ".tiff"}
# Pillow goes by content, and some of its other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF")
_TOO_LARGE = f"has more than the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"
# One larger than this is decoded alone, and thinned out at once where a small one is enough.
_LARGE = 32_000_000
_decoding_large = threading.Lock()
_END = b"\xff\xd9"  # of a JPEG
_START_OF_SCAN = 0xDA
# What comes before the scan of a sequential JPEG: its frame, tables, comments and metadata.
_PLAIN_SEGMENTS = {0xC0, 0xC1, 0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)}
# Within a scan, FF is followed only by a stuffed zero, a restart marker or more FF.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_SMALL = 64  # pixels on a side, at which a picture is decoded only to find its faults
# Editors and ComfyUI embed megabytes of text, and Pillow stops at 1 MiB in one chunk.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


@contextmanager
def strict() -> Iterator[None]:
    """Makes Pillow refuse files that are cut short, even if a notebook has told it not to."""
    lenient, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")  # they name no file; our errors do
            yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = lenient


def read_bytes(path: Path) -> tuple[bytes, str]:
    """Returns a picture file's content and its SHA-256. Raises ValueError with the cause."""
    return read_hashed(path, MAX_BYTES)


def decode(
    raw: bytes, *, at_least: int | None = None, mask: bool = False
) -> tuple[Image.Image, Size]:
    """Returns an RGB picture and its full (width, height) as displayed, or raises ValueError.

    With `at_least`, a JPEG may decode at a smaller size, which is quicker and reads as much of it.
    A `mask` comes back in grey: its transparency if it is a cut-out, or else its brightness.
    """
    flat, size, orientation = _load(raw, at_least, _to_mask if mask else to_srgb)
    flat.info.clear()  # the rest of its EXIF may be broken
    flat.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(flat, in_place=True)
    return flat, size


def checked_size(raw: bytes) -> Size:
    """Returns the size that `decode` gives, or raises what it raises, with less work.

    A JPEG decoder objects to bad markers and tables, and to data that ends too soon, but takes any
    bits within a scan for pixels. So if the scan is all there, it gets the file without those bits.
    """
    if emptied := _with_empty_scan(raw):
        with suppress(ValueError):
            return _load(emptied, _SMALL, lambda image: image)[1]
    return _load(raw, _SMALL, to_srgb)[1]


def _with_empty_scan(raw: bytes) -> bytes | None:
    """Returns a JPEG without its coded pixels, if they are one scan up to the end marker."""
    if not raw.startswith(b"\xff\xd8"):
        return None
    at = 2
    while raw[at : at + 1] == b"\xff" and len(header := raw[at + 1 : at + 4]) == 3:
        marker, at = header[0], at + 2 + int.from_bytes(header[1:])
        if marker == _START_OF_SCAN:
            end = _MARKER.search(raw, at)
            return raw[:at] + raw[end.start() :] if end and end[0] == _END else None
        if marker not in _PLAIN_SEGMENTS:
            break
    return None


def _load(
    raw: bytes, at_least: int | None, flatten: Callable[[Image.Image], Image.Image]
) -> tuple[Image.Image, Size, int]:
    """Returns the flattened picture as it is stored, its size as displayed, and its orientation."""
    if not raw:
        raise ValueError("is empty; replace or remove it")
    try:
        image: Image.Image = Image.open(io.BytesIO(raw), formats=_FORMATS + _heif())
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if raw.startswith(b"\xff\xd8") and raw.rfind(_END) < raw.rfind(b"\xff\xda"):
            image = _open_unterminated_jpeg(raw)
        full = image.size
        drafted = at_least is not None and image.draft(None, (at_least, at_least)) is not None
        is_large = image.width * image.height > _LARGE
        with _decoding_large if is_large else nullcontext():
            image.load()
            width, height = full if drafted else image.size  # a TIFF turns itself as it loads
            orientation = _orientation(image)
            if is_large and at_least and (step := min(image.size) // max(2 * at_least, 1024)) > 1:
                smaller = image.width // step, image.height // step
                image = image.resize(smaller, Image.Resampling.NEAREST)
        flat = flatten(image)
    except Image.DecompressionBombError:
        raise ValueError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        if raw[4:8] == b"ftyp" and raw[8:11] in (b"hei", b"hev", b"mif") and not _heif():
            raise ValueError('no HEIC decoder; install the "heic" extra') from None
        raise ValueError("is not a picture, or is cut short; replace or remove it") from None
    except MemoryError:
        raise
    except Exception as error:  # each decoder has its own idea of what to raise
        raise ValueError(f"is cut short or damaged ({error}); replace or remove it") from error
    return flat, (height, width) if orientation in (5, 6, 7, 8) else (width, height), orientation


def crop(image: Image.Image, size: Size, place: float = 0.5, flip: bool = False) -> Pixels:
    """Returns the largest crop of this shape as (height, width, 3), `place` along the long side."""
    turned = ImageOps.mirror(image) if flip else image
    fitted = ImageOps.fit(turned, size, Image.Resampling.LANCZOS, centering=(place, place))
    return np.asarray(fitted, np.uint8)


def _open_unterminated_jpeg(raw: bytes) -> Image.Image:
    """Opens a JPEG that has no end marker, if that is all that it lacks. A decoder fills in what
    is missing without complaint, but then its picture depends on the bytes that follow."""
    if raw.endswith(bytes(64)):  # as a download that stopped leaves them
        raise OSError("it ends in zeros")
    ends = (raw + filler * 256 + _END for filler in (b"", b"\x55"))
    if len({hash(Image.open(io.BytesIO(ended), formats=["JPEG"]).tobytes()) for ended in ends}) > 1:
        raise OSError("its last rows are missing")
    return Image.open(io.BytesIO(raw + _END), formats=["JPEG"])


@cache
def _heif() -> tuple[str, ...]:
    try:
        import pillow_heif
    except ImportError:
        return ()
    pillow_heif.register_heif_opener()
    return ("HEIF",)


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a viewer shows a picture whose EXIF is broken
        return 1


def _to_mask(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        alpha = image.convert("RGBA").getchannel("A")
        if (np.asarray(alpha) < 128).mean() > 0.01:  # not just a soft edge or a stray pixel
            return alpha.convert("RGB")
    image.info.pop("icc_profile", None)  # these are weights, not colours
    return to_srgb(image).convert("L").convert("RGB")


def to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    alpha = None
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips deep grey at 255, which turns the picture white.
        values = np.asarray(image)
        if "transparency" in image.info:
            alpha = Image.fromarray(values != image.info["transparency"])
        scaled = np.nan_to_num(values * np.float32(255 if image.mode == "F" else 1 / 257))
        image = Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))
    elif image.has_transparency_data:
        both = image.convert("LA" if image.mode in ("1", "L", "LA") else "RGBA")
        alpha, image = both.getchannel("A"), both.convert(both.mode[:-1])
    elif image.mode not in ("L", "RGB", "CMYK", "LAB"):
        image = image.convert("RGB")

    if profile:
        with suppress(ImageCms.PyCMSError, OSError):  # a viewer ignores a broken profile
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    image = image.convert("RGB")
    if alpha is None:
        return image
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
