"""A researcher's own rule: what it is told, what it may return, and what is logged of it."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from helpers import DOUBLE, SKEWED, UNIFORM, Each, Toy, garnet, random_mdp, random_policy, weights
from sb3_tdac import GTD2, TD, TDC, TDRC, PolicyEvaluation, Transitions
from sb3_tdac.callbacks import TrackingErrorCallback, UpdateVarianceCallback
from tdac_envs import FiniteMDPEnv

COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")


class Recording(PolicyEvaluation):
    told = ()

    def directions(self, step):
        self.told += ((step.stream, step.episode_start, step.observation, step.action, step.next_observation),)
        return 0 * step.phi, None


class Traces(PolicyEvaluation):
    """Off-policy TD(0.5), in NumPy. The class holds the traces, as a hurried user's might."""

    traces: ClassVar[dict] = {}

    def directions(self, step):
        old = 0 if step.episode_start else self.traces[step.stream]
        self.traces[step.stream] = trace = step.rho * (0.5 * self.gamma * old + step.phi.numpy())
        return step.td_error * trace, None


class StandStill:
    def directions(self, step):
        return 0 * step.phi, None


def test_a_rule_is_told_each_environments_raw_steps():
    env = VecNormalize(make_vec_env(lambda: Toy(ends=3), 2))
    model = Recording("LinearPolicy", env, seed=0).learn(10)
    for stream, toy in enumerate(one.unwrapped for one in env.envs):
        streams, starts, observations, actions, following = zip(*model.told[stream::2], strict=True)
        assert streams == (stream,) * 5 and starts == (True, False, False, True, False)
        assert np.array_equal(observations, np.take(toy.seen, [0, 1, 2, 4, 5], axis=0))
        np.testing.assert_allclose(following, np.take(toy.seen, [1, 2, 3, 5, 6], axis=0), atol=1e-5)
        assert np.array_equal(actions, toy.actions)


def counting_log(order, **more):
    """Two episodes of six rows, which count up from 0 and from 100."""
    now = np.array([*range(6), *range(100, 106)], float)[order, None]
    columns = now, np.zeros(12, int), np.ones(12), now + 1, now[:, 0] % 100 == 5, np.zeros(12, bool)
    return Transitions(**dict(zip(COLUMNS, columns, strict=True)), **more)


@pytest.mark.parametrize("labelled", [False, True])
def test_a_rule_is_told_how_a_logs_rows_join_up(labelled):
    def told(order, sampling="sequential"):
        log = counting_log(order, episode_ids=order // 6 if labelled else None)
        model = Recording("LinearPolicy", None, action_values=True, seed=0).learn_from(log, 13, sampling)
        return [[row[column] for row in model.told] for column in (0, 1)]

    in_turns = np.arange(12).reshape(2, 6).T.ravel()
    assert told(np.arange(12)) == [[0] * 13, [row % 6 == 0 for row in range(13)]]
    assert told(in_turns) == [[0, 1] * 6 + [0], [True] * 2 + [False] * 10 + [True]]
    assert all(told(np.arange(12), "iid")[1]) and all(told(np.arange(12)[::-1])[1])


def test_a_trace_in_numpy_matches_the_textbook():
    mdp = random_mdp(0)
    target, behavior = random_policy(1, mdp), random_policy(2, mdp)
    log = Transitions.from_mdp(mdp, behavior, 40, seed=0)
    model = Traces("LinearPolicy", None, 0.05, gamma=0.9, target_policy=target, policy_kwargs=DOUBLE)
    theta, trace = np.zeros(2), 0
    for x, a, reward, y, ended, _ in zip(*(getattr(log, name) for name in COLUMNS), strict=True):
        s = np.argmax((mdp.features == x).all(axis=1))
        trace = target[s, a] / behavior[s, a] * (0.45 * trace + x)
        theta, trace = theta + 0.05 * (reward + 0.9 * (not ended) * theta @ y - theta @ x) * trace, trace * (not ended)
    # Diagnostics call the rule too, and must leave its traces alone.
    errors = TrackingErrorCallback(15)
    model.learn_from(log, sampling="sequential", callback=[errors, UpdateVarianceCallback(15)])
    assert weights(model) == pytest.approx(theta, rel=1e-5)
    assert list(errors.history) == ["timesteps", "exact/value_error_sq"]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda step: step.phi, "not a pair"),
        (lambda step: (1.0, None), r"first result of directions has shape \(\)"),
        (lambda step: (step.phi[:, None], None), r"has shape \(2, 1\).*of shape \(2,\)"),
        (lambda step: (None, None), "first result of directions is None"),
        (lambda step: (step.phi, np.ones(1)), r"second result of directions has shape \(1,\)"),
        (lambda step: (step.hessian_product(np.ones(3)), None), "given to hessian_product"),
    ],
)
def test_a_direction_that_does_not_fit_is_refused(result, message):
    model = TD("LinearPolicy", Toy())
    model.directions = result
    with pytest.raises(ValueError, match=message):
        model.learn(3)
    assert not weights(model).any()


