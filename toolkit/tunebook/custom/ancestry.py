"""Telling that a model's weights are those which an earlier run trained."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.backends import frameworks
from tunebook.backends.frameworks import as_array
from tunebook.custom import fingerprints
from tunebook.custom.record import CustomRecord
from tunebook.errors import TunebookError
from tunebook.runs import checkpoints
from tunebook.runs import record as records
from tunebook.runs.record import Record
from tunebook.training.task import Arrays

# The runs that last gave a model in this process its weights, by training it or by loading them.
recent: deque[Path] = deque(maxlen=16)


def starts_from(model: Any, new: CustomRecord, others: Iterable[Record]) -> str | None:
    """Returns the run and the step whose weights a new run begins with, if one of these or a recent
    one trained them."""
    candidates = {record.user_config.out: record for record in (*_recent_records(), *others)}
    for folder, record in candidates.items():
        if isinstance(record, CustomRecord):
            if record.model_fingerprint == new.model_fingerprint and record.provenance.starts_from:
                return record.provenance.starts_from
            if step := trained_step(model, record, new.weights):
                return f"{folder.name}, step {step}"
    return None


def _recent_records() -> Iterator[Record]:
    for folder in dict.fromkeys(reversed(recent)):
        with suppress(TunebookError):  # it has been deleted
            yield records.read(folder)


def trained_step(model: Any, run: CustomRecord, digests: Mapping[str, str]) -> int | None:
    """Returns the step of a checkpoint of the run that has the model's values, in the model's
    dtypes, wherever those are not what the run began with. `digests` are the model's."""
    shared = run.weights.keys() & digests.keys()
    changed = {
        name: digests[name]
        for name in shared
        if digests[name] != run.weights[name]
        and digests[name].rpartition(" ")[0] == run.weights[name].rpartition(" ")[0]  # its shape
    }
    if not changed:
        return None
    stored = frameworks.of(model).stored(model)
    for step, path in reversed(checkpoints.listing(run.user_config.out).items()):
        with suppress(TunebookError):  # pruned meanwhile, or damaged
            # A glance rules out nearly all, each of which would take seconds to read whole.
            if (first := checkpoints.glance(path, changed)) and not _begins_with(stored, *first):
                continue
            saved = saved_arrays(path)
            if changed.keys() <= saved.keys() and all(
                fingerprints.of_tensor(saved[name], stored[name].dtype) == digest
                for name, digest in changed.items()
            ):
                return step
    return None


def _begins_with(stored: Mapping[str, Any], name: str, values: np.ndarray) -> bool:
    ours = as_array(stored[name].reshape(-1)[: len(values)])
    return fingerprints.of_tensor(values, stored[name].dtype) == fingerprints.of_tensor(ours)


def saved_arrays(path: Path) -> Arrays:
    """Returns the model's values in a checkpoint."""
    state = checkpoints.read(path).state
    return state.weights | state.buffers
