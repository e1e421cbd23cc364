"""
Objectives, gradients and errors, estimated from fresh trajectories. They change neither a model nor its run.

The square of a noisy mean is too large by its variance. So the steps are cut into batches, and a square is estimated
by the products of different batches' means.
"""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from torch import Tensor

from sb3_tdac.core.encoder import Encoder
from sb3_tdac.core.record import CONTINUED, TRUNCATED, Steps
from sb3_tdac.core.spaces import Batch, as_tensors, batch_size, concatenate, take
from sb3_tdac.core.weights import FlatWeights
from sb3_tdac.diagnostics.actor_critic import Networks, check_jacobian_size
from sb3_tdac.diagnostics.exact_evaluation import along, gradients_of, principal_axes, with_moving_level
from sb3_tdac.policies.from_torch import as_distribution
from sb3_tdac.sb3.boundary import Boundary
from sb3_tdac.tdc.block import Recipe, Rows, restarted, where_rows
from sb3_tdac.tdc.centering import LEVEL
from sb3_tdac.tdc.values import Snapshot

N_BATCHES = 16
HORIZON = 50  # decisions over which a reward is credited to an action, on average
MOST_STATES = 256  # different ones, that stand for the stationary distribution in A
MOST_CELLS = 64  # in which an error is averaged before it is squared
MOST_NUMBERS = 500_000_000  # steps times the numbers in an observation

# Maps raw observations and their masks to the actions to record and the actions to execute.
Act = Callable[[Batch, np.ndarray | None], tuple[np.ndarray, np.ndarray]]


class Square(NamedTuple):
    """An estimate of a squared norm, which is never negative."""

    value: float
    standard_error: float

    @classmethod
    def of_mean(cls, vectors: np.ndarray) -> "Square":
        """``|E v|^2`` from independent rows: the mean product of two different rows, with the jackknife's error."""
        n = len(vectors)
        products = vectors @ vectors.sum(axis=0) - (vectors**2).sum(axis=1)  # of each row with all the others
        without_each = (products.sum() - 2 * products) / ((n - 1) * (n - 2))
        return cls(max(float(products.sum()) / (n * (n - 1)), 0.0), float(np.sqrt((n - 1) * without_each.var())))


class Sampling(NamedTuple):
    """:param as_seen: Applies the training environment's ``VecNormalize`` to raw observations."""

    env: VecEnv
    as_seen: Callable[[Batch], Batch]
    n_steps: int
    generator: np.random.Generator


class Trajectories(NamedTuple):
    """
    Raw data, one environment's after another's. Each one's last step counts as truncated, unless it terminated.

    :param restarts: The observation after each step, reset or not.
    :param decides: Whether the step's action was chosen then, and not held from the step before.
    :param ends: Whether the step really ended an episode.
    """

    steps: Steps
    recorded: np.ndarray
    restarts: Batch
    decides: np.ndarray
    ends: np.ndarray


def check_size(n_steps: int, observation_space: spaces.Space) -> None:
    if n_steps * (size := spaces.flatdim(observation_space)) > MOST_NUMBERS:
        raise ValueError(
            f"An estimate from {n_steps:,} observations of {size:,} numbers is too large: the limit for their product "
            f"is {MOST_NUMBERS:,}. Lower n_steps."
        )


