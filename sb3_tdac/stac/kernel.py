"""``stac.update.TorchLearner`` as kernels."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from sb3_tdac.core.normalization import SCALE
from sb3_tdac.kernels.actions import describe_head, sample, score
from sb3_tdac.kernels.jit import entry_point, helper, kernel
from sb3_tdac.kernels.layout import ADJOINT, OUTPUT, CompiledNetwork
from sb3_tdac.kernels.network import forward, gradient
from sb3_tdac.kernels.normalization import admit, normalize, observe
from sb3_tdac.kernels.step_rules import apply_step, dot, is_safe, project
from sb3_tdac.sb3.saving import LearnerState
from sb3_tdac.stac import settings as at
from sb3_tdac.stac.policies import MlpPolicy

_average_reward_rate = helper(at.average_reward_rate)


class CompiledLearner:
    """Holds views of the model's tensors. ``update`` reuses the actor's activations from the ``act`` before it."""

    backend = "compiled"

    def __init__(self, policy: MlpPolicy, state: LearnerState, settings: ndarray, sums: ndarray) -> None:
        n_envs = len(state.get_buffer("actor_traces"))
        actor, critic = CompiledNetwork(policy.actor, n_envs), CompiledNetwork(policy.critic, 1)
        self.flats = actor.flat, critic.flat
        arrays = {name: tensor.numpy() for name, tensor in state.named_buffers()}
        observation_stats, reward_stats, counts = policy.normalizer.arrays()
        head = describe_head(policy._head, policy.action_space)
        self._acting = (actor.layers, actor.weights, actor.work, head, observation_stats, counts)
        self._updating = (
            *self._acting,
            *(critic.layers, critic.weights, critic.work[0], arrays["critic_centre"]),
            *(arrays["actor_traces"], arrays["actor_squares"], np.zeros_like(arrays["actor_squares"])),
            *(arrays["critic_traces"], arrays["critic_squares"], np.zeros_like(arrays["critic_squares"])),
            *(reward_stats, arrays["estimates"], settings, sums, np.zeros(n_envs)),
        )
        self._act: Any = None
        self._update: Any = None

    def act(self, observations: ndarray, uniform: ndarray, actions: ndarray) -> bool:
        self._act = self._act or entry_point(_act, observations, uniform, actions, *self._acting)
        return self._act(observations, uniform, actions, *self._acting)

    def update(
        self, observations: ndarray, actions: ndarray, rewards: ndarray, successors: ndarray, endings: ndarray, n: int
    ) -> bool:
        self._update = self._update or entry_point(_update, actions, rewards, successors, endings, n, *self._updating)
        return self._update(actions, rewards, successors, endings, n, *self._updating)


@kernel
def _act(
    observations: ndarray,
    uniform: ndarray,
    actions: ndarray,
    layers: ndarray,
    weights: ndarray,
    work: ndarray,
    head: ndarray,
    observation_stats: ndarray,
    counts: ndarray,
) -> bool:
    total = 0.0
    for env in range(len(observations)):
        normalize(observation_stats, counts, observations[env], work[env, 0, OUTPUT])
        forward(layers, weights, work[env])
        sample(head, work[env, len(layers), OUTPUT], uniform[env], actions[env])
        total += dot(actions[env], actions[env])
    return math.isfinite(total)


@kernel
def _update(
    actions: ndarray,
    rewards: ndarray,
    successors: ndarray,
    endings: ndarray,
    n_updates: int,
    actor_layers: ndarray,
    actor: ndarray,
    actor_work: ndarray,
    head: ndarray,
    observation_stats: ndarray,
    counts: ndarray,
    critic_layers: ndarray,
    critic: ndarray,
    work: ndarray,
    centre: ndarray,
    actor_traces: ndarray,
    actor_squares: ndarray,
    actor_scratch: ndarray,
    critic_traces: ndarray,
    critic_squares: ndarray,
    critic_scratch: ndarray,
    reward_stats: ndarray,
    estimates: ndarray,
    settings: ndarray,
    sums: ndarray,
    td_errors: ndarray,
) -> bool:
    n_envs, eta = len(rewards), estimates[at.AVERAGE_REWARD]
    for env in range(n_envs):
        if not math.isfinite(dot(successors[env], successors[env])):
            return False
    for env in range(n_envs):
        rewards[env] = admit(reward_stats, counts, rewards[env])
    scale, decay = reward_stats[SCALE], settings[at.GAMMA] * settings[at.TRACE_DECAY]
    error = error_sq = mean_value = 0.0
    for env in range(n_envs):
        terminated = endings[env] == at.TERMINATED
        reward, steps = rewards[env], settings[at.RESET_STEPS] if terminated else 1.0
        surplus = reward - eta * (settings[at.RESET_DURATION] if terminated else 1.0)
        normalize(observation_stats, counts, successors[env], work[0, OUTPUT])
        forward(critic_layers, critic, work)
        next_value = work[-1, OUTPUT, 0] * settings[at.RESET_DISCOUNT if terminated else at.GAMMA]
        for j in range(successors.shape[1]):
            work[0, OUTPUT, j] = actor_work[env, 0, OUTPUT, j]
        forward(critic_layers, critic, work)
        td_errors[env] = td_error = surplus / scale + next_value - work[-1, OUTPUT, 0]
        work[-1, ADJOINT, 0] = 1
        gradient(critic_layers, critic, work, critic_traces[env], decay)
        outputs = actor_work[env, -1]
        score(head, outputs[OUTPUT], actions[env], settings[at.ENT_COEF] * np.sign(td_error), outputs[ADJOINT])
        gradient(actor_layers, actor, actor_work[env], actor_traces[env], decay)
        error += (reward - eta * steps if settings[at.FROM_REWARD] else td_error * scale) / n_envs
        error_sq += (td_error * scale) ** 2 / n_envs
        mean_value += work[-1, OUTPUT, 0] / n_envs

    anchor = settings[at.ANCHOR] * estimates[at.MEAN_VALUE]
    actor_vector, actor_factor, actor_norm = _direction(td_errors, 0.0, actor_traces, actor_scratch)
    critic_vector, critic_factor, critic_norm = _direction(td_errors, anchor, critic_traces, critic_scratch)
    if not (is_safe(actor_norm, settings[at.ACTOR_RATE]) and is_safe(critic_norm, settings[at.CRITIC_RATE])):
        return False
    rule = int(settings[at.RULE])
    apply_step(rule, actor, actor_squares, actor_vector, actor_factor, settings[at.ACTOR_RATE], n_updates)
    apply_step(rule, critic, critic_squares, critic_vector, critic_factor, settings[at.CRITIC_RATE], n_updates)
    project(critic, centre, settings[at.RADIUS])

    estimates[at.AVERAGE_REWARD] += _average_reward_rate(settings, n_updates) * error
    estimates[at.MEAN_VALUE] += at.MEAN_VALUE_RATE * (mean_value - estimates[at.MEAN_VALUE])
    for env in range(n_envs):
        if endings[env] != at.CONTINUED:
            actor_traces[env].fill(0)
            critic_traces[env].fill(0)
        observe(observation_stats, counts, successors[env])
    for index, value in enumerate((1.0, error_sq, critic_norm, actor_norm, eta)):
        sums[index] += value
    return True


@helper
def _direction(td_errors: ndarray, anchor: float, traces: ndarray, scratch: ndarray) -> tuple[ndarray, float, float]:
    """The mean of ``(delta - anchor) z`` as a vector and a factor, and its norm."""
    vector, factor = traces[0], td_errors[0] - anchor
    if len(traces) > 1:
        vector, factor = scratch, 1 / len(traces)
        scratch.fill(0)
        for env in range(len(traces)):
            trace, weight = traces[env], traces.dtype.type(td_errors[env] - anchor)
            for i in range(len(scratch)):
                scratch[i] += weight * trace[i]
    return vector, factor, abs(factor) * math.sqrt(dot(vector, vector))
