"""How a Keras run is shown."""

from collections.abc import Hashable, Sequence

from tunebook.keras.job import KerasRecord
from tunebook.keras.judging import keras_name
from tunebook.views.job_views import JobViews, Signatures, Words, in_words

# Keras adds the regularisers' penalties to every loss, the validation loss too.
_LOSS = ("loss", "regularizers")
_USUAL = {"axis": -1, "reduction": "sum_over_batch_size"}


def _settings(record: KerasRecord) -> dict[str, str]:
    """Leaves out the model's name, which Keras numbers by how many models a process has made."""
    config = record.user_config
    found = {key: value for key, value in record.settings.items() if not key.startswith("loss.")}
    found |= {"loss": _loss(record), "phases": record.phase + 1}
    found |= {"maximize": config.maximize and keras_name(config.maximize)}
    found |= {"minimize": config.minimize and keras_name(config.minimize)}
    found |= {"patience": config.patience}
    return {key: in_words(value) for key, value in found.items() if value is not None}


def _loss(record: KerasRecord) -> str:
    """Returns the loss with the settings that are in use, as in "Huber(delta=2)"."""
    used = []
    for key, value in record.settings.items():
        is_off = value is False or (isinstance(value, float) and not value)
        if key.startswith("loss.") and not is_off and value != _USUAL.get(key.rpartition(".")[2]):
            used.append(f"{key.removeprefix('loss.')}={in_words(value)}")
    name = str(record.settings.get("loss"))
    return f"{name}({', '.join(used)})" if used else name


def _signatures(records: Sequence[KerasRecord], seeds: Sequence[Hashable]) -> Signatures:
    return {"loss": list(map(_loss, records)), "phases": [record.phase for record in records]}


VIEWS = JobViews(
    words=lambda run: Words(fixed="whole epochs"),
    settings=_settings,
    signatures=_signatures,
    measured_by=lambda metric: _LOSS if metric.endswith("loss") else (),
)
