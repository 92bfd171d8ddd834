"""The geometry of the report's charts. The template draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

LEFT, RIGHT, TOP, BOTTOM = 64, 620, 14, 236


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: int
    end: int

    @classmethod
    def covering(cls, values: Sequence[float], start: int, end: int) -> "Axis":
        low, high = min(values), max(values)
        margin = (high - low) * 0.04 or max(abs(high) * 0.01, 1e-9)
        return cls(low - margin, high + margin, start, end)

    def at(self, value: float) -> float:
        return round(
            self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1
        )

    def ticks(self) -> list[float]:
        """A few round values."""
        rough = (self.high - self.low) / 6
        power = 10 ** math.floor(math.log10(rough))
        step = next(m * power for m in (1, 2, 5, 10) if m * power >= rough)
        return [
            n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        ]


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    series: dict[str, list[tuple[float, float]]]  # points in the picture, by name


def chart(xs: Sequence[float], series: dict[str, Sequence[float]]) -> Chart:
    x = Axis.covering(xs, LEFT, RIGHT)
    y = Axis.covering([value for ys in series.values() for value in ys], BOTTOM, TOP)
    points = {
        name: [(x.at(a), y.at(b)) for a, b in zip(xs, ys, strict=True)]
        for name, ys in series.items()
    }
    return Chart(x, y, points)
