"""The regular expressions by which peft's configs name layers. They come from a user's file."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

_MAX_PATTERNS = 4096  # FLUX.1 has 500 layers, and each may have a pattern of its own
_MAX_CHOICES = 6  # repeats and groups in one. Each multiplies the time that a failing match takes


def value_for(layer: str, patterns: Mapping[str, Any], default: Any) -> Any:
    """Returns the value of the first pattern that matches the end of a layer's name, as peft does.
    Raises ValueError for patterns that could take hours to try."""
    if len(patterns) > _MAX_PATTERNS:
        raise ValueError(f"has more than the limit of {_MAX_PATTERNS:,} layer patterns")
    return next((value for key, value in patterns.items() if _compiled(key).match(layer)), default)


@lru_cache(_MAX_PATTERNS)
def _compiled(pattern: str) -> re.Pattern[str]:
    syntax = re.sub(r"\\.", "", pattern)
    if re.search(r"\)[*+{]", syntax) or len(re.findall(r"[*+{(]|(?<!\()\?", syntax)) > _MAX_CHOICES:
        raise ValueError(f"its layer pattern {pattern:.60} repeats too much to be tried")
    return re.compile(rf"(.*\.)?({pattern})$")
