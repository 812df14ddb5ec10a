"""Labelled texts or pictures, from a table or a folder of classes, as examples."""

import copy
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tunebook.custom.prepared import Example, Prepared
from tunebook.custom.pretrained import is_empty
from tunebook.data import folders, images, tables
from tunebook.errors import TunebookError, counted, listed, require, suggest, warn
from tunebook.text import read_text

_TEXT_COLUMNS = ("text", "sentence", "review", "content", "question", "message", "comment")
_FILE_COLUMNS = ("file_name", "filename", "file", "path", "image")
_LABEL_COLUMNS = ("label", "labels", "class", "category", "intent", "sentiment", "target")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing", "held_out"}
_USUAL_LENGTH, _MOST_LISTED = 512, 5
_WORD = re.compile(r"(?<!\S)[^\W\d]|[^\0-\u0dff]{2}")  # scripts from Thai on may have no spaces
_MOST_LOOKED_AT = 1000  # rows, to tell what a column holds
_LONGEST_TEXT = 1 << 20  # bytes of a text that has a file to itself


@dataclass(frozen=True)
class _Row:
    place: str  # its line, or its file
    label: str
    content: str  # its text, or its picture's digest
    picture: Path | None = None


class Labelled(Prepared[_Row]):
    """What `tb.classifier.read` gives. An example has the model's inputs and `labels`, which is a
    position in `classes`. `split` holds some out."""

    def __init__(
        self, rows: Sequence[_Row], tokenizer: Any, classes: Sequence[str], max_length: int
    ) -> None:
        super().__init__(rows, tokenizer)
        self._numbers = {name: number for number, name in enumerate(classes)}
        self._max_length = max_length

    @property
    def classes(self) -> list[str]:
        """The names of the classes, in the order of their numbers."""
        return list(self._numbers)

    def __repr__(self) -> str:
        counts = Counter(row.label for row in self._rows)
        heading = f"{counted(len(self), 'example')} in {len(self._numbers):,} classes"
        return listed(heading, [f"{name}: {counts[name]:,}" for name in self._numbers])

    def refuse_misfit(self, model: Any, held_out: object) -> None:
        if isinstance(held_out, Labelled) and held_out.classes != self.classes:
            raise TunebookError(
                "`data` and `held_out` number their classes differently. Read `held_out` with "
                "classes=data.classes"
            )
        names = getattr(getattr(model, "config", None), "id2label", None)
        if names and dict(enumerate(self.classes)) != names:
            raise TunebookError(
                f"the model's classes are {', '.join(map(str, names.values())):.200}, and the "
                f"data's are {', '.join(self.classes):.200}. Make it with "
                "tb.classifier.model(name, data)"
            )

    def _example(self, row: _Row) -> Example:
        shown: Any = row.content
        if row.picture:
            try:
                shown = images.decode(images.read_bytes(row.picture)[0])[0]
            except ValueError as error:
                raise TunebookError(f"{row.picture}: {error}") from error
            inputs = {k: v[0] for k, v in self.tokenizer(shown, return_tensors="np").items()}
        else:
            inputs = self.tokenizer(row.content, truncation=True, max_length=self._max_length)
        example = Example(inputs, labels=self._numbers[row.label])
        example.label = row.label
        place = {"file": row.place, "": shown} if row.picture else {row.place: shown}
        example.shown = {"label": row.label, **place}
        return example

    def _input(self, row: _Row) -> str:
        return row.content


