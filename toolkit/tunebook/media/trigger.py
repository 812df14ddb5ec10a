"""The trigger word in captions and prompts."""

import re

PLACEHOLDER = re.compile(r"\[trigger\]", re.IGNORECASE)
_LETTER = r"[^\W_\u0e00-\U0010ffff]"  # of the scripts that put spaces between words


def filled(text: str, trigger: str) -> str:
    """Returns the text with the trigger in the place of each `[trigger]`."""
    return PLACEHOLDER.sub(lambda _: trigger, text)


def is_in(text: str, trigger: str) -> bool:
    """Returns whether the text has the trigger as whole words: "asks" does not have "sks"."""
    return bool(re.search(rf"(?<!{_LETTER}){re.escape(trigger)}(?!{_LETTER})", text))


def added(text: str, trigger: str) -> str:
    """Returns a caption that has the trigger: where `[trigger]` stood, or else at its start."""
    if PLACEHOLDER.search(text) or is_in(text, trigger):
        return filled(text, trigger)
    return f"{trigger}, {text}" if text else trigger
