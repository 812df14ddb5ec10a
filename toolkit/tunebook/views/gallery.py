"""Pictures, clips and texts in rows and columns, for both a figure and a page.

static/viewer.js enlarges one of them on a click.
"""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from tunebook.training.task import Pixels
from tunebook.views import style
from tunebook.views.markup import data_url, escape, flags, tag, words
from tunebook.views.style import Sheet

Box = tuple[float, ...]  # left, top, width and height, in pixels
_MOST_LOSSLESS = 128  # pixels on a side; above that, a JPEG is a tenth of the size
_MOST_CHARACTERS = 4000
_FEWEST_COLUMNS = 6  # that a figure has room for, so that a lone sample is not drawn huge
_GAP, _TALLEST, _INSET = 0.08, 2.2, 0.42  # inches


@dataclass(frozen=True, eq=False)
class Media:
    """A picture of shape (height, width, 3), or a text. A clip is a picture with its `mp4`."""

    content: Pixels | str
    max_side: int | None = 512  # in a page
    mp4: bytes = b""
    crops: Sequence[Box] = ()  # which get a frame
    is_missing: bool = False  # the text then says what should have been here
    original_size: tuple[int, int] | None = None  # (width, height), once it has been shrunk

    def shrunk(self) -> "Media":
        """Returns a copy with no more pixels than a page shows, which is cheap to keep."""
        if isinstance(self.content, str) or not self.max_side:
            return self
        image = Image.fromarray(self.content)
        size = self.original_size or image.size
        image.thumbnail((self.max_side, self.max_side))
        return replace(self, content=np.asarray(image), original_size=size)

    @cached_property
    def html(self) -> str:
        if self.is_missing:
            return words("div.tb-missing", self.content)
        if self.mp4:
            source = data_url("video/mp4", self.mp4)
            return tag("video", src=source, autoplay=True, loop=True, muted=True, playsinline=True)
        if isinstance(self.content, str):
            return words("span.tb-text", cut_text(self.content) or "(empty)")
        return picture_html(self.content, self.max_side, size=self.original_size)

    def button(self, label: str, **attributes: object) -> str:
        """Returns HTML that enlarges it on a click, under this label."""
        return tag("button.tb-sample", self.html, type="button", aria_label=label, **attributes)


NOT_SAMPLED = Media("not sampled", is_missing=True)


@dataclass(frozen=True, eq=False)
class Card:
    """Some media side by side, under a name and above what there is to say of them."""

    media: Sequence[Media]
    name: str = ""
    facts: str = ""
    text: str = ""  # such as a caption
    warning: str = ""
    badge: str = ""  # which also puts a frame around the card
    controls: str = ""  # HTML that takes the place of the text in a page
    label: str = ""  # of the enlarged view; by default it is the name
    place: tuple[int, int] | None = None  # a sample's row and step, for the arrow keys
    inset: "Card | None" = None  # a thumbnail underneath, with its name and its facts or warning


@dataclass(frozen=True)
class Heading:
    text: str
    is_marked: bool = False  # a figure frames this column
    control: str = ""  # HTML that a click on the heading operates


@dataclass(frozen=True, eq=False)
class Row:
    cards: Sequence[Card]
    label: str = ""
    headings: Sequence[Heading] = ()  # of its columns, and of those in the rows that follow


