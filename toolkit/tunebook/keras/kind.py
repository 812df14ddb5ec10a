"""How a Keras run is read. Its user's own `fit` trains it, so it has only curves and
checkpoints."""

from tunebook.config import Config
from tunebook.runs.record import RunKind

KIND = RunKind(
    title="Keras run",
    config=Config,
    has_adapter=False,
    whole_model="is a whole Keras model, not a LoRA adapter; load it with "
    "tunebook.keras.load_weights",
    how_to_resume="call fit again with the same `out` to go on",
)
