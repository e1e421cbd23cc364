"""Judges any change to a learner or the search. docs/benchmarks.md is the manual."""

import argparse
import os
import sys
from pathlib import Path

# Before NumPy and torch start their threads
os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"))

from scripts.scoreboard import anchors, results, runner, tables
from scripts.scoreboard.learners import LEARNERS, objection
from scripts.scoreboard.results import PUBLISHED, Result, Row

ROOT = Path(__file__).resolve().parents[2]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive whole number")
    return int(text)


def budget(text: str) -> int | str:
    return text if text in LEARNERS else positive(text)


def setting(text: str) -> str:
    try:
        Row("", "", 0, settings=(text,)).arguments  # noqa: B018
    except (SyntaxError, ValueError):
        raise argparse.ArgumentTypeError(f"{text} is not name=value, with a Python literal such as 3e-4") from None
    return text


def rows_to_run(args: argparse.Namespace) -> list[Row]:
    rows = []
    for task in tables.select(args.tasks):
        for learner in args.learners:
            reason = "the task has no target" if args.to_target and task.target is None else objection(task, learner)
            if reason:
                print(f"Skipped {learner} on {task.name}: {reason}.", file=sys.stderr)
                continue
            amount = args.budget if isinstance(args.budget, int) else task.budget(args.budget or learner)
            rows += [Row(task.name, learner, amount, n, tuple(sorted(args.set)), args.to_target) for n in args.envs]
    return rows


def run(args: argparse.Namespace) -> None:
    if args.checkout and args.checkout.resolve() != runner.CHECKOUT:
        folders = os.pathsep.join(map(str, (args.checkout.resolve(), args.checkout.resolve() / "envs", ROOT)))
        if not (args.checkout / "sb3_tdac").is_dir():
            sys.exit(f"{args.checkout} has no folder sb3_tdac. Give --checkout the root of a checkout.")
        command = [sys.executable, "-P", "-m", "scripts.scoreboard", *sys.argv[1:]]
        os.execve(sys.executable, command, os.environ | {"PYTHONPATH": folders})
    rows = dict.fromkeys(rows_to_run(args), args.seeds)
    report(runner.run_rows(rows, args.label, args.first_seed, args.workers, args.out))


def repeat(args: argparse.Namespace) -> None:
    slowest_first = sorted(of_label(args.old, args), key=lambda result: -result.each("seconds").mean())
    rows = {result.row: len(result.runs) for result in slowest_first}
    report(runner.run_rows(rows, args.label, 0, args.workers, args.out))


def report(chosen: list[Result]) -> None:
    print(tables.rows_table(chosen), tables.groups_table(chosen), tables.origins_table(chosen), sep="\n")


def of_label(label: str, args: argparse.Namespace) -> list[Result]:
    everything = results.read(PUBLISHED, args.out).values()
    names = {task.name for task in tables.select(args.tasks)}
    chosen = [one for one in everything if one.label == label and one.row.task in names]
    if chosen := [one for one in chosen if one.row.learner in args.learners]:
        return chosen
    labels = ", ".join(dict.fromkeys(one.label for one in everything))
    sys.exit(f"No such rows have the label {label}. The labels are: {labels}.")


def show(args: argparse.Namespace) -> None:
    report([result for label in args.labels for result in of_label(label, args)])


def compare(args: argparse.Namespace) -> None:
    news = {result.row: result for result in of_label(args.new, args)}
    pairs = [(old, news[old.row]) for old in results.in_order(of_label(args.old, args)) if old.row in news]
    if not pairs:
        sys.exit(f"{args.old} and {args.new} share no row. Run the same tasks, learners and budgets under both.")
    text, n_worse = tables.comparison(pairs)
    print(text)
    sys.exit(n_worse > 0)


def publish(args: argparse.Namespace) -> None:
    kept = results.read(PUBLISHED)
    for result in (result for label in args.labels for result in of_label(label, args)):
        kept[result.label, result.row] = result
    results.write(PUBLISHED, list(kept.values()))
    for path in tables.DOCS.glob("*.md"):
        page = path.read_text(encoding="utf-8")
        if (fresh := tables.filled(page, list(results.read(PUBLISHED).values()))) != page:
            path.write_text(fresh, encoding="utf-8")


def list_tasks(args: argparse.Namespace) -> None:
    print(tables.tasks_table(tables.select(args.tasks)))


def measure_anchors(args: argparse.Namespace) -> None:
    anchors.measure(tables.select(args.tasks))


def parser() -> argparse.ArgumentParser:
    main = argparse.ArgumentParser(prog="python -m scripts.scoreboard", description=__doc__)
    commands = main.add_subparsers(required=True)

    def command(name: str, function: object, purpose: str) -> argparse.ArgumentParser:
        one = commands.add_parser(name, help=purpose, description=purpose)
        one.set_defaults(function=function, tasks=["all"], learners=LEARNERS)
        one.add_argument("--tasks", nargs="+", default=["all"], help=tables.select.__doc__)
        one.add_argument("--learners", nargs="+", choices=LEARNERS, default=LEARNERS)
        one.add_argument("--out", type=Path, default=Path("results/scoreboard.jsonl"), help="the file of new runs")
        return one

    one = command("run", run, "Train and score what is not yet stored. By default it is STAC on the quick tier.")
    one.set_defaults(tasks=["quick"], learners=["stac"])
    one.add_argument("--label", help="a name for these results; by default the commit")
    one.add_argument("--seeds", type=positive, help="by default 30 for a task of the quick tier, and otherwise 3")
    one.add_argument("--first-seed", type=int, default=0, help="tune on seeds from 100, and publish those from 0")
    one.add_argument("--budget", type=budget, help="steps, or seconds of search, or the learner whose budget to use")
    one.add_argument("--envs", nargs="+", type=positive, default=[1], help="numbers of environments")
    one.add_argument("--set", nargs="+", type=setting, default=[], metavar="NAME=VALUE", help="the learner's arguments")
    one.add_argument("--to-target", action="store_true", help="stop at the task's target, and count the steps")
    one.add_argument("--checkout", type=Path, help="judge the packages of this checkout, such as an older release")
    one.add_argument("--workers", type=positive, default=os.cpu_count())
    one = command("repeat", repeat, "Run every row of a label again, with as many seeds, on the present code.")
    one.add_argument("old")
    one.add_argument("--label", help="a name for these results; by default the commit")
    one.add_argument("--workers", type=positive, default=os.cpu_count())
    command("show", show, "Print the tables of some labels.").add_argument("labels", nargs="+")
    one = command("compare", compare, "Say which rows differ beyond noise. It fails if any got worse.")
    one.add_argument("old")
    one.add_argument("new")
    one = command("publish", publish, "Put these labels' rows in the committed file, and write the docs' tables.")
    one.add_argument("labels", nargs="*")
    command("tasks", list_tasks, "List the tasks.")
    command("anchors", measure_anchors, "Measure the tasks' floors and references again.")
    return main


if __name__ == "__main__":
    arguments = parser().parse_args()
    arguments.function(arguments)
