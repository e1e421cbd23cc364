"""This checkout beside an older one. Each has a process of its own, which starts with nothing compiled."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from scripts.speed import worker
from scripts.speed.timing import Line, Options, Times, faster

ROOT = Path(__file__).resolve().parents[2]
FIRST_USES = "STAC's first compilation", "TDC's, after it"  # by the first two works


@contextmanager
def _timer(checkout: Path) -> Iterator[Callable[[int, int], float]]:
    """A function from a work's index and an amount to the seconds for each unit."""
    with tempfile.TemporaryDirectory() as cache:
        paths = os.pathsep.join(map(str, (checkout, checkout / "envs")))
        env = os.environ | {"PYTHONPATH": paths, "NUMBA_CACHE_DIR": cache}
        command = [sys.executable, "-B", "-P", worker.__file__, str(checkout)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as process:

            def seconds(index: int, n: int) -> float:
                print(index, n, file=process.stdin, flush=True)
                if not (answer := process.stdout.readline()):
                    raise RuntimeError(f"The process of {checkout} stopped, with the error above.")
                return float(answer) / n

            yield seconds


def _line(work: str, ours: Times, older: Times | None = None) -> Line:
    return (work, f"{ours}", f"the older: {older}", faster(ours, older)) if older else (work, f"{ours}", "", "")


def releases(options: Options) -> Iterator[Line]:
    with ExitStack() as stack:
        timers = [stack.enter_context(_timer(checkout)) for checkout in (ROOT, options.older) if checkout]
        first_uses = [[Times([seconds(index, 1)]) for seconds in timers] for index in range(len(worker.WORKS))]
        for work, times in zip(FIRST_USES, first_uses, strict=False):
            yield _line(work, *times)
        for index, (work, (_, n)) in enumerate(worker.WORKS.items()) if options.older else ():
            rounds = [[seconds(index, options.amount(n)) for seconds in timers] for _ in range(options.repeats)]
            yield _line(work, *map(Times, zip(*rounds, strict=True)))
