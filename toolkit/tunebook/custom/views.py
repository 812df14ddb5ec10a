"""How a run of `tb.train` is shown."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from tunebook.custom import items
from tunebook.custom.record import CustomBatch, CustomRecord, sample_paths
from tunebook.errors import DamagedError, counted
from tunebook.runs.reader import RunReader
from tunebook.training.task import Pixels
from tunebook.views import markup, table
from tunebook.views.batch import batch_title
from tunebook.views.gallery import Card, Gallery, Media, Row, cut_text
from tunebook.views.job_views import JobViews, config_settings
from tunebook.views.table import Axis, Table

_MOST_PLAYERS = 8


def _batch(run: RunReader, batch: CustomBatch, shown: Sequence[int]) -> Gallery | Table:
    """Returns the examples as cards if any has a picture, and otherwise as a list of losses."""
    cards = []
    for at in shown:
        stills = [items.still(items.read(path)) for path in batch.files[at]]
        pictures = [Media(still) for still in stills if not isinstance(still, str)]
        text = cut_text("\n".join(still for still in stills if isinstance(still, str)))
        loss = "" if batch.is_one_loss else f"loss {batch.losses[at]:.3g}"
        cards.append(Card(pictures, f"example {batch.indices[at]}", loss, text))
    title = batch_title(batch.step, shown, len(batch.indices))
    if batch.is_one_loss:
        title += f": its loss is {batch.losses.mean():.3g}"
    else:
        title += ": each example with its loss"
    if any(card.media for card in cards):
        return Gallery(title, [Row(cards)], card_width=160)
    rows = [
        table.Row(card.name, text=card.text, result=f"{loss:.3g}", value=loss)
        for card, loss in zip(cards, batch.losses[list(shown)].tolist(), strict=True)
    ]
    is_bare = not any(batch.files[at] for at in shown)
    hint = "Give tb.train a `show` function to see them" if is_bare else ""
    return Table(title, rows, hint, Axis("the batch's loss" if batch.is_one_loss else "loss"))


def _players(files: Iterable[tuple[str, Path]]) -> str:
    sounds = [(label, path) for label, path in files if path.suffix == ".wav"][:_MOST_PLAYERS]
    read = ((label, path.name, items.encode(items.read(path))[1]) for label, path in sounds)
    return markup.sounds(((label, raw, name, raw) for label, name, raw in read), "wav", "wav")


def _batch_players(run: RunReader, batch: CustomBatch, shown: Sequence[int]) -> str:
    return _players((f"example {batch.indices[at]}", p) for at in shown for p in batch.files[at])


def _sample_players(run: RunReader, step: int) -> str:
    found = enumerate(sample_paths(run, step), 1)
    return _players((f"step {step:,}: {label or n}", path) for n, (label, path) in found)


def _thumbnails(run: RunReader, indices: Sequence[int]) -> dict[int, Pixels | str]:
    """Returns each example as it was shown when it was last trained on."""
    log, found = run.log.table(), dict[int, Pixels | str]()
    for index in indices:
        row, slot = np.argwhere(log["example"] == index)[-1]
        with suppress(DamagedError):
            stills = [
                items.still(items.read(p)) for p in run.batch(int(log["step"][row])).files[slot]
            ]
            pictures = [still for still in stills if not isinstance(still, str)]
            if stills:
                found[index] = pictures[0] if pictures else " ".join(map(str, stills))
    return found


def _settings(record: CustomRecord) -> dict[str, str]:
    settings = config_settings(record) | {"model": Path(record.config.model).name}
    for name, found in (("data", record.data), ("held_out", record.held_out)):
        settings[name] = counted(found["length"], "example") if found else "none"
    if record.optimizer_groups:
        settings["optimizer"] = record.optimizer_groups[0]["class"]
    if not record.config.targets:
        settings["trainable"] = "its own"
    return settings | {"model code": "its own", "collate": "a function", "loss": "a function"}


VIEWS = JobViews(
    batch=_batch,
    batch_players=_batch_players,
    sample_players=_sample_players,
    thumbnails=_thumbnails,
    settings=_settings,
    # The model is not among these: two models can be compared on one dataset and one loss.
    measured_by=("data", "held_out", "collate", "loss"),
)
