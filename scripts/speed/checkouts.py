"""
Races this checkout against another, such as an older release. Each has a process of its own, and they take turns.

    python -m scripts.speed.checkouts ../release-0.3.0
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from scripts.speed import worker
from scripts.speed.timing import HEADINGS, Line, Options, Times, faster

ROOT = Path(__file__).resolve().parents[2]
FIRST_USES = "STAC's first compilation", "TDC's, after it"  # by the first two works


@contextmanager
def _timer(checkout: Path, **variables: str) -> Iterator[Callable[[int, int], float]]:
    """A function from a work's index and an amount to the seconds for each unit."""
    paths = os.pathsep.join(map(str, (checkout, checkout / "envs")))
    env = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **variables}
    command = [sys.executable, "-B", "-P", worker.__file__, str(checkout)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as process:

        def seconds(index: int, n: int) -> float:
            print(index, n, file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise RuntimeError(f"The process of {checkout} stopped, with the error above.")
            return float(answer) / n

        yield seconds


def compilation(options: Options) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as cache, _timer(ROOT, NUMBA_CACHE_DIR=cache) as seconds:
        for index, work in enumerate(FIRST_USES):
            yield work, f"{Times([seconds(index, 1)])}", "", ""


def race(other: Path, options: Options) -> Iterator[Line]:
    with _timer(ROOT) as ours, _timer(other) as theirs:
        for index, (work, (_, n)) in enumerate(worker.WORKS.items()):
            # The first round builds the models and compiles, and does not count.
            rounds = [
                [seconds(index, options.amount(n)) for seconds in (ours, theirs)] for _ in range(options.repeats + 1)
            ]
            here, there = map(Times, zip(*rounds[1:], strict=True))
            yield work, f"{here}", f"{there}", faster(here, there)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("--repeats", type=int, default=7, help="timings of each work")
    parser.add_argument("--smoke", action="store_true", help="do a hundredth of the work, only to see that it runs")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not (args.other / "sb3_tdac").is_dir():
        parser.error(f"{args.other} has no folder sb3_tdac. Give the root of a checkout.")
    print(f"| {' | '.join(HEADINGS)} |\n" + "|---" * len(HEADINGS) + "|")
    for line in race(args.other.resolve(), Options(args.repeats, 0.01 if args.smoke else 1)):
        print(f"| {' | '.join(line)} |", flush=True)


if __name__ == "__main__":
    main()
