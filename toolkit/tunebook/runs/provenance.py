"""What made a run, besides its settings and its data. It is text to show, and is never run."""

import difflib
import importlib.metadata
import platform
import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

_LIBRARIES = ("tunebook", "numpy", "torch", "mlx", "transformers", "diffusers", "peft", "keras")
_GIT_SECONDS = 3


@dataclass(frozen=True)
class Provenance:
    """A run from an earlier release has none of these."""

    source: dict[str, str] = field(default_factory=dict)  # of the user's functions and classes
    values: dict[str, Any] = field(default_factory=dict)  # the plain ones that those read, as JSON
    commit: str | None = None  # of the git repository around the working folder
    has_uncommitted_changes: bool = False  # to files that git tracks
    libraries: dict[str, str] = field(default_factory=dict)  # their versions, and Python's
    starts_from: str | None = None  # the run and the step whose trained weights this one began with
    trial: dict[str, Any] = field(default_factory=dict)  # the arguments that a sweep gave
    sweep: str = ""  # a digest of that sweep's function

    @property
    def code(self) -> dict[str, str]:
        return {name: f"{name} = {value!r}" for name, value in self.values.items()} | self.source


def with_surroundings(provenance: Provenance) -> Provenance:
    """Adds the commit and the libraries' versions, as they are now."""
    provenance = replace(provenance, libraries=_installed() | provenance.libraries)
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "status"]
    command += ["--porcelain=v2", "--branch", "--no-ahead-behind", "--untracked-files=no"]
    with suppress(OSError, subprocess.SubprocessError):  # there is no git, or no repository
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_GIT_SECONDS
        )
        if head := re.search(rb"^# branch\.oid ([0-9a-f]+)$", done.stdout, re.MULTILINE):
            is_edited = any(not line.startswith(b"#") for line in done.stdout.splitlines())
            return replace(provenance, commit=head[1].decode(), has_uncommitted_changes=is_edited)
    return provenance


@cache  # so that an upgrade under a running kernel, which still has the old code, changes nothing
def _installed() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def after_edit(old: Provenance, new: Provenance, step: int) -> Provenance:
    """Returns that of a run whose code changed after a step. Both codes made its weights, so what
    was replaced is kept under another name."""
    now = new.code
    replaced = {
        name if ", until step " in name else f"{name}, until step {step}": text
        for name, text in old.code.items()
        if now.get(name) != text
    }
    return replace(old, source=new.source | replaced, values=new.values)


def code_diff(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    """Yields the lines of a unified diff, under a line "@@ name" for each entry that differs."""
    for name in dict.fromkeys([*old, *new]):
        before, after = (code.get(name, "").splitlines() for code in (old, new))
        if before != after:
            yield f"@@ {name}"
            lines = list(difflib.unified_diff(before, after, lineterm=""))[3:]
            yield from (" ..." if line.startswith("@@") else line for line in lines)


def other_differences(old: Provenance, new: Provenance) -> Iterator[str]:
    """Yields a line for a commit, each library and a start that two runs do not share."""

    def facts(of: Provenance) -> dict[str, str]:
        edits = " with uncommitted changes" if of.has_uncommitted_changes else ""
        commit = {"commit": of.commit[:12] + edits} if of.commit else {}
        return commit | of.libraries | {"initial weights from": of.starts_from or "no earlier run"}

    before, after = facts(old), facts(new)
    for name in before:
        if after.get(name, before[name]) != before[name]:
            yield f"{name}: {before[name]} -> {after[name]}"
