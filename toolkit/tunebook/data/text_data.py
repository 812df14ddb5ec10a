"""Recognising conversations and tables of texts, which a config does not train on, so that a
message can say what does."""

import csv
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from tunebook.data.captions import TABLE_NAMES, is_caption_header
from tunebook.data.folders import file_or_missing
from tunebook.text import ordinary

_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_HEAD_BYTES = 64 << 10  # the first record's keys lie within these, however large the file is
_MOST_OPENED = 20  # of a folder's files
_JSON_KEY = re.compile(r'"(\w+)"\s*:')
# The keys of a conversation, as OpenAI, ShareGPT, Alpaca and TRL write it.
_CHAT_KEYS = (
    {"messages"},
    {"conversations"},
    {"role", "content"},
    {"from", "value"},
    {"instruction", "output"},
    {"instruction", "response"},
    {"prompt", "completion"},
    {"prompt", "response"},
)
_CHAT = (
    "holds conversations; to train a chat model on them, read the file with `tb.chat.read` and "
    "give that to `tb.train` (docs/chat.md)"
)
_TEXTS = (
    "holds a table of texts; to train a classifier on them, read the file with "
    "`tb.classifier.read` and give that to `tb.train` (docs/classifier.md)"
)


def advice_for_file(file: Path) -> str | None:
    """Returns what a file of conversations or texts is and how to train on it, or None for any
    other file. A table of captions is another file: its pictures are what is missing."""
    keys = _keys(file)
    if any(chat_keys <= keys for chat_keys in _CHAT_KEYS):
        return _CHAT
    if not keys or file.name.lower() in TABLE_NAMES or is_caption_header(keys):
        return None
    return _TEXTS if file.suffix.lower() in _TABLES or {"text", "label"} <= keys else None


def why_no_folder(path: Path) -> str:
    """Returns what is wrong with a path that was given for a folder of data, and is none."""
    return advice_for_file(path) or file_or_missing(path)


def advice_for_folder(files: Mapping[str, Path]) -> str | None:
    """Returns the advice for the first of a folder's files that has any, with that file's name."""
    candidates = (name for name in files if name.lower().endswith(_JSON + _TABLES))
    for name in islice(candidates, _MOST_OPENED):
        if advice := advice_for_file(files[name]):
            return f"{name} {advice}"
    return None


def _keys(file: Path) -> set[str]:
    """Returns a table's column names, or the keys at the start of a JSON file, in lower case."""
    suffix, head = file.suffix.lower(), ""
    if suffix in _JSON + _TABLES:
        with suppress(OSError), ordinary(file).open("rb") as opened:
            # Keys are ASCII, so without its zeros UTF-16 reads like any other encoding.
            head = opened.read(_HEAD_BYTES).replace(b"\0", b"").decode("ascii", "ignore").lower()
    if suffix in _JSON:
        return set(_JSON_KEY.findall(head))
    header = re.sub(r"[;\t|]", ",", head.strip()).splitlines()[:1]
    return {name.strip() for name in next(csv.reader(header), ())}
