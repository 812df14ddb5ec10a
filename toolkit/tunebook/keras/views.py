"""How a Keras run is shown."""

from tunebook.keras.job import KerasRecord
from tunebook.views.job_views import JobViews, Words, in_words


def _settings(record: KerasRecord) -> dict[str, str]:
    return {key: in_words(value) for key, value in record.settings.items() if value is not None}


VIEWS = JobViews(words=lambda run: Words(fixed="whole epochs"), settings=_settings)
