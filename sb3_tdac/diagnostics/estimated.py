"""Objectives, gradients and errors, estimated from fresh trajectories. They change neither a model nor its run."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from torch import Tensor

from sb3_tdac.core.flat import FlatWeights
from sb3_tdac.core.jacobian import row_gradients
from sb3_tdac.core.record import CONTINUED, TRUNCATED, Steps
from sb3_tdac.core.spaces import Batch, as_tensors, batch_size, concatenate, take
from sb3_tdac.diagnostics.actor_critic import Networks, check_jacobian_size
from sb3_tdac.diagnostics.exact_evaluation import along, thin_svd
from sb3_tdac.policies.from_torch import as_distribution
from sb3_tdac.sb3.boundary import Boundary
from sb3_tdac.tdc.block import Recipe, Rows
from sb3_tdac.tdc.evaluation import Snapshot

N_TRAJECTORIES = 4
MOST_NUMBERS = 500_000_000  # steps times the numbers in an observation

# Maps raw observations and their masks to the actions to record and the actions to execute.
Act = Callable[[Batch, np.ndarray | None], tuple[np.ndarray, np.ndarray]]


class Trajectory(NamedTuple):
    """
    Raw data of one environment.

    :param restarts: The observation after each step, reset or not.
    :param decides: Whether the step's action was chosen then, and not held from the step before.
    """

    steps: Steps
    recorded: np.ndarray
    restarts: Batch
    decides: np.ndarray


def check_size(n_steps: int, observation_space: spaces.Space) -> None:
    if n_steps * (size := spaces.flatdim(observation_space)) > MOST_NUMBERS:
        raise ValueError(
            f"An estimate from {n_steps:,} observations of {size:,} numbers is too large: the limit for their product "
            f"is {MOST_NUMBERS:,}. Lower n_steps."
        )


def run_trajectories(
    env: VecEnv, act: Act, n_steps: int, generator: np.random.Generator, hold: int = 1, use_masks: bool = True
) -> list[Trajectory]:
    """At least ``N_TRAJECTORIES`` independent trajectories, with about ``n_steps`` transitions in all."""
    env = env.venv if isinstance(env, VecNormalize) else env
    n_rounds, trajectories = -(-N_TRAJECTORIES // env.num_envs), []
    for _ in range(n_rounds):
        env.seed(int(generator.integers(2**30, 2**31)))
        whole = _run(Boundary(env, use_masks=use_masks), act, max(n_steps // (n_rounds * env.num_envs), 1), hold)
        for index in range(env.num_envs):
            rows = slice(index, None, env.num_envs)
            trajectories.append(Trajectory(whole.steps.take(rows), *(take(column, rows) for column in whole[1:])))
    return trajectories


def _run(boundary: Boundary, act: Act, length: int, hold: int) -> Trajectory:
    """The environments' rows take turns."""
    boundary.reset()
    ages, parts = np.zeros(boundary.n_envs, np.int64), []
    held: list[np.ndarray] = []
    for _ in range(length):
        masks = boundary.masks()
        if (decides := ages == 0).any():
            chosen = act(boundary.observations, masks)
            held = [np.where(decides, new.T, old.T).T for new, old in zip(chosen, held or chosen, strict=True)]
        parts.append((boundary.step(held[1]), held[0], boundary.observations, decides))
        ages = np.where(boundary.starts, 0, (ages + 1) % hold)
    steps, *columns = map(list, zip(*parts, strict=True))
    return Trajectory(Steps.join(steps), *map(concatenate, columns))


def mean_square_of_mean(vectors: np.ndarray) -> float:
    """
    An unbiased estimate of ``|E v|^2`` from independent rows: the mean inner product of two different rows. The
    square of their mean would be too large by their variance over their number. This one can be negative.
    """
    n, total = len(vectors), vectors.sum(axis=0)
    return float((total @ total - (vectors**2).sum()) / (n * (n - 1)))


