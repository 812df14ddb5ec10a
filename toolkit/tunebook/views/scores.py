"""Which checkpoint draws best? Its scores as charts, and the choice that follows from them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from tunebook.errors import TunebookError
from tunebook.runs import scores as stored
from tunebook.runs.reader import RunLike, RunReader, as_run
from tunebook.runs.scores import BySeed, Scores, is_above
from tunebook.views import chart, style
from tunebook.views.chart import Chart, Line

# At this, samples are as near to a training picture as those are to each other.
COPYING = 0.5
TITLES = {
    "likeness": "Likeness: higher is nearer the subject",
    "copying": f"Copying: above {COPYING} is too near",
    "prompt_match": "Prompt match: higher follows it better",
    "variety": "Variety: at 0, all seeds draw the same",
}
_MEASURES = {"copying": "nearness", "variety": "cosine distance"}


class Recommendation(NamedTuple):
    step: int
    reason: str  # a sentence


def copies(scores: BySeed) -> bool:
    """Whether samples are nearer to a training picture than those are to each other."""
    return bool(np.mean(scores.get("copying", 0)) > COPYING)


def recommend(run: RunReader) -> Recommendation | None:
    """Returns the choice among the checkpoints that are scored, if there are any."""
    scored = stored.read(run.folder).by_step
    if not (saved := {step: scored[step] for step in run.checkpoints() if step in scored}):
        return None
    step, reason = _choose(saved, scored.get(0))
    return Recommendation(step, f"{reason} {unscored(run)}".strip())


def unscored(run: RunReader) -> str:
    """Returns a sentence that names any checkpoints without scores."""
    steps = sorted(run.checkpoints().keys() - stored.read(run.folder).by_step.keys())
    return f"This leaves out {_steps(steps)}, which run.scores() has yet to score." if steps else ""


def _choose(saved: Mapping[int, BySeed], base: BySeed | None) -> Recommendation:
    """Returns the checkpoint most like the subject, among those that do not copy. One that ties
    with it, and clearly follows the prompt better, takes its place."""
    original = {step: by_seed for step, by_seed in saved.items() if not copies(by_seed)}
    if not original:
        step = min(saved, key=lambda step: np.mean(saved[step]["copying"]))
        return Recommendation(
            step,
            f"Every checkpoint copies the training pictures, and step {step:,} does so least; "
            "train for fewer steps, or on more pictures.",
        )
    tied = leaders(original, "likeness")
    following = leaders({step: saved[step] for step in tied}, "prompt_match")
    likeness = {step: float(np.mean(saved[step]["likeness"])) for step in tied}
    step = max(following, key=likeness.__getitem__)
    is_top, others = likeness[step] == max(likeness.values()), [s for s in tied if s != step]
    degree = "most like the subject" if is_top else "about as like the subject as any"
    reason = f"Step {step:,} is {degree} ({likeness[step]:.2f})"
    if copying := [other for other in saved if other not in original]:
        reason += f" without copying, which is seen at {_steps(copying)}"
    if others:
        reason += f"; on likeness it ties with {_steps(others)}"
        if following == [step]:
            reason += ", and it follows the prompt better"
    if base and is_above(base["likeness"], saved[step]["likeness"]):
        untrained = np.mean(base["likeness"])
        reason += f"; but it is clearly less like the subject than the base model ({untrained:.2f})"
    elif base and not is_above(saved[step]["likeness"], base["likeness"]):
        reason += "; but it is not clearly more like the subject than the base model is"
    return Recommendation(step, reason + ".")


def leaders(candidates: Mapping[int, BySeed], name: str) -> list[int]:
    """Returns the one with the highest score, and those that the seeds cannot tell from it."""
    if any(name not in by_seed for by_seed in candidates.values()):
        return list(candidates)
    top = max((by_seed[name] for by_seed in candidates.values()), key=np.mean)
    return [key for key, by_seed in candidates.items() if not is_above(top, by_seed[name])]


def _steps(steps: list[int]) -> str:
    names = [f"{step:,}" for step in steps]
    if len(steps) > 4:
        return f"{len(steps)} steps from {names[0]} to {names[-1]}"
    return f"steps {', '.join(names[:-1])} and {names[-1]}" if names[1:] else f"step {names[0]}"


def line(scores: Scores, name: str, label: str, *look: str, tag: str = "") -> Line:
    """Returns a score by step, in a band of one standard deviation over the seeds."""
    values = np.array([by_seed[name] for by_seed in scores.by_step.values()])
    steps, spread = np.array(list(scores.by_step)), values.std(axis=1, ddof=1)
    return Line(label, steps, values.mean(axis=1), *look, tag=tag, spread=spread)  # type: ignore[arg-type, misc]


def curves(lines: Mapping[str, list[Line]]) -> list[Chart]:
    """Returns a chart for each score that has lines."""
    return [
        Chart(
            title,
            "step",
            _MEASURES.get(name, "mean cosine"),
            lines[name],
            {"as near as the pictures are to each other": COPYING} if name == "copying" else {},
            has_legend=False,
        )
        for name, title in TITLES.items()
        if lines.get(name)
    ]


def score_charts(run: RunReader) -> list[Chart]:
    scores, chosen = stored.read(run.folder), recommend(run)
    charts = curves({name: [line(scores, name, name.replace("_", " "))] for name in scores.names()})
    if "prompt_match" not in scores.names():
        return charts
    places = {
        s: (means["prompt_match"], means["likeness"]) for s, means in scores.summary().items()
    }
    tags = _tags(places)
    points = [
        Line(
            f"step {step:,}" if step else "base model",
            np.array([x]),
            np.array([y]),
            style.VERMILION if chosen and step == chosen.step else style.BLUE,
            tag=tags.get(step, ""),
        )
        for step, (x, y) in places.items()
    ]
    low, high = min(point.x[0] for point in points), max(point.x[0] for point in points)
    span = low - 0.06 * (high - low) - 1e-4, high + 0.2 * (high - low) + 1e-4
    title = "Each checkpoint: up and to the right is better"
    return [*charts, Chart(title, "prompt match", "likeness", points, span=span, has_legend=False)]


def _tags(places: Mapping[int, tuple[float, float]]) -> dict[int, str]:
    """Returns a label for each cluster of points, at its rightmost, so that none overlap."""
    reach = np.ptp(list(places.values()), axis=0) * 0.08
    clusters: dict[int, list[int]] = {}
    for step in sorted(places, key=lambda step: -places[step][0]):
        near = (s for s in clusters if (abs(np.subtract(places[s], places[step])) <= reach).all())
        clusters.setdefault(next(near, step), []).append(step)
    names = {
        s: [f"{n:,}" if n else "base" for n in sorted(members)] for s, members in clusters.items()
    }
    return {step: style.shorten(", ".join(members), 20) for step, members in names.items()}


def explanation(run: RunReader) -> str:
    seeds = stored.read(run.folder).method["seeds"]
    return f"A band is one standard deviation over {len(seeds)} seeds. Step 0 is the base model."


def plot_scores(run: RunLike) -> Figure:
    """Draws the scores that `run.scores()` stored, by step, and likeness against prompt match."""
    run = as_run(run)
    if not (charts := score_charts(run)):
        raise TunebookError(f"{run.folder}: has no scores yet; call run.scores()")
    chosen = recommend(run)
    return charts_figure(charts, f"{chosen.reason if chosen else ''} {explanation(run)}")


def charts_figure(charts: list[Chart], heading: str) -> Figure:
    count = -(-len(charts) // 2)
    figure = style.figure(0.7 + 2.2 * count)
    style.heading(figure, style.wrap(heading, 95, 4))
    for at, each in enumerate(charts, 1):
        is_last_alone = at == len(charts) and at % 2
        chart.draw(figure.add_subplot(count, 2, (at, at + 1) if is_last_alone else at), each)
    return figure
