"""TDC's objective, gradient and tracking error, estimated from fresh trajectories of the behaviour policy."""

import copy
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_tdac.core.flat import FlatWeights
from sb3_tdac.core.jacobian import row_gradients
from sb3_tdac.core.spaces import Batch
from sb3_tdac.diagnostics import rollouts
from sb3_tdac.diagnostics.finite import check_jacobian_size
from sb3_tdac.diagnostics.projected_error import along, thin_svd
from sb3_tdac.diagnostics.rollouts import mean_square_of_mean
from sb3_tdac.tdc.block import Recipe
from sb3_tdac.tdc.engine import Rows
from sb3_tdac.tdc.snapshot import Snapshot

MOST_STATES = 1000  # that stand for the stationary distribution in A


class EstimatedEvaluation:
    """
    ``A`` comes from a sample of all the states. Every product of two noisy terms takes them from different
    trajectories, so, given that ``A``, no estimate is inflated by its own noise, and any can be negative.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        ridge: float,
        env: VecEnv,
        as_seen: Callable[[Batch], Batch],
        n_steps: int,
        generator: np.random.Generator,
    ) -> None:
        check_jacobian_size(MOST_STATES, snapshot.policy)
        self.parts = parts = copy.deepcopy(snapshot.policy).to("cpu", torch.float64).parts()
        self.theta, self.scale = FlatWeights(parts.network), float(parts.normalizer.scale)
        actor = snapshot.estimand.behavior or snapshot.estimand.target

        def act(observations: Batch, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
            actions = actor.act(observations, generator, masks)
            return actions, actions

        runs = [part.steps for part in rollouts.run(env, act, n_steps, generator)]
        recipe = Recipe(parts, snapshot.estimand, generator)
        blocks = [recipe.block(Rows(run, as_seen(run.observations), as_seen(run.next_observations))) for run in runs]
        self.first_trajectory = blocks[0], runs[0]
        self.blocks = [list(map(torch.tensor, block)) for block in blocks]
        self.values = [self.scale * parts.values(parts.network, *rows[:3]) for rows in self.blocks]
        self.td_errors = []
        for rows, values in zip(self.blocks, self.values, strict=True):
            rewards, discounts, ratios = rows[6:]
            following = self.scale * parts.values(parts.network, *rows[3:6])
            self.td_errors.append(ratios * (rewards + discounts * following - values))
        inputs = [torch.cat(column) for column in zip(*(rows[:3] for rows in self.blocks), strict=True)]
        sample = generator.permutation(len(inputs[0]))[:MOST_STATES]
        names = [name for name, _ in parts.network.named_parameters()]
        phi = row_gradients(parts.network, names, parts.values, *(part[sample] for part in inputs))
        _, singular, axes = thin_svd(phi * self.theta.trainable / len(sample) ** 0.5, ridge)
        pairs = zip(self.values, self.td_errors, strict=True)
        self.b = torch.stack([self.theta.gradient(v @ e.detach() / (self.scale * len(v))) for v, e in pairs])
        self.omegas = (self.b @ axes.T / (singular**2 + ridge)) @ axes

    @property
    def objective(self) -> float:
        products = self.b @ self.omegas.T
        return float((products.sum() - products.trace()) / (len(products) * (len(products) - 1)))

    @cached_property
    def grad_norm_sq(self) -> float:
        """The gradient is a product of two noisy terms, so each estimate of it takes two trajectories."""
        pairs = [(i, i + 1) for i in range(0, len(self.blocks) - 1, 2)]
        return mean_square_of_mean(np.stack([(self._gradient(i, j) + self._gradient(j, i)) / 2 for i, j in pairs]))

    def _gradient(self, i: int, j: int) -> np.ndarray:
        own, other = (along(self.theta, self.values[i] / self.scale, self.omegas[k]) for k in (i, j))
        return self.theta.gradient((2 * self.td_errors[i] * other - own * other).mean()).numpy()

    def tracking_error_sq(self, omega: Tensor) -> float:
        return mean_square_of_mean((self.scale * omega.to("cpu", torch.float64) - self.omegas).numpy())

    @torch.no_grad()
    def aux_error_sq(self, aux_network: torch.nn.Module) -> float:
        """The squared gap between TDRC's ``H`` and the sampled ``rho delta``, which includes the latter's noise."""
        network = copy.deepcopy(aux_network).to("cpu", torch.float64)
        guesses = torch.cat([self.scale * self.parts.values(network, *rows[:3]) for rows in self.blocks])
        return float(((guesses - torch.cat(self.td_errors)) ** 2).mean())