def discounted_sums(gains: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """``sums[t] = gains[t] + discounts[t] * sums[t + 1]``, with nothing after the end."""
    sums, total = np.empty(len(gains)), 0.0
    for t in reversed(range(len(gains))):
        sums[t] = total = gains[t] + discounts[t] * total
    return sums


HORIZON = 50  # decisions over which a reward is credited to an action, on average


class EstimatedControl:
    """:param as_seen: Applies the training environment's ``VecNormalize`` to raw observations."""

    def __init__(
        self,
        agent: Networks,
        env: VecEnv,
        as_seen: Callable[[Batch], Batch],
        n_steps: int,
        generator: np.random.Generator,
    ) -> None:
        self.agent, self.as_seen, self.generator = agent, as_seen, generator
        self.trajectories = run_trajectories(
            env, self._act, n_steps, generator, agent.objective.hold, agent.takes_masks
        )
        self.sign = sum(part.steps.rewards.sum(dtype=float) for part in self.trajectories)
        paid, self.elapsed = np.transpose([np.sum(self._outcomes(part, 1.0)[:2], axis=1) for part in self.trajectories])
        self.gains, self.objective = paid / self.elapsed, float(paid.sum() / self.elapsed.sum())

    @torch.no_grad()
    def _act(self, observations: Batch, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """PPO's score belongs to its Gaussian before clipping, so that is the action to record."""
        policy, n_rows = self.agent.policy, batch_size(observations)
        space, distribution = policy.action_space, self.agent(as_tensors(self.as_seen(observations)), masks)
        uniform = self.generator.random((n_rows, int(np.prod(space.shape))))
        if self.agent.eta is not None:
            actions = distribution.quantile(torch.as_tensor(uniform)).numpy()
            return actions, actions.astype(space.dtype)
        if not isinstance(space, spaces.Box):
            parts = getattr(distribution, "distributions", None) or distribution.distribution
            actions = as_distribution(parts, space, n_rows).sample(uniform).reshape(-1, *space.shape)
            return actions.astype(float), actions
        normal = distribution.distribution
        actions = normal.loc.numpy() + normal.scale.numpy() * scipy.special.ndtri(uniform)
        actions = np.tanh(actions) if policy.squash_output else actions
        shaped = actions.reshape(-1, *space.shape)
        executed = policy.unscale_action(shaped) if policy.squash_output else shaped.clip(space.low, space.high)
        return actions, executed.astype(space.dtype if space.dtype.kind == "f" else np.float32)  # SB3 does not round.

    def _outcomes(self, part: Trajectory, gamma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.agent.objective.outcomes(part.steps.rewards, part.steps.terminations, gamma, self.sign)

    def _values(self, observations: Batch) -> np.ndarray:
        return self.agent.values(self.as_seen(observations))

    def _advantages(self, part: Trajectory, gain: float, gamma: float) -> np.ndarray:
        """For each decision, on the chain that restarts on termination. The critic is trusted only at decisions."""
        steps, (pay, durations, discounts) = part.steps, self._outcomes(part, gamma)
        following = np.where(steps.terminations, self._values(part.restarts), self._values(steps.next_observations))
        td_errors = pay - gain * durations + discounts * following - self._values(steps.observations)
        fading = 1 - np.roll(part.decides, -1) / HORIZON
        return discounted_sums(td_errors, discounts * fading * (steps.endings != TRUNCATED))[part.decides]

    @cached_property
    def grad_norm_sq(self) -> float:
        """
        A trajectory's own mean reward depends on its actions, and as a baseline it would shrink the gradient. So each
        takes its neighbour's, and the products are between different pairs, which are independent.
        """
        gradients, n_paired = [], len(self.gains) // 2 * 2
        for index, part in enumerate(self.trajectories[:n_paired]):
            weights = self._advantages(part, self.gains[index ^ 1], 1.0) / self.elapsed[index]
            chosen = part.steps.take(part.decides)
            distribution = self.agent(as_tensors(self.as_seen(chosen.observations)), chosen.masks)
            log_probs = distribution.log_prob(torch.as_tensor(part.recorded[part.decides]))
            gradients.append(self.agent.gradient(log_probs @ torch.as_tensor(weights)))
        return mean_square_of_mean(torch.stack(gradients).reshape(n_paired // 2, 2, -1).mean(1).numpy())

    @cached_property
    def tracking_error_sq(self) -> float:
        """The squared gap between the critic and the returns that followed, which includes those returns' noise."""
        gamma, gaps = self.agent.gamma, []
        if self.agent.eta is not None:
            gaps = [self._advantages(part, self.objective, gamma) for part in self.trajectories]
            return float(np.concatenate(gaps).var())
        for steps, *_ in self.trajectories:
            discounts = gamma * ~steps.terminations
            following, values = self._values(steps.next_observations), self._values(steps.observations)
            td_errors = steps.rewards + discounts * following - values
            gaps.append(discounted_sums(td_errors, discounts * (steps.endings == CONTINUED)))
        return float(np.mean(np.concatenate(gaps) ** 2))

    @property
    def average_reward_error_sq(self) -> float:
        assert self.agent.eta is not None
        return mean_square_of_mean(self.agent.eta - self.gains[:, None])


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
        self.policy = policy = copy.deepcopy(snapshot.policy).to("cpu", torch.float64)
        self.theta, self.scale = FlatWeights(policy.network), float(policy.normalizer.scale)
        actor = snapshot.estimand.behavior or snapshot.estimand.target

        def act(observations: Batch, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
            actions = actor.act(observations, generator, masks)
            return actions, actions

        runs = [part.steps for part in run_trajectories(env, act, n_steps, generator)]
        recipe = Recipe(policy, snapshot.estimand, generator)
        blocks = [recipe.block(Rows(run, as_seen(run.observations), as_seen(run.next_observations))) for run in runs]
        self.first_trajectory = blocks[0], runs[0]
        self.blocks = [list(map(torch.tensor, block)) for block in blocks]
        self.values = [self.scale * policy.row_values(policy.network, *rows[:3]) for rows in self.blocks]
        self.td_errors = []
        for rows, values in zip(self.blocks, self.values, strict=True):
            rewards, discounts, ratios = rows[6:]
            following = self.scale * policy.row_values(policy.network, *rows[3:6])
            self.td_errors.append(ratios * (rewards + discounts * following - values))
        inputs = [torch.cat(column) for column in zip(*(rows[:3] for rows in self.blocks), strict=True)]
        sample = generator.permutation(len(inputs[0]))[:MOST_STATES]
        names = [name for name, _ in policy.network.named_parameters()]
        phi = row_gradients(policy.network, names, policy.row_values, *(part[sample] for part in inputs))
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
        guesses = torch.cat([self.scale * self.policy.row_values(network, *rows[:3]) for rows in self.blocks])
        return float(((guesses - torch.cat(self.td_errors)) ** 2).mean())
