"""A model's own random streams."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

STREAMS = ("weights", "acting", "target", "rows", "predict", "stop")

# Held by whoever seeds torch's global generator, so that models built in two threads stay independent.
GLOBAL_GENERATOR_LOCK = threading.RLock()


def make_streams(seed: int) -> dict[str, np.random.Generator]:
    """One generator for each purpose, so that using one never shifts another."""
    return dict(zip(STREAMS, np.random.default_rng(seed).spawn(len(STREAMS)), strict=True))


@contextmanager
def torch_seed(seed: int) -> Iterator[None]:
    """Seed torch's global CPU generator inside the block, for code that takes no other, and put it back after."""
    with GLOBAL_GENERATOR_LOCK, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed))
        yield
