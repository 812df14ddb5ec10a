"""Numbers as people type them into a widget's field: "1,000", "0-3" or "0, 0.5, 1".

Each function raises ValueError with the cause and the next step. Its caller names the field.
"""

import math
import re
from collections.abc import Collection

_GROUPED = re.compile(r"[1-9]\d{0,2}([,_\s]\d{3})+")
_WITH_COMMAS = re.compile(r"\d+(,\d+)+")
# Nobody writes "000" or "050" as a number of its own, so it is the end of the one before it.
_BEFORE_LEADING_ZERO = re.compile(r"\b([1-9]\d*)((?:[,_\s]0\d\d\b)+)")
_RANGE_MARK = re.compile(r"(?<=\d)\s*(?:[\u2013\u2014]|\.\.|to|-(?!\d))\s*|(?<=\d)-")
_TO = "\u2013"  # which stands for every range mark, and is no minus sign
_DECIMAL_COMMA = re.compile(r"(?<![\d.,])(\d+),(\d+)(?![\d.]|,\d)")
_MOST_DIGITS = 18  # so that a number fits in 64 bits
_POINTS_IN_A_RANGE = 5


def whole_number(text: str) -> int:
    """Returns one whole number from 0 up, which may have its thousands marked."""
    digits = re.sub(r"\D", "", text) if _GROUPED.fullmatch(text) else text
    if not digits.isdecimal():
        raise ValueError(f"“{text:.40}” is not a whole number from 0 up")
    if len(digits) > _MOST_DIGITS:
        raise ValueError(f"“{text:.40}” is too large")
    return int(digits)


def whole_numbers(text: str, most: int, choices: Collection[int] = ()) -> list[int]:
    """Returns the numbers of a list such as "0-3, 1,000". A range includes both its ends, and has
    at most `most` numbers. With `choices`, it has only those of them that lie in it."""
    text = _WITH_COMMAS.sub(lambda found: _read_commas(found[0], choices), text)
    text = _BEFORE_LEADING_ZERO.sub(lambda found: re.sub(r"\D", "", found[0]), text)
    numbers: list[int] = []
    for ends in _items(text):
        first, last = whole_number(ends[0]), whole_number(ends[-1])
        low, high = sorted((first, last))
        if choices:
            # A range that has none keeps its start, for the caller to say what is nearest to that.
            inside = sorted(choice for choice in choices if low <= choice <= high) or [low]
        elif high - low < most:
            inside = list(range(low, high + 1))
        else:
            raise ValueError(f"{low:,} to {high:,} is more than {most:,} numbers; type fewer")
        numbers += inside if first <= last else inside[::-1]
    return numbers


def decimals(text: str) -> list[float]:
    """Returns the numbers of a list such as "-1, 0.5". A range gives five, evenly spaced."""
    if found := _DECIMAL_COMMA.search(text):
        raise ValueError(_ambiguous(found[0], f"{found[1]}.{found[2]}"))
    numbers: list[float] = []
    for ends in _items(text):
        first, last = _decimal(ends[0]), _decimal(ends[-1])
        if first == last:
            numbers.append(first)
        else:
            gap = (last - first) / (_POINTS_IN_A_RANGE - 1)
            numbers += [round(first + at * gap, 6) for at in range(_POINTS_IN_A_RANGE)]
    return numbers


def _decimal(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"“{text:.40}” is not a number")
    return number


def _items(text: str) -> list[list[str]]:
    """Returns each item of a list as its one number, or as the two ends of its range."""
    items = re.split(r"[\s,;]+", _RANGE_MARK.sub(_TO, text))
    return [_ends(item) for item in items if item]


def _ends(item: str) -> list[str]:
    ends = item.split(_TO)
    if len(ends) > 2 or not all(ends):
        raise ValueError(f"“{item:.40}” is not a range with two ends")
    return ends


def _read_commas(digits: str, choices: Collection[int]) -> str:
    """Returns digits such as "1,500" without their commas, if those mark thousands."""
    if not _GROUPED.fullmatch(digits):
        return digits
    parts, joined = digits.split(","), digits.replace(",", "")
    if any(part.startswith("0") for part in parts):
        return joined
    is_list = all(int(part) in choices for part in parts)
    if not choices or (is_list and int(joined) in choices):
        raise ValueError(_ambiguous(digits, joined))
    return digits if is_list else joined


def _ambiguous(typed: str, as_one: str) -> str:
    as_several = typed.replace(",", ", ")
    return f"“{typed:.40}” may be one number or several; write “{as_one:.40}” or “{as_several:.60}”"
