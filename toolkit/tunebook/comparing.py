"""What `tb.compare` returns."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tunebook.errors import TunebookError, in_a_notebook, printable, require
from tunebook.run import Run
from tunebook.views.run_set import Look, Question, RunSet, Sources
from tunebook.views.runs_table import RUN, columns_of
from tunebook.views.standings import Standings

if TYPE_CHECKING:
    from tunebook.views.instrument import Instrument


class Comparison:
    """Some runs, ranked by a metric. Every answer comes from their folders as they are at that
    moment. It displays as a table that sorts, with their curves and the changes in their code."""

    def __init__(self, runs: Sources, question: Question) -> None:
        # A sweep's folder may also hold the runs of another grid.
        self._runs, self._question = RunSet(runs, getattr(runs, "_names", None)), question
        self._last: tuple[Look, Standings] | None = None
        if (found := self._now()[1]).is_higher_better is None:
            raise TunebookError(
                f'the runs do not say, or do not agree, which way "{found.metric}" is better; give '
                "higher_is_better=True or False"
            )

    @property
    def metric(self) -> str:
        return self._now()[1].metric

    @property
    def best(self) -> dict[str, Any] | None:
        """The leading setting, as {name: value} for what sets it apart. It is None if the runs
        measure different things, or nothing yet."""
        return self._now()[1].best

    @property
    def is_clear(self) -> bool:
        """Whether it leads every other setting by more than noise, with all trained to the end."""
        return self._now()[1].is_clear

    @property
    def verdict(self) -> str:
        """The same in words."""
        return " ".join(self._now()[1].sentences)

    @property
    def runs(self) -> list[Run]:
        """Those of the leading setting come first, and those that are not ranked last."""
        look, found = self._now()
        return [Run(look.progress[at].run) for at in found.order()]

    def dataframe(self) -> Any:
        """Returns a pandas DataFrame with a row for each run, in the order of `runs`. It has each
        setting that differs, each metric, the `step` that those are of, and the run's `state`."""
        require("pandas", "A DataFrame", "pandas")
        import pandas as pd

        look, found = self._now()
        names = [run.run.folder.name for run in look.progress]
        if len(set(names)) < len(names):
            names = [str(run.run.folder) for run in look.progress]
        columns = {name: list(cells.values) for name, cells in columns_of(look, found).items()}
        return pd.DataFrame(columns, pd.Index(names, name=RUN)).iloc[found.order()]

    def __iter__(self) -> Iterator[Run]:
        return iter(self.runs)

    def __repr__(self) -> str:
        return printable(self.verdict)

    def _now(self) -> tuple[Look, Standings]:
        look = self._runs.look()
        if not self._last or self._last[0].key != look.key:
            self._last = look, self._runs.standings(look, self._question)
        return self._last

    def _instrument(self) -> "Instrument":
        from tunebook import explore  # a script needs no widgets

        return explore.comparison_of(self._runs, self._question)

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        return self._instrument()._repr_mimebundle_() | {"text/plain": repr(self)}

    def _ipython_display_(self) -> None:
        if in_a_notebook():
            self._instrument()._ipython_display_()
        else:
            print(self)
