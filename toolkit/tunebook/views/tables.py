"""In full, what the figures have to shorten."""

from collections.abc import Iterable, Mapping

from tunebook.analysis.comparison import differences
from tunebook.analysis.curves import usual_losses
from tunebook.analysis.shelf import Entry
from tunebook.store.batch import Batch
from tunebook.store.reader import RunReader
from tunebook.store.songs import PackedBatch
from tunebook.views import markup, style
from tunebook.views.batch import BATCH_PAGE
from tunebook.views.packed import packed_table
from tunebook.views.summary import cause, describe


def entries_table(entries: Iterable[Entry]) -> str:
    rows = [(e.name, e.caption or "", "\n".join(e.problems)) for e in entries]
    return markup.table(("file", "caption", "problems"), [row for row in rows if any(row[1:])])


def batch_table(run: RunReader, batch: Batch | PackedBatch, page: int = 1) -> str:
    if isinstance(batch, PackedBatch):
        return packed_table(batch, page)
    usual = dict(enumerate(usual_losses(run._log.table(), batch.step, run.config.batch_size)))
    rows = (
        (
            batch.paths[at],
            f"{batch.timesteps[at]:.0f}",
            f"{batch.losses[at]:.3g}",
            f"{usual[at]:.3g}" if at in usual else "",
            batch.captions[at] or "(none)",
        )
        for at in style.paged(range(len(batch.paths)), page, BATCH_PAGE)
    )
    return markup.table(("picture", "timestep", "loss", "usual there", "caption"), rows)


def runs_table(runs: Mapping[int, RunReader]) -> str:
    """Of runs by number."""
    settings = differences(list(runs.values()))
    rows = []
    for at, (number, run) in enumerate(runs.items()):
        status = run.status
        state = f"{describe(status)}\n{cause(status)}".strip()
        rows.append(
            (f"{number}. {run.folder.name}", *(own[at] for own in settings.values()), state)
        )
    return markup.table(("run", *settings, "state"), rows)
