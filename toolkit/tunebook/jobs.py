"""The table of jobs. The engine imports no job: it finds each one's modules here, by name.

A job is a package. Its `kind` module says how a stored run is read, `views` how it is shown, and
`job` what is trained. docs/development.md shows how to add one.
"""

import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

from tunebook.errors import TunebookError

JOBS = {
    "diffusion": "tunebook.diffusion",  # the first gets a config that no later one accepts
    "midi": "tunebook.midi",
    "keras": "tunebook.keras",
    "custom": "tunebook.custom",
}


def module(job: str, name: str) -> Any:
    """Imports one of a job's modules."""
    if job not in JOBS:
        raise TunebookError(f'this Tunebook has no job called "{job}"; upgrade to open its runs')
    return importlib.import_module(f"{JOBS[job]}.{name}")


def offered(name: str, attribute: str) -> Iterator[Any]:
    """Yields this attribute from each job whose module has it, the first job's last."""
    for job, package in reversed(JOBS.items()):
        if importlib.util.find_spec(f"{package}.{name}"):
            yield from filter(None, [getattr(module(job, name), attribute, None)])


def upgraded(content: dict[str, Any]) -> dict[str, Any]:
    """Returns an earlier release's run.json in today's form, which names its job."""
    return dict(importlib.import_module("tunebook.runs.migrate").upgrade(content))
