"""Keeping passwords and tokens out of what a run stores of a user's code and words."""

import hashlib
import os
import re
from typing import Any

HIDDEN = "<hidden>"
# A name counts by its end: `db_password` holds one, and `token_pooling` does not.
_PASSWORD = re.compile(
    r"(?:passw(?:or)?d|passphrase|secret|credentials?|(?:api|access|private|secret)[_-]?key)$", re.I
)
# These may as well hold a setting, as `pad_token` and `text_key` do, so the value must fit too.
_MAYBE_SECRET = re.compile(r"(?:token|auth|authorization|(?<![a-z])(?:key|pass|pwd))$", re.I)
_SETTING = re.compile(r"[<\[].*|[a-z_ ]*|.{0,7}", re.S)

_LITERAL = re.compile(r'''"""[^"]*"""|\'\'\'[^']*\'\'\'|"[^"\n]*"|'[^'\n]*'|#.*''')
_ASSIGNED = re.compile(
    r"""(?<!\w)(\w+)(?:["']\]?\s*(?:[:,]|=(?!=))|(?::[\w\s|.\[\]]{1,40}?)?\s*=(?!=))"""
)
_LOOKUPS = ("getenv(", "environ[", "environ.get(")  # before a variable's name, which is no secret
_REACH = 160  # characters, from a name to a text that it is given
_IN_WORDS = re.compile(r"""(?<![\w-])(--[\w-]{1,60} |[\w-]{1,60}(?:=|: ))([^\s&;,"'<]+)""")
_IN_A_URL = re.compile(r"(?<=://)(?!git@)[^/\s@<]{1,300}(?=@)")
_KNOWN_TOKEN = re.compile(
    r"\b(?:(?:hf|gh[pousr]|github_pat|wandb_v1|gsk|r8|[sr]k_live)_[A-Za-z0-9]{16}[\w-]*"
    r"|(?:sk|glpat|xox[a-z]|pypi)-[\w-]{16,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w.-]{30,})"
    r"|(?<=Bearer )[\w.~+/=-]{12,}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*"
)
_LONG_WORD = re.compile(r"[A-Za-z0-9+]{24,}=*|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b")
_SHORTEST_SECRET = 8  # in the environment, where a shorter value may be any common word


def is_password(name: str) -> bool:
    return bool(_PASSWORD.search(name))


def redact(text: str) -> str:
    """Returns a value, some words or an error without anything that looks like a secret."""
    return _IN_WORDS.sub(_after_its_name, redact_source(text))


def redact_source(code: str) -> str:
    """Returns the same of Python code, in which only a text or a comment can hold a secret."""

    def redacted(literal: re.Match[str]) -> str:
        quote = literal[0][:3] if literal[0][:3] in ('"""', "'''") else literal[0][0]
        value = literal[0][len(quote) : -len(quote)]
        is_looked_up = code.endswith(_LOOKUPS, 0, literal.start())
        is_a_name = is_looked_up or code.startswith(":", literal.end())
        if quote != "#" and not is_a_name and (hidden := _hidden(_name_before(literal), value)):
            return quote + hidden + quote
        return _IN_WORDS.sub(_after_its_name, literal[0])

    for name, value in os.environ.items():
        if len(value) < _SHORTEST_SECRET or value not in code:
            continue
        is_named = is_password(name) or _MAYBE_SECRET.search(name)
        if is_named and not value.startswith("/"):  # as PWD's does
            code = code.replace(value, HIDDEN)
    code = _KNOWN_TOKEN.sub(_mark, _IN_A_URL.sub(HIDDEN, _LITERAL.sub(redacted, code)))
    return _LONG_WORD.sub(lambda found: _mark(found) if _is_random(found[0]) else found[0], code)


def redact_value(name: str, value: Any) -> Any:
    """Returns a JSON value with its texts redacted, and hidden whole under a secret's name."""
    if isinstance(value, dict):
        inner = {key: name if is_password(name) else str(key) for key in value}
        return {redact(str(key)): redact_value(inner[key], value[key]) for key in value}
    if isinstance(value, list | tuple):
        return [redact_value(name, item) for item in value]
    if isinstance(value, str):
        return _hidden(name, value) or redact(value)
    return HIDDEN if type(value) is int and is_password(name) else value


def _hidden(name: str, value: str) -> str | None:
    """Returns what stands for a value that its name makes a secret. A password gets no mark, since
    it might be guessed from one."""
    if value and is_password(name):
        return HIDDEN
    if _MAYBE_SECRET.search(name) and not _SETTING.fullmatch(value):
        return _marked(value)
    return None


def _name_before(literal: re.Match[str]) -> str:
    """Returns the variable, the argument or the key that a text in some code is given to."""
    before = literal.string[max(literal.start() - _REACH, 0) : literal.start()]
    statement = re.split(r"(?<!\()\n|;", before)[-1]
    # After a comma it is a default, as in get("password", "..."), or only the next in a list.
    given = _ASSIGNED.finditer(statement)
    names = [found[1] for found in given if is_password(found[1]) or found[0][-1] != ","]
    return names[-1] if names else ""


def _after_its_name(found: re.Match[str]) -> str:
    return found[1] + (_hidden(found[1].rstrip("=: "), found[2]) or found[2])


def _is_random(word: str) -> bool:
    """A name seldom goes between letters and digits, or has a lone small letter."""
    switches = re.findall(r"(?<=[A-Za-z])\d|(?<=\d)[A-Za-z]|(?<=[A-Z])[a-z](?=[A-Z])", word)
    return len(switches) >= max(6, len(word) // 6)


def _mark(found: re.Match[str]) -> str:
    return _marked(found[0])


def _marked(value: str) -> str:
    """Four hex digits tell two values apart, such as two commits, and give neither away."""
    return f"<hidden {hashlib.sha256(value.encode(errors='replace')).hexdigest()[:4]}>"
