"""HTML in which a user's text stays text.

Notebooks typeset what lies between dollar signs, but not inside <pre>, so all of it is in one.
"""

import html
from base64 import b64encode
from collections.abc import Iterable, Sequence

from matplotlib.figure import Figure

from tunebook.core.errors import printable
from tunebook.views.style import png

RED = "var(--jp-error-color1, #d32f2f)"
_TEXT = "white-space: pre-wrap; overflow-wrap: anywhere; word-break: normal; font: inherit; "
_TEXT += "line-height: 1.4; margin: 0"
_VIDEO = "display: block; width: 100%; height: 240px; background: #222"
_SOUND = "display: flex; align-items: center; gap: 8px"
_ROW = "display: flex; flex-wrap: wrap; gap: 8px 16px; margin: 8px 0"
_CELL = "text-align: left; vertical-align: top; padding: 2px 12px 2px 0; min-width: 5em"


def text(content: str, colour: str = "inherit") -> str:
    """`content` as it was typed."""
    escaped = html.escape(printable(content.replace("\r\n", "\n")))
    css = f"{_TEXT}; color: {colour}; background: none"
    return f'<pre style="{css}">{escaped}</pre>' if content else ""


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [
        "".join(f'<{tag} style="{_CELL}">{text(str(cell))}</{tag}>' for cell in row)
        for tag, row in [("th", head), *(("td", row) for row in rows)]
    ]
    return f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>" if len(lines) > 1 else ""


def players(clips: Iterable[tuple[str, bytes]]) -> str:
    """MP4 files under their labels, side by side, playing round and round."""
    figures = "".join(
        f'<div style="flex: 0 1 400px; min-width: 0">{text(label)}<video autoplay loop muted '
        f'playsinline controls style="{_VIDEO}" '
        f'src="data:video/mp4;base64,{b64encode(raw).decode()}"></video></div>'
        for label, raw in clips
    )
    return f'<div style="{_ROW}">{figures}</div>' if figures else ""


def sounds(pieces: Iterable[tuple[str, bytes, str, bytes]]) -> str:
    """Each is a label, an MP3 file to play, and a MIDI file's name and bytes to download."""
    figures = "".join(
        f'<div style="flex: 0 1 400px; min-width: 0">{text(label)}<div style="{_SOUND}">'
        f'<audio controls style="height: 36px; flex: 1; min-width: 0" '
        f'src="data:audio/mpeg;base64,{b64encode(audio).decode()}"></audio>'
        f'<a download="{html.escape(printable(name))}" style="text-decoration: underline" '
        f'href="data:audio/midi;base64,{b64encode(midi).decode()}">Download .mid</a></div></div>'
        for label, audio, name, midi in pieces
    )
    return f'<div style="{_ROW}">{figures}</div>' if figures else ""


def image(figure: Figure, description: str) -> str:
    source = f"data:image/png;base64,{b64encode(png(figure)).decode()}"
    return f'<img alt="{html.escape(description)}" src="{source}">'
