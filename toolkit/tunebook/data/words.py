"""The words of captions: the trigger word, shuffled tags, and adding, removing and counting
tags and words."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache

from tunebook.training.streams import Purpose, position_of, stream

TRIGGER_PLACEHOLDER = re.compile(r"\[trigger\]", re.IGNORECASE)
_LETTER = r"[^\W_\u0e00-\U0010ffff]"  # of the scripts that put spaces between words


def fill_placeholder(text: str, trigger: str) -> str:
    """Returns the text with the trigger in the place of each `[trigger]`."""
    return TRIGGER_PLACEHOLDER.sub(lambda _: trigger, text)


def has_trigger(text: str, trigger: str) -> bool:
    """Returns whether the text has the trigger as whole words: "asks" does not have "sks"."""
    return bool(re.search(rf"(?<!{_LETTER}){re.escape(trigger)}(?!{_LETTER})", text))


def with_trigger(text: str, trigger: str) -> str:
    """Returns a caption that has the trigger: where `[trigger]` stood, or else at its start."""
    if TRIGGER_PLACEHOLDER.search(text) or has_trigger(text, trigger):
        return fill_placeholder(text, trigger)
    return f"{trigger}, {text}" if text else trigger


def without_trigger(text: str, trigger: str, word: str) -> str:
    """Returns a caption with a class word in the trigger's place. "sks dog" gives just "dog"."""
    repeat = rf"(?: {re.escape(word)}(?!{_LETTER}))?"
    if not has_trigger(text, trigger):  # ai-toolkit finds one within a word too
        return text.replace(trigger, word)
    return re.sub(rf"(?<!{_LETTER}){re.escape(trigger)}(?!{_LETTER}){repeat}", lambda _: word, text)


@lru_cache(maxsize=1 << 16)
def tag_variants(
    text: str, seed: int, shuffle: bool, dropout: float, keep: int, count: int
) -> tuple[str, ...]:
    """Returns the text as it was written, and then others. They are few and fixed, as crops are, so
    that each is encoded once and no text encoder stays in memory. The first `keep` tags stay."""
    tags = [tag.strip() for tag in text.split(",") if tag.strip()]
    kept, free = tags[:keep], tags[keep:]
    if len(tags) < 2 or not free:  # a caption with no commas is no list
        return (text,)
    chance, found = stream(seed, Purpose.TAGS, position_of(text)), [text]
    for _ in range(count - 1):
        order = chance.permutation(len(free)) if shuffle else range(len(free))
        found.append(", ".join(kept + [free[i] for i in order if chance.rand() >= dropout]))
    return tuple(found)


ACTIONS = ("Add at the start", "Add at the end", "Remove", "Replace")
MATCHES = AUTOMATIC, TAGS, WORDS = ("Tags, and words in sentences", "Whole tags", "Words anywhere")
_PART = r"[^\W\u0e00-\U0010ffff]"  # of a word, in the scripts that put spaces between words
_FILLERS = {"a", "an", "and", "are", "at", "in", "is", "it", "its", "of", "on", "the", "to", "with"}
# No preposition is among these, since tags have them too: "looking at viewer", "depth of field".
_SENTENCE_WORDS = {"a", "an", "the", "is", "are", "has", "he", "she", "it", "they", "his", "her"}
_LONGEST_TAG, _LONGEST_LONE_TAG = 6, 3  # in words
_COMMAS = ",\uff0c、"
_SEPARATOR = re.compile(rf"([{_COMMAS}。]|\.(?=\s|$)|\|\|\|)")  # kohya pins tags with |||

Span = tuple[int, int]


def change_words(
    caption: str, action: str, word: str, other: str = "", trigger: str = "", match: str = AUTOMATIC
) -> str:
    """Returns a caption after one of ACTIONS, on whole tags or whole words as `match` says.

    A word is not added to a line that has it, and a line has the trigger even within a tag, or as
    `[trigger]`. A word is not replaced within its replacement, so "dog" to "big dog" never gives
    "big big dog", and a replacement does not list a tag twice.
    """
    found = _whole(word)
    if other and found.search(other) and not action.startswith("Add"):
        found = _whole(other, word)

    def change(line: str) -> str:
        spans = _matches(line, found, match)
        if action.startswith("Add"):
            is_there = word == trigger and found.search(fill_placeholder(line, trigger))
            return line if spans or is_there else _added(line, word, action == ACTIONS[0])
        if not spans:
            return line
        if not other:
            return _removed(line, spans)
        line = other.join(_around(line, spans))
        same = [span for span in _tags(line, match) if _key(line[slice(*span)]) == _key(other)]
        return _removed(line, same[1:])

    return "\n".join(change(line) if line or not caption else "" for line in caption.split("\n"))


