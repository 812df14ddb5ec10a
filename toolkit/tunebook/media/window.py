"""The stretch of a clip that becomes one example."""

from dataclasses import dataclass

Size = tuple[int, int]  # width, height
Bucket = tuple[int, int, int]  # frames, height, width


@dataclass(frozen=True, order=True)
class Window:
    """`frames` moments, 1 / `fps` seconds apart, from `first` such intervals into the clip."""

    first: int
    frames: int
    fps: float

    @property
    def start(self) -> float:
        return self.first / self.fps

    @property
    def end(self) -> float:
        return (self.first + self.frames) / self.fps

    def __str__(self) -> str:
        return f"{self.start:.2f} to {self.end:.2f} s"