@dataclass(frozen=True, eq=False)
class Gallery:
    title: str
    rows: Sequence[Row]
    hint: str = ""
    # With this, in pixels, cards wrap into as many columns as fit. Without it, they form a grid.
    card_width: int | None = None
    can_enlarge: bool = True
    steps: Sequence[int] = ()  # through which the arrow keys move an enlarged sample

    @property
    def cards(self) -> list[Card]:
        return [card for row in self.rows for card in row.cards]

    def html(self) -> str:
        parts: list[str] = []
        for row in self.rows:
            if row.headings and parts:
                parts.append(tag("div.tb-request"))  # which starts a new line
            parts += map(_heading_html, row.headings)
            parts.append(words("div.tb-request", row.label))
            parts += (self._card_html(card) for card in row.cards)
        hint = self.hint
        if self.card_width:
            columns = f"repeat(auto-fill, minmax(min({self.card_width}px, 100%), 1fr))"
            body = tag("div.tb-gallery", *parts, style=f"grid-template-columns: {columns}")
        else:
            columns, steps = f"--columns: {self._longest_row()}", json.dumps(list(self.steps))
            body = tag("div.tb-gallery.tb-grid", *parts, style=columns, data_steps=steps)
            if self.cards:
                hint = f"Click a sample to enlarge it. {hint}".strip()
        return words("h4", self.title) + words("p", hint) + body

    def figure(self) -> Figure:
        return style.stacked(self.draw)

    def draw(self, sheet: Sheet) -> None:
        sheet.heading(self.title, self.hint)
        if self.card_width:
            columns = max(round(100 * sheet.WIDTH) // self.card_width, 1)
        else:
            columns = max(self._longest_row(), _FEWEST_COLUMNS)
        pitch, first_top = (sheet.WIDTH + _GAP) / columns, sheet.top
        lefts, width = sheet.LEFT + pitch * np.arange(columns), pitch - _GAP
        marked = []
        for row in self.rows:
            heights = [0.0]
            breaks = max((heading.text.count("\n") for heading in row.headings), default=0)
            for left, heading in zip(lefts, row.headings, strict=False):
                ink = style.WARNING if heading.is_marked else "black"
                text = "\n" * (breaks - heading.text.count("\n")) + heading.text  # to end level
                heights.append(
                    sheet.text(text, left, sheet.top, width, 3, 8.5, ink, is_centred=True)
                )
                if heading.is_marked:
                    marked.append(left)
            sheet.top += max(heights)
            sheet.paragraph(style.shorten(row.label, 125), style.QUIET)
            for start in range(0, len(row.cards), columns):
                line = zip(lefts, row.cards[start:], strict=False)
                sheet.top += max(_draw_card(sheet, card, left, width) for left, card in line) + _GAP
        for left in marked:
            sheet.frame(left - _GAP / 2, first_top, pitch, sheet.top - first_top, style.VERMILION)

    def _longest_row(self) -> int:
        return max((len(row.cards) for row in self.rows), default=1)

    def _card_html(self, card: Card) -> str:
        shown = []
        for media in card.media:
            if media.is_missing:
                shown.append(media.html)
            elif self.can_enlarge:
                row, step = card.place or (None, None)
                shown.append(media.button(card.label or card.name, data_row=row, data_step=step))
            else:
                shown.append(tag("div.tb-cropped", media.html, *_crop_frames(media)))
        # The parts that are empty stay, so that a field keeps its place and what is typed there.
        return tag(
            "div" + flags(card=self.card_width, blocking=card.badge),
            tag("div", words("div.tb-badge", card.badge)),
            words("b", card.name),
            tag("div.tb-strip", *shown),
            tag("div.tb-text.tb-hint", escape(card.facts)),
            tag("div", card.controls or words("div.tb-text", card.text)),
            words("div.tb-text.tb-warning", card.warning),
            _inset_html(card.inset) if card.inset else "",
        )


def cut_text(text: str) -> str:
    """Returns as much of a text as a page should hold."""
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"


def picture_html(
    pixels: Pixels,
    max_side: int | None,
    *,
    size: tuple[int, int] | None = None,
    is_lossless: bool = False,
) -> str:
    """Returns an <img> with at most `max_side` pixels on a side. It states the picture's `size`,
    which is by default that of these pixels."""
    image, file = Image.fromarray(pixels), io.BytesIO()
    width, height = size or image.size
    if max_side:
        image.thumbnail((max_side, max_side))
    is_small = max(image.size) <= _MOST_LOSSLESS
    if is_small or is_lossless:
        image.save(file, subtype := "png", compress_level=1)
    else:
        image.save(file, subtype := "jpeg", quality=88)
    source = data_url(f"image/{subtype}", file.getvalue())
    return tag("img" + flags(pixels=is_small), src=source, alt="", width=width, height=height)


def _heading_html(heading: Heading) -> str:
    text = words("div.tb-text", heading.text)
    return tag("div.tb-heading", tag("label", text, heading.control) if heading.control else text)


def _inset_text(inset: Card) -> str:
    return f"{inset.name}\n{inset.warning or inset.facts}"


def _inset_html(inset: Card) -> str:
    text = words("span.tb-text", _inset_text(inset))
    return tag("div.tb-nearest" + flags(warning=inset.warning), inset.media[0].html, text)


def _crop_shares(media: Media) -> list[Box]:
    """Returns the boxes of a picture's crops, as shares of its width and height."""
    if isinstance(media.content, str):
        return []
    height, width = media.content.shape[:2]
    return [(x / width, y / height, w / width, h / height) for x, y, w, h in media.crops]


def _crop_frames(media: Media) -> list[str]:
    return [
        tag("i", style=f"left: {x:.1%}; top: {y:.1%}; width: {w:.1%}; height: {h:.1%}")
        for x, y, w, h in _crop_shares(media)
    ]


def _draw_card(sheet: Sheet, card: Card, left: float, width: float) -> float:
    """Draws a card at the sheet's current height, and returns how tall it is."""
    top = sheet.top
    top += sheet.text(style.shorten(card.name, style.letters(width, 9)), left, top, width, 1, 9)
    pitch = (width + 0.03) / max(len(card.media), 1)
    heights = [
        _draw_media(sheet, media, left + pitch * at, top, pitch - 0.03)
        for at, media in enumerate(card.media)
    ]
    top += max(heights, default=0) + 0.03
    top += sheet.text(card.facts, left, top, width, 8, colour=style.QUIET)
    top += sheet.text(card.text, left, top, width, 3)
    warning = ": ".join(filter(None, [card.badge.upper(), card.warning]))
    top += sheet.text(warning, left, top, width, 4, colour=style.WARNING)
    if inset := card.inset:
        _draw_media(sheet, inset.media[0], left, top, _INSET)
        room = width - _INSET - 0.05
        inset = replace(inset, name=style.shorten(inset.name, style.letters(room, 8)))
        ink = style.WARNING if inset.warning else style.QUIET
        sheet.text(_inset_text(inset), left + width - room, top, room, 2, colour=ink)
        top += _INSET
    return top - sheet.top


def _draw_media(sheet: Sheet, media: Media, left: float, top: float, room: float) -> float:
    """Draws within a square that is `room` inches wide, and returns the height that it took."""
    if isinstance(media.content, str):
        text, ink = media.content or "(empty)", style.QUIET if media.is_missing else "black"
        height = sheet.text(text, left + 0.04, top + 0.04, room - 0.08, 9, 7.5, ink) + 0.08
        sheet.frame(left, top, room, height, "#F3F3F3", is_filled=True)
        return height
    width, height = sheet.picture(media.content, left, top, room, min(room, _TALLEST))
    for x, y, w, h in _crop_shares(media):
        sheet.frame(left + x * width, top + y * height, w * width, h * height, style.BLUE)
    return height
