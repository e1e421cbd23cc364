"""The actor's forward pass as a kernel, for ``predict``."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from torch import nn

from sb3_tdac.core.normalization import normalize
from sb3_tdac.core.weights import Watch
from sb3_tdac.kernels.actions import choose
from sb3_tdac.kernels.layout import OUTPUT, CompiledNetwork, Unsupported
from sb3_tdac.kernels.network import forward
from tdac_envs.compiler.jit import CompileError, Kernel
from tdac_envs.compiler.pointers import pin

LARGEST_JOB = 50_000_000  # rows times weights; beyond it torch's matrix products are faster


class Actor(NamedTuple):
    layers: ndarray
    weights: ndarray
    work: ndarray
    head: ndarray
    observation_stats: ndarray
    counts: ndarray


class Predictor:
    """
    It is valid until ``watch`` sees a change. Threads may share it: the workspace is used only inside the kernel.

    :param parts: Those of a policy.
    :ivar most_rows: The largest batch to give it; 0 if the kernels cannot run this actor.
    """

    def __init__(self, parts: Any) -> None:
        self.parts, self.most_rows = parts, 0
        with contextlib.suppress(Unsupported, CompileError):
            network = CompiledNetwork(parts.actor, 1, (parts.encoder.size, parts.head.n_outputs))
            stats, _, counts = parts.normalizer.arrays()
            head = parts.head.components(parts.action_space)
            self.actor = pin(Actor(network.layers, network.weights, network.work[0], head, stats, counts))
            self._kernel = _predict.entry_point(self.actor, *[np.zeros((1, 1))] * 4)
            self.most_rows = LARGEST_JOB // len(network.weights)
        self.watch = Watch(parts.actor, parts.normalizer)

    def serves(self, actor: nn.Module, normalizer: nn.Module) -> bool:
        return actor is self.parts.actor and normalizer is self.parts.normalizer and not self.watch.has_changed()

    def __call__(self, encoded: ndarray, masks: ndarray | None, uniform: ndarray | None) -> ndarray | None:
        """Rows of actions, which without draws are the most likely ones; ``None`` if the actor has overflowed."""
        nothing, actions = np.empty((len(encoded), 0)), np.empty((len(encoded), self.parts.head.n_components))
        flags = nothing if masks is None else masks.astype(np.float64, "C")
        return (
            actions
            if self._kernel(self.actor, encoded, flags, nothing if uniform is None else uniform, actions)
            else None
        )


@Kernel
def _predict(actor: Actor, encoded: ndarray, masks: ndarray, uniform: ndarray, actions: ndarray) -> bool:
    for row in range(len(encoded)):
        normalize(actor.observation_stats, actor.counts, encoded[row], actor.work[0, OUTPUT])
        forward(actor.layers, actor.weights, actor.work)
        if not choose(actor.head, actor.work[-1, OUTPUT], masks[row], uniform[row], actions[row]):
            return False
    return True
