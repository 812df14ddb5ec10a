"""The jobs that come with Tunebook. docs/development.md shows how to add one."""

from typing import Any

from tunebook.runs.job import Job, register


def _diffusion() -> Job[Any, Any, Any]:
    from tunebook.diffusion.job import JOB

    return JOB


def _midi() -> Job[Any, Any, Any]:
    from tunebook.midi.job import JOB

    return JOB


def _keras() -> Job[Any, Any, Any]:
    from tunebook.keras.job import JOB

    return JOB


def _custom() -> Job[Any, Any, Any]:
    from tunebook.custom.job import JOB

    return JOB


register("diffusion", _diffusion)
register("midi", _midi)
register("keras", _keras)
register("custom", _custom)
FOLDER_JOBS = ("diffusion", "midi")  # those that train a `tb.Config`
