"""Diagnostics, callbacks and `collect` follow the task as the learner meets it: masks, idle steps and held actions."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize

import oracles
from helpers import DOUBLE, Toy, finite_differences, garnet, random_mdp, random_policy, weights
from sb3_tdac import STAC, TDC, Transitions, presets
from sb3_tdac.callbacks import AverageRewardEvalCallback, GradientNormCallback, Probe, TrackingErrorCallback
from tdac_envs import FiniteMDP, FiniteMDPEnv
from test_diagnostics import measured

MDP = random_mdp(0, n_actions=3)
MASKS = np.array([[1, 1, 0], [0, 1, 1], [1, 1, 1], [1, 1, 1]], bool)
TARGET, BEHAVIOR = random_policy(1, MDP), random_policy(2, MDP)


class Masked(gym.Wrapper):
    """Knows the state only from what passes through it, and refuses a forbidden action."""

    def __init__(self):
        super().__init__(FiniteMDPEnv(MDP))

    def reset(self, **options):
        observation, self.info = self.env.reset(**options)
        return observation, self.info

    def step(self, action):
        assert self.action_masks()[action]
        *result, self.info = self.env.step(action)
        return *result, self.info

    def action_masks(self):
        return MASKS[self.info["state"]]


def restricted(table):
    return table * MASKS / (table * MASKS).sum(axis=1, keepdims=True)


def stac(env, **options):
    settings = presets.stac_theorem(400) | {"average_reward_from": "td_error", "action_repeat": 1} | options
    settings["policy_kwargs"] |= {"net_arch": [3], **DOUBLE}
    return STAC("MlpPolicy", env, seed=0, **settings)


def paths(mdp, state, action, hold):
    """Every way in which a held action can go: its probability, its rewards and its last state."""
    for following, chance in enumerate(mdp.transitions[state, action]):
        reward = mdp.rewards[state, action, following]
        rests = (
            [(1, [], following)] if hold == 1 or mdp.terminal[following] else paths(mdp, following, action, hold - 1)
        )
        yield from ((chance * share, [reward, *rewards], last) for share, rewards, last in rests)


def decisions(mdp, table, hold, idle):
    """Each (s, a, next s, probability given s, rewards with those of the idle steps)."""
    for s, a in zip(*np.nonzero(table * ~mdp.terminal[:, None]), strict=True):
        for chance, rewards, last in paths(mdp, s, a, hold):
            ends = mdp.terminal[last]
            for t, share in enumerate(mdp.start) if ends else [(last, 1)]:
                yield s, a, t, table[s, a] * chance * share, np.array(rewards + (idle(rewards[-1]) if ends else []))


def long_run(mdp, table, hold, idle):
    rows, chain = list(decisions(mdp, table, hold, idle)), np.zeros((mdp.n_states,) * 2)
    for s, _, t, chance, _ in rows:
        chain[s, t] += chance
    mu = mdp.start @ np.linalg.matrix_power(chain, 256)
    paid, elapsed = sum(mu[s] * chance * np.array([pay.sum(), len(pay)]) for s, _, _, chance, pay in rows)
    return paid / elapsed, mu, rows


@pytest.mark.parametrize(
    ("masked", "options"),
    [
        (True, {}),
        (False, {"reset_delay": 4, "idle_reward": -2.0}),
        (False, {"reset_delay": 2, "idle_reward": 0.5, "action_repeat": 3, "gamma": 0.8}),
        (False, {"action_repeat": 2}),
    ],
)
def test_stacs_exact_diagnostics_match_an_enumeration(masked, options):
    model = stac(Masked() if masked else FiniteMDPEnv(MDP), **options)
    found, (actor, critic) = measured(model, 40), np.split(weights(model), [21])
    values, gamma = oracles.tanh_net(critic, MDP.features, (2, 3, 1))[:, 0], model.gamma

    def table(theta):
        free = oracles.softmax(oracles.tanh_net(theta, MDP.features, (2, 3, 3)))
        return restricted(free) if masked else free

    def solved(theta):
        return long_run(MDP, table(theta), model.action_repeat, lambda _: [model.idle_reward] * model.reset_delay)

    def target(pay, eta, following):
        return gamma ** np.arange(len(pay)) @ (pay - eta) + gamma ** len(pay) * following

    (gain, mu, rows), gradient = solved(actor), finite_differences(lambda theta: solved(theta)[0], actor)
    assert (found["objective"], found["grad_norm_sq"]) == pytest.approx((gain, gradient @ gradient), rel=1e-5)
    truth = np.zeros(4)
    for _ in range(80):
        truth = np.bincount([row[0] for row in rows], [p * target(pay, gain, truth[t]) for _, _, t, p, pay in rows], 4)
    assert found["tracking_error_sq"] == pytest.approx(np.cov(values - truth, aweights=mu, bias=True), rel=1e-4)
    scores = oracles.jacobian(lambda theta: np.log(table(theta) + 1e-300), actor)
    steps = [(target(pay, model.average_reward, values[t]) - values[s]) * scores[s, a] for s, a, t, _, pay in rows]
    spread = np.cov(np.transpose(steps), aweights=[mu[s] * chance for s, _, _, chance, _ in rows], bias=True)
    assert found["update_variance"] == pytest.approx(np.trace(spread), rel=1e-5)


def two_endings():
    """Each step costs 1. A tenth of them end in a fine of 50, and a tenth in a goal."""
    return FiniteMDPEnv(
        FiniteMDP(np.tile([0.8, 0.1, 0.1], (3, 2, 1)), np.tile([-1, -50, -1], (3, 2, 1)), terminal=[0, 1, 1])
    )


@pytest.mark.parametrize(
    ("idle_reward", "scaled", "expected"),
    [(0.0, False, -5.9 / 3), (0.0, True, -5.9 / 3), (-3.0, False, -11.9 / 3)],
)
def test_every_score_counts_the_idle_steps_that_the_learner_does(idle_reward, scaled, expected):
    def make(**options):
        return VecNormalize(make_vec_env(two_endings), norm_obs=False, **options) if scaled else two_endings()

    model, estimate = stac(make(), reset_delay=10, idle_reward=idle_reward).learn(300), {"n_steps": 2000}
    exact = Probe(model, None, 0, None)().objective
    sampled = Probe(model, make_vec_env(two_endings, 20), 4000, None)().objective
    evaluation = AverageRewardEvalCallback(make(norm_reward=False), **estimate)
    model.learn(0, evaluation)
    assert exact == pytest.approx(expected)
    assert [sampled, evaluation.best_mean_reward] == pytest.approx([expected] * 2, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda: (stac(Masked()), Masked),
        lambda: (stac(FiniteMDPEnv(MDP), action_repeat=3, reset_delay=2, idle_reward=1.0), lambda: FiniteMDPEnv(MDP)),
        lambda: (MaskablePPO("MlpPolicy", Masked(), n_steps=8, batch_size=8, n_epochs=1, seed=0), Masked),
    ],
)
def test_estimates_agree_with_exact_values(build):
    model, make = build()
    exact, probe, found = Probe(model.learn(8), None, 0, None)(), Probe(model, make_vec_env(make, 50), 10_000, None), []
    for model.num_timesteps in range(10):
        estimate = probe()
        found.append((estimate.grad_norm_sq.value, estimate.objective))
    error = np.std(found, axis=0, ddof=1) / np.sqrt(len(found))
    assert (np.abs(np.mean(found, axis=0) - [exact.grad_norm_sq, exact.objective]) < 3.5 * error).all()
    assert error[0] < 0.25 * exact.grad_norm_sq


def test_tdc_evaluates_the_masked_target_from_the_masked_behaviour():
    def run(env, target, behavior):
        model = TDC("LinearPolicy", env, gamma=0.9, target_policy=target, behavior_policy=behavior, seed=0)
        return measured(model, 100), model

    (found, model), (expected, _) = (
        run(Masked(), TARGET, BEHAVIOR),
        run(FiniteMDPEnv(MDP), *map(restricted, (TARGET, BEHAVIOR))),
    )
    assert found == pytest.approx(expected, rel=1e-5)
    assert model.predict(MDP.features, action_masks=[False, True, False])[0].tolist() == [1] * 4
    assert "masks" in model.estimate(MDP.features[:1]).warnings[0]


def test_action_values_need_a_target_that_obeys_the_masks_by_itself():
    TDC("LinearPolicy", Masked(), action_values=True, target_policy=restricted(TARGET), behavior_policy=BEHAVIOR).learn(
        30
    )
    with pytest.raises(ValueError, match="depends on the environment's action masks"):
        TDC("LinearPolicy", Masked(), action_values=True, target_policy=TARGET).learn(30)


def test_a_log_under_masks_remembers_the_policy_that_really_acted():
    def objective(log):
        callback = GradientNormCallback()
        TDC("LinearPolicy", None, target_policy=restricted(TARGET)).learn_from(log, 0, callback=callback)
        return callback.history["exact/objective"][0]

    expected = objective(Transitions.from_mdp(MDP, restricted(BEHAVIOR), 5))
    assert objective(Transitions.collect(Masked(), BEHAVIOR, 50)) == pytest.approx(expected)


def test_masks_that_depend_on_more_than_the_state_are_refused():
    generator = np.random.default_rng(0)
    with pytest.raises(ValueError, match="depend on more than the state"):
        stac(ActionMasker(garnet(), lambda _: [True, generator.random() < 0.5])).learn(1, GradientNormCallback())


def test_exact_diagnostics_follow_a_target_that_changes_in_mid_run():
    def build(target):
        return TDC("LinearPolicy", FiniteMDPEnv(MDP), 0, target_policy=target, behavior_policy=BEHAVIOR).learn(1)

    model = build(BEHAVIOR)
    probe = Probe(model, None, 0, None)
    model.target_policy = TARGET
    assert probe().objective == Probe(build(TARGET), None, 0, None)().objective


@pytest.mark.parametrize("algo", [STAC, TDC, A2C])
def test_estimates_in_an_integer_box(algo):
    def make():
        toy = Toy(action_space=spaces.Box(0, 4, (1,), np.int64))
        return gym.wrappers.TransformAction(toy, lambda action: action.round().astype(np.int64), None)

    callbacks = [kind(eval_env=make(), n_steps=200) for kind in (GradientNormCallback, TrackingErrorCallback)]
    (stac(make()) if algo is STAC else algo("MlpPolicy", make(), seed=0)).learn(5, callbacks)
    assert all(np.isfinite(values).all() for callback in callbacks for values in callback.history.values())
    if algo is STAC:  # Its first policy is symmetric about the middle.
        assert callbacks[0].history["estimated/objective"][0] == pytest.approx(2, abs=0.3)


def test_collect_copies_what_a_vector_writes_over():
    class InPlace(VecEnvWrapper):
        def reset(self):
            self.state, self.pay = self.venv.reset(), np.zeros(self.num_envs, np.float32)
            return self.state

        def step_wait(self):
            self.state[:], self.pay[:], dones, infos = self.venv.step_wait()
            return self.state, self.pay, dones, infos

    plain = Transitions.collect(make_vec_env(lambda: Toy(ends=4), 2), None, 21, seed=0)
    reused = Transitions.collect(InPlace(make_vec_env(lambda: Toy(ends=4), 2)), None, 21, seed=0)
    np.testing.assert_equal(vars(reused), vars(plain))


@pytest.mark.parametrize(
    "call",
    [
        lambda: Transitions.collect("Pendulum-v1", None, 10**10),
        lambda: Transitions.from_mdp(MDP, None, 10**10),
        lambda: stac(garnet()).learn(1, GradientNormCallback(eval_env=garnet(), n_steps=10**9)),
    ],
)
def test_sizes_past_a_limit_are_refused_at_once(call):
    with pytest.raises(ValueError, match="the limit"):
        call()
