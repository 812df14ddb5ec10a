"""The values that a user's code itself changes as it trains, such as a counter, a history or an
annealed noise level. Such a value is told from an edited one by what it was before the code moved
it, which only the process that trained can know."""

from dataclasses import replace

from tunebook.custom.fingerprints import digest
from tunebook.custom.source import Source

# By a value's name, and by the digest that training left it with: its digests before any training.
_origins: dict[str, dict[str, dict[str, str]]] = {}


def remember_moves(before: Source, after: Source) -> list[str]:
    """Remembers how calls of the code have changed its source, and returns the values' names."""
    names, origin = before.edits(after), unmoved(before)
    for name in names:
        _origins.setdefault(name, {})[_digest(after, name)] = origin.within(name)
    return names


def unmoved(source: Source) -> Source:
    """Returns the source with each value that is as training left it put back to what it was."""
    digests = dict(source.digests)
    for name, known in _origins.items():
        if (origin := known.get(_digest(source, name))) is not None:
            moved = source.within(name)
            digests = {key: value for key, value in digests.items() if key not in moved} | origin
    return replace(source, digests=digests)


def _digest(source: Source, name: str) -> str:
    return digest(sorted(source.within(name).items()))
