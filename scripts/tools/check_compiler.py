"""
Holds many random `step` functions to what Python gives, and prints each one that differs.

    NUMBA_OPT=0 python -m scripts.tools.check_compiler --functions 2000   # from the whole grammar
    NUMBA_OPT=0 python -m scripts.tools.check_compiler --calls            # each library call and array statement, once
"""

import argparse
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
import grammar

USES = {"F": "x = @", "I": "x = @", "B": "done = @", "A": "state[:] = @", "W": "state[:] = @", "M": "state[:] = @"}
PLAINEST = {"F": ["state[0]", "state[1]", "state[2]"], "I": ["int(state[2])", "(n - 1)"], "B": ["(state[3] > 0)"]}
PLAINEST |= {"A": ["state", "TABLE"], "W": ["state.astype(np.int64)", "COUNTS"], "M": ["(state > 1)", "(state < 3)"]}
PLAINEST |= {"L": ["costs"], "J": ["n"], "P": ["action[0]"]}


def plainly(text: str) -> str:
    """With arguments that vary as much as the situations do."""
    seen: Counter[str] = Counter()

    def argument(match: re.Match) -> str:
        seen[letter := match[0]] += 1
        return PLAINEST[letter][(seen[letter] - 1) % len(PLAINEST[letter])]

    return re.sub(r"\b[FIBJPAWML]\b", argument, text)


def each_call() -> Iterator[str]:
    lines = [USES[letter].replace("@", form) for letter, forms in grammar.CALLS.items() for form in forms]
    return (grammar.framed(plainly(line)) for line in lines + grammar.ARRAY_STATEMENTS)


def own_lines(source: str) -> str:
    return "\n".join(source.splitlines()[13:-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--functions", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed, or the first call")
    parser.add_argument("--calls", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="also print what runs as Python, and why")
    options, totals = parser.parse_args(), Counter()
    seeds = range(options.first, options.first + options.functions)
    written = (grammar.random_source(seed, random.Random(-seed).choice([0, 0, 0.15])) for seed in seeds)
    sources = list(each_call())[options.first : seeds.stop] if options.calls else written
    for seed, source in zip(seeds, sources, strict=False):
        fault, refusal, replayed = grammar.judge(grammar.define(source))
        outcome = "differ" if fault else "refused" if refusal else "partly replayed" if replayed else "compiled"
        totals[outcome] += 1
        if fault or (options.verbose and (refusal or replayed > 0.3)):
            detail = fault or (refusal or f"{replayed:.0%}").rpartition("cannot compile")[2]
            print(f"{seed} {outcome}: {detail}\n{own_lines(source)}", flush=True)
    print(dict(totals))
    return bool(totals["differ"])


if __name__ == "__main__":
    sys.exit(main())
