import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import oracles
from helpers import DOUBLE, SKEWED, UNIFORM, Each, Toy, finite_differences, garnet, random_mdp, random_policy, weights
from sb3_tdac import GTD2, TD, TDC, TDRC, DivergenceError, Transitions, presets
from sb3_tdac.tdc import sources
from sb3_tdac.tdc.algorithm_2 import Algorithm2
from tdac_envs import FiniteMDP, FiniteMDPEnv

PLAIN = {"step_rule": "sgd", "normalize_rewards": False, "normalize_observations": False, "center_rewards": False}
NET = {"net_arch": [3], **DOUBLE}


def omega(model):
    return next(model._state.aux.parameters()).data


def one_row(mdp, behavior, s, a, t):
    return Transitions(
        observations=mdp.features[[s]],
        actions=[a],
        rewards=[mdp.rewards[s, a, t]],
        next_observations=mdp.features[[t]],
        terminations=[mdp.terminal[t]],
        truncations=[False],
        behavior_log_probs=[np.log(behavior[s, a])],
    )


@pytest.mark.parametrize("rule", [TDC, GTD2])
@pytest.mark.parametrize("action_values", [False, True])
def test_expected_step_descends_the_projected_bellman_error(backend, rule, action_values):
    mdp = random_mdp(0)
    target, behavior = random_policy(1, mdp), random_policy(2, mdp)
    options = {"action_values": action_values, "backend": backend, "policy_kwargs": NET, "seed": 0}
    model = rule("MlpPolicy", FiniteMDPEnv(mdp), 1.0, gamma=0.9, target_policy=target, **PLAIN, **options)

    def objective(theta):
        def value(w):
            return oracles.tanh_net(w, mdp.features, (2, 3, 1 + action_values)).squeeze()

        return oracles.projected_error(value, theta, mdp, target, behavior, 0.9, 0)

    theta, mean = weights(model), 0
    for s, a, t, chance, _ in oracles.outcomes(mdp, behavior):
        model.policy.load_from_vector(theta)
        omega(model).copy_(torch.tensor(objective(theta)[1]))
        mean += chance * (weights(model.learn_from(one_row(mdp, behavior, s, a, t))) - theta)
    assert mean == pytest.approx(-finite_differences(lambda w: objective(w)[0], theta) / 2, abs=1e-5)


@pytest.mark.parametrize("rule", [TD, TDC, GTD2])
def test_one_transition_by_hand(backend, rule):
    mdp = random_mdp(3)
    target, behavior = random_policy(1, mdp), random_policy(2, mdp)
    options = {
        "aux_learning_rate": 0.3,
        "gamma": 0.9,
        "target_policy": target,
        "backend": backend,
        "policy_kwargs": NET,
    }
    model = rule("MlpPolicy", FiniteMDPEnv(mdp), 0.1, **PLAIN, **options)
    theta, w = weights(model), np.linspace(-1, 1, 13)
    omega(model).copy_(torch.tensor(w))
    model.learn_from(one_row(mdp, behavior, 0, 1, 2))

    def value(theta):
        return oracles.tanh_net(theta, mdp.features, (2, 3, 1))[:, 0]

    phi, _, next_phi, _ = oracles.jacobian(value, theta)
    hessian = finite_differences(lambda point: oracles.jacobian(value, point)[0], theta)
    rho, delta = target[0, 1] / behavior[0, 1], mdp.rewards[0, 1, 2] + 0.9 * value(theta)[2] - value(theta)[0]
    h = (rho * delta - phi @ w) * hessian @ w
    direction = {
        TD: rho * delta * phi,
        TDC: rho * delta * phi - 0.9 * rho * (phi @ w) * next_phi - h,
        GTD2: (phi @ w) * (phi - 0.9 * rho * next_phi) - h,
    }[rule]
    assert weights(model) == pytest.approx(theta + 0.1 * direction)
    assert omega(model).numpy() == pytest.approx(w if rule is TD else w + 0.3 * (rho * delta - phi @ w) * phi)


