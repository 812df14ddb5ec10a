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

from tunebook.data.folders import blocking_and_warnings
from tunebook.data.scan import VIDEO, scan_subsets
from tunebook.diffusion.config import DiffusionConfig
from tunebook.errors import TunebookError, counted, printable
from tunebook.importers import ai_toolkit, kohya, kohya_gui, mflux, train_json
from tunebook.importers.translation import (
    AI_TOOLKIT,
    CARRIED,
    IDLE,
    KOHYA,
    KOHYA_GUI,
    MFLUX,
    TRANSLATED,
    UNKNOWN,
    UNSUPPORTED,
    Translation,
    foreign_trainer,
    parse_config,
)
from tunebook.runs import atomic
from tunebook.text import parse_toml
from tunebook.values import MAX_CONFIG_BYTES, explain

_TRANSLATORS: dict[str | None, Callable[[Translation, Any], None]] = {
    KOHYA: kohya.translate_toml,
    KOHYA_GUI: kohya_gui.translate,
    AI_TOOLKIT: ai_toolkit.translate,
    MFLUX: mflux.translate,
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
        trainer, draft = _translate(file)
        _drop_refused(draft)
        folder = Path(os.path.realpath(out.parent))
        body = _as_toml(draft, trainer, folder).encode()
        if len(body) > MAX_CONFIG_BYTES - 1024:
            raise ValueError("would give a config that is too large to load")
        DiffusionConfig.model_validate(parse_toml(body.decode()), context={"folder": folder})
    except ValidationError as error:
        raise TunebookError(f"{file}: {explain(error)}") from None
    except (ValueError, OverflowError, OSError) as error:
        raise TunebookError(f"{file}: {error}") from None
    atomic.write(out, _stamp(body) + body)
    counts = Counter(fate for fate, _ in draft.outcome().values())
    totals = ", ".join(f"{counts[fate]} {fate}" for fate in (CARRIED, TRANSLATED, UNSUPPORTED))
    keys = counted(counts.total(), "key")
    summary = f"Wrote {out} from {keys} of {trainer}: {totals}, {counts[IDLE]} with no effect"
    return "\n".join([*_report(draft), summary])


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
    values = parse_config(file)
    trainer = foreign_trainer(values)
    draft = Translation(Path(os.path.abspath(file)), {}, _count_examples)
    if trainer:
        _TRANSLATORS[trainer](draft, values)
    elif train_json.recognise(values):
        mflux.translate_older(draft, values)
    else:
        raise ValueError(_NOT_THEIRS)
    fates = list(draft.outcome().values())
    if trainer == KOHYA and 2 * fates.count(UNKNOWN) > len(fates):
        raise ValueError(f"{_NOT_THEIRS}, since most of its keys are unknown")
    return trainer or MFLUX, draft


def _count_examples(draft: Translation, key: str) -> int | None:
    """Returns the examples in one pass over a folder, and notes what is odd about it."""
    given = {name: draft.values[name] for name in _DATA if name in draft.values}
    config = DiffusionConfig.model_validate(given | {"model": "unused", "out": "unused"})
    if key in draft.to_fill or key not in given:
        return None
    listing = scan_subsets(getattr(config, key), VIDEO, config)
    draft.notes += listing.layout.notes[:_MOST_NOTES]
    blocking, warnings = blocking_and_warnings(listing.problems)
    draft.blocking += blocking[:_MOST_NOTES]
    draft.notes += warnings[:_MOST_NOTES]
    if listing.included and blocking:
        draft.to_fill[key] = "has problems that block training, which the report lists"
    elif not listing.included and key == "data":
        draft.to_fill[key] = f"holds nothing that {config.layout} trains on"
    return sum(file.repeats for file in listing.trainable if file.is_class == (key == "class_data"))


def _drop_refused(draft: Translation) -> None:
    """Takes back the values that are beyond Tunebook's limits."""
    try:
        DiffusionConfig.model_validate(draft.values)
    except ValidationError as error:
        for fault in error.errors():
            if fault["loc"] and (key := str(fault["loc"][0])) not in _FIRST and key in draft.values:
                cause = fault["msg"].removeprefix("Value error, ")
                draft.retract(key, UNSUPPORTED, f"{key} is left at its default: {cause}")
                if key == "rank":
                    draft.retract("alpha", UNSUPPORTED, "is left out with the rank")


def _as_toml(draft: Translation, trainer: str, folder: Path) -> str:
    import tomlkit

    document = tomlkit.document()
    document.add(tomlkit.comment(f"From {_on_a_line(draft.file.name)}, a config of {trainer}."))
    for key in sorted(draft.values, key=[*_FIRST, *DiffusionConfig.model_fields].index):
        value = _with_paths_as_text(draft.values[key], draft, folder)
        sources = dict.fromkeys(source.rpartition(".")[2] for source in draft.sources.get(key, ()))
        comment = ", ".join(source for source in sources if source != key)
        comment = f"FILL IN: {draft.to_fill[key]}" if key in draft.to_fill else comment
        item = tomlkit.item(value)
        if isinstance(value, list):  # in line, since a list of tables would end the plain keys
            item = tomlkit.array()
            item.extend(value)
            item.multiline(len(str(value)) > 100)
        if comment:
            item.comment(_on_a_line(comment))
        document.add(key, item)
    return tomlkit.dumps(document)


def _with_paths_as_text(value: Any, draft: Translation, folder: Path) -> Any:
    """Returns a path, or each in a list, as text. One that they gave as relative stays so."""
    if isinstance(value, list):
        return [_with_paths_as_text(entry, draft, folder) for entry in value]
    if not isinstance(value, Path):
        return value
    is_relative = any(value.is_relative_to(p) or p.is_relative_to(value) for p in draft.relative)
    text = os.path.relpath(value, folder) if is_relative else str(value)
    return text if re.match(r"/|\.\.?(/|$)", text) else f"./{text}"


def _on_a_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _report(draft: Translation) -> Iterator[str]:
    """Yields their keys by fate, those with the same one together, and then what is left to do."""
    groups: dict[str, dict[str, list[str]]] = {fate: {} for fate in _FATES}
    for key, (fate, meaning) in draft.outcome().items():
        groups[fate].setdefault(meaning, []).append(key)
    sections = {
        fate.capitalize(): [f"{', '.join(keys)}: {meaning}" for meaning, keys in by_meaning.items()]
        for fate, by_meaning in groups.items()
    }
    sections["Notes"] = list(dict.fromkeys(draft.notes))
    if draft.base:
        sections["Notes"].append(f"their relative paths were found from {draft.base}")
    sections["These block training"] = list(dict.fromkeys(draft.blocking))
    sections["Fill in before training"] = [f"{key}: {why}" for key, why in draft.to_fill.items()]
    wrapper = textwrap.TextWrapper(
        100, "  ", "      ", break_long_words=False, break_on_hyphens=False
    )
    for heading, lines in sections.items():
        if lines:
            yield from (f"{heading}:", *map(wrapper.fill, lines), "")
