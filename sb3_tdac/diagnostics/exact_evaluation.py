"""
Exact diagnostics of policy evaluation on a finite MDP, in float64.

With ``phi`` the gradient of a value and ``mu`` the behaviour's stationary distribution, ``A = E[phi phi']``,
``b = E[rho delta phi]``, ``omega(theta) = (A + ridge I)^-1 b`` and ``J = b . omega(theta)``. With action values, each
pair (s, a) plays the part of a state. With traces, ``delta`` is the error of the lambda-return.
"""

import copy
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sb3_tdac.core.errors import DivergenceError
from sb3_tdac.core.networks import Network, Spiral
from sb3_tdac.core.record import CONTINUED, TERMINATED, Steps
from sb3_tdac.core.weights import FlatWeights, row_gradients
from sb3_tdac.diagnostics.actor_critic import check_jacobian_size
from sb3_tdac.tdc.block import Block
from sb3_tdac.tdc.centering import AVERAGE_LEVEL, BASELINE, LEVEL
from sb3_tdac.tdc.policies import ValuePolicy
from sb3_tdac.tdc.reference import Step, Weights, follow
from sb3_tdac.tdc.values import Snapshot
from tdac_envs import FiniteMDP

DEFAULT_RIDGE = 1e-3
MOST_OUTCOMES = 20_000  # triples (s, a, s') for a user's rule, each of which takes a millisecond or so


def default_ridge(network: torch.nn.Module) -> float:
    """0 for a linear network or a spiral; the ``A`` of any other is singular or nearly so."""
    single = isinstance(network, Network) and len(network.layers) == 1
    fixed_features = single and not list(network.features_extractor.parameters())  # type: ignore[union-attr]
    return 0.0 if fixed_features or any(isinstance(part, Spiral) for part in network.modules()) else DEFAULT_RIDGE


def along(theta: FlatWeights, values: Tensor, vector: Tensor) -> Tensor:
    """``phi . vector`` for each value, as a function of theta."""
    weights = torch.zeros_like(values, requires_grad=True)
    total = theta.gradient(weights @ values, create_graph=True) @ vector
    return torch.autograd.grad(total, weights, create_graph=True)[0] if total.requires_grad else weights.detach()


def gradients_of(policy: ValuePolicy, theta: FlatWeights, inputs: list[Tensor]) -> Tensor:
    """``phi`` for each row."""
    names = [name for name, _ in policy.network.named_parameters()]
    return row_gradients(policy.network, names, policy.row_values, *inputs) * theta.trainable


