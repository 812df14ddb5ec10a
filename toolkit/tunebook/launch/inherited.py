"""What a user has defined in this process, and each process that it starts needs too, such as a
family of models from a notebook's cell. It goes through a pipe, and never into a file."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any

from tunebook.errors import TunebookError

_here: dict[str, Callable[[], Any]] = {}
_received: dict[str, bytes | str] = {}  # each pickled, or else why it could not be


def offer(name: str, value: Callable[[], Any]) -> None:
    """Has this process and those that it starts find what `value` gives when it is needed."""
    _here[name] = value


def names() -> set[str]:
    return _here.keys() | _received.keys()


def get(name: str) -> Any:
    """Returns the value of this name, or None. It is unpickled only now, so a process that has no
    use for it imports nothing for it."""
    if name in _here:
        return _here[name]()
    if isinstance(received := _received.get(name), str):
        raise TunebookError(
            f"the {name} cannot be sent to another process ({received}). It may refer to an open "
            "file, a lock or a widget; leave that out"
        )
    return received and pickle.loads(received)


def packed(dumps: Callable[[Any], bytes]) -> dict[str, bytes | str]:
    found = dict(_received)
    for name, value in _here.items():
        try:
            found[name] = dumps(value())
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            found[name] = str(error)
    return found


def receive(values: Mapping[str, bytes | str]) -> None:
    _received.update(values)
