"""The model card of an export. It has a checksum, so that no export replaces a user's edits."""

import io
import json
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from PIL import Image

from tunebook.adapters.adapter import Adapter
from tunebook.errors import TunebookError, printable, tell
from tunebook.runs import atomic, checkpoints
from tunebook.runs.reader import RunReader
from tunebook.runs.samples import Still
from tunebook.text import read_text
from tunebook.training.config import Role
from tunebook.training.kinds import LOKR, LORA

_OURS = "<!-- Written by Tunebook"
_CHECKSUM = re.compile(rb"(?<=\n%b) \((\w{8})\)" % _OURS.encode())
_MARK = ". An export replaces this file"
_MERGED_MARK = ". A merged export replaces this card and these files: "
_MOST_SAMPLES = 8
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")


def write_card(adapter: Adapter, path: Path, readers: str) -> None:
    """Writes the card, and the samples as a picture of the same name. It replaces an earlier card
    that was not edited, and no other file."""
    picture = path.with_name("samples.png" if path.name == "README.md" else f"{path.stem}.png")
    earlier = path.read_bytes() if path.is_file() else b""
    if path.exists() and not is_card(path):
        tell(f"{path}: is not a card as Tunebook wrote it, so it stays, and this export has none")
        return
    run, (step, stills) = _run_of(adapter), _samples(adapter)
    pictures = [still.content for still in stills if isinstance(still.content, np.ndarray)]
    is_free = not picture.exists() or _link(picture).encode() in earlier
    lines = [*_header(adapter, readers), *(_settings(run) if run else ())]
    if pictures and is_free:
        atomic.write(picture, _strip(pictures))
    elif is_free:
        picture.unlink(missing_ok=True)
    if stills and (is_free or not pictures):
        lines += ["", f"## Samples at step {step:,}", ""]
        if pictures:
            lines += [_link(picture), ""]
        lines += (f"{number}. {_caption(still)}" for number, still in enumerate(stills, 1))
    atomic.write(path, _with_checksum(lines))


def merged_card(adapter: Adapter, readers: str, files: Sequence[str]) -> bytes:
    """Returns the card of a merged model, which lists its files for the next export to replace."""
    run, base = _run_of(adapter), adapter.base_model
    lines = ["---", 'tags: ["tunebook"]']
    lines += [f"base_model: {json.dumps(base)}"] if _HUB_NAME.fullmatch(base) else []
    lines += [
        "---",
        f"{_OURS}{_MERGED_MARK}{json.dumps(files)} -->",
        "",
        f"# A fine-tune of {_code(base)}",
    ]
    lines += ["", f"- Trained for {adapter.step:,} steps", f"- Loads with {readers}"]
    return _with_checksum([*lines, *(_settings(run) if run else ())])


def merged_files(folder: Path) -> list[str] | None:
    """Returns the files of the merged export in a folder, or None if it holds none."""
    with suppress(ValueError, TypeError):
        card = read_text(folder / "README.md", 1 << 20)
        if found := re.search(f"{re.escape(_MERGED_MARK)}(.*) -->", card):
            names = map(Path, json.loads(found[1]))
            return [n.as_posix() for n in names if not n.is_absolute() and ".." not in n.parts]
    return None


def is_card(path: Path) -> bool:
    """Returns whether a file is a card that an export wrote, and that the next would replace."""
    return path.is_file() and _MARK.encode() in path.read_bytes() and not is_edited(path)


def is_edited(path: Path) -> bool:
    """Returns whether a card has a checksum, and no longer fits it."""
    content = path.read_bytes()
    found = _CHECKSUM.search(content)
    return bool(found and found[1] != b"%08x" % zlib.crc32(_CHECKSUM.sub(b"", content, count=1)))


def _with_checksum(lines: Sequence[str]) -> bytes:
    content, mark = printable("\n".join([*lines, ""])).encode(), f"\n{_OURS}".encode()
    return content.replace(mark, mark + b" (%08x)" % zlib.crc32(content), 1)


def _run_of(adapter: Adapter) -> RunReader | None:
    with suppress(TunebookError):
        if len(adapter.sources) == 1 and (folder := checkpoints.home(adapter.sources[0])):
            return RunReader(folder)
    return None


def _samples(adapter: Adapter) -> tuple[int, list[Still]]:
    """Returns the last previews up to the adapter's step, unless it was scaled or resized since."""
    run, step = _run_of(adapter), adapter.step or 0
    if run and adapter.name == checkpoints.title(adapter.sources[0], step):
        with suppress(TunebookError):
            if shown := max(
                (sampled for sampled in run.sample_steps() if sampled <= step), default=0
            ):
                return shown, run.stills(shown)[:_MOST_SAMPLES]
    return 0, []


def _header(adapter: Adapter, readers: str) -> Iterator[str]:
    base = adapter.base_model
    facts: dict[str, Any] = {"tags": [*dict.fromkeys(["lora", adapter.kind or LORA]), "tunebook"]}
    facts |= {"base_model": base} if _HUB_NAME.fullmatch(base) else {}
    facts |= {"instance_prompt": adapter.trigger} if adapter.trigger else {}
    yield from ("---", *(f"{key}: {json.dumps(value)}" for key, value in facts.items()), "---")
    yield f"{_OURS}{_MARK} unless you edit it. -->"
    yield from ("", f"# An adapter for {_code(base) if base else 'an unnamed model'}", "")
    if adapter.trigger:
        yield f"- Trigger: {_code(adapter.trigger)}"
    if adapter.step is not None:
        yield f"- Trained for {adapter.step:,} steps"
    if ranks := sorted({adapter.rank(layer) for layer in adapter.alphas}):
        yield f"- Kind: {adapter.title}"
        yield f"- {len(adapter.alphas):,} layers" + (
            "" if adapter.kind == LOKR else f", of rank {', '.join(map(str, ranks))}"
        )
    yield f"- Loads with {readers}"


def _settings(run: RunReader) -> Iterator[str]:
    """Yields the settings that define the run, but for those at their neutral values and those that
    name the user's files."""
    config = run.config
    keys = {"steps", "precision", "quantize", *config.keys_with(Role.DEFINING)} - {"repeats"}
    keys -= {"optimizer", "evaluation_draws"}
    if not run.record.user_config.betas:
        keys.discard("betas")
    values = config.model_dump(mode="json", include=keys, exclude_defaults=True, exclude_none=True)
    yield from ("", "## Settings", "")
    groups = run.record.optimizer_groups
    optimizer = groups[0]["class"] if groups else config.optimizer
    for key, value in ({"optimizer": optimizer} | values).items():
        yield f"- {key}: {_code(json.dumps(value, ensure_ascii=False))}"


def _caption(still: Still) -> str:
    texts = [still.label, still.content if isinstance(still.content, str) else ""]
    words = [_code(f"{text:.500}") for text in texts if text]
    if still.seed is not None:
        words.append(f"seed {still.seed}")
    return ", ".join(words)


def _code(text: str) -> str:
    """Returns a user's text as a code span, in which no Markdown or HTML is read."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    gap = " " if "`" in text else ""
    return f"{fence}{gap}{' '.join(text.split())}{gap}{fence}"


def _link(picture: Path) -> str:
    return f"![The samples]({quote(os.fsencode(picture.name))})"


def _strip(pictures: list[Any]) -> bytes:
    images = [Image.fromarray(pixels) for pixels in pictures]
    width, height = (max(image.size[axis] for image in images) for axis in (0, 1))
    strip = Image.new("RGB", (width * len(images), height), "white")
    for at, image in enumerate(images):
        strip.paste(image, (at * width, 0))
    strip.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
