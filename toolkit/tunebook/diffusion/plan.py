"""What a run would do with its data, and the memory that it would need."""

from dataclasses import dataclass
from pathlib import Path

from tunebook.data.buckets import words
from tunebook.diffusion.entries import Entry
from tunebook.errors import amount, printable


@dataclass(frozen=True)
class Need:
    """The memory that one stage of a run needs, in bytes."""

    weights: int
    working: int

    @property
    def total(self) -> int:
        return self.weights + self.working


@dataclass(frozen=True, repr=False)
class Plan:
    """A config's `buckets`, `memory` and `warnings`. Displaying it shows them."""

    model: str
    folder: Path
    # The training files of each (width, height), or for a video model (frames, height, width).
    buckets: dict[tuple[int, ...], list[str]]
    needs: dict[str, Need]  # by stage
    available: int  # bytes: the device's, or what memory_budget leaves
    warnings: list[str]
    planned: dict[str, Entry]  # by path; without held-out files
    chosen: dict[str, int]  # config values, by memory_budget
    remarks: list[str]  # how settings were understood, and what would fit

    @property
    def memory(self) -> dict[str, int]:
        """The bytes that each stage needs. Stages do not overlap, so the largest decides."""
        return {stage: need.total for stage, need in self.needs.items()}

    def __repr__(self) -> str:
        sizes = "; ".join(f"{len(paths)} at {words(b)}" for b, paths in self.buckets.items())
        peak = amount(max(self.memory.values()))
        summary = f"{self.model}: {sizes}; about {peak} of {amount(self.available)}"
        return printable("\n".join([summary, *self.notes]))

    @property
    def notes(self) -> list[str]:
        choice = ", ".join(f"{key} = {value}" for key, value in self.chosen.items())
        fit = [f"To fit memory_budget: {choice}"] if choice else []
        return fit + self.warnings + self.remarks

    def _repr_html_(self) -> str:
        from tunebook.diffusion.views.plan import plan_figure
        from tunebook.views.markup import with_notes

        return with_notes(plan_figure(self), "The buckets and the memory needed", self.notes)
