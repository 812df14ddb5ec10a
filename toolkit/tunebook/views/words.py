"""What figures call a run's things, which differ between diffusion, MIDI and Keras."""

from dataclasses import dataclass, replace

from tunebook.store.reader import RunReader


@dataclass(frozen=True)
class Words:
    file: str = "picture"
    loss: str = "mean squared error"
    fixed: str = "fixed noise"  # what the smooth curve is measured on
    training: str = "mostly timestep noise"
    spike: str = "a low timestep"
    keep: str = "shows the subject, and does not copy a photo"
    base: str = "base model"
    ranked: str = ", corrected for timestep"
    hard: str = "Detail and noise are hard; blur and blank space are easy."


PICTURES = Words()
SONGS = Words(
    file="song",
    loss="nats a token",
    fixed="fixed phrases",
    training="varies with the phrases drawn",
    spike="a batch of unusual phrases",
    keep="does best on songs that it has never heard",
    base="untrained",
    ranked="",
    hard="Free timing and varied velocity are hard; repeats are easy.",
)
KERAS = Words(
    file="example",
    loss="loss",
    fixed="whole epochs",
    training="varies with the batch",
    spike="a hard batch",
)


def of(run: RunReader) -> Words:
    if run._record().is_midi:
        return SONGS
    if run._record().is_keras:
        return KERAS
    return replace(PICTURES, file="clip") if run.config.fps else PICTURES