def read(
    source: tables.Source,
    tokenizer: Any,
    *,
    text: str | None = None,
    label: str | None = None,
    classes: Sequence[str] | None = None,
    max_length: int | None = None,
) -> Labelled:
    """Returns labelled texts or pictures as examples for `tb.train`. Every bad line or file is
    named at once.

    Example:
        data, held_out = tb.classifier.read("reviews.csv", name).split(0.2)

    Args:
        source: A CSV, TSV or JSON Lines file, a list of dicts, or a folder that has a folder of
            pictures or of .txt files for each class.
        tokenizer: The model's name, or its tokenizer or image processor.
        text: The column with the text, or with each picture's path from the table's folder. It is
            needed only if its name is unusual.
        label: The column with the class, likewise.
        classes: The classes in the order of their numbers, such as another file's `classes`. By
            default they are the source's own, sorted.
        max_length: The most tokens of a text. What is cut off brings a warning. The default is
            512, or the tokenizer's own limit if that is lower.
    """
    if is_empty(tokenizer := _tokenizer_of(tokenizer)):
        raise TunebookError(
            f"{tokenizer.name_or_path}: has no tokenizer's files; give the tokenizer of its base"
        )
    of_pictures, faults = is_for_pictures(tokenizer), list[str]()
    if of_pictures and max_length:
        raise TunebookError("max_length is for texts, and this model takes pictures")
    is_path = isinstance(source, str | os.PathLike)
    path = Path(os.path.expanduser(source)) if isinstance(source, str | os.PathLike) else Path()
    if is_path and path.is_dir():
        if text or label:
            raise TunebookError(
                f"{path}: is a folder, and `text` and `label` name a table's columns"
            )
        name, rows = str(path), list(_folder_rows(path, of_pictures, faults))
    else:
        name, entries = tables.entries(source)
        pictures = path.absolute().parent if is_path else Path.cwd()
        rows = list(
            _table_rows(name, entries, text, label, pictures if of_pictures else None, faults)
        )
    if of_pictures:
        rows = _with_digests(rows, faults)
    faults += _label_faults(rows, classes)
    tables.refuse_faults(name, faults, bool(rows))
    classes = _classes_of(name, rows) if classes is None else list(map(str, classes))
    _warn_of_contradictions(name, rows)
    if not of_pictures:
        max_length = max_length or min(_USUAL_LENGTH, tokenizer.model_max_length)
        _warn_of_long_texts(name, rows, tokenizer, max_length)
        tokenizer = _as_in_training(tokenizer, max_length)
    return Labelled(rows, tokenizer, classes, max_length or 0)


def _tokenizer_of(given: Any) -> Any:
    require("torch", "A classifier", "torch", "transformers")
    if not isinstance(given, str | os.PathLike):
        if not (hasattr(given, "model_max_length") or is_for_pictures(given)):
            raise TunebookError(
                "give a model's name, its tokenizer or its image processor, and not a "
                f"{type(given).__name__}"
            )
        return given
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    config = transformers.AutoConfig.from_pretrained(given, trust_remote_code=False)
    if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return AutoImageProcessor.from_pretrained(given, backend="pil", trust_remote_code=False)
    return transformers.AutoTokenizer.from_pretrained(given, trust_remote_code=False)


def _as_in_training(tokenizer: Any, max_length: int) -> Any:
    """Returns a tokenizer with which a colleague's batches give the results of training's."""
    pads_alike = tokenizer.pad_token_id is not None and tokenizer.padding_side == "right"
    if pads_alike and tokenizer.model_max_length == max_length:
        return tokenizer
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.model_max_length = max_length
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    return tokenizer


def is_for_pictures(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "preprocess")


