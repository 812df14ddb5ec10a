"""What sets some runs apart, and which of those things change what a metric measures."""

import functools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from tunebook.runs import identity
from tunebook.runs.identity import Part
from tunebook.runs.reader import RunReader
from tunebook.runs.record import Record
from tunebook.views.job_views import views_of

CODE_CHANGES, UNSEEN = "code changes", "unrecorded input"
MEASURED_ON = ("held_out_", "fixed_")  # how each metric begins that is not from `evaluate`
VERSION = "version "  # before the number of a value that goes by the same words as another


def differences(
    runs: Sequence[RunReader], seeds: Sequence[Hashable] | None = None
) -> dict[str, list[str]]:
    """Returns each setting that is not the same in all, in words, run by run."""
    recorded = [run.record for run in runs]
    seeds = seeds or [record.user_config.seed for record in recorded]
    if len({record.job for record in recorded}) > 1:
        return _across_jobs(runs, seeds)
    if not runs:
        return {}
    # A run that is waiting for its turn knows nothing of its model yet, and is like its neighbours.
    begun = {record.user_config.model: record for record in recorded if record.has_begun}
    for at, record in enumerate(recorded):
        if not record.has_begun and (other := begun.get(record.user_config.model)):
            recorded[at] = replace(
                record, defaults=other.defaults, model_fingerprint=other.model_fingerprint
            )

    @functools.cache
    def differing(a: int, b: int) -> set[str]:
        found = identity.differences(recorded[a], recorded[b])
        return {
            change.name
            for change in found
            if change.part not in (Part.PATH, Part.NOTES, Part.SPEED)
        }

    # Neighbours too, in case the first run does not know a setting yet.
    keys = {key for at in range(1, len(runs)) for a in (0, at - 1) for key in differing(a, at)}
    signatures = views_of(runs[0]).signatures(recorded, seeds)
    keys = keys - signatures.keys() | {k for k, own in signatures.items() if len(set(own)) > 1}
    tables = [_in_words(run, record) for run, record in zip(runs, recorded, strict=True)]
    found = {}
    for key in (key for key in dict.fromkeys(k for table in tables for k in table) if key in keys):
        words = [table.get(key, "none") for table in tables]
        found[key] = numbered(runs, words, signatures.get(key) or _likes(key, words, differing))
    return found


def _across_jobs(runs: Sequence[RunReader], seeds: Sequence[Hashable]) -> dict[str, list[str]]:
    """Returns each run's kind and model, and what sets it apart from the others of its kind."""
    found = {
        "kind": [run.job.wording.title for run in runs],
        "model": [os.path.basename(run.record.user_config.model) for run in runs],
    }
    for kind in dict.fromkeys(found["kind"]):
        places = [at for at, title in enumerate(found["kind"]) if title == kind]
        alike = differences([runs[at] for at in places], [seeds[at] for at in places])
        for key, words in alike.items():
            for at, word in zip(places, words, strict=True):
                found.setdefault(key, ["none"] * len(runs))[at] = word
    return found


def _in_words(run: RunReader, record: Record) -> dict[str, str]:
    steps = ", ".join(f"{step:,}" for step in record.code_changes)
    fork = record.forks[-1] if record.forks else None
    return views_of(run).settings(record) | {
        "without": ", ".join(map(str, record.without)) or "nothing",
        CODE_CHANGES: f"after step {steps}" if steps else "none",
        "parent": f"step {fork.step:,} of {fork.parent}" if fork else "none",
    }


def _likes(key: str, words: list[str], differing: Callable[[int, int], set[str]]) -> list[int]:
    """Returns, for each run, the first that has the same value. `differing` gives the keys in which
    two runs differ."""
    firsts, likes = defaultdict[str, list[int]](list), []
    for at, word in enumerate(words):
        same = next((first for first in firsts[word] if key not in differing(first, at)), at)
        if same == at:
            firsts[word].append(at)
        likes.append(same)
    return likes


def numbered(
    runs: Sequence[RunReader], words: Sequence[str], signatures: Sequence[Hashable]
) -> list[str]:
    """Numbers the values that go by the same words, as when one folder held other files for each
    run. Version 1 is the first that trained, in whatever order the runs are given."""
    if len(set(zip(words, signatures, strict=True))) == len(set(words)):
        return list(words)
    began = [run.log.table()["time"][:1].tolist() or [math.inf] for run in runs]
    versions = defaultdict[str, dict[Hashable, int]](dict)
    for at in sorted(range(len(runs)), key=began.__getitem__):
        versions[words[at]].setdefault(signatures[at], len(versions[words[at]]) + 1)
    return [
        word if len(versions[word]) == 1 else _version(word, versions[word][signature])
        for word, signature in zip(words, signatures, strict=True)
    ]


def _version(word: str, number: int) -> str:
    return f"{word} ({VERSION}{number})" if word else f"{VERSION}{number}"


def spoken(key: str) -> str:
    """Returns what a sentence calls a setting."""
    return "what they leave out" if key == "without" else key


def incomparable(runs: Sequence[RunReader], keys: Iterable[str], metric: str = "loss") -> list[str]:
    """Returns those of these settings that change what a metric measures."""
    changing = {"kind"}
    for run in {run.job.name: run for run in runs}.values():
        changing.update(views_of(run).measured_by(metric))
    if metric.endswith("loss"):
        changing.add(CODE_CHANGES)
    if metric.endswith("loss") or not metric.startswith(MEASURED_ON):
        changing.add(UNSEEN)
    if metric.startswith("fixed_"):  # which counts the example that a run leaves out
        changing.add("without")
    return [key for key in keys if key in changing]
