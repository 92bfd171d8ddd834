"""The geometry of the report's charts. The template draws them as SVG.

Places are percentages of the plot, so that it stretches to any width while its labels do not.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_MOST_TICKS = 6
_LABEL_ROOM = 30  # the characters that fit along an axis on a phone


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    whole: bool = False  # whether it counts, so that nothing lies between 1 and 2

    @classmethod
    def covering(cls, values: Sequence[float], *, whole: bool = False) -> "Axis":
        low, high = min(values), max(values)
        margin = (high - low) * 0.04 or max(abs(high) * 0.01, 1e-9)
        return cls(low - margin, high + margin, whole)

    def at(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def ticks(self) -> list[tuple[float, str]]:
        """The places and labels of a few round values, with the digits that tell them apart."""
        rough = max((self.high - self.low) / _MOST_TICKS, 1 if self.whole else 0)
        power = 10 ** math.floor(math.log10(rough))
        step = next(m * power for m in (1, 2, 5, 10) if m * power >= rough)
        places = max(0, -math.floor(math.log10(step)))
        comma = "," if max(-self.low, self.high) >= 10_000 else ""  # A year has none.
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self.at(n * step), f"{n * step:{comma}.{places}f}") for n in counts]

    def spaced_ticks(self) -> list[tuple[float, str]]:
        """As many of the ticks as fit side by side."""
        ticks = self.ticks()
        characters = sum(len(label) + 1 for _, label in ticks)
        step = max(1, math.ceil(characters / _LABEL_ROOM))
        return ticks[::step]


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    series: dict[str, list[tuple[float, float]]]  # points from the top left, by name

    @property
    def gutter(self) -> int:
        """The characters in the longest label of the upright axis."""
        return max((len(label) for _, label in self.y.ticks()), default=0)


def chart(
    xs: Sequence[float],
    series: dict[str, Sequence[float]],
    x: Axis | None = None,
    y: Axis | None = None,
) -> Chart:
    x = x or Axis.covering(xs)
    y = y or Axis.covering([value for ys in series.values() for value in ys])
    points = {
        name: [(x.at(a), round(100 - y.at(b), 2)) for a, b in zip(xs, ys, strict=True)]
        for name, ys in series.items()
    }
    return Chart(x, y, points)
