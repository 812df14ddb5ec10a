"""How a run of `tb.train` is shown."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from tunebook.custom import items
from tunebook.custom.held_out import shown_files
from tunebook.custom.record import CustomBatch, CustomRecord, sample_paths
from tunebook.errors import DamagedError, counted
from tunebook.runs.metrics import CURVES
from tunebook.runs.reader import RunReader
from tunebook.runs.record import INPUTS
from tunebook.training.task import Pixels
from tunebook.views import markup, table
from tunebook.views.batch import batch_title
from tunebook.views.gallery import Card, Gallery, Media, Row, cut_text
from tunebook.views.job_views import INITIAL_WEIGHTS, JobViews, config_settings
from tunebook.views.table import Axis, Table

_MOST_PLAYERS = 8
# What a comparison calls each part of the code, and its root in a Source.
_CODE = {"model code": "model", "collate": "collate", "loss": "loss", "evaluate": "evaluate"}
_CODE |= {"length": "length"}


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


def _thumbnails(run: RunReader, indices: Sequence[int]) -> dict[int, list[Pixels | str]]:
    """Returns each example as it was shown when it was last trained on."""
    log, found = run.log.table(), {}
    rows, slots = np.nonzero(np.isin(log["example"], indices))  # one pass, since a log is long
    drawn = log["example"][rows, slots]
    for index in indices:
        last = np.flatnonzero(drawn == index)[-1]
        row, slot = rows[last], slots[last]
        with suppress(DamagedError):
            files = run.batch(int(log["step"][row])).files[slot]
            found[index] = [items.still(items.read(path)) for path in files]
    return found


def _settings(record: CustomRecord) -> dict[str, str]:
    settings = config_settings(record) | {"model": Path(record.config.model).name}
    for name, found in (("data", record.data), ("held_out", record.held_out)):
        settings[name] = counted(found["length"], "example") if found else "none"
    if record.optimizer_groups:
        settings["optimizer"] = record.optimizer_groups[0]["class"]
    if not record.config.targets:
        settings["trainable"] = "its own"
    settings["starts from"] = record.provenance.starts_from or "none"
    # These have no words, only the versions that a comparison gives them.
    unknown = "" if record.code["method"].startswith("Python") else "not recorded"
    roots = {name.partition(".")[0] for name in record.code["digests"]}
    code = {key: unknown or ("" if root in roots else "none") for key, root in _CODE.items()}
    return settings | {INITIAL_WEIGHTS: "", **code}


def _signatures(
    records: Sequence[CustomRecord], seeds: Sequence[Hashable]
) -> dict[str, Sequence[Hashable]]:
    sources = [record.source() for record in records]
    changing = frozenset[str]().union(*(source.changing for source in sources))
    sources = [replace(source, changing=changing) for source in sources]
    # A branch has its parent's code, though a later release or Python makes other digests of it.
    places = {record.config.out.name: at for at, record in enumerate(records)}
    for at, record in enumerate(records):
        parent = places.get(record.forks[-1].parent, at) if record.forks else at
        is_kin = records[parent].model_fingerprint == record.model_fingerprint
        is_unedited = not (record.code_changes or records[parent].code_changes)
        if is_kin and is_unedited and sources[parent].method != sources[at].method:
            sources[at] = sources[parent]
    found: dict[str, Sequence[Hashable]] = {
        key: [(s.method, s.part(root).signature()) if s.within(root) else None for s in sources]
        for key, root in _CODE.items()
    }
    # A weight is part of the model if several seeds begin with it, and otherwise a random start.
    seeds_of = defaultdict[tuple[str, str], set[Hashable]](set)
    for record, seed in zip(records, seeds, strict=True):
        for weight in record.weights.items():
            seeds_of[weight].add(seed)
    names = {record.model_fingerprint: Path(record.config.model).name for record in records}
    found["model"] = [
        (
            *(names[record.model_fingerprint], record.layers),
            *(
                d if len(seeds_of[k, d]) > 1 else d.rpartition(" ")[0]
                for k, d in record.weights.items()
            ),
        )
        for record in records
    ]
    # Only where the model and the seed do not say it all.
    starts, versions = defaultdict[Hashable, dict[str | None, int]](dict), []
    for record, model, seed in zip(records, found["model"], seeds, strict=True):
        known = starts[model, seed]
        versions.append(known.setdefault(record.model_fingerprint, len(known)))
    found[INITIAL_WEIGHTS] = versions
    return found | {"starts from": [record.provenance.starts_from for record in records]}


def _measured_by(metric: str) -> tuple[str, ...]:
    """The model is not among these: two models can be compared on one dataset and one loss. Nor is
    the loss for another metric, so that two losses can be compared by their accuracy."""
    if metric == "loss":  # of a step
        return "data", "held_out", "collate", "loss"
    if not metric.startswith(("fixed_", "held_out_")):
        return "held_out", "evaluate"
    examples = "data" if metric.startswith("fixed_") else "held_out"
    return (examples, "collate", "loss") if metric in CURVES else (examples,)


def _held_out_examples(run: RunReader, indices: Sequence[int]) -> dict[int, list[Pixels | str]]:
    record, found = run.record, {}
    assert isinstance(record, CustomRecord)
    files = shown_files(record)
    for index in indices:
        with suppress(DamagedError):
            paths = (run.folder / INPUTS / Path(name).name for name in files.get(index, "").split())
            found[index] = [items.still(items.read(path)) for path in paths]
    return found


VIEWS = JobViews(
    batch=_batch,
    batch_players=_batch_players,
    sample_players=_sample_players,
    thumbnails=_thumbnails,
    settings=_settings,
    signatures=_signatures,
    measured_by=_measured_by,
    held_out_examples=_held_out_examples,
)
