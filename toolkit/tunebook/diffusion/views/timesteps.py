"""Loss by timestep, since a diffusion model's loss mostly tells how much noise there was."""

import numpy as np

from tunebook.runs.metrics import Curve
from tunebook.runs.reader import RunReader
from tunebook.training.task import Arrays
from tunebook.views import style
from tunebook.views.chart import Chart, Line
from tunebook.views.curves import between

_NEARBY_STEPS, _NEAREST_DRAWS = 250, 15

_STEPS_AT_AN_END = 1000


def by_timestep(table: Arrays, rows: slice, batch_size: int | None = None, bins: int = 12) -> Curve:
    """Returns the median loss of the user's pictures, in bins that hold equally many."""
    timesteps, losses = _draws(table, rows, batch_size)
    order = np.argsort(timesteps, kind="stable")
    groups = np.array_split(order, min(max(len(order) // 6, 1), bins)) if len(order) else []
    x, y = (np.array([np.median(each[g]) for g in groups]) for each in (timesteps, losses))
    return x, y


def usual_losses(table: Arrays, step: int, batch_size: int | None = None) -> list[float]:
    """Returns, for each example of a step, the median loss at like timesteps in nearby steps."""
    row = int(np.searchsorted(table["step"], step))
    nearby = slice(max(row - _NEARBY_STEPS, 0), row + _NEARBY_STEPS)
    timesteps, losses = _draws(table, nearby, batch_size)
    count = min(max(len(losses) // 20, 3), _NEAREST_DRAWS)
    drawn = table["timestep"][row][:1024]
    nearest = (np.argsort(np.abs(timesteps - own))[:count] for own in drawn[~np.isnan(drawn)])
    return [float(np.median(losses[indices])) for indices in nearest]


def _draws(table: Arrays, rows: slice, batch_size: int | None) -> Curve:
    """Returns timesteps and losses without class pictures, which come last in a batch."""
    timesteps, losses = (table[key][rows, :batch_size] for key in ("timestep", "example_loss"))
    own = table["example"][rows, :batch_size] >= 0
    return timesteps[own], losses[own]


def timestep_chart(run: RunReader, first: int | None, last: int | None) -> Chart:
    """Compares the start of a stretch of steps with its end."""
    table, batch_size = run.log.table(), run.config.batch_size
    rows, lines = between(table["step"], first, last), []
    count = min(-(-(rows.stop - rows.start) // 3), _STEPS_AT_AN_END)
    ends = (
        (slice(rows.start, rows.start + count), style.GREY, "s"),
        (slice(rows.stop - count, rows.stop), style.BLUE, "o"),
    )
    for part, colour, marker in ends[-(rows.stop - rows.start) :] if count else ():
        steps = table["step"][part]
        name = f"steps {steps[0]:,.0f} to {steps[-1]:,.0f}"
        lines.append(Line(name, *by_timestep(table, part, batch_size), colour, marker=marker))
    title = "Loss by timestep: a gap is what was learnt"
    return Chart(title, "timestep", "median loss", lines, is_log=True)