def _folder_rows(folder: Path, of_pictures: bool, faults: list[str]) -> Iterator[_Row]:
    files, problems = folders.list_files(folder.absolute())
    faults += map(str, problems)
    suffixes, kind = (images.SUFFIXES, "pictures") if of_pictures else ({".txt"}, ".txt files")
    used = {name: path for name, path in files.items() if path.suffix.lower() in suffixes}
    names = {name.partition("/")[0] for name in used if "/" in name}
    if not names:
        raise TunebookError(
            f"{folder}: should have a folder of {kind} for each class, since the model takes "
            f"{'pictures' if of_pictures else 'texts'}. For a table, name its file"
        )
    if all(name.lower() in _SPLITS for name in names):
        raise TunebookError(
            f"{folder}: has {', '.join(sorted(names))}, which are not classes. Read each of those "
            "folders by itself"
        )
    for name, path in used.items():
        label, is_in_class, _ = name.partition("/")
        try:
            if is_in_class and of_pictures:
                yield _Row(name, label, "", path)
            elif is_in_class:
                words = read_text(path, _LONGEST_TEXT, lambda doubt: warn(f"{path}: {doubt}"))  # noqa: B023
                yield _Row(name, label, _cell(words, "text"))
            elif of_pictures:  # a text beside the classes is a note about them
                raise ValueError("is in no class's folder; move it into one")
        except ValueError as error:
            faults.append(f"{name}: {error}")
    if others := [name for name in files if "/" in name and name not in used]:
        warn(listed(f"{folder}: only its {kind} are read, and not", others, _MOST_LISTED))


def _table_rows(
    name: str,
    entries: Sequence[tables.Entry],
    text: str | None,
    label: str | None,
    pictures: Path | None,
    faults: list[str],
) -> Iterator[_Row]:
    """`pictures` is the folder from which the table names them, if the model takes pictures."""
    if columns := list(next((entry.fields for entry in entries if not entry.fault), ())):
        label = _column(name, columns, "label", label, _LABEL_COLUMNS)
        others = [column for column in columns if column != label]
        usual = _FILE_COLUMNS if pictures else _TEXT_COLUMNS
        is_guessed = not (text or pictures)
        text = _column(name, others, "text", text, usual if len(others) != 1 else others)
        if is_guessed:
            _refuse_second_text(name, entries, text, label)
    for place, fields, fault in entries:
        try:
            if fault:
                raise ValueError(fault)
            content, class_name = (_cell(fields.get(str(key)), str(key)) for key in (text, label))
            if pictures:
                yield _Row(f"{place}, {content}", class_name, "", pictures / folders.plain(content))
            else:
                yield _Row(place, class_name, content)
        except ValueError as error:
            faults.append(f"{place}: {error}")


def _column(
    name: str, columns: Sequence[str], argument: str, given: str | None, usual: Sequence[str]
) -> str:
    wanted = [each.casefold() for each in ([given] if given else usual)]
    found = [column for column in columns if str(column).strip().casefold() in wanted]
    if given in found or len(found) == 1:
        return given if given and given in found else found[0]
    if given:
        raise TunebookError(f'{name}: has no column "{given}"; {suggest(given, map(str, columns))}')
    quoted = ", ".join(f'"{column!s:.40}"' for column in columns)
    raise TunebookError(
        f'{name}: which column has the {argument}? Name it with {argument}="…". The first line '
        f"should name the columns, and has {quoted or 'no other'}"
    )


def _refuse_second_text(name: str, entries: Sequence[tables.Entry], text: str, label: str) -> None:
    """A pair of sentences, or a title and its body, would be classified by one half alone."""
    rows = [entry.fields for entry in entries if not entry.fault][:_MOST_LOOKED_AT]
    for column in (column for column in rows[0] if column not in (text, label)):
        cells = [(str(row.get(label)), str(row.get(column))) for row in rows]
        describes_class = len(set(cells)) == len(dict(cells)) < len(cells)
        is_prose = 2 * sum(len(_WORD.findall(cell)) > 2 for _, cell in cells) > len(cells)
        if is_prose and not describes_class:
            raise TunebookError(
                f'{name}: has texts in both "{text}" and "{column}", and an example is one text. '
                f'Join them in one column, or name the one to use, as with text="{text}"'
            )


def _cell(value: Any, column: str) -> str:
    if value is None or value != value or not str(value).strip():  # pandas has NaN for nothing
        raise ValueError(f'has no "{column}"')
    if not isinstance(value, str | int | float):
        raise ValueError(f'has the "{column}" {value!r:.60}, which should be one text or number')
    tables.refuse_broken_text(str(value))
    return str(value).strip()


