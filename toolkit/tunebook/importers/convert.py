"""Writing another trainer's config as a TOML file of ours, with a report."""

import os
import re
import textwrap
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tunebook.data.subsets import list_subsets
from tunebook.diffusion.config import DiffusionConfig
from tunebook.errors import TunebookError, counted, printable
from tunebook.importers import ai_toolkit, kohya, mflux, train_json, translation
from tunebook.importers.translation import (
    CARRIED,
    IDLE,
    TRANSLATED,
    UNKNOWN,
    UNSUPPORTED,
    Translation,
)
from tunebook.runs import atomic
from tunebook.text import parse_toml
from tunebook.values import MAX_CONFIG_BYTES, explain

_TRANSLATORS: dict[str | None, Callable[[Translation, Any], None]] = {
    translation.KOHYA: kohya.from_toml,
    translation.KOHYA_GUI: kohya.translate_gui,
    translation.AI_TOOLKIT: ai_toolkit.translate,
    translation.MFLUX: mflux.translate,
}
_FATES = (CARRIED, TRANSLATED, IDLE, UNSUPPORTED)  # what matters most ends up nearest the prompt
_FIRST = ("model", "data", "out")
_DATA = ("data", "class_data", "layout", "subsets", "masks", "controls", "caption_variants")
_NOT_THEIRS = "is not a training config of kohya sd-scripts, kohya_ss, ai-toolkit or mflux"
_MOST_NOTES = 20


def convert(file: Path, out: Path) -> str:
    """Writes another trainer's config as a TOML file of ours. Returns a report of what became of
    each of their keys."""
    _refuse_to_overwrite(out)
    try:
        trainer, job = _translate(file)
        _drop_refused(job)
        folder = Path(os.path.realpath(out.parent))
        body = _as_toml(job, trainer, folder).encode()
        if len(body) > MAX_CONFIG_BYTES - 1024:
            raise ValueError("would give a config that is too large to load")
        DiffusionConfig.model_validate(parse_toml(body.decode()), context={"folder": folder})
    except ValidationError as error:
        raise TunebookError(f"{file}: {explain(error)}") from None
    except (ValueError, OverflowError, OSError) as error:
        raise TunebookError(f"{file}: {error}") from None
    atomic.write(out, _stamp(body) + body)
    counts = Counter(kind for kind, _ in job.outcome().values())
    totals = ", ".join(f"{counts[kind]} {kind}" for kind in (CARRIED, TRANSLATED, UNSUPPORTED))
    keys = counted(counts.total(), "key")
    summary = f"Wrote {out} from {keys} of {trainer}: {totals}, {counts[IDLE]} with no effect"
    return "\n".join([*_report(job), summary])


def _stamp(body: bytes) -> bytes:
    """Returns the first line of a file, which tells later whether the rest has been edited."""
    return b"# Written by `tunebook import` (%08x).\n" % zlib.crc32(body)


def _refuse_to_overwrite(out: Path) -> None:
    if out.suffix.lower() != ".toml":
        raise TunebookError(f"{out}: the name of the new config should end in .toml")
    if os.path.lexists(out):
        is_small = out.is_file() and out.stat().st_size <= MAX_CONFIG_BYTES
        first, end, body = (out.read_bytes() if is_small else b"").partition(b"\n")
        if first + end != _stamp(body):
            raise TunebookError(
                f"{out}: exists, and is not as `tunebook import` wrote it; choose another name"
            )


def _translate(file: Path) -> tuple[str, Translation]:
    values = translation.parse_config(file)
    trainer = translation.foreign_trainer(values)
    job = Translation(Path(os.path.abspath(file)), {}, _count_examples)
    if trainer:
        _TRANSLATORS[trainer](job, values)
    elif train_json.recognise(values):
        mflux.translate_older(job, values)
    else:
        raise ValueError(_NOT_THEIRS)
    fates = list(job.outcome().values())
    if trainer == translation.KOHYA and 2 * fates.count(UNKNOWN) > len(fates):
        raise ValueError(f"{_NOT_THEIRS}, since most of its keys are unknown")
    return trainer or translation.MFLUX, job