def run_trajectories(sampling: Sampling, act: Act, hold: int = 1, use_masks: bool = True) -> Trajectories:
    env = sampling.env.venv if isinstance(sampling.env, VecNormalize) else sampling.env
    env.seed(int(sampling.generator.integers(2**30, 2**31)))
    boundary = Boundary(env, use_masks=use_masks)
    boundary.reset()
    ages = np.zeros(env.num_envs, np.int64)
    rows = []
    held: Any = None
    for _ in range(-(-max(sampling.n_steps, N_BATCHES * hold) // env.num_envs)):
        masks = boundary.masks()
        decides = ages == 0
        if all(decides.tolist()):
            held = act(boundary.observations, masks)
        elif decides.any():
            held = [where_rows(decides, *pair) for pair in zip(act(boundary.observations, masks), held, strict=True)]
        rows.append((boundary.step(held[1]), held[0], boundary.observations, decides, boundary.starts))
        if hold > 1:
            ages = np.where(boundary.starts, 0, (ages + 1) % hold)
    parts, *columns = map(list, zip(*rows, strict=True))
    parts[-1] = parts[-1]._replace(endings=np.maximum(parts[-1].endings, TRUNCATED))
    steps = Steps.join(parts)
    order = np.argsort(steps.streams, kind="stable")
    return Trajectories(steps.take(order), *(take(concatenate(column), order) for column in columns))


def discounted_sums(gains: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """``sums[t] = gains[t] + discounts[t] * sums[t + 1]``, with nothing after the end."""
    sums = [0.0]
    for gain, discount in zip(gains[::-1].tolist(), discounts[::-1].tolist(), strict=True):
        sums.append(gain + discount * sums[-1])
    return np.array(sums[:0:-1])


def batch_weights(n_rows: int) -> np.ndarray:
    """Each row of the result takes the mean of one stretch of the steps."""
    members = np.arange(N_BATCHES)[:, None] == np.arange(n_rows) * N_BATCHES // n_rows
    return members * (N_BATCHES / n_rows)


def square_of_expected(errors: np.ndarray, states: np.ndarray, generator: np.random.Generator) -> Square:
    """
    The mean square of ``E[error | state]``, without the errors' noise. States are pooled round ``MOST_CELLS`` of them,
    so where there are more it leaves out the finest detail.
    """
    points = states / np.maximum(states.std(axis=0), 1e-12)
    centres = generator.permutation(np.unique(points, axis=0))[:MOST_CELLS]
    cells = scipy.spatial.distance.cdist(points, centres).argmin(axis=1)
    members = np.eye(len(centres))[cells]
    return Square.of_mean(batch_weights(len(errors)) @ (members * errors[:, None]) / np.sqrt(members.mean(axis=0)))


class EstimatedControl:
    """
    An actor-critic's quantities.

    :param actor: The model's own policy, if it is one of this package's: its ``predict`` is compiled.
    """

    def __init__(self, agent: Networks, actor: Any, sampling: Sampling) -> None:
        self.agent = agent
        self.sampling = sampling
        if agent.is_own:
            self._actor = copy.copy(actor)
            self._actor.generator = sampling.generator
        act = self._act if agent.is_own else self._act_as_sb3
        self.run = run_trajectories(sampling, act, agent.objective.hold, agent.takes_masks)
        self.pay, self.durations, _ = self._outcomes(1.0)
        self.elapsed = max(self.durations.sum(), 1)
        self.objective = float(self.pay.sum() / self.elapsed)

    def _act(self, observations: Batch, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        actions = self._actor.predict(self.sampling.as_seen(observations), action_masks=masks)[0]
        return actions, actions

    @torch.no_grad()
    def _act_as_sb3(self, observations: Batch, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """PPO's score belongs to its Gaussian before clipping, so that is the action to record."""
        policy, n_rows = self.agent.policy, batch_size(observations)
        space = policy.action_space
        distribution = self.agent(as_tensors(self.sampling.as_seen(observations)), masks)
        uniform = self.sampling.generator.random((n_rows, int(np.prod(space.shape))))
        if not isinstance(space, spaces.Box):
            parts = getattr(distribution, "distributions", None) or distribution.distribution
            actions = as_distribution(parts, space, n_rows).sample(uniform).reshape(-1, *space.shape)
            return actions.astype(float), actions
        normal = distribution.distribution
        actions = normal.loc.numpy() + normal.scale.numpy() * scipy.special.ndtri(uniform)
        if policy.squash_output:
            actions = np.tanh(actions)
            executed = policy.unscale_action(actions.reshape(-1, *space.shape))
        else:
            executed = actions.reshape(-1, *space.shape).clip(space.low, space.high)
        return actions, executed.astype(space.dtype if space.dtype.kind == "f" else np.float32)  # SB3 does not round.

    def _outcomes(self, gamma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        objective, steps = self.agent.objective, self.run.steps
        ends = self.run.ends if objective.per_episode else steps.terminations
        return objective.outcomes(steps.rewards.astype(float), ends, gamma)

    def _values(self, observations: Batch) -> np.ndarray:
        return self.agent.values(self.sampling.as_seen(observations))

    def _advantages(self, gamma: float) -> np.ndarray:
        """For each decision, on the chain that restarts after an ending. The critic is trusted only at decisions."""
        run, steps = self.run, self.run.steps
        pay, durations, discounts = self._outcomes(gamma)
        restarts = run.ends if self.agent.objective.per_episode else steps.terminations
        following = self._values(where_rows(restarts, run.restarts, steps.next_observations))
        td_errors = pay - self.objective * durations + discounts * following - self._values(steps.observations)
        goes_on = (restarts | (steps.endings == CONTINUED)) & (np.diff(steps.streams, append=-1) == 0)
        fading = 1 - np.roll(run.decides, -1) / HORIZON
        return discounted_sums(td_errors, discounts * fading * goes_on)[run.decides]

    @cached_property
    def grad_norm_sq(self) -> Square:
        """The policy gradient theorem."""
        chosen, recorded = self.run.steps.take(self.run.decides), self.run.recorded[self.run.decides]
        weights = torch.as_tensor(self._advantages(1.0) * N_BATCHES / self.elapsed)
        gradients = []
        for rows in np.array_split(np.arange(len(weights)), N_BATCHES):
            part = chosen.take(rows)
            distribution = self.agent(as_tensors(self.sampling.as_seen(part.observations)), part.masks)
            log_probs = distribution.log_prob(torch.as_tensor(recorded[rows]))
            gradients.append(self.agent.gradient(log_probs @ weights[rows]).numpy())
        return Square.of_mean(np.stack(gradients))

    @cached_property
    def tracking_error_sq(self) -> Square:
        """The variance over states of the gap between the critic and the returns that followed."""
        steps = self.run.steps
        if self.agent.eta is None:
            discounts = self.agent.gamma * ~steps.terminations
            following, values = self._values(steps.next_observations), self._values(steps.observations)
            td_errors = steps.rewards + discounts * following - values
            # A constant error of the values would otherwise fade towards the end of each trajectory.
            if not steps.terminations.any():
                td_errors -= td_errors.mean()
            gaps = discounted_sums(td_errors, discounts * (steps.endings == CONTINUED))[self.run.decides]
        else:
            gaps = self._advantages(self.agent.gamma)
        states = Encoder(self.sampling.env.observation_space)(take(steps.observations, self.run.decides))
        return square_of_expected(gaps - gaps.mean(), states, self.sampling.generator)

    @property
    def average_reward_error_sq(self) -> Square:
        errors = (self.agent.eta * self.durations - self.pay) * len(self.pay) / self.elapsed
        return Square.of_mean(batch_weights(len(errors)) @ errors[:, None])


class EstimatedEvaluation:
    """The quantities of ``exact_evaluation.py``, from the behaviour policy's steps. ``A`` comes from all of them."""

    def __init__(self, snapshot: Snapshot, ridge: float, sampling: Sampling) -> None:
        check_jacobian_size(MOST_STATES, snapshot.policy)
        self.policy = policy = copy.deepcopy(snapshot.policy).to("cpu", torch.float64)
        self.snapshot, self.ridge, self.generator = snapshot, ridge, sampling.generator
        self.theta = FlatWeights(policy.network)
        self.scale = float(policy.normalizer.scale)
        estimand = snapshot.estimand
        actor = estimand.behavior or estimand.target

        def act(observations: Batch, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
            actions = actor.act(observations, sampling.generator, masks)
            return actions, actions

        run = run_trajectories(sampling, act)
        self.steps = steps = restarted(run.steps, run.restarts) if estimand.per_step else run.steps
        rows = Rows(steps, sampling.as_seen(steps.observations), sampling.as_seen(steps.next_observations))
        self.block = Recipe(policy, estimand, sampling.generator).block(rows)
        self.inputs = list(map(torch.tensor, self.block[:3]))
        self.batches = np.array_split(np.arange(len(steps.rewards)), N_BATCHES)

    def _values(self, rows: np.ndarray) -> Tensor:
        """In the network's own units."""
        return self.policy.row_values(self.policy.network, *(column[rows] for column in self.inputs))

    def _td_errors(self, rows: np.ndarray) -> Tensor:
        """``rho delta`` as a function of theta, and with traces the lambda-return's, to the end of these rows."""
        policy, block = self.policy, self.block
        columns = (*block[3:6], block.rewards, block.discounts, block.ratios, block.spans)
        *next_inputs, rewards, discounts, ratios, spans = (torch.tensor(column[rows]) for column in columns)
        changes = discounts * policy.row_values(policy.network, *next_inputs) - self._values(rows)
        level = self.snapshot.means.item(LEVEL) if self.snapshot.estimand.per_step else float(policy.level)
        errors = rewards - spans * level + self.scale * changes
        if self.snapshot.has_level:
            errors = with_moving_level(errors, spans, ratios)
        # Sum over k of errors[t + k] times the carries between, by doubling k.
        carries = torch.tensor(block.carries[rows][1:])
        while carries.any():
            reach = len(errors) - len(carries)
            errors = errors + torch.cat([carries * errors[reach:], errors.new_zeros(reach)])
            carries = carries[:-reach] * carries[reach:]
        return ratios * errors

    @cached_property
    def _fits(self) -> tuple[Tensor, Tensor]:
        """For each batch, ``A^(-1/2) b`` along the axes of A, and ``omega(theta)``."""
        inputs = np.hstack(self.block[:3])
        _, firsts, counts = np.unique(inputs, axis=0, return_index=True, return_counts=True)
        kept = self.generator.permutation(len(firsts))[:MOST_STATES]
        phi = gradients_of(self.policy, self.theta, [column[firsts[kept]] for column in self.inputs])
        shares = torch.tensor(counts[kept] / counts[kept].sum())
        eigenvalues, axes = principal_axes(shares.sqrt()[:, None] * phi, self.ridge)
        errors = self._all_td_errors
        b = torch.stack([self.theta.gradient((self._values(rows) * errors[rows]).mean()) for rows in self.batches])
        roots = (eigenvalues + self.ridge).sqrt()
        whitened = b @ axes.T / roots
        return whitened, (whitened / roots) @ axes

    @cached_property
    @torch.no_grad()
    def _all_td_errors(self) -> Tensor:
        return self._td_errors(np.arange(len(self.steps.rewards)))

    @property
    def objective(self) -> Square:
        return Square.of_mean(self._fits[0].numpy())

    @cached_property
    def grad_norm_sq(self) -> Square:
        """The gradient is a product of two noisy terms, so each estimate of it takes two batches."""
        gradients = [self._gradient(i, i + 1) + self._gradient(i + 1, i) for i in range(0, N_BATCHES, 2)]
        return Square.of_mean(np.stack(gradients) / 2)

    def _gradient(self, i: int, j: int) -> np.ndarray:
        rows, omegas = self.batches[i], self._fits[1]
        own, other = (along(self.theta, self._values(rows), omegas[k]) for k in (i, j))
        return self.theta.gradient((2 * self._td_errors(rows) * other - own * other).mean()).numpy()

    def tracking_error_sq(self, omega: Tensor) -> Square:
        return Square.of_mean((self.scale * omega.to("cpu", torch.float64) - self._fits[1]).numpy())

    @torch.no_grad()
    def aux_error_sq(self, aux_network: torch.nn.Module) -> Square:
        network = copy.deepcopy(aux_network).to("cpu", torch.float64)
        errors = self.scale * self.policy.row_values(network, *self.inputs) - self._all_td_errors
        return square_of_expected(errors.numpy(), np.hstack(self.block[:3]), self.generator)
