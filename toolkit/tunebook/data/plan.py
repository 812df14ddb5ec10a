"""What a run would do with its pictures, and the memory that it would need."""

from dataclasses import dataclass
from pathlib import Path

from tunebook.core.settings import Size


@dataclass(frozen=True)
class Need:
    """In bytes."""

    weights: int
    working: int

    @property
    def total(self) -> int:
        return self.weights + self.working


@dataclass(frozen=True, repr=False)
class Forecast:
    model: str
    folder: Path
    buckets: dict[Size, list[str]]  # the training pictures of each (width, height)
    needs: dict[str, Need]  # by stage
    device: str
    available: int  # bytes
    warnings: list[str]

    @property
    def memory(self) -> dict[str, int]:
        """The bytes that each stage needs. Stages do not overlap, so the largest decides."""
        return {stage: need.total for stage, need in self.needs.items()}

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(paths)} at {w}×{h}" for (w, h), paths in self.buckets.items())
        peak = amount(max(self.memory.values()))
        summary = f"{self.model}: {sizes}; about {peak} of {amount(self.available)}"
        return "\n".join([summary, *self.warnings])


def amount(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.{int(size < 1e7)}f} MB"
