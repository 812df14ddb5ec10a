"""HTML in which a user's text stays text.

A notebook typesets what lies between dollar signs in a cell's HTML, but not inside <pre>, so `text`
puts it in one. It leaves a widget's HTML alone.
"""

import html
from base64 import b64encode
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from tunebook.errors import printable
from tunebook.views.style import png

RED = "var(--jp-error-color1, #d32f2f)"
_TEXT = "white-space: pre-wrap; overflow-wrap: anywhere; word-break: normal; font: inherit; "
_TEXT += "line-height: 1.4; margin: 0"
_VIDEO = "display: block; width: 100%; height: 240px; background: #222"
_PLAYER = "flex: 1 1 300px; max-width: 400px; min-width: 0"
_SOUND = "display: flex; align-items: center; gap: 8px"
_ROW = "display: flex; flex-wrap: wrap; gap: 8px 16px; margin: 8px 0"
_CELL = "text-align: left; vertical-align: top; padding: 2px 12px 2px 0; min-width: 5em"


def static(name: str) -> str:
    """Returns a script or a style sheet that comes with Tunebook."""
    return (Path(__file__).with_name("static") / name).read_text("utf-8")


def escape(content: object) -> str:
    return html.escape(printable(str(content).replace("\r\n", "\n")))


def tag(name: str, /, *children: str, **attributes: object) -> str:
    """Returns an element such as "td" or "div.tb-row". `children` are HTML, and attributes are
    escaped. `data_step=1` becomes `data-step="1"`; None and False leave an attribute out."""
    name, *classes = name.split(".")
    given = {"class": " ".join(filter(None, classes)) or None, **attributes}
    spelt = "".join(
        f' {key.replace("_", "-")}="{"" if value is True else escape(value)}"'
        for key, value in given.items()
        if value is not None and value is not False
    )
    end = "" if name in ("img", "input") else f"</{name}>"
    return f"<{name}{spelt}>{''.join(children)}{end}"


def flags(**conditions: object) -> str:
    """Returns the classes whose conditions hold, to add to an element's name.
    `flags(warning=True, odd=False)` is ".tb-warning"."""
    classes = (name.replace("_", "-") for name, holds in conditions.items() if holds)
    return "".join(f".tb-{name}" for name in classes)


def words(name: str, content: object, /, **attributes: object) -> str:
    """Returns an element that holds some text, or nothing if there is no text."""
    return tag(name, escape(content), **attributes) if content != "" else ""


def data_url(mime_type: str, raw: bytes) -> str:
    return f"data:{mime_type};base64,{b64encode(raw).decode()}"


def text(content: str, colour: str = "inherit") -> str:
    """Returns HTML that shows `content` as it was typed."""
    css = f"{_TEXT}; color: {colour}; background: none"
    return f'<pre style="{css}">{escape(content)}</pre>' if content else ""


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [
        "".join(f'<{tag} style="{_CELL}">{text(str(cell))}</{tag}>' for cell in row)
        for tag, row in [("th", head), *(("td", row) for row in rows)]
    ]
    return f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>" if len(lines) > 1 else ""


def players(clips: Iterable[tuple[str, bytes]]) -> str:
    """Returns MP4 files under their labels, side by side, playing in a loop."""
    figures = "".join(
        f'<div style="{_PLAYER}">{text(label)}<video autoplay loop muted '
        f'playsinline controls style="{_VIDEO}" '
        f'src="{data_url("video/mp4", raw)}"></video></div>'
        for label, raw in clips
    )
    return f'<div style="{_ROW}">{figures}</div>' if figures else ""


def sounds(pieces: Iterable[tuple[str, bytes, str, bytes]], subtype: str, download: str) -> str:
    """Each piece is a label, an audio file to play, and the name and bytes of one to download.
    `subtype` and `download` are their MIME subtypes."""
    figures = "".join(
        f'<div style="{_PLAYER}">{text(label)}<div style="{_SOUND}">'
        f'<audio controls style="height: 36px; flex: 1; min-width: 0" '
        f'src="{data_url("audio/" + subtype, audio)}"></audio>'
        f'<a download="{escape(name)}" style="text-decoration: underline" '
        f'href="{data_url("audio/" + download, raw)}">'
        f"Download .{html.escape(name.rpartition('.')[2])}</a></div></div>"
        for label, audio, name, raw in pieces
    )
    return f'<div style="{_ROW}">{figures}</div>' if figures else ""


def image(figure: Figure, description: str) -> str:
    return tag("img.tb-figure", alt=description, src=data_url("image/png", png(figure)))


def with_notes(figure: Figure, description: str, notes: Iterable[str]) -> str:
    return image(figure, description) + text("\n".join(notes))