def _with_digests(rows: Sequence[_Row], faults: list[str]) -> list[_Row]:
    """Reads every picture now, so that a bad one turns up before a model loads."""

    def checked(row: _Row) -> _Row | str:
        assert row.picture
        try:
            raw, digest = images.read_bytes(row.picture)
            images.checked_size(raw)
        except ValueError as error:
            return f"{row.place}: {error}"
        return replace(row, content=digest)

    with images.strict(), ThreadPoolExecutor() as pool:
        found = list(pool.map(checked, rows))
    faults += (each for each in found if isinstance(each, str))
    return [each for each in found if isinstance(each, _Row)]


def _label_faults(rows: Sequence[_Row], classes: Sequence[str] | None) -> Iterator[str]:
    if classes is not None:
        known = set(map(str, classes))
        if isinstance(classes, str) or len(known) < max(len(classes), 2):
            raise TunebookError("`classes` should be a list of two names or more, each given once")
        for row in (row for row in rows if row.label not in known):
            yield f'{row.place}: "{row.label}" is not in `classes`; {suggest(row.label, known)}'
        return
    usual: dict[str, str] = {}
    for label, _ in Counter(row.label for row in rows).most_common():
        usual.setdefault(folded(label), label)
    for row in (row for row in rows if usual[folded(row.label)] != row.label):
        yield (
            f'{row.place}: has the label "{row.label}", where others have '
            f'"{usual[folded(row.label)]}". Spell them alike, or list both in `classes`'
        )


def folded(label: str) -> str:
    """Returns what two spellings of one class share, as "Spam" and "spam" or "1" and "1.0" do."""
    words = unicodedata.normalize("NFKC", label).casefold().replace("_", " ").split()
    return re.sub(r"(?<=\d)\.0+$|(?<=\w)\.$", "", " ".join(words))


def _classes_of(name: str, rows: Sequence[_Row]) -> list[str]:
    classes = {row.label for row in rows}
    if len(classes) < 2:
        raise TunebookError(f'{name}: has only the class "{rows[0].label}", and needs two or more')
    if len(classes) == len(rows) > 10:
        raise TunebookError(
            f"{name}: no two examples have the same label; is that the right column?"
        )
    are_numbers = all(re.fullmatch(r"-?[0-9]{1,18}", label) for label in classes)
    return sorted(classes, key=lambda label: (int(label) if are_numbers else 0, label))


def _warn_of_contradictions(name: str, rows: Sequence[_Row]) -> None:
    copies = defaultdict(list)
    for row in rows:
        copies[row.content].append(row)
    lines = [
        "; ".join(f'{row.place} has "{row.label}"' for row in same[:_MOST_LISTED])
        for same in copies.values()
        if len({row.label for row in same}) > 1
    ]
    if lines:
        warn(listed(f"{name}: copies of one example have different labels", lines, _MOST_LISTED))


def _warn_of_long_texts(name: str, rows: Sequence[_Row], tokenizer: Any, most: int) -> None:
    if not isinstance(most, int) or not 2 < most <= tokenizer.model_max_length:
        raise TunebookError(
            f"max_length should be a number of tokens that the model can take, not {most!r}"
        )
    # No token is shorter than a byte, so most texts need not be tokenised for this.
    room = most - tokenizer.num_special_tokens_to_add()
    sizes = (
        (row, len(tokenizer(row.content, verbose=False)["input_ids"]))
        for row in rows
        if len(row.content.encode()) >= room
    )
    if lines := [
        f"{row.place}: loses {size - most:,} of {size:,}" for row, size in sizes if size > most
    ]:
        heading = f"{name}: max_length={most:,} cuts tokens off {counted(len(lines), 'text')}"
        warn(listed(heading, lines, _MOST_LISTED))
