"""The run.json of formats 1 to 8."""

from typing import Any

_RENAMED = {"legs": "schedule_segments", "fit": "memory_fit"}


def upgrade(content: dict[str, Any]) -> dict[str, Any]:
    """Returns the content with the current keys."""
    if content["tunebook_format"] < 8:
        content = _with_kind(content)
    if content["kind"] == "custom":
        content = content | {"facts": _custom_facts(content["facts"])}
    return content


def _with_kind(content: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 to 7 do not name their job."""
    version = content["tunebook_format"]
    family = "ddpm" if version == 1 else content["family"]
    has_songs = any(example.get("notes") for example in content["examples"][:1])
    kind = family if family in ("midi", "keras") else "midi" if has_songs else "diffusion"
    renamed = {_RENAMED.get(key, key): value for key, value in content.items()}
    return {"first_format": version, **renamed, "family": family, "kind": kind}


def _custom_facts(facts: dict[str, Any]) -> dict[str, Any]:
    """Format 8 evaluated examples in their own order, and each counted alike. Its digests of code
    compare only with each other."""
    digests = {key: value for key, value in facts["code"].items() if key != "python"}
    code = {
        "method": f"format 8, Python {facts['code']['python']}",
        "digests": digests,
        "changing": [],
    }
    return facts | {"code": code, "evaluates_in_order": True, "token_count": None}


def is_same_caption(stored: str, read: str) -> bool:
    """Whether a caption that a run before format 9 stored, and one that is read now, come from the
    same bytes. A table in two encodings was then read line by line, and an apostrophe before a
    formula's sign was kept."""
    has_lost_apostrophe = stored == f"'{read}" and read.lstrip("'").startswith(tuple("=+-@"))
    return has_lost_apostrophe or stored.encode().decode("cp1252", "replace") == read
