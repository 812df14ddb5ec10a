"""Getting a run's model. Its weights are downloaded only once the run is known to fit."""

from collections.abc import Callable

from tunebook import models
from tunebook.core.errors import TunebookError
from tunebook.data.plan import amount
from tunebook.launch.job import Job, assemble
from tunebook.store.checkpoints import Checkpoint
from tunebook.store.record import Record


def model_of(record: Record, say: Callable[[str], None] = lambda _: None) -> models.Pretrained:
    """Returns the run's model, and tells `say` how far any download has come."""
    asked = record.asked

    def report(part: str, done: int, total: int) -> None:
        say(f"Downloading the {part} of {asked.model}: {amount(done)} of {amount(total)}")

    def precision() -> str:
        from tunebook.backends.torch.device import choose_device, choose_precision

        return choose_precision(asked.precision, choose_device(asked.device))

    pretrained = models.locate(
        asked.model,
        record.model_revision,
        record.model_variants,
        precision=precision,
        report=report,
    )
    if record.model_fingerprint not in (None, pretrained.fingerprint):
        raise TunebookError(f"{asked.model}: has other weights than the run began with")
    return pretrained


def refuse_in_vain(record: Record, checkpoint: Checkpoint | None) -> None:
    """Raises if weights have yet to be downloaded for a run that would not fit on its device.
    With the weights at hand, trying costs little and is surer than the estimate."""
    name = record.asked.model
    if not models.lacks_weights(name, record.model_revision, record.model_variants):
        return

    from tunebook.launch import savings
    from tunebook.models import memory

    configs = models.locate(name, record.model_revision, weights=False)
    job, state = assemble(None, record, configs, checkpoint)
    assert isinstance(job, Job)
    needed, (device, whole) = (
        savings.peak(savings.needs(job, state)),
        memory.available(job.settings),
    )
    if needed > whole:
        raise TunebookError(
            f"{name}: this run needs about {amount(needed)}, and {device} has {amount(whole)}, so "
            f"no weights were downloaded. {savings.what_would_fit(job, state, configs)}. To try it "
            "as it is, download them first with tb.precompute or `tunebook precompute`"
        )
