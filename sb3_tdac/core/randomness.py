"""A model's own random streams."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

STREAMS = ("weights", "acting", "target", "rows", "predict", "stop")
DRAWS_AHEAD = 256

# Held by whoever seeds torch's global generator, so that models built in two threads stay independent.
GLOBAL_GENERATOR_LOCK = threading.RLock()


def make_streams(seed: int) -> dict[str, np.random.Generator]:
    """One generator for each purpose, so that using one never shifts another."""
    return dict(zip(STREAMS, np.random.default_rng(seed).spawn(len(STREAMS)), strict=True))


class Draws:
    """The numbers of ``generator.random(shape)``, drawn ahead, since a call costs far more than a number."""

    def __init__(self, generator: np.random.Generator, shape: tuple[int, ...]) -> None:
        self.generator, self.shape = generator, shape
        self._waiting: list[np.ndarray] = []

    def take(self) -> np.ndarray:
        if not self._waiting:
            n_rows = math.ceil(DRAWS_AHEAD / math.prod(self.shape))
            self._waiting = list(self.generator.random((n_rows, *self.shape))[::-1])
        return self._waiting.pop()

    def put_back(self) -> None:
        """Rewind the generator to the first number not yet taken. Call this before its state is read."""
        self.generator.bit_generator.advance(-len(self._waiting) * math.prod(self.shape))  # type: ignore[attr-defined]
        self._waiting = []


@contextmanager
def torch_seed(seed: int) -> Iterator[None]:
    """Seed torch's global CPU generator inside the block, for code that takes no other, and put it back after."""
    with GLOBAL_GENERATOR_LOCK, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed))
        yield
