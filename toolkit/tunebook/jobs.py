"""The jobs that come with Tunebook. docs/development.md shows how to add one."""

from tunebook.runs.job import AnyJob, register


def _diffusion() -> AnyJob:
    from tunebook.diffusion.job import JOB

    return JOB


def _midi() -> AnyJob:
    from tunebook.midi.job import JOB

    return JOB


def _keras() -> AnyJob:
    from tunebook.keras.job import JOB

    return JOB


def _custom() -> AnyJob:
    from tunebook.custom.job import JOB

    return JOB


register("diffusion", _diffusion)
register("midi", _midi)
register("keras", _keras)
register("custom", _custom)
FOLDER_JOBS = ("diffusion", "midi")  # those that train a `tb.Config`