@pytest.mark.parametrize("step_rule", ["sgd", "adagrad", "rms"])
def test_linear_tdrc_and_the_step_rules_by_hand(backend, step_rule):
    mdp = random_mdp(3)
    target, behavior = random_policy(1, mdp), random_policy(2, mdp)
    log = Transitions.from_mdp(mdp, behavior, 6, seed=0)
    options = {"aux_regularization": 0.7, "gamma": 0.9, "target_policy": target, "policy_kwargs": DOUBLE}
    model = TDRC("LinearPolicy", None, 0.1, backend=backend, **PLAIN | {"step_rule": step_rule}, **options)
    model.learn_from(log, sampling="sequential")
    both, squares = np.zeros((2, 2)), 1e-30
    for i, (x, y) in enumerate(zip(log.observations, log.next_observations, strict=True)):
        (theta, psi), s, a = both, np.argmax((mdp.features == x).all(1)), log.actions[i]
        rho, gamma = target[s, a] / behavior[s, a], 0.9 * ~log.terminations[i]
        delta = log.rewards[i] + gamma * theta @ y - theta @ x
        steps = np.array([rho * (delta * x - gamma * (psi @ x) * y), (rho * delta - psi @ x) * x - 0.7 * psi])
        squares = squares + steps**2
        both = (
            both + 0.1 * steps / {"sgd": 1, "adagrad": np.sqrt(squares), "rms": np.sqrt(squares / (i + 1))}[step_rule]
        )
    assert weights(model) == pytest.approx(both[0], rel=1e-5)


def test_the_projection_of_omega_binds(backend):
    model, norms = TDC("MlpPolicy", garnet(), projection_radius=0.001, backend=backend, policy_kwargs=NET), []
    model.learn(30, Each(lambda _: norms.append(model.policy and float(omega(model).norm()))))
    assert max(norms) == pytest.approx(0.001)


def test_off_policy_tdc_finds_the_targets_values():
    env = garnet(n_features=None)
    mdp = env.unwrapped.mdp
    target = 0.1 + 0.8 * np.eye(2)[mdp.rewards.argmax(1)]
    model = TDC("LinearPolicy", env, lambda left: 0.05 * left, gamma=0.8, target_policy=target, seed=0)
    model.learn_from(Transitions.from_mdp(mdp, UNIFORM, 300_000, seed=0), sampling="sequential")
    assert model.predict_values(mdp.features) == pytest.approx(mdp.values(target, 0.8), rel=0.02)
    assert (mdp.values(UNIFORM, 0.8) / mdp.values(target, 0.8) < 0.9).all()


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1", "tdac/Garnet-v0"])
def test_tdcs_defaults_are_stable_on_its_default_network(name):
    log = Transitions.collect(name, None, 3000, seed=0)
    values = TDC("MlpPolicy", name, seed=0).learn_from(log, 100_000).predict_values(log.observations)
    assert np.abs(values).max() < 110 * np.abs(log.rewards).max()
    assert np.sign(values.mean()) == np.sign(log.rewards.mean())


@pytest.mark.slow
def test_tdcs_plain_ball_holds_it_where_values_are_in_the_hundreds():
    log = Transitions.collect("Pendulum-v1", None, 3000, seed=0)
    model = TDC("MlpPolicy", None, action_values=True, seed=0, **PLAIN).learn_from(log, 300_000)
    assert -1700 < model.predict_values(log.observations[:100]).mean() < -100


@pytest.mark.parametrize("rule", [TD, TDC, TDRC])
def test_on_bairds_example_only_td_diverges(rule):
    mdp = gym.make("tdac/Baird-v0").unwrapped.mdp
    model = rule("LinearPolicy", FiniteMDPEnv(mdp), 0.005, target_policy=np.tile([0, 1], (7, 1)), seed=0, **PLAIN)
    model.policy.load_from_vector(np.array([1, 1, 1, 1, 1, 1, 10, 1]))
    model.learn_from(Transitions.from_mdp(mdp, np.tile([6 / 7, 1 / 7], (7, 1)), 10_000, seed=0), sampling="sequential")
    peak = np.abs(model.predict_values(mdp.features)).max()
    assert peak > 1000 if rule is TD else peak < 12


