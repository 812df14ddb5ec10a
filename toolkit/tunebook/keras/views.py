"""How a Keras run is shown."""

from tunebook.runs.record import Record
from tunebook.training.config import TrainingConfig
from tunebook.views.job_views import JobViews, Setting, Words, in_words


def _settings(record: Record, config: TrainingConfig) -> dict[str, Setting]:
    return {k: Setting(in_words(v), v) for k, v in record.facts.items() if v is not None}


VIEWS = JobViews(words=lambda run: Words(fixed="whole epochs"), settings=_settings)