def _count_examples(job: Translation, key: str) -> int | None:
    """Returns the examples in one pass over a folder, and notes what is odd about it."""
    given = {name: job.values[name] for name in _DATA if name in job.values}
    config = DiffusionConfig.model_validate(given | {"model": "unused", "out": "unused"})
    if key in job.to_fill or key not in given:
        return None
    listing, layout = list_subsets(config, getattr(config, key))
    job.notes += layout.notes[:_MOST_NOTES]
    job.notes += [str(each) for each in listing.problems[:_MOST_NOTES]]
    if listing.files and any(each.blocks_training for each in listing.problems):
        job.to_fill[key] = "has problems that block training, which the notes list"
    elif not listing.files and key == "data":
        job.to_fill[key] = f"holds nothing that {config.layout} trains on"
    roles = (layout.roles[name] for name in listing.files)
    return sum(role.repeats for role in roles if role.is_class == (key == "class_data"))


def _drop_refused(job: Translation) -> None:
    """Takes back the values that are beyond Tunebook's limits."""
    try:
        DiffusionConfig.model_validate(job.values)
    except ValidationError as error:
        for fault in error.errors():
            if fault["loc"] and (key := str(fault["loc"][0])) not in _FIRST and key in job.values:
                cause = fault["msg"].removeprefix("Value error, ")
                job.retract(key, UNSUPPORTED, f"{key} is left at its default: {cause}")
                if key == "rank":
                    job.retract("alpha", UNSUPPORTED, "is left out with the rank")


def _as_toml(job: Translation, trainer: str, folder: Path) -> str:
    import tomlkit

    document = tomlkit.document()
    document.add(tomlkit.comment(f"From {_on_a_line(job.file.name)}, a config of {trainer}."))
    for key in sorted(job.values, key=[*_FIRST, *DiffusionConfig.model_fields].index):
        value = job.values[key]
        if isinstance(value, Path):
            is_relative = any(
                value.is_relative_to(p) or p.is_relative_to(value) for p in job.relative
            )
            value = os.path.relpath(value, folder) if is_relative else str(value)
            value = value if re.match(r"/|\.\.?(/|$)", value) else f"./{value}"
        sources = dict.fromkeys(each.rpartition(".")[2] for each in job.sources.get(key, ()))
        comment = ", ".join(each for each in sources if each != key)
        comment = f"FILL IN: {job.to_fill[key]}" if key in job.to_fill else comment
        item = tomlkit.item(value)
        if isinstance(value, list):  # in line, since a list of tables would end the plain keys
            item = tomlkit.array()
            item.extend(value)
            item.multiline(len(str(value)) > 100)
        if comment:
            item.comment(_on_a_line(comment))
        document.add(key, item)
    return tomlkit.dumps(document)


def _on_a_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _report(job: Translation) -> Iterator[str]:
    """Yields their keys by fate, those with the same one together, and then what is left to do."""
    groups: dict[str, dict[str, list[str]]] = {kind: {} for kind in _FATES}
    for key, (kind, meaning) in job.outcome().items():
        groups[kind].setdefault(meaning, []).append(key)
    sections = {
        kind.capitalize(): [f"{', '.join(keys)}: {meaning}" for meaning, keys in own.items()]
        for kind, own in groups.items()
    }
    sections["Notes"] = list(dict.fromkeys(job.notes))
    if job.base:
        sections["Notes"].append(f"their relative paths were found from {job.base}")
    sections["Fill in before training"] = [f"{key}: {why}" for key, why in job.to_fill.items()]
    wrapper = textwrap.TextWrapper(
        100, "  ", "      ", break_long_words=False, break_on_hyphens=False
    )
    for heading, lines in sections.items():
        if lines:
            yield from (f"{heading}:", *map(wrapper.fill, lines), "")
