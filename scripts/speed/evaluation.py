"""What an update of the TDC family costs, and what a large log adds."""

import tracemalloc
from collections.abc import Iterator
from functools import partial

import numpy as np

from sb3_tdac import TDRC, Transitions
from scripts.speed.timing import Line, Options, faster, in_turn
from scripts.speed.worker import tdc_on_garnet, tdrc_on_pendulum


def tdc_update(options: Options) -> Iterator[Line]:
    cases = ("A TDC update, 23 weights", tdc_on_garnet, 200_000), ("A TDRC update, 64×64", tdrc_on_pendulum, 20_000)
    for name, build, n in cases:
        ours, torch = in_turn(options, compiled=(build("compiled"), n), torch=(build("torch"), 150)).values()
        yield name, f"{ours}", f"the torch backend: {torch}", faster(ours, torch)


def _random_log(n_rows: int) -> Transitions:
    draw = partial(np.random.default_rng(0).random, dtype=np.float32)
    return Transitions(
        observations=draw((n_rows, 4)),
        actions=(2 * draw(n_rows)).astype(np.int64),
        rewards=draw(n_rows),
        next_observations=draw((n_rows, 4)),
        terminations=draw(n_rows) < 0.01,
        truncations=np.zeros(n_rows, bool),
    )


def large_log(options: Options) -> Iterator[Line]:
    build = partial(TDRC, "MlpPolicy", None, action_values=True, seed=0)
    small = _random_log(options.amount(10**6))
    build().learn_from(small, 1)
    tracemalloc.start()
    large = _random_log(options.amount(10**7))
    arrays = tracemalloc.get_traced_memory()[0]
    build().learn_from(large, 10_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    many, few = in_turn(
        options,
        many=(partial(build().learn_from, large), 50_000),
        few=(partial(build().learn_from, small), 50_000),
    ).values()
    yield f"A TDRC update from {len(large):,} rows", f"{many}", f"from {len(small):,}: {few}", faster(many, few)
    yield "The most memory allocated for that", f"{peak / 1e6:.0f} MB", f"the log itself: {arrays / 1e6:.0f} MB", ""
