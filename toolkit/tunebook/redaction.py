"""Keeping passwords and tokens out of what a run stores of a user's code and words."""

import hashlib
import os
import re
from typing import Any

HIDDEN = "<hidden>"
_SECRET_WORD = r"(?:secret|passw(?:or)?d|passphrase|pwd|credentials?|auth(?:orization)?|token|"
_SECRET_WORD += r"(?:api|access|private|secret|account|license|wandb|openai)[_-]?key)"
_SECRET_NAME = re.compile(rf"(?:^|[^a-z]){_SECRET_WORD}(?:$|[^a-z])", re.I)
# A tokenizer has these, and their values are no secret.
_SPECIAL_TOKEN = re.compile(r"(?:pad|eos|bos|unk|sep|cls|mask|stop|start|end|image)_token", re.I)
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]{1,80})["'\]]{0,2}\s{0,8}(?::\s?str\s?)?[:=,]\s{0,8}[rbf]?"""
    r"""(?=(?P<quote>["'])(?P<value>[^"'\n]{1,500})(?P=quote))"""
)
_IN_A_URL = re.compile(r"(?<=://)[^/\s:@]{0,200}:[^/\s]{1,200}(?=@)")
_KNOWN_TOKEN = re.compile(
    r"\b(?:(?:hf|gh[pousr]|github_pat|wandb_v1|gsk|r8|[sr]k_live)_[\w-]{16,}"
    r"|(?:sk|glpat|xox[a-z]|pypi)-[\w-]{16,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w.-]{30,})"
    r"|(?<=Bearer )[\w.~+/=-]{12,}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*"
)
_LONG_WORD = re.compile(r"[A-Za-z0-9+/]{24,}=*|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b")
_SHORTEST_SECRET = 8  # in the environment, where a shorter value may be any common word


def is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return bool(_SECRET_NAME.search(words)) and not _SPECIAL_TOKEN.search(words)


def redact(text: str) -> str:
    """Returns a text, such as source code, without anything in it that looks like a secret."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and value in text and is_secret_name(name):
            text = text.replace(value, HIDDEN)
    for found in reversed(list(_ASSIGNMENT.finditer(text))):
        # After a comma, it is a default, as in getenv("PASSWORD", "..."), or only a list's next.
        is_assigned = "," not in found[0] or found["name"].isupper()
        if is_assigned and is_secret_name(found["name"]):
            text = text[: found.start("value")] + HIDDEN + text[found.end("value") :]
    text = _KNOWN_TOKEN.sub(_mark, _IN_A_URL.sub(HIDDEN, text))
    return _LONG_WORD.sub(lambda found: _mark(found) if _is_random(found[0]) else found[0], text)


def redact_value(name: str, value: Any) -> Any:
    """Returns a JSON value with its texts redacted, and hidden whole under a secret's name."""
    if isinstance(value, dict):
        return {redact(str(key)): redact_value(f"{name}.{key}", value[key]) for key in value}
    if isinstance(value, list | tuple):
        return [redact_value(name, item) for item in value]
    if isinstance(value, str):
        return HIDDEN if is_secret_name(name) else redact(value)
    return value


def _is_random(word: str) -> bool:
    """A name or a path seldom goes between letters and digits, or has a lone small letter."""
    switches = re.findall(r"(?<=[A-Za-z])\d|(?<=\d)[A-Za-z]|(?<=[A-Z])[a-z](?=[A-Z])", word)
    return len(switches) >= max(6, len(word) // 6)


def _mark(found: re.Match[str]) -> str:
    """Four hex digits tell two values apart, such as two commits, and give neither away."""
    return f"<hidden {hashlib.sha256(found[0].encode()).hexdigest()[:4]}>"
