"""How a run of `tb.train` is shown."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from tunebook.custom import items
from tunebook.custom.kind import CustomBatch, sample_paths
from tunebook.custom.source import stored_source
from tunebook.errors import DamagedError, counted
from tunebook.runs.reader import RunReader
from tunebook.runs.record import Record
from tunebook.training.config import TrainingConfig
from tunebook.training.task import Pixels
from tunebook.views import gallery, markup, style
from tunebook.views.job_views import BatchView, JobViews, Setting, config_settings

PAGE = 16
_MOST_PLAYERS = 8
_MOST_CHARACTERS = 4000  # of a text in a table


def _batch_figure(run: RunReader, batch: CustomBatch, page: int) -> Figure:
    title, pictures, texts = _read_batch(batch, page)
    lines = {at: " ".join(own) for at, own in texts.items()}
    firsts = {at: own[:2] for at, own in pictures.items()}
    figure = _grid(batch, firsts, lines) if any(pictures.values()) else _bars(batch, lines)
    style.heading(figure, title)
    return figure


def _batch_cards(run: RunReader, batch: CustomBatch, page: int) -> str:
    title, pictures, texts = _read_batch(batch, page)
    cards = []
    for at, own in pictures.items():
        loss = "" if batch.is_one_loss else f": loss {batch.losses[at]:.3g}"
        name = f"example {batch.indices[at]}{loss}"
        cards.append(gallery.card(name, own, _cut("\n".join(texts[at]))))
    is_text = any(texts.values()) and not any(pictures.values())
    return gallery.cards(title, cards, width=320 if is_text else 160)


def _read_batch(
    batch: CustomBatch, page: int
) -> tuple[str, dict[int, list[Pixels]], dict[int, list[str]]]:
    """Returns a page's title, and its pictures and texts by their place in the batch."""
    total = len(batch.indices)
    shown = style.paged(range(total), page, PAGE)
    stills = {at: [items.still(items.read(path)) for path in batch.files[at]] for at in shown}
    pictures = {at: [e for e in own if not isinstance(e, str)] for at, own in stills.items()}
    texts = {at: [e for e in own if isinstance(e, str)] for at, own in stills.items()}
    part = f" ({shown[0] + 1}-{shown[-1] + 1} of {total})" if total > PAGE else ""
    losses = "each example with its loss"
    if batch.is_one_loss:
        losses = f"its loss is {batch.losses.mean():.3g}"
    hint = "" if any(stills.values()) else ". Give tb.train a `show` function to see them"
    return f"Batch of step {batch.step}{part}: {losses}{hint}", pictures, texts


