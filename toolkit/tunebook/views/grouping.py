"""A column for each thing in which some runs differ, and which runs are repeats of one setting."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import numpy as np

from tunebook.runs.reader import RunReader
from tunebook.runs.record import Record
from tunebook.views.job_views import INITIAL_WEIGHTS, in_words
from tunebook.views.settings import MEASURED_ON, UNSEEN, differences, numbered

# These change no weight, so runs that differ in them are repeats of one setting.
_BOOKKEEPING = (
    *("checkpoint_every", "keep_checkpoints", "evaluate_every", "ray_address", "device", "notes"),
    *("maximize", "minimize", "preview_every", "preview_prompts", "preview_count", "preview_steps"),
    *("preview_guidance", "preview_control", "preview_bucket", "evaluate"),
)
_CODE = ("loss", "collate", "model code", "evaluate", "length")
_EXAMPLES = ("data", "held_out")


class Origin(Enum):
    """Where a column's name comes from."""

    SWEEP = "an argument of a sweep's function"
    PARAMS = "a key of `params`"
    VALUE = "a plain value that the user's code reads"
    RUN = "a setting, or a part of the run such as its loss"


@dataclass(frozen=True)
class Column:
    name: str
    origin: Origin
    values: list[Any]  # by run
    words: list[str]


@dataclass(frozen=True)
class Settings:
    """Of some runs. Each list has an entry for each."""

    columns: list[Column]  # all that differs
    seeds: list[Hashable]  # which tell apart the repeats of a setting
    is_resplit: bool  # whether each seed holds out other examples
    parts: list[str]  # the runs' own columns that differ in more than the seed explains
    defining: list[Column]  # runs that agree in these are repeats of one setting
    naming: list[Column]  # those that are enough to say which setting a run has

    def key(self, at: int, names: Iterable[str] | None = None) -> tuple[str, ...]:
        """Returns a run's words in the defining columns, or in those with these names."""
        if names is None:
            return tuple(column.words[at] for column in self.defining)
        return tuple(
            c.words[at] for c in self.columns if c.origin == Origin.RUN and c.name in names
        )

    def label(self, at: int) -> str:
        return ", ".join(f"{column.name}={column.words[at]}" for column in self.naming)


def settings_of(runs: Sequence[RunReader], over: str | None) -> Settings:
    """`over` names the setting, such as the seed, whose values are repeats of one another."""
    records = [run.record for run in runs]
    seeds: list[Hashable] = [in_words(value_of(record, over)) for record in records]
    own = _own_columns(records)
    taken = {column.name for column in own if column.origin == Origin.SWEEP}
    columns = [
        Column(key, Origin.RUN, list(map(_plain, records, [key] * len(runs), words)), words)
        for key, words in differences(runs, seeds).items()
        if key != "params" and not _is_default_interval(key, records)
    ]
    # A sweep's argument that is passed on as the setting of its name is that setting.
    passed_on = {c.name for c in columns for o in own if (o.name, o.words) == (c.name, c.words)}
    own = [column for column in own if column.name not in passed_on]
    columns = [*(_unlike(column, columns) for column in own), *columns]
    columns += _unseen(runs, columns)

    is_same_text = all(r.provenance.source == records[0].provenance.source for r in records)

    by_seed = _following_seed(columns, seeds, is_same_text) | {over}
    steady = [column for column in columns if column.name not in by_seed]
    idle = {INITIAL_WEIGHTS, *_BOOKKEEPING} - taken
    is_one_sweep = len({record.provenance.sweep for record in records}) == 1
    defining = [column for column in steady if column.name not in idle]
    if is_one_sweep and taken:  # all else follows from its function's arguments
        defining = [c for c in defining if c.origin == Origin.SWEEP or c.name in taken]
    defining = [column for column in defining if not _is_drawn_by_seed(column, defining, seeds)]
    # Runs that are alike in all else, even in their seed, were meant to begin from other weights.
    for start in (column for column in columns if column.name == INITIAL_WEIGHTS):
        if not _decide([seeds, *(column.words for column in defining)], start.words):
            defining.append(start)
    parts = [column.name for column in steady if column.origin == Origin.RUN]
    # A function that was edited between two calls may differ in anything.
    naming = defining if taken else _naming(defining, is_same_text)
    is_resplit = "held_out" in by_seed - {over}
    return Settings(columns, seeds, is_resplit, parts, defining, naming)


def _is_drawn_by_seed(column: Column, others: Sequence[Column], seeds: Sequence[Hashable]) -> bool:
    """Whether each seed draws its own examples within each setting, as for a share of the data."""
    named = [other.words for other in others if other.name not in _EXAMPLES]
    return (
        column.name in _EXAMPLES
        and len(set(seeds)) > 1
        and _decide(named, _counts(column))
        and _decide([seeds, *named], column.words)
        and _decide([column.words, *named], seeds)
        and min(Counter(zip(*named, strict=True)).values()) > 1
    )


def _counts(examples: Column) -> list[str]:
    return [word.partition(" (version")[0] for word in examples.words]