def principal_axes(rows: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """
    The eigenvalues and eigenvectors of ``A = rows' rows``, at a cost of rows x parameters. Without a ridge, it drops
    what the pseudo-inverse would.
    """
    if not rows.isfinite().all():
        raise DivergenceError("The value network's gradient has overflowed. Lower learning_rate.")
    axes, singular, _ = torch.linalg.svd(rows.T, full_matrices=False)
    kept = singular**2 > (0 if ridge else 1e-15 * singular[0] ** 2)
    return singular[kept] ** 2, axes.T[kept]


def with_moving_level(td_errors: Tensor, spans: Tensor, weights: Tensor) -> Tensor:
    """The same errors, as a function of theta under which the level moves to keep their weighted mean as it is."""
    mean = weights @ td_errors
    return td_errors - spans * (mean - mean.detach()) / (weights @ spans).clamp(min=1e-300)


class ProjectedError:
    """
    The quantities at one set of weights. Each is computed when first read. The model is copied and never changed.

    :param observations: What the network sees in each state.
    :param target: The target policy's ``[s, a]`` table.
    :param behavior: The behaviour policy's.
    :ivar values: The network's part of each row's value, without the level.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        mdp: FiniteMDP,
        observations: np.ndarray,
        target: np.ndarray,
        behavior: np.ndarray,
        ridge: float,
    ) -> None:
        n_actions = mdp.n_actions if snapshot.policy.action_values else 1
        check_jacobian_size(mdp.n_states * n_actions, snapshot.policy)
        self.policy = policy = copy.deepcopy(snapshot.policy).to("cpu", torch.float64)
        self.snapshot, self.estimand, self.ridge = snapshot, snapshot.estimand, ridge
        self.mdp, self.observations, self.target, self.behavior = mdp, observations, target, behavior
        self.theta = FlatWeights(policy.network)
        self.scale = float(policy.normalizer.scale)
        self.level = snapshot.means.item(LEVEL) if self.estimand.per_step else float(policy.level)
        self.mu = mdp.stationary_distribution(behavior)
        # Rows are states, or pairs in the order (s, a). `mix[s]` averages a state's rows as the target would.
        self.weights = torch.tensor((self.mu[:, None] * behavior).ravel() if policy.action_values else self.mu)
        self.mix = torch.tensor(target if policy.action_values else np.ones((mdp.n_states, 1)))
        encoded = np.repeat(policy.encoder(observations), n_actions, axis=0)
        actions = np.tile(np.arange(n_actions), mdp.n_states)
        self.inputs = [torch.tensor(array) for array in (encoded, *policy.action_inputs(actions))]
        self.values = self.scale * policy.row_values(policy.network, *self.inputs)
        # For each successor: its discount, and how much of the level the step's reward holds.
        self.discounts = torch.tensor(self.estimand.gamma * ~mdp.terminal)
        self.spans = torch.ones_like(self.discounts) if self.estimand.per_step else 1 - self.discounts

    def over_actions(self, rows: Tensor) -> Tensor:
        """From one entry for each row to one for each state."""
        return torch.einsum("sa,sa...->s...", self.mix, rows.reshape(*self.mix.shape, *rows.shape[1:]))

    def _for_rows(self, table: np.ndarray) -> Tensor:
        """From one entry for each state and action to one for each row."""
        if self.policy.action_values:
            return torch.tensor(table).flatten(0, 1)
        return torch.tensor(np.einsum("sa,sa...->s...", self.target, table))

    @cached_property
    def td_errors(self) -> Tensor:
        """``E[rho delta]`` for each row, as a function of theta."""
        mdp = self.mdp
        moves = self._for_rows(mdp.transitions)
        rewards = self._for_rows((mdp.transitions * np.atleast_3d(mdp.rewards)).sum(axis=2))
        state_values = self.over_actions(self.values)
        following = self.discounts * state_values
        if self.estimand.per_step:  # A termination leads to a fresh start.
            following = following + torch.tensor(mdp.terminal) * (torch.tensor(mdp.start) @ state_values)
        spans = moves @ self.spans
        errors = rewards - spans * self.level + moves @ following - self.values
        if self.snapshot.has_level:
            errors = with_moving_level(errors, spans, self.weights)
        if not self.estimand.trace_decay:
            return errors
        fading = self.estimand.trace_decay * moves * self.discounts
        chain = torch.eye(mdp.n_states) - self.over_actions(fading)
        return errors + fading @ torch.linalg.solve(chain, self.over_actions(errors))

    @cached_property
    def phi(self) -> Tensor:
        return gradients_of(self.policy, self.theta, self.inputs)

    @cached_property
    def optimal_omega(self) -> Tensor:
        """In the environment's units."""
        eigenvalues, axes = principal_axes(self.weights.sqrt()[:, None] * self.phi, self.ridge)
        b = (self.weights * self.td_errors.detach()) @ self.phi
        return (axes @ b / (eigenvalues + self.ridge)) @ axes

    @cached_property
    def objective(self) -> float:
        return float((self.weights * self.td_errors.detach()) @ (self.phi @ self.optimal_omega))

    @cached_property
    def gradient(self) -> Tensor:
        """``J = max over omega of 2 b . omega - omega' (A + ridge I) omega``, so omega can be held at its optimum."""
        projected = along(self.theta, self.values / self.scale, self.optimal_omega)
        return self.theta.gradient(self.weights @ (2 * self.td_errors * projected - projected**2))

    @property
    def grad_norm_sq(self) -> float:
        return float(self.gradient @ self.gradient)

    @property
    def value_error_sq(self) -> float:
        """Differential values have no level of their own, so theirs is the errors' variance."""
        values = self.over_actions(self.values.detach()).numpy()
        if self.estimand.per_step:
            errors = values - self.mdp.differential_values(self.target)
            errors -= self.mu @ errors
        else:
            errors = values + self.level - self.mdp.values(self.target, self.estimand.gamma)
        return float(self.mu @ errors**2)

    @property
    def average_reward_error_sq(self) -> float:
        return (self.snapshot.means.item(AVERAGE_LEVEL) - self.mdp.average_reward(self.target)) ** 2

    def tracking_error_sq(self, omega: Tensor) -> float:
        return float((self._lag(omega) ** 2).sum())

    def tracking_error_mu_sq(self, omega: Tensor) -> float:
        """Only the part of omega's error that changes a prediction ``phi . omega``."""
        return float(self.weights @ (self.phi @ self._lag(omega)) ** 2)

    def _lag(self, omega: Tensor) -> Tensor:
        return self.scale * omega.to("cpu", torch.float64) - self.optimal_omega

    @torch.no_grad()
    def aux_values(self, aux_network: torch.nn.Module) -> Tensor:
        """TDRC's ``H`` for each row."""
        return self.scale * self.policy.row_values(copy.deepcopy(aux_network).to("cpu", torch.float64), *self.inputs)

    def aux_error_sq(self, aux_network: torch.nn.Module) -> float:
        return float(self.weights @ (self.aux_values(aux_network) - self.td_errors.detach()) ** 2)


def update_variance(problem: ProjectedError) -> float:
    """
    ``E|G - E G|^2`` of one transition with no trace before it, in the environment's units.

    Every rule has ``G = p phi + q phi' + r Hessian omega``, with numbers p, q and r that depend on (s, a, s'). So the
    variance needs only inner products of those three families of vectors, and no ``G`` is ever formed.
    """
    rule, aux = problem.snapshot.rule_name, problem.snapshot.aux
    if problem.estimand.per_step and problem.mdp.terminal.any():
        raise ValueError("Under per='step' the variance is known only without terminations. Leave this callback out.")
    if rule is None:
        return OwnRule(problem.snapshot).update_variance(problem)
    baseline = problem.snapshot.means.item(BASELINE)
    mdp, phi, values = problem.mdp, problem.phi, problem.values.detach()
    next_phi, next_values = problem.over_actions(phi), problem.over_actions(values)
    expected, curved = torch.zeros_like(values), torch.zeros_like(phi)
    if rule == "TDRC":
        expected = problem.aux_values(aux)
    elif rule != "TD":
        omega = problem.scale * aux.get_parameter("omega").detach().to("cpu", torch.float64)
        expected, curved = phi @ omega, _hessian_products(problem, omega / problem.scale)
    ratios = np.divide(problem.target, problem.behavior, out=np.zeros_like(problem.target), where=problem.behavior > 0)

    second_moment, mean = torch.zeros((), dtype=torch.float64), torch.zeros_like(phi[0])
    for action in range(mdp.n_actions):
        rows = slice(action, None, mdp.n_actions) if problem.policy.action_values else slice(None)
        chance = torch.tensor((problem.mu * problem.behavior[:, action])[:, None] * mdp.transitions[:, action])
        rewards = torch.tensor(mdp.rewards[:, action].reshape(mdp.n_states, -1))
        rho = 1.0 if problem.policy.action_values else torch.tensor(ratios[:, [action]])
        weighted_error = rho * (
            rewards - problem.spans * problem.level + problem.discounts * next_values - values[rows, None]
        )
        own, bent, guess = phi[rows], curved[rows], expected[rows, None]
        p = (guess.expand_as(chance) if rule == "GTD2" else weighted_error) - rho * baseline
        q = -problem.discounts * rho * (guess - baseline)
        r = guess - weighted_error
        squares = p**2 * _dots(own, own) + q**2 * _dots(next_phi, next_phi).T + r**2 * _dots(bent, bent)
        crosses = p * q * (own @ next_phi.T) + p * r * _dots(own, bent) + q * r * (bent @ next_phi.T)
        second_moment += (chance * (squares + 2 * crosses)).sum()
        mean += (chance * p).sum(1) @ own + (chance * q).sum(0) @ next_phi + (chance * r).sum(1) @ bent
    return max(float(second_moment - mean @ mean), 0.0)


def _dots(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1, keepdim=True)


def _hessian_products(problem: ProjectedError, vector: Tensor) -> Tensor:
    policy, theta, products = problem.policy, problem.theta, []
    for row in zip(*problem.inputs, strict=True):
        value = policy.row_values(policy.network, *(part[None] for part in row)).sum()
        products.append(theta.gradient(theta.gradient(value, create_graph=True) @ vector))
    return torch.stack(products)


class OwnRule:
    """A rule with its memory, such as a trace, as it is now."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.weights = Weights.of(copy.deepcopy(snapshot.policy), copy.deepcopy(snapshot.aux))
        self.spare_rule, self.scale = snapshot.spare_rule, float(snapshot.policy.normalizer.scale)
        self.has_learnt = snapshot.has_learnt
        self.means = snapshot.means

    def has_aux(self, block: Block, steps: Steps) -> bool:
        """Whether it moves auxiliary weights at this first row."""
        return self._directions(block, steps._replace(starts=np.ones_like(steps.starts)), 0)[1] is not None

    def update_variance(self, problem: ProjectedError) -> float:
        """``E|G - E G|^2``, in the environment's units, if the transition were the next of stream 0."""
        chances, states, actions, successors = outcomes(problem)
        if len(chances) > MOST_OUTCOMES:
            raise ValueError(
                f"The variance of a rule of your own takes a call for each of the {len(chances):,} possible "
                f"transitions, and the limit is {MOST_OUTCOMES:,}. Use a smaller MDP."
            )
        second_moment, mean = 0.0, torch.zeros(len(self.weights.theta.vector), dtype=torch.float64)
        for row, chance in enumerate(chances):
            block, steps = transitions(problem, states[[row]], actions[[row]], successors[[row]])
            steps.starts[0] = not self.has_learnt
            direction = self.scale * self._directions(block, steps, 0)[0].to("cpu", torch.float64)
            second_moment, mean = second_moment + chance * float(direction @ direction), mean + chance * direction
        return max(second_moment - float(mean @ mean), 0.0)

    def _directions(self, block: Block, steps: Steps, row: int) -> tuple[Tensor, Tensor | None]:
        reward = (block.rewards.item(row) - block.spans.item(row) * self.means.item(LEVEL)) / self.scale
        block = block._replace(carries=np.zeros_like(block.carries))
        step = Step(self.weights, block, steps, row, reward, self.means.item(BASELINE) / self.scale, {})
        return follow(self.spare_rule(), step, self.weights)


def outcomes(problem: ProjectedError) -> tuple[np.ndarray, ...]:
    """The probability, state, action and successor of every transition that can occur."""
    chances = (problem.mu[:, None] * problem.behavior)[:, :, None] * problem.mdp.transitions
    return chances[chances > 0], *np.nonzero(chances)


def transitions(
    problem: ProjectedError, states: np.ndarray, actions: np.ndarray, successors: np.ndarray
) -> tuple[Block, Steps]:
    mdp, policy, ones = problem.mdp, problem.policy, np.ones(len(states))
    rewards, ends = mdp.rewards[(states, actions, successors)[: mdp.rewards.ndim]], mdp.terminal[successors]
    extras, heads = policy.action_inputs(actions)
    next_heads = problem.target[successors] if policy.action_values else heads
    ratios = ones if policy.action_values else problem.target[states, actions] / problem.behavior[states, actions]
    here, there = (policy.encoder(problem.observations[rows]) for rows in (states, successors))
    discounts, spans = (column.numpy()[successors] for column in (problem.discounts, problem.spans))
    endings = np.where(ends, TERMINATED, CONTINUED)
    streams = np.zeros(len(states), np.int64)
    inputs = here, extras, heads, there, extras, next_heads
    block = Block(*inputs, rewards, discounts, ratios, spans, 0 * ones, 0 * ones, streams)
    return block, Steps(mdp.features[states], actions, rewards, mdp.features[successors], endings, streams, ones > 0)