@pytest.mark.parametrize("rule", [TD, TDC, TDRC])
def test_on_the_third_spiral_only_td_diverges(rule):
    env, peaks = gym.make("tdac/Spiral-v0", direction=-1), []
    own = {"aux_regularization": 0.01, **PLAIN} if rule is TDRC else {}
    model = rule("SpiralPolicy", env, seed=0, **presets.tdc_spiral("divergent") | own)

    def watch(callback):
        if callback.n_calls % 10 == 0:
            peaks.append(np.abs(model.predict_values(np.eye(3))).max())
        return bool(max(peaks, default=0) < 20)

    log = Transitions.from_mdp(env.unwrapped.mdp, None, 10_000, seed=0)
    model.learn_from(log, sampling="sequential", callback=Each(watch))
    assert max(peaks) >= 20 if rule is TD else max(peaks) < 3


def test_tdrcs_second_network_fits_a_td_error_that_depends_on_the_state():
    mdp = FiniteMDP(np.full((3, 1, 3), 1 / 3), [[1], [-1], [0]], [[-1], [0.1], [1]])
    model = TDRC("MlpPolicy", None, 0, aux_learning_rate=0.02, center_rewards=False, gamma=0, seed=0)
    model.learn_from(Transitions.from_mdp(mdp, None, 20_000, seed=0))
    policy = model.policy
    fitted = model._state.aux(policy._inputs(policy._encode(mdp.features.copy()))).detach().numpy().ravel()
    assert fitted * policy.normalizer.scale.item() == pytest.approx(
        [1, -1, 0] - model.predict_values(mdp.features), abs=0.25
    )


def test_tdrc_says_to_lower_kappa_where_it_loses_tdcs_guarantee():
    log = Transitions(
        observations=[[1.0]], actions=[0], rewards=[1], next_observations=[[2.0]], terminations=[0], truncations=[0]
    )
    options = {"gamma": 0.9, "action_values": True, "aux_learning_rate": 0.1, **PLAIN}
    with pytest.raises(DivergenceError, match="lower aux_regularization"):
        TDRC("LinearPolicy", None, 0.01, **options).learn_from(log, 100_000)
    assert weights(TDRC("LinearPolicy", None, 0.01, aux_regularization=0.1, **options).learn_from(log, 100_000)) == (
        pytest.approx(1 / (1 - 1.8), rel=1e-3)
    )


@pytest.mark.parametrize("scale", [1e-3, 1e3])
@pytest.mark.parametrize("policy", ["LinearPolicy", "MlpPolicy"])
def test_tdrcs_defaults_are_accurate_with_rare_rewards_of_any_size(policy, scale):
    mdp = FiniteMDP(np.tile([0.499, 0.499, 0.002], (3, 1, 1)), np.tile([0, 0, scale], (3, 1, 1)))
    log = Transitions.from_mdp(mdp, None, 200_000, seed=0)
    model = TDRC(policy, None, gamma=0.9, seed=0).learn_from(log, sampling="sequential")
    assert model.predict_values(mdp.features[:2]) == pytest.approx(10 * log.rewards.mean(), rel=0.15)


def test_a_time_limit_is_bootstrapped_and_a_termination_is_not(backend):
    def value(terminates):
        env = Toy(spaces.Discrete(1), reward=lambda *_: 1.0, ends=8, terminates=terminates)
        model = TD("LinearPolicy", env, lambda left: 0.3 * left, gamma=0.9, backend=backend)
        return model.learn(800).predict_values(0)[0]

    assert value(False) == pytest.approx(10, rel=0.01)
    assert value(True) == pytest.approx(1 / (1 - 0.9 * 7 / 8), rel=0.03)


@pytest.mark.parametrize("from_log", [False, True])
def test_the_result_does_not_depend_on_the_size_of_blocks(monkeypatch, from_log):
    def run(callback=None):
        model = TDRC("MlpPolicy", "Pendulum-v1", action_values=True, seed=0)
        log = Transitions.collect("Pendulum-v1", None, 50, seed=0)
        return weights(model.learn_from(log, 250, callback=callback) if from_log else model.learn(250, callback))

    whole, looked_at = run(), run(Each(lambda c: c.n_calls % 9 or c.model.predict_values(np.zeros(3))))
    monkeypatch.setattr(sources, "BLOCK_ROWS", 7)
    assert (run() == whole).all() and (looked_at == whole).all()