def _following_seed(
    columns: Sequence[Column], seeds: Sequence[Hashable], is_same_text: bool
) -> set[str | None]:
    """Returns the columns that only follow the seed, which may split the data, or be a value that
    the code reads. Unless each seed has been used twice, any edit would seem to follow it."""
    is_shown = min(Counter(seeds).values(), default=0) > 1
    mapped = [c for c in columns if _decide([seeds], c.words) and _decide([c.words], seeds)]
    found: set[str | None] = set()
    for column in mapped:
        if column.origin == Origin.VALUE:
            follows = is_shown or column.words == seeds
        elif column.name in _EXAMPLES:
            follows = is_shown or len(set(_counts(column))) == 1
        else:
            follows = column.name == "seed"
        if follows:
            found.add(column.name)
    values = [column.name for column in columns if column.origin == Origin.VALUE]
    if is_same_text and (is_shown or (values and found.issuperset(values))):
        found.update(column.name for column in mapped if column.name in _CODE)
    return found


def value_of(record: Record, name: str | None) -> Any:
    """Returns a run's value for a name that its user gave, or None if it has none."""
    for values in (record.provenance.trial, record.user_config.params or {}):
        if name in values:
            return values[name]
    return getattr(record.config, name or "", record.provenance.values.get(name or ""))


def _own_columns(records: Sequence[Record]) -> list[Column]:
    """Returns those that go by the user's own names. A sweep's argument may also be in `params`, or
    be read by the loss, and then has one column."""
    columns: list[Column] = []
    for origin, tables in (
        (Origin.SWEEP, [record.provenance.trial for record in records]),
        (Origin.PARAMS, [record.user_config.params or {} for record in records]),
        (Origin.VALUE, [record.steady_values for record in records]),
    ):
        if origin == Origin.SWEEP:  # a run from outside it may have a setting of the same name
            names = dict.fromkeys(name for table in tables for name in table)
            tables = [{name: value_of(record, name) for name in names} for record in records]
        for name in dict.fromkeys(name for table in tables for name in table):
            values = [table.get(name) for table in tables]
            column = Column(name, origin, values, list(map(in_words, values)))
            # A value that only some read is part of an edit, which the code's version shows.
            known = [w for w, table in zip(column.words, tables, strict=True) if name in table]
            varies = len(set(known if origin == Origin.VALUE else column.words)) > 1
            if varies and not any((c.name, c.words) == (name, column.words) for c in columns):
                columns.append(_unlike(column, columns))
    return columns


def _unlike(column: Column, others: Sequence[Column]) -> Column:
    """Returns the column under a name that no other has."""
    if all(other.name != column.name for other in others):
        return column
    return replace(column, name=f"{column.origin.name.lower()}.{column.name}")


def _plain(record: Record, key: str, word: str) -> Any:
    """Returns a setting as the user would write it, if its words stand for nothing more."""
    value = getattr(record, "settings", {}).get(key, getattr(record.config, key, word))
    is_plain = isinstance(value, str | int | float | tuple | None) and in_words(value) == word
    return value if is_plain else word


def _is_default_interval(key: str, records: Sequence[Record]) -> bool:
    """Such a default only follows the number of steps."""
    return key.endswith("_every") and all(getattr(r.user_config, key) is None for r in records)


def _unseen(runs: Sequence[RunReader], columns: Sequence[Column]) -> list[Column]:
    """Returns a column for what no record shows, such as a file that the code reads. That has
    changed if runs which are alike in all else differ at their start by more than rounding."""
    beginnings, versions = defaultdict[Hashable, list[list[float]]](list), []
    for at, run in enumerate(runs):
        table, version = run.log.table(), 0
        if run.job.read_batch and len(table["step"]):
            evaluated = run.log.evaluations().items()
            own = {
                k: y[0] for k, (x, y) in evaluated if x[0] == 0 and not k.startswith(MEASURED_ON)
            }
            known = beginnings[table["step"][0], *own, *(column.words[at] for column in columns)]
            numbers = [table["loss"][0], *own.values()]
            is_near = [np.allclose(other, numbers, rtol=1e-3, atol=0) for other in known]
            version = [*is_near, True].index(True)
            if version == len(known):
                known.append(numbers)
        versions.append(version)
    words = numbered(runs, [""] * len(runs), versions)
    return [Column(UNSEEN, Origin.RUN, list(words), words)] if any(versions) else []


def _decide(columns: Sequence[Sequence[Hashable]], other: Sequence[Hashable]) -> bool:
    """Whether runs that agree in all these columns also agree in the other."""
    rows = list(zip(*columns, strict=True))
    return bool(rows) and len(set(rows)) == len(set(zip(rows, other, strict=True)))


def _naming(defining: Sequence[Column], is_same_text: bool) -> list[Column]:
    """Leaves out what only follows from values that the user named, as the version of the loss does
    from a number that it reads."""
    params = [column.words for column in defining if column.origin == Origin.PARAMS]
    values = [column.words for column in defining if column.origin == Origin.VALUE]

    def follows(column: Column) -> bool:
        is_part = column.origin == Origin.RUN and column.name in (*_CODE, *_EXAMPLES, "model")
        if (is_part or column.origin == Origin.VALUE) and _decide(params, column.words):
            return True
        is_code = is_part and column.name in _CODE and is_same_text
        return is_code and _decide([*params, *values], column.words)

    return [column for column in defining if not follows(column)]
