"""The ``sb3-tdac`` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from sb3_tdac.comparison.compare import compare
from sb3_tdac.comparison.task import METRICS


def _count(text: str) -> int:
    """Also reads ``1e5`` and ``100_000``."""
    try:
        if float(text).is_integer():
            return int(float(text))
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number; write it like 100000 or 1e5")


def _limit(text: str) -> tuple[str, float]:
    name, _, most = text.rpartition("=")
    with suppress(ValueError):
        if name.strip():
            return name.strip(), float(most)
    raise argparse.ArgumentTypeError(f"{text!r} is not a limit; write it like short=0.25")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sb3-tdac")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "compare",
        help="train several algorithms on one task, and compare them",
        description="Train each algorithm with each seed, and print a table. Run it again to resume.",
        argument_default=argparse.SUPPRESS,
    )
    add = command.add_argument
    add("env", help="a Gymnasium id, or module:Env-v0 to import your module first")
    add("--out", required=True, metavar="DIR", help="folder for the results")
    add("--algos", nargs="+", metavar="NAME", help="algorithms, variants from --settings, or module:heuristic")
    add("--seeds", type=_count, help="runs of each algorithm (default 5)")
    add("--steps", type=_count, help="transitions in each run (default 100000)")
    add("--settings", metavar="FILE", help="TOML file with a table of settings for each algorithm or variant")
    add("--target", type=float, metavar="SCORE", help="report the steps and seconds to reach this score")
    add("--metric", choices=METRICS, help="auto: reward per step if the task never ends or knows its optimum")
    add("--per", metavar="UNIT", help="count reward per step, episode, or a duration in info; STAC learns by it too")
    add(
        "--limits",
        nargs="+",
        action="extend",
        type=_limit,
        metavar="NAME=MOST",
        help="the most that numbers in info may average",
    )
    add("--evaluations", type=_count, help="evaluations during each run (default 10)")
    add("--eval-episodes", type=_count, help="episodes in an evaluation of the return (default 20)")
    add("--eval-steps", type=_count, help="steps in an evaluation of the reward per step (default 20000)")
    add("--workers", type=_count, help="local processes (default: one for each core)")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask scheduler instead")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Exit with 0 if every run finished, 1 if some did not, and 2 on bad input."""
    parser = _parser()
    arguments = vars(parser.parse_args(argv))
    del arguments["command"]
    if pairs := arguments.get("limits"):
        if len(dict(pairs)) < len(pairs):
            parser.error("--limits names one number twice; give each name once")
        arguments["limits"] = dict(pairs)
    sys.path.append(os.getcwd())  # for the user's own environments and heuristics
    try:
        result = compare(**arguments)
    except (ValueError, OSError, ImportError) as error:
        print(f"sb3-tdac: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("sb3-tdac: interrupted. Finished runs are kept; run the same command to resume.", file=sys.stderr)
        return 130
    print(f"Results are in {arguments['out']}; its tensorboard folder opens with `tensorboard --logdir`.")
    return int(any(run.status != "ok" for run in result.runs))


if __name__ == "__main__":
    sys.exit(main())
