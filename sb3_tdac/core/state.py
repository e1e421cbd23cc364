"""What a learner needs besides its policy in order to go on: its tensors and its random streams."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

STREAMS = ("weights", "acting", "target", "rows", "predict", "stop")
# Held by whoever seeds torch's global generator, so that models built in two threads stay independent.
GLOBAL_GENERATOR_LOCK = threading.RLock()


class LearnerState(nn.Module):
    """
    :param exact: Tensors that stay in float64 on the CPU. The others take the policy's dtype and device.
    :param per_stream: The names of those that have a row for each environment.
    """

    def __init__(
        self, exact: dict[str, torch.Tensor] | None = None, per_stream: tuple[str, ...] = (), **tensors: torch.Tensor
    ) -> None:
        super().__init__()
        self.exact, self.per_stream = tuple(exact or ()), per_stream
        for name, tensor in {**(exact or {}), **tensors}.items():
            self.register_buffer(name, tensor)

    def follow(self, policy: nn.Module) -> None:
        """Take the policy's dtype and device."""
        kept = {name: self.get_buffer(name) for name in self.exact}
        self.to(next(policy.parameters()))
        for name, tensor in kept.items():
            setattr(self, name, tensor)

    def fit_streams(self, n_streams: int) -> None:
        """Rows belong to particular environments, so they start afresh if the number of those has changed."""
        for name in self.per_stream:
            if len(rows := self.get_buffer(name)) != n_streams:
                setattr(self, name, rows.new_zeros(n_streams, *rows.shape[1:]))

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """Exact tensors, and entries at the end of one, that an earlier release did not have start at 0."""
        state_dict = dict(state_dict)
        for name in self.exact:
            own, saved = self.get_buffer(name), state_dict.get(name)
            if saved is None or (own.ndim == 1 and len(saved) < len(own)):
                state_dict[name] = torch.zeros_like(own)
                if saved is not None:
                    state_dict[name][: len(saved)] = saved
        for name in self.per_stream:
            if len(state_dict.get(name, own := self.get_buffer(name))) != len(own):
                state_dict[name] = torch.zeros_like(own)
        return super().load_state_dict(state_dict, strict, assign)


def make_streams(seed: int) -> dict[str, np.random.Generator]:
    """One generator for each purpose, so that using one never shifts another."""
    return dict(zip(STREAMS, np.random.default_rng(seed).spawn(len(STREAMS)), strict=True))


@contextmanager
def torch_seed(seed: int) -> Iterator[None]:
    """Seed torch's global CPU generator inside the block, for code that takes no other, and put it back after."""
    with GLOBAL_GENERATOR_LOCK, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed))
        yield
