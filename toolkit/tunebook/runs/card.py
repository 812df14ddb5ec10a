"""The model card beside an export: its base, its trigger, its run's settings and samples."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from PIL import Image

from tunebook.adapters.adapter import Adapter
from tunebook.errors import TunebookError, printable, tell
from tunebook.runs import atomic, checkpoints
from tunebook.runs import record as records
from tunebook.runs.destinations import refuse_among_data
from tunebook.runs.reader import RunReader
from tunebook.runs.samples import Still

_MARK = "<!-- Written by Tunebook. An export replaces this file while it has this line. -->"
_MOST_SAMPLES = 8
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")


def write(adapter: Adapter, path: Path, readers: str) -> None:
    """Writes the card, and the samples as a picture of the same name. It replaces an earlier card,
    and no other file."""
    picture = path.with_name("samples.png" if path.name == "README.md" else f"{path.stem}.png")
    earlier = path.read_bytes() if path.is_file() else b""
    if path.exists() and not is_card(path):
        tell(f"{path}: is not a card that Tunebook wrote, so it stays, and the export has none")
        return
    run, (step, stills) = _run_of(adapter), _samples(adapter)
    pictures = [each.content for each in stills if isinstance(each.content, np.ndarray)]
    is_free = not picture.exists() or _link(picture).encode() in earlier
    lines = [*_header(adapter, readers), *(_settings(run) if run else ())]
    if pictures and is_free:
        atomic.write(picture, _strip(pictures))
    elif is_free:
        picture.unlink(missing_ok=True)
    if stills and (is_free or not pictures):
        lines += ["", f"## Samples at step {step:,}", "", *[_link(picture), ""] * bool(pictures)]
        lines += (f"{number}. {_caption(each)}" for number, each in enumerate(stills, 1))
    atomic.write(path, printable("\n".join([*lines, ""])).encode())


def is_card(path: Path) -> bool:
    """Returns whether a file is a card that an export wrote, and that the next would replace."""
    return path.is_file() and _MARK.encode() in path.read_bytes()


def check_destination(adapter: Adapter, out: Path) -> None:
    """Raises if an export to `out` would lie among the data of a run that the adapter came from."""
    for folder in filter(None, map(checkpoints.home, adapter.sources)):
        if records.is_run(folder):
            refuse_among_data(out, records.read(folder))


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
            if shown := max((each for each in run.sample_steps() if each <= step), default=0):
                return shown, run.stills(shown)[:_MOST_SAMPLES]
    return 0, []


def _header(adapter: Adapter, readers: str) -> Iterator[str]:
    base = adapter.base_model
    facts: dict[str, Any] = {"tags": ["lora", "tunebook"]}
    facts |= {"base_model": base} if _HUB_NAME.fullmatch(base) else {}
    facts |= {"instance_prompt": adapter.trigger} if adapter.trigger else {}
    yield from ("---", *(f"{key}: {json.dumps(value)}" for key, value in facts.items()), "---")
    yield from (_MARK, "", f"# An adapter for {_code(base) if base else 'an unnamed model'}", "")
    if adapter.trigger:
        yield f"- Trigger: {_code(adapter.trigger)}"
    if adapter.step is not None:
        yield f"- Trained for {adapter.step:,} steps"
    if ranks := sorted({adapter.rank(layer) for layer in adapter.alphas}):
        yield f"- {len(adapter.alphas):,} layers, of rank {', '.join(map(str, ranks))}"
    yield f"- Loads with {readers}"


def _settings(run: RunReader) -> Iterator[str]:
    """Yields the settings that define the run, but for those at their neutral values and those that
    name the user's files."""
    config = run.config
    keys = {"steps", "precision", "quantize", *config.DEFINING} - {"repeats", *config.PATHS}
    keys -= {"optimizer", "evaluation_draws"} | (set() if run.record.asked.betas else {"betas"})
    values = config.model_dump(mode="json", include=keys, exclude_defaults=True, exclude_none=True)
    yield from ("", "## Settings", "")
    groups = run.record.facts.get("optimizer")  # of tb.train
    optimizer = groups[0]["class"] if groups else config.optimizer
    for key, value in ({"optimizer": optimizer} | values).items():
        yield f"- {key}: {_code(json.dumps(value, ensure_ascii=False))}"


def _caption(still: Still) -> str:
    texts = [still.label, still.content if isinstance(still.content, str) else ""]
    words = [_code(f"{text:.500}") for text in texts if text]
    return ", ".join(words + [f"seed {still.seed}"] * (still.seed is not None))


def _code(text: str) -> str:
    """Returns a user's text as a code span, in which no Markdown or HTML is read."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    gap = " " * ("`" in text)
    return f"{fence}{gap}{' '.join(text.split())}{gap}{fence}"


def _link(picture: Path) -> str:
    return f"![The samples]({quote(os.fsencode(picture.name))})"


def _strip(pictures: list[Any]) -> bytes:
    images = [Image.fromarray(each) for each in pictures]
    width, height = (max(each.size[axis] for each in images) for axis in (0, 1))
    strip = Image.new("RGB", (width * len(images), height), "white")
    for at, image in enumerate(images):
        strip.paste(image, (at * width, 0))
    strip.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
