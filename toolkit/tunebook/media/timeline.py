"""When each frame of a clip shows."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tunebook.media.window import Size, Window


@dataclass(frozen=True, eq=False)
class Clip:
    file: Path
    stamps: NDArray[np.int64]  # of the frames that play, in order
    tick: float  # the seconds in one unit of a stamp
    is_counted: bool  # its frames do not carry their own stamps, so it is read from the start
    seconds: float = 0
    size: Size = (0, 0)  # as displayed
    turn: tuple[bool, int, int] = (False, 1, 1)  # transpose it, then step down and across
    shape: float = 0  # its first frame's width over its height, where pixels are square

    @property
    def frames(self) -> int:
        return len(self.stamps)

    @property
    def times(self) -> NDArray[np.float64]:
        """The time at which each frame shows, in seconds from the first."""
        return np.asarray((self.stamps - self.stamps[0]) * self.tick)

    def numbers(self, window: Window) -> list[int]:
        """Returns the frame that a player shows, or is about to, at each of a window's moments."""
        times = self.times
        usual = np.median(np.diff(times)) if self.frames > 1 else self.seconds
        # Short of a half, so that rounded stamps do not decide a tie.
        slack = 0.45 * min(float(usual), 1 / window.fps)
        nearest = times[np.abs(times - window.start).argmin()]
        start = nearest if abs(nearest - window.start) <= 0.5 / window.fps else window.start
        moments = start + np.arange(window.frames) / window.fps
        return list(map(int, np.searchsorted(times, moments + slack, "right") - 1))
