"""A run at a glance, in words and as one still picture."""

from matplotlib.figure import Figure

from tunebook.runs.reader import RunReader
from tunebook.runs.status import QUEUED, Status
from tunebook.views import loss, samples, style


def describe(status: Status) -> str:
    """Returns words such as "running, step 40 of 150, 1 min 50 s left"."""
    parts: list[str] = ["queued" if status.message == QUEUED else status.state]
    if status.steps:
        parts.append(f"step {status.step:,} of {status.steps:,}")
    if status.seconds_left is not None:
        parts.append(f"{duration(status.seconds_left)} left")
    return ", ".join(parts)


def cause(status: Status) -> str:
    """Returns the cause of a failure, in a line."""
    return status.message.strip().rpartition("\n")[2] if status.state == "failed" else ""


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def summary_figure(run: RunReader) -> Figure:
    """Draws what stands in for the dashboard where widgets do not run."""
    status = run.status
    has_samples = bool(run.sample_steps() or run.config.preview_every)
    heights = [loss.HEIGHT, samples.samples_height(run)][: 1 + has_samples]
    figure = style.figure(sum(heights) + 0.3)
    title = f"{run.folder.name}: {describe(status)}. {cause(status)}".removesuffix(". ")
    style.heading(figure, style.shorten(title, 100))
    grid = figure.add_gridspec(len(heights), 1, height_ratios=heights)
    loss.draw_loss(figure.add_subfigure(grid[0]), run)
    if has_samples:
        samples.draw_samples(figure.add_subfigure(grid[1]), run)
    return figure
