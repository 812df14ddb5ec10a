"""What a run would do with its data, and the memory that it would need."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tunebook.core.errors import printable
from tunebook.data.buckets import View, words
from tunebook.store.record import Example


@dataclass(frozen=True)
class Need:
    """In bytes."""

    weights: int
    working: int

    @property
    def total(self) -> int:
        return self.weights + self.working


@dataclass(frozen=True)
class Planned:
    example: Example
    file: Path
    views: list[View]  # that training may choose from
    cause: str | None  # why it is left out


@dataclass(frozen=True, repr=False)
class Forecast:
    model: str
    folder: Path
    # The training files of each (width, height), or for a video model (frames, height, width).
    buckets: dict[tuple[int, ...], list[str]]
    needs: dict[str, Need]  # by stage
    available: int  # bytes: the device's, or what memory_budget leaves
    warnings: list[str]
    planned: dict[str, Planned]  # by path; without held-out files
    chosen: dict[str, int]  # config values, by memory_budget
    remarks: list[str]  # how settings were understood, and what would fit

    @property
    def memory(self) -> dict[str, int]:
        """The bytes that each stage needs. Stages do not overlap, so the largest decides."""
        return {stage: need.total for stage, need in self.needs.items()}

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(paths)} at {words(b)}" for b, paths in self.buckets.items())
        peak = amount(max(self.memory.values()))
        summary = f"{self.model}: {sizes}; about {peak} of {amount(self.available)}"
        return printable("\n".join([summary, *self.notes]))

    @property
    def notes(self) -> list[str]:
        choice = ", ".join(f"{key} = {value}" for key, value in self.chosen.items())
        return [f"To fit memory_budget: {choice}"] * bool(choice) + self.warnings + self.remarks


@dataclass(frozen=True, repr=False)
class Cached:
    """A config's share of the cache, by kind of entry."""

    folder: Path
    counts: dict[str, int]
    sizes: dict[str, int]  # in bytes

    @classmethod
    def of(cls, folder: Path, entries: Iterable[Path]) -> Self:
        counts, sizes = Counter[str](), Counter[str]()
        for path in sorted(entries):
            counts[path.parent.name] += 1
            sizes[path.parent.name] += path.stat().st_size
        return cls(folder, dict(counts), dict(sizes))

    def __repr__(self) -> str:
        if not self.counts:
            return "Nothing to precompute: this model has no encoders"
        kinds = (f"{kind}: {n:,}, {amount(self.sizes[kind])}" for kind, n in self.counts.items())
        return "\n  ".join([f"{amount(sum(self.sizes.values()))} of the cache is ready", *kinds])


def amount(size: int) -> str:
    if size < 1e5:
        return f"{size / 1e3:.0f} kB"
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.{int(size < 1e7)}f} MB"
