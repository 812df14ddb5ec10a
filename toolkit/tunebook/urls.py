"""The address of a run that is not on this disk: a bucket, an ssh host or a mounted drive."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from tunebook.errors import TunebookError

_SCHEME = re.compile(r"([A-Za-z][\w+.:-]*)://")
_PASSWORD = re.compile(r"://[^/]*:(?!\d+/)[^@]*@")
_AS_FOR_SCP = re.compile(r"[\w.-]+@[\w.-]+:.*|[\w.-]+:[/~].*")
_FILE = "file://"
NOT_A_FOLDER = "a run trains in a folder on this machine; give the address as `mirror`"


def is_url(place: object) -> bool:
    return isinstance(place, str) and bool(_SCHEME.match(place))


def out_folder(out: str | os.PathLike[str]) -> str:
    """Returns the absolute path of a folder to train in. Raises for an address."""
    if is_url(out):
        raise TunebookError(NOT_A_FOLDER)
    return os.path.realpath(os.path.expanduser(out))


def normalise(place: str | os.PathLike[str], folder: str | os.PathLike[str] = "") -> str:
    """Returns a URL, or for a place on a drive, its absolute path from within `folder`. Raises
    ValueError, whose message never repeats the address."""
    text = os.fspath(place)
    if not text.strip():
        raise ValueError("is empty")
    if text.startswith(_FILE):
        text = text.removeprefix(_FILE).removeprefix("localhost")
        text = text if os.path.exists(text) else unquote(text)
        if not text.startswith("/"):
            raise ValueError("should have three slashes, as in file:///mnt/drive/run")
    if not (scheme := _SCHEME.match(text)):
        if _AS_FOR_SCP.fullmatch(text):
            raise ValueError("should be a text such as s3://bucket/run or ssh://user@host/~/run")
        return os.path.realpath(Path(folder, os.path.expanduser(text)))
    if _PASSWORD.search(text) or "?" in text:
        raise ValueError(
            "has a password or options in it, which the run would store. Give credentials in "
            "their usual place, such as ~/.aws/credentials or ~/.ssh/config"
        )
    parts = text[scheme.end() :].rstrip("/").split("/")
    if "::" in scheme[0] or scheme[1] == "memory" or ".." in parts or "#" in text:
        raise ValueError("should be one plain address, such as s3://bucket/run")
    if len(parts) < 2 or not parts[0] or parts[-1] in (".", "~"):
        raise ValueError("should end in a folder for the run, as in s3://bucket/run")
    return scheme[0].lower() + "/".join(filter(None, parts))