def _grid(
    batch: CustomBatch, pictures: Mapping[int, list[Pixels]], texts: Mapping[int, str]
) -> Figure:
    across = max(map(len, pictures.values()))
    columns = 8 // across
    rows = math.ceil(len(pictures) / columns)
    figure = style.figure(0.35 + 1.65 * rows)
    for place, (at, own) in enumerate(pictures.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        for x, picture in enumerate(own):
            style.show(axes, picture, x, 0)
        style.frameless(axes)
        axes.set(xlim=(-0.5, across - 0.5), ylim=(0.5, -0.5))
        axes.set_title(f"example {batch.indices[at]}", **style.literal(8))
        loss = f"loss {batch.losses[at]:.3g}\n" * (not batch.is_one_loss)
        axes.set_xlabel(
            f"{loss}{style.wrap(texts[at], 16 * across, 2)}".strip(), **style.literal(8)
        )
    return figure


def _bars(batch: CustomBatch, texts: Mapping[int, str]) -> Figure:
    height = (0.42 if any(texts.values()) else 0.22) * len(texts)
    figure = style.figure(0.95 + height, layout="none")
    words, bars = (style.placed(figure, x, 0.4, w, height) for x, w in ((0.05, 6.3), (6.5, 2.35)))
    style.frameless(words)
    words.set_ylim(len(texts) - 0.5, -0.5)
    for y, (at, text) in enumerate(texts.items()):
        words.text(0, y, f"example {batch.indices[at]}", va="center", **style.literal(8))
        words.text(0.16, y, style.wrap(text, 84, 2), va="center", **style.literal(8))
    drawn = bars.barh(range(len(texts)), batch.losses[list(texts)], 0.6, color=style.BLUE)
    bars.bar_label(drawn, fmt="%.3g", padding=3, fontsize=8)
    style.chart(bars, "", "the batch's loss" if batch.is_one_loss else "loss", "")
    bars.margins(x=0.25)
    bars.set(ylim=words.get_ylim(), yticks=[])
    return figure


def _text(paths: Iterable[Path]) -> str:
    return _cut("\n".join(str(items.read(path)) for path in paths if path.suffix == ".txt"))


def _cut(text: str) -> str:
    return text[:_MOST_CHARACTERS] + "…" * (len(text) > _MOST_CHARACTERS)


def _batch_table(run: RunReader, batch: CustomBatch, page: int) -> str:
    shown = style.paged(range(len(batch.indices)), page, PAGE)
    rows = [(batch.indices[at], text) for at in shown if (text := _text(batch.files[at]))]
    return markup.table(("example", "in full"), rows)


def _players(files: Iterable[tuple[str, Path]]) -> str:
    sounds = [(label, path) for label, path in files if path.suffix == ".wav"][:_MOST_PLAYERS]
    read = ((label, path.name, items.encode(items.read(path))[1]) for label, path in sounds)
    return markup.sounds(((label, raw, name, raw) for label, name, raw in read), "wav", "wav")


def _batch_players(run: RunReader, batch: CustomBatch, page: int) -> str:
    shown = style.paged(range(len(batch.indices)), page, PAGE)
    return _players((f"example {batch.indices[at]}", p) for at in shown for p in batch.files[at])


def _sample_players(run: RunReader, step: int) -> str:
    found = enumerate(sample_paths(run, step), 1)
    return _players((f"step {step:,}: {label or n}", path) for n, (label, path) in found)


def _thumbnails(run: RunReader, indices: Sequence[int]) -> dict[int, Pixels | str]:
    """Returns each example as it was shown when it was last trained on."""
    table, found = run.log.table(), dict[int, Pixels | str]()
    for index in indices:
        row, slot = np.argwhere(table["example"] == index)[-1]
        with suppress(DamagedError):
            stills = [
                items.still(items.read(p)) for p in run.batch(int(table["step"][row])).files[slot]
            ]
            pictures = [each for each in stills if not isinstance(each, str)]
            found |= (
                {index: pictures[0] if pictures else " ".join(map(str, stills))} if stills else {}
            )
    return found


def _settings(record: Record, config: TrainingConfig) -> dict[str, Setting]:
    facts, settings = record.facts, config_settings(record, config)
    settings["model"] = Setting(Path(config.model).name, record.model_fingerprint)
    source = stored_source(facts, config.out)
    for name in ("data", "held_out"):
        words = counted(facts[name]["length"], "example") if facts[name] else "none"
        # Of a large dataset, two runs may have read different amounts.
        is_whole = facts[name] and facts[name]["read"] == facts[name]["length"]
        held = source.part(name).digests  # where it has randomness of its own
        settings[name] = Setting(words, facts[name] if is_whole else (words, held))
    groups = [{k: v for k, v in group.items() if k != "lr"} for group in facts["optimizer"]]
    rates = [group.get("lr") for group in facts["optimizer"][1:]]
    settings["optimizer"] = Setting(groups[0]["class"], (groups, rates))
    if not config.targets:
        settings["trainable"] = Setting("its own", facts["trained"])
    return settings | {
        "model code": Setting("its own", source.part("model")),
        "collate": Setting("a function", source.part("collate")),
        "loss": Setting("a function", source.part("loss")),
    }


VIEWS = JobViews(
    batch=BatchView(PAGE, _batch_figure, _batch_table, _batch_players, _batch_cards),
    sample_players=_sample_players,
    thumbnails=_thumbnails,
    settings=_settings,
    # The model is not among these: two models can be compared on one dataset and one loss.
    measured_by=("data", "held_out", "collate", "loss"),
)
