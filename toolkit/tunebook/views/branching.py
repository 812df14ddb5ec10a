"""The form and the button that start a branch from the loss chart or the ranking."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, get_args

from tunebook import urls
from tunebook.errors import TunebookError, tell
from tunebook.runs.reader import RunReader
from tunebook.runs.record import is_run
from tunebook.runs.status import Status
from tunebook.training.config import Schedule, TrainingConfig, revise
from tunebook.typed_numbers import whole_number
from tunebook.views.markup import words
from tunebook.views.page import Page

# (step, out, changes) -> the branch's folder, once it is training in the background
Brancher = Callable[[int, str, Mapping[str, Any]], Path]
_FROM = "Branch from step"
_FIELDS = {
    "Learning rate": "learning_rate",
    "Weight decay": "weight_decay",
    "Clip at": "max_grad_norm",
    "Total steps": "steps",
}


def show_branching(page: Page, run: RunReader, step: int | None, start: Brancher) -> None:
    """Adds a button that opens a form for a branch from the step that is picked."""
    if run.remote:
        return
    with page.row("div"):
        is_open = page.values.get(_FROM, "") != ""
        with page.row():
            if step is not None:
                page.add(words("button", "Branch from here", data_name=_FROM, data_value=step))
            if is_open:
                page.add(words("button", "Close", data_name=_FROM, data_value=""))
        if is_open:
            with page.row("div.tb-tool"):
                _show_form(page, run, start)


def _show_form(page: Page, run: RunReader, start: Brancher) -> None:
    changes: dict[str, Any] = {}
    with page.row():
        step = page.number(_FROM, 0, 0, run.log.last_step())
        config = run.record.at(step + 1).config
        # A run has no steps left after its last, so a branch from there trains half as long again.
        needed = {"steps": step + math.ceil(step / 2)} if step >= config.steps else {}
        for label, key in _FIELDS.items():
            placeholder = f"{needed.get(key, getattr(config, key)):.10g}"
            if typed := page.text(label, "", placeholder, is_short=True).strip():
                changes[key] = _number(typed)
            elif key in needed:
                changes[key] = needed[key]
        schedules = {name: name for name in get_args(Schedule)}
        if (schedule := page.select("Schedule", schedules, config.schedule)) != config.schedule:
            changes["schedule"] = schedule
    with page.row():
        name = "-".join([f"from-{step}", *(f"{key}={value}" for key, value in changes.items())])
        out = page.text("Branch folder", "", _beside(run, name)).strip() or _beside(run, name)
        page.watch(out)
        if not run.job.wording.how_to_resume:
            begin = partial(_start, run, start, step, out, changes)
            page.button("Start the branch", begin, is_primary=True, is_slow=True)
    page.add(words("pre.tb-code", _code(run, step, out, changes)))


def _number(typed: str) -> object:
    """What is no number goes on as it is, and is refused when the button is pressed."""
    for parse in (whole_number, float):
        try:
            return parse(typed)
        except ValueError:
            continue
    return typed


def _refuse_by_label(run: RunReader, changes: Mapping[str, Any]) -> None:
    """Raises for a value that its field cannot have. The config would name its own key."""
    blank = TrainingConfig(model="unused", out=run.folder)
    for label, key in _FIELDS.items():
        if key in changes:
            try:
                revise(blank, {key: changes[key]})
            except TunebookError:
                usual = getattr(run.config, key)
                cause = f"cannot be “{changes[key]!s:.40}”; type a number such as {usual:g}"
                raise TunebookError(f"{label}: {cause}") from None


def offer_without(run: RunReader, index: int, path: str, start: Brancher) -> Callable[[], None]:
    """Returns an action that trains again with no weight on an example, from just before the step
    that first drew it."""

    def act() -> None:
        table = run.log.table()
        step = int(table["step"][(table["example"] == index).any(axis=1)][0]) - 1
        step = step if table["step"][0] == 1 else 0
        out = _beside(run, f"without-{Path(path).stem}")
        if run.job.wording.how_to_resume:
            tell(
                f"Run this: {_code(run, step, out, {'without': [index]})}\nIf no variable holds "
                "its model, also pass `model`, `data`, `loss` and `held_out` as tb.train had them."
            )
        else:
            _start(run, start, step, out, {"without": [path]})

    return act


def _start(run: RunReader, start: Brancher, step: int, out: str, changes: dict[str, Any]) -> None:
    _refuse_by_label(run, changes)
    if isinstance(total := changes.get("steps"), int) and total <= step:
        raise TunebookError(
            f"Total steps includes the {step:,} that the branch shares with its parent, so give "
            f"more than {step:,}"
        )
    before = _status(Path(urls.out_folder(out)))
    folder = start(step, out, changes)
    # This stays on the page, so it must still be true when the branch has ended.
    if before and before.alive:
        news = "This branch had been started already."
    elif before and before.state == "finished" and before == _status(folder):
        news = f"This branch has finished already, at step {before.step:,}, so nothing was started."
    else:
        news = "The branch was started."
    both = ", ".join(map(_quoted, (run.folder, folder)))
    tell(f"{news} To see it: tb.explore.runs([{both}]) or tb.explore.effect({both})")


def _status(folder: Path) -> Status | None:
    return RunReader(folder).status if is_run(folder) else None


def _beside(run: RunReader, name: str) -> str:
    safe = re.sub(r"[^\w.=-]+", "_", name)
    return _short(run.folder.with_name(f"{run.folder.name}-{safe}"))


def _short(folder: Path) -> str:
    return os.path.relpath(folder) if folder.is_relative_to(Path.cwd()) else str(folder)


def _quoted(folder: Path | str) -> str:
    return json.dumps(_short(Path(folder).absolute()), ensure_ascii=False)


def _code(run: RunReader, step: int, out: str, changes: Mapping[str, Any]) -> str:
    given = "".join(f", {key}={value!r}" for key, value in changes.items())
    return f"tb.Run({_quoted(run.folder)}).branch({step}, {_quoted(out)}{given})"