@pytest.mark.parametrize("base", [TDC, TDRC, PolicyEvaluation])
def test_a_rule_from_a_mixin_is_the_one_that_runs_and_loads(base, tmp_path):
    kind = type("Mine", (StandStill, base), {})
    kind("LinearPolicy", garnet()).learn(5).save(tmp_path / "model")
    assert not weights(kind.load(tmp_path / "model")).any()
    with pytest.raises(ValueError, match="Load it with"):
        TDC.load(tmp_path / "model")


def test_a_rule_that_a_callback_sets_counts_from_the_next_step():
    def stop(callback):
        if callback.n_calls == 5:
            callback.model.directions = StandStill().directions

    stopped = TDC("LinearPolicy", garnet(), 0.01, seed=0).learn(10, Each(stop))
    assert weights(stopped) == weights(TDC("LinearPolicy", garnet(), 0.01, seed=0).learn(5))


def test_a_rule_cannot_change_the_log_or_the_auxiliary_weights_in_place():
    class Careless(TDC):
        def directions(self, step):
            step.observation[:] = step.omega[:] = 9
            return step.phi, torch.zeros(1)

    log = counting_log(np.arange(12))
    model = Careless("LinearPolicy", None, action_values=True).learn_from(log)
    assert log.observations[0] == 0 and model.get_parameters()["_state"]["aux.omega"] == 0


@pytest.mark.parametrize(("base", "action_values"), [(TD, False), (TDC, False), (GTD2, True), (TDRC, True)])
def test_a_copy_of_a_built_in_rule_gets_its_diagnostics(base, action_values):
    class Copy(base):
        def directions(self, step):
            return super().directions(step)

    def measured(kind):
        mdp, callbacks = random_mdp(0), [TrackingErrorCallback(), UpdateVarianceCallback()]
        policies = {"target_policy": random_policy(1, mdp), "behavior_policy": random_policy(2, mdp)}
        options = {"action_values": action_values, "policy_kwargs": {"net_arch": [3], **DOUBLE}, "seed": 0}
        kind("MlpPolicy", FiniteMDPEnv(mdp), 0.02, center_rewards=True, **policies, **options).learn(10, callbacks)
        return {key: values[-1] for callback in callbacks for key, values in callback.history.items()}

    assert measured(Copy) == pytest.approx(measured(base))


def test_an_estimated_tracking_error_needs_auxiliary_weights_too():
    errors = TrackingErrorCallback(eval_env=garnet(), n_steps=20)
    Traces("LinearPolicy", garnet(), target_policy=SKEWED, behavior_policy=UNIFORM).learn(2, errors)
    assert errors.history == {"timesteps": [0, 2]}


def test_dict_observations_reach_a_rule():
    space = spaces.Dict({"level": spaces.Discrete(3), "speed": spaces.Box(0, 1, (2,))})
    log = Transitions.collect(Toy(space, ends=4), None, 8, seed=0)
    told = Recording("LinearPolicy", None).learn_from(log, sampling="sequential").told
    assert [row[1] for row in told] == [True, False, False, False] * 2
    assert [row[2]["level"] for row in told] == log.observations["level"].tolist()


def test_too_many_transitions_for_an_exact_variance_are_refused():
    with pytest.raises(ValueError, match="the limit is 20,000"):
        Traces("LinearPolicy", gym.make("tdac/Garnet-v0", n_states=101)).learn(1, UpdateVarianceCallback())
