"""Pictures, clips and texts as HTML that static/viewer.js enlarges on a click."""

import io
from collections.abc import Iterable

from PIL import Image

from tunebook.training.task import Pixels
from tunebook.views.markup import data_url, tag, words

_MOST_LOSSLESS = 128  # pixels on a side; above that, a JPEG is a tenth of the size
_MOST_CHARACTERS = 4000


def picture(pixels: Pixels, side: int | None = 512, *, is_exact: bool = False) -> str:
    """Returns an <img> with at most `side` pixels on a side, which knows the picture's own size."""
    image, file = Image.fromarray(pixels), io.BytesIO()
    width, height = image.size
    image.thumbnail((side, side) if side else image.size)
    is_small = max(image.size) <= _MOST_LOSSLESS
    if is_small or is_exact:
        image.save(file, kind := "png", compress_level=1)
    else:
        image.save(file, kind := "jpeg", quality=88)
    source = data_url(f"image/{kind}", file.getvalue())
    return tag("img" + ".tb-pixels" * is_small, src=source, alt="", width=width, height=height)


def clip(mp4: bytes) -> str:
    source = data_url("video/mp4", mp4)
    return tag("video", src=source, autoplay=True, loop=True, muted=True, playsinline=True)


def content(shown: Pixels | str, side: int | None = 512, *, is_exact: bool = False) -> str:
    if not isinstance(shown, str):
        return picture(shown, side, is_exact=is_exact)
    cut = shown[:_MOST_CHARACTERS] + "…" * (len(shown) > _MOST_CHARACTERS and not is_exact)
    return words("span.tb-text", (shown if is_exact else cut) or "(empty)")


def enlargeable(inner: str, label: str, **attributes: object) -> str:
    return tag("button.tb-sample", inner, type="button", aria_label=label, **attributes)


def cards(title: str, each: Iterable[str], width: int = 200) -> str:
    """Returns a heading over as many columns of at least this width as fit."""
    columns = f"grid-template-columns: repeat(auto-fill, minmax(min({width}px, 100%), 1fr))"
    return words("h4", title) + tag("div.tb-gallery", *each, style=columns)


def card(name: str, pictures: Iterable[Pixels], *lines: str, side: int = 512) -> str:
    """Returns pictures side by side under a name, and some lines of text."""
    shown = (enlargeable(picture(each, side), name) for each in pictures)
    said = (words("div.tb-text", line) for line in lines)
    return tag("div.tb-card", words("b", name), tag("div.tb-strip", *shown), *said)
