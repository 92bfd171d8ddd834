"""When to try again something that keeps failing."""

from dataclasses import dataclass


@dataclass
class Backoff:
    """Each failure in a row doubles the wait, from `first` seconds up to `longest`."""

    first: float
    longest: float
    _wait: float = 0.0
    _next_try: float = float("-inf")

    def due(self, now: float) -> bool:
        return now >= self._next_try

    def failed(self, now: float) -> None:
        self._wait = min(max(self.first, 2 * self._wait), self.longest)
        self._next_try = now + self._wait

    def reset(self) -> None:
        self._wait = 0.0
