"""The words of captions: the trigger word, shuffled tags, and adding, removing and counting
words."""

import re
from collections import Counter
from collections.abc import Iterable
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
_PART = r"[^\W\u0e00-\U0010ffff]"  # of a word, in the scripts that put spaces between words
_FILLERS = {"a", "an", "and", "are", "at", "in", "is", "it", "its", "of", "on", "the", "to", "with"}


def change_words(caption: str, action: str, word: str, other: str = "", trigger: str = "") -> str:
    """Returns a caption after one of ACTIONS. Whole words are removed or replaced, in any letter
    case. A word is not added to a line that has it, or has `[trigger]` for it. Nor is it replaced
    within its replacement, so "dog" to "big dog" never gives "big big dog"."""
    found = _whole(word)
    if other and found.search(other) and not action.startswith("Add"):
        found = _whole(other, word)

    def change(line: str) -> str:
        if action.startswith("Add"):
            is_meant = word == trigger and TRIGGER_PLACEHOLDER.search(line)
            has_it = is_meant or found.search(line)
            return line if has_it else _added(line, word, is_first=action == ACTIONS[0])
        return found.sub(lambda _: other, line) if other else _removed(line, found)

    return "\n".join(change(line) if line or not caption else "" for line in caption.split("\n"))


def _whole(*phrases: str) -> re.Pattern[str]:
    """Returns a pattern for any of these as whole words."""
    either = "|".join(map(re.escape, phrases))
    return re.compile(rf"(?<!{_PART})(?<!{_PART}['’-])(?:{either})(?!['’-]?{_PART})", re.I)


def _added(line: str, word: str, is_first: bool) -> str:
    body = line.rstrip(" ,.")
    if is_first or not body:
        return f"{word}, {line}" if body else word
    return f"{body}, {word}." if line.rstrip().endswith(".") else f"{body}, {word}"


def _removed(line: str, found: re.Pattern[str]) -> str:
    """Returns the line without the word, and without the comma or space that it leaves over."""
    kept, *rest = found.split(line)
    for after in rest:
        ending, starting = kept.rstrip(), after.lstrip()
        if not ending:
            kept = starting.lstrip(" ,")
        elif not starting or starting[0] in ",.;:!?":
            kept = ending.rstrip(",") + starting
        else:
            had_space = ending != kept or starting != after
            kept = f"{ending} {starting}" if had_space else ending + starting
    return kept


def word_counts(captions: Iterable[str]) -> Counter[str]:
    """Counts the captions that have each word, less the commonest words of English."""
    words = (re.findall(r"\w+(?:['’-]\w+)*", caption.casefold()) for caption in captions)
    return Counter(
        w for caption_words in words for w in dict.fromkeys(caption_words) if w not in _FILLERS
    )