def test_the_random_stop_is_uniform_and_gives_that_iterate():
    model = TDC("LinearPolicy", garnet(), seed=0)
    stops = [model.learn(4, random_stop=True).num_timesteps for _ in range(200)]
    assert np.bincount(stops) == pytest.approx([50] * 4, abs=20)
    stopped = TDC("LinearPolicy", garnet(), 0.01, seed=1).learn(500, random_stop=True)
    assert weights(stopped) == weights(TDC("LinearPolicy", garnet(), 0.01, seed=1).learn(stopped.num_timesteps))


class Quadratic(nn.Module):
    def __init__(self, observation_space, start):
        super().__init__()
        self.root = nn.Parameter(torch.full(observation_space.shape, start))

    def forward(self, observations):
        return (observations @ self.root) ** 2


def test_a_users_own_network_learns():
    env = garnet(n_features=None)
    network = {"value_net_class": Quadratic, "value_net_kwargs": {"start": 1.0}}
    model = TDC("MlpPolicy", env, 0.02, gamma=0.2, target_policy=SKEWED, policy_kwargs=network, seed=0, **PLAIN)
    model.learn(2000)
    mdp = env.unwrapped.mdp
    assert isinstance(model.policy.value_net, Quadratic) and model.active_backend == "torch"
    assert model.predict_values(mdp.features) == pytest.approx(mdp.values(SKEWED, 0.2), abs=0.15)


def test_value_net_holds_theta_and_maps_raw_observations_to_values():
    model, observations = TDRC("MlpPolicy", "CartPole-v1").learn(100), np.random.default_rng(0).normal(size=(3, 4))
    net = model.policy.value_net
    assert net(torch.tensor(observations)).detach().numpy() == pytest.approx(model.predict_values(observations))
    assert sum(tensor.numel() for tensor in net.state_dict().values()) == len(weights(model))
    assert len(weights(TDC("MlpPolicy", garnet(), **presets.tdc_garnet()))) == 23


def test_a_subclass_with_its_own_rule_runs_on_torch_and_saves_its_state(tmp_path):
    class Counting(TDC):
        calls = 0

        def directions(self, step):
            self.calls += 1
            return super().directions(step)

    model = Counting("LinearPolicy", garnet(), seed=0).learn(20)
    assert model.active_backend == "torch"
    assert weights(model) == pytest.approx(weights(TDC("LinearPolicy", garnet(), seed=0, **PLAIN).learn(20)))
    model.save(tmp_path / "model")
    assert Counting.load(tmp_path / "model").calls == 20
    with pytest.raises(ValueError, match="own update rule"):
        Counting("LinearPolicy", garnet(), backend="compiled")


def test_the_preset_is_algorithm_2_as_printed(backend):
    mdp = random_mdp(0, terminal=False)
    target, behavior = random_policy(1, mdp), random_policy(2, mdp)
    log = Transitions.from_mdp(mdp, behavior, 30, iid=True, seed=0)
    settings = presets.tdc_algorithm_2() | {"projection_radius": 0.1, "gamma": 0.9}
    settings["policy_kwargs"] |= NET
    model = TDC("MlpPolicy", FiniteMDPEnv(mdp), target_policy=target, backend=backend, seed=0, **settings)

    def value(theta, s):
        return theta[9:12] @ torch.tanh(theta[:6].reshape(3, 2) @ s + theta[6:9]) + theta[12]

    printed = Algorithm2(value, torch.tensor(weights(model)), torch.zeros(13).double(), 0.01, 0.05, 0.9, 0.1)
    for x, a, r, y in zip(log.observations, log.actions, log.rewards, log.next_observations, strict=True):
        s = np.argmax((mdp.features == x).all(1))
        printed.update(torch.tensor(x).double(), float(r), torch.tensor(y).double(), target[s, a] / behavior[s, a])
    assert weights(model.learn_from(log, sampling="sequential")) == pytest.approx(printed.theta.numpy())
    assert omega(model).numpy() == pytest.approx(printed.omega.numpy())
