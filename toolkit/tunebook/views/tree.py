"""The tree of the runs that share a past."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from matplotlib.axes import Axes

from tunebook.runs.reader import RunReader, origin_of
from tunebook.runs.record import Fork
from tunebook.views import style
from tunebook.views.markup import flags, tag, words
from tunebook.views.paired import line_look, line_name

_TREE_TITLE = "Runs that share a past: each leaves its parent at a dot"


@dataclass
class Lane:
    name: str
    first: int
    last: int
    change: str = ""
    colour: str = style.GREY  # which stays for a parent that is not among the runs
    children: "dict[object, Lane]" = field(default_factory=dict)
    above: int = 0  # how many lanes up its parent is


def tree_lanes(runs: Mapping[int, RunReader]) -> list[Lane]:
    """Returns the runs that have kin, each after its parent."""
    if not any(run.record.forks for run in runs.values()):
        return []
    roots: dict[object, Lane] = {}
    for number, run in runs.items():
        forks = run.record.forks
        name = forks[0].parent if forks else ""
        lane = roots.setdefault(origin_of(run), Lane(f"{name} (not shown)", 0, 0))
        for fork in forks:
            lane.last = max(lane.last, fork.step)
            forked = Lane(f"{fork.name} (not shown)", fork.step, fork.step, _fork_label(fork))
            lane = lane.children.setdefault(fork, forked)
        if lane.colour != style.GREY:  # it began as a run that is there already
            lane = lane.children.setdefault(
                number, Lane("", lane.first, lane.first, "a copy or a twin")
            )
        lane.name, lane.colour = line_name(number, run), line_look(number)[0]
        lane.last = max(lane.last, run.log.last_step())

    def walk(lane: Lane, ancestors: tuple[tuple[int, Lane], ...]) -> None:
        """A branch from before its parent's own fork hangs from the run that had that step."""
        shared = (row for row, other in reversed(ancestors) if other.first <= lane.first)
        lane.above = len(found) - next(shared, len(found))
        ancestors = *ancestors, (len(found), lane)
        found.append(lane)
        # The latest first, so that stems seldom cross a lane.
        for child in sorted(lane.children.values(), key=lambda other: -other.first):
            walk(child, ancestors)

    found: list[Lane] = []
    has_forks = {origin_of(run) for run in runs.values() if run.record.forks}
    for root in (root for key, root in roots.items() if key in has_forks):
        walk(root, ())
    return found


def _lane_label(lane: Lane) -> str:
    return f"{lane.name}: {lane.change}" if lane.change else lane.name


def _fork_label(fork: Fork) -> str:
    return f"from step {fork.step:,} of {fork.parent}, {fork.change or 'the same settings'}"


def draw_tree(axes: Axes, every: list[Lane]) -> None:
    end = max(max(lane.last for lane in every), 1)
    for y, lane in enumerate(every):
        steps, heights = [lane.first, lane.first, lane.last], [y - lane.above, y, y]
        axes.plot(steps, heights, color=lane.colour, linewidth=2.5)
        if lane.above:
            axes.plot(lane.first, y - lane.above, "o", color=lane.colour, zorder=3)
        axes.text(
            1.03 * end, y, style.shorten(_lane_label(lane), 72), va="center", **style.literal(8)
        )
    style.chart(axes, _TREE_TITLE, "step", "")
    axes.set(xlim=(-0.02 * end, 1.02 * end), ylim=(len(every) - 0.5, -0.5), yticks=[])


def tree_html(every: list[Lane]) -> str:
    if not every:
        return ""
    end, rows = max(max(lane.last for lane in every), 1), []
    for lane in every:
        place = f"--from: {lane.first / end:.2%}; --to: {lane.last / end:.2%}; "
        line = tag(
            "div.tb-lane" + flags(forked=lane.above),
            style=f"{place}--above: {lane.above}; --colour: {lane.colour}",
            data_tip=f"steps {lane.first:,} to {lane.last:,}",
        )
        rows += [line, words("div", _lane_label(lane), title=_lane_label(lane))]
    return words("h4", _TREE_TITLE) + tag("div.tb-tree", *rows)