def longer_tags(caption: str, word: str, match: str = AUTOMATIC) -> list[str]:
    """Returns the tags that have the word as only a part of them, and so do not count as it."""
    found = _whole(word)
    tags = (line[start:end] for line in caption.split("\n") for start, end in _tags(line, match))
    return [tag for tag in tags if found.search(tag) and not found.fullmatch(tag)]


def _tags(line: str, match: str) -> Iterator[Span]:
    """Yields where each tag of a line is. The rest of the line is made of sentences."""
    if match == WORDS:
        return
    pieces, start = _SEPARATOR.split(line), 0
    is_list = any(separator not in ".。" for separator in pieces[1::2])
    # With no comma, a line is one tag only if it is very short and has no full stop.
    longest = _LONGEST_TAG if is_list else _LONGEST_LONE_TAG if len(pieces) == 1 else 0
    for index, piece in enumerate(pieces):
        if index % 2 == 0 and piece.strip():
            # In a script that has no spaces, each character counts as a word.
            words = re.findall(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\s\u3040-\u9fff]+", piece.lower())
            if match == TAGS or (len(words) <= longest and _SENTENCE_WORDS.isdisjoint(words)):
                yield start + len(piece) - len(piece.lstrip()), start + len(piece.rstrip())
        start += len(piece)


def _matches(line: str, found: re.Pattern[str], match: str) -> list[Span]:
    """Returns where the pattern is in a line, except where it starts or ends inside a tag."""
    spans = [hit.span() for hit in found.finditer(line)]
    if not spans:
        return []
    inside = {at for start, end in _tags(line, match) for at in range(start + 1, end)}
    return [span for span in spans if inside.isdisjoint(span)]


def _key(tag: str) -> str:
    """Returns one spelling for `Long_Hair` and `long hair`, and for `\\(` and `(`."""
    tag = re.sub(r"\\(?=[][()])", "", tag).lower()
    is_face = len(tag) == 3 and tag[1] == "_"  # such as ^_^ and o_o
    return tag if is_face else re.sub(r"(?<=[^\s_])[\s_]+(?=[^\s_])", " ", tag)


def _whole(*phrases: str) -> re.Pattern[str]:
    """Returns a pattern for any of these as whole words, in each spelling that `_key` joins."""
    spellings = {" ": r"[\s_]+"} | {bracket: rf"\\?\{bracket}" for bracket in "()[]"}
    either = "|".join(
        "".join(spellings.get(letter, re.escape(letter)) for letter in _key(phrase))
        + f"|{re.escape(phrase)}"
        for phrase in phrases
    )
    return re.compile(rf"(?<!{_PART})(?<!{_PART}['’-])(?:{either})(?!['’-]?{_PART})", re.I)


def _added(line: str, word: str, is_first: bool) -> str:
    body = line.rstrip(f" .。{_COMMAS}")
    comma = next((comma for comma in _COMMAS if comma in line), ",").replace(",", ", ")
    if is_first or not body:
        return f"{word}{comma}{line}" if body else word
    stop = line.rstrip()[-1]
    return f"{body}{comma}{word}{stop if stop in '.。' else ''}"


def _around(line: str, spans: list[Span]) -> list[str]:
    """Returns the text before, between and after these parts of a line."""
    edges = [0, *(edge for span in spans for edge in span), len(line)]
    return [line[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


def _removed(line: str, spans: list[Span]) -> str:
    """Returns the line without these parts, and without the comma or space that each leaves."""
    kept, *rest = _around(line, spans)
    for after in rest:
        ending, starting = kept.rstrip(), after.lstrip()
        if not ending:
            kept = starting.lstrip(f" {_COMMAS}")
        elif ending[-1] in ".。|" and starting.startswith(tuple(_COMMAS)):
            kept = ending + starting[1:]
        elif not starting or starting[0] in f"{_COMMAS}.。;:!?":
            kept = ending.rstrip(_COMMAS) + starting
        else:
            had_space = ending != kept or starting != after
            kept = f"{ending} {starting}" if had_space else ending + starting
    return kept


def word_counts(captions: Iterable[str], match: str = AUTOMATIC) -> Counter[str]:
    """Counts the captions that have each tag, and each word outside a tag, less the commonest
    words of English."""
    counts = Counter[str]()
    for caption in captions:
        found = []
        for line in caption.split("\n"):
            tags = list(_tags(line, match))
            found += [line[start:end] for start, end in tags]
            found += re.findall(r"\w+(?:['’-]\w+)*", " ".join(_around(line, tags)))
        counts.update(key for key in dict.fromkeys(map(_key, found)) if key not in _FILLERS)
    return counts
