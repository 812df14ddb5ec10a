"""Where all runs keep what is slow to make. An entry is named by all that it was made from."""

import hashlib
import json
import os
from pathlib import Path

from tunebook.store import atomic

# Raise this when the same key would give another entry, as after a change to decoding.
_VERSION = 1


def folder() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("TUNEBOOK_CACHE") or f"{shared}/tunebook"))


def sweep() -> None:
    """Removes the unfinished entries of processes that were killed."""
    atomic.sweep_shared(folder())


def digest(*key: object) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


def path(kind: str, *key: object) -> Path:
    """The place of an entry of `pictures`, `clips`, `latents` or `texts`."""
    suffix = {"pictures": ".png", "clips": ".mp4"}.get(kind, ".safetensors")
    return folder() / kind / (digest(_VERSION, *key) + suffix)
