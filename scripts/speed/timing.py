"""How work is timed, and how the figures are written."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Work = tuple[Callable[[int], object], int]  # a function that does n units of work, and n
Line = tuple[str, str, str, str]  # the work, our figure, its peer's, and their ratio
HEADINGS: Line = ("Work", "Ours", "Beside it", "Ratio")


@dataclass(frozen=True)
class Options:
    """:param share: The part of each row's work to do. Less than 1 only shows that the row runs."""

    repeats: int
    share: float

    def amount(self, n: int) -> int:
        return math.ceil(n * self.share)


@dataclass(frozen=True)
class Times:
    """Repeated measurements. They print as their median and range, and dividing two gives the medians' ratio."""

    seconds: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __truediv__(self, other: "Times") -> float:
        return self.median / other.median

    def __str__(self) -> str:
        unit, size = ("µs", 1e-6) if self.median < 0.05 else ("s", 1)
        middle, low, high = (digits(value / size) for value in (self.median, min(self.seconds), max(self.seconds)))
        return f"{middle} {unit}" + f" ({low}–{high})" * (len(self.seconds) > 1)


def digits(value: float) -> str:
    return "∞" if math.isinf(value) else f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def faster(ours: Times, theirs: Times) -> str:
    return f"{digits(theirs / ours)} times as fast"


def seconds_of(function: Callable[..., object], *arguments: object) -> float:
    """Processor time, which other programs disturb less than they do the clock on the wall."""
    began = time.process_time()
    function(*arguments)
    return time.process_time() - began


def in_turn(options: Options, **works: Work) -> dict[str, Times]:
    """Each work's time for one unit, after a warm-up. They take turns, so a drift of the machine hits them alike."""
    for work, _ in works.values():
        work(1)
    amounts = {name: options.amount(n) for name, (_, n) in works.items()}
    rounds = [{name: seconds_of(works[name][0], n) / n for name, n in amounts.items()} for _ in range(options.repeats)]
    return {name: Times([seconds[name] for seconds in rounds]) for name in works}
