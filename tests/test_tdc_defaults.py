"""Centring, traces and reward per step against their definitions, and what the defaults give."""

import io
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch

import oracles
from helpers import DOUBLE, SKEWED, UNIFORM, Each, finite_differences, garnet, random_mdp, random_policy, weights
from sb3_tdac import GTD2, TD, TDC, TDRC, DivergenceError, RunWarning, Transitions, presets
from sb3_tdac.callbacks import Probe
from sb3_tdac.tdc.centering import BASELINE, LEVEL
from tdac_envs import FiniteMDP, FiniteMDPEnv
from test_tdc_update import NET, PLAIN, omega, one_row

pytestmark = pytest.mark.filterwarnings("ignore:.*not converged")

MDP = random_mdp(0)
TARGET, BEHAVIOR = random_policy(1, MDP), random_policy(2, MDP)
POLICIES = {"target_policy": TARGET, "behavior_policy": BEHAVIOR}
ONE_HOT = garnet(n_features=None).unwrapped.mdp
RULES = pytest.mark.parametrize("rule", [TD, TDC, GTD2, TDRC])


def on_garnet(rule, policy="LinearPolicy", mdp=ONE_HOT, **options):
    return rule(policy, FiniteMDPEnv(mdp), target_policy=SKEWED, behavior_policy=UNIFORM, seed=0, **options)


def value(theta):
    return oracles.tanh_net(theta, MDP.features, (2, 3, 1))[:, 0]


def centred_objective(theta, per_step=False, decay=0.0, mean_error=0.0):
    """J, omega(theta), the level that gives the TD error this mean, and the baseline; gamma is 0.9."""
    mu, chances = oracles.visits(MDP, BEHAVIOR), np.einsum("sa,sat->st", TARGET, MDP.transitions)
    rewards = np.einsum("sa,sat,sat->s", TARGET, MDP.transitions, MDP.rewards)
    going_on = chances * ~MDP.terminal * (1 if per_step else 0.9)
    moves = going_on + per_step * np.outer(chances @ MDP.terminal, MDP.start)
    spans = np.ones(4) if per_step else 1 - moves.sum(axis=1)
    errors = rewards + moves @ value(theta) - value(theta)
    level = (mu @ errors - mean_error) / (mu @ spans)
    returns = sum(np.linalg.matrix_power(decay * going_on, k) for k in range(60)) @ (errors - level * spans)
    phi = oracles.jacobian(value, theta)
    best = np.linalg.pinv(phi.T @ (mu[:, None] * phi), rcond=1e-10) @ phi.T @ (mu * returns)
    return (mu * returns) @ phi @ best, best, level, (mu * spans) @ phi @ best / (mu @ spans), mu @ errors, mu @ spans


@pytest.mark.parametrize("rule", [TDC, GTD2])
def test_with_centring_the_expected_step_still_descends_the_projected_bellman_error(backend, rule):
    model = rule("MlpPolicy", FiniteMDPEnv(MDP), 1.0, gamma=0.9, backend=backend, policy_kwargs=NET, **POLICIES)
    theta, mean = weights(model), 0
    _, best, level, baseline, *_ = centred_objective(theta)
    for s, a, t, chance, _ in oracles.outcomes(MDP, BEHAVIOR):
        model.policy.load_from_vector(theta)
        omega(model).copy_(torch.tensor(best))
        model.policy.level.fill_(level)
        model._state.means[BASELINE] = baseline
        mean += chance * (weights(model.learn_from(one_row(MDP, BEHAVIOR, s, a, t))) - theta)
    assert abs(baseline) > 0.01
    assert mean == pytest.approx(-finite_differences(lambda w: centred_objective(w)[0], theta) / 2, abs=1e-5)


@pytest.mark.parametrize("per", [None, "step"])
@pytest.mark.parametrize("decay", [0.0, 0.6])
def test_exact_diagnostics_follow_the_level_and_the_traces(per, decay):
    options = {"gamma": 0.9, "per": per, "trace_decay": decay, "policy_kwargs": NET, "seed": 0}
    model = TDC("MlpPolicy", FiniteMDPEnv(MDP), 0.02, **options, **POLICIES).learn(40)
    theta, found = weights(model), Probe(model, None, 0, 0.0)()
    *_, uncentred, span = centred_objective(theta, bool(per))
    mean_error = uncentred - span * model._state.means[LEVEL].item()

    def objective(w):
        return centred_objective(w, bool(per), decay, mean_error)[0]

    assert found.objective == pytest.approx(objective(theta), rel=1e-5)
    assert found.gradient.numpy() == pytest.approx(finite_differences(objective, theta), abs=1e-5)
    errors = model.predict_values(MDP.features) - (MDP.differential_values(TARGET) if per else MDP.values(TARGET, 0.9))
    mu = oracles.visits(MDP, BEHAVIOR)
    assert found.value_error_sq == pytest.approx(mu @ (errors - bool(per) * (mu @ errors)) ** 2)


@pytest.mark.parametrize("rule", [TDC, GTD2])
@pytest.mark.parametrize("action_values", [False, True])
def test_with_traces_the_mean_step_descends_the_error_of_the_lambda_return(rule, action_values):
    options = {"aux_learning_rate": 0, "gamma": 0.9, "trace_decay": 0.6, "action_values": action_values, "seed": 0}
    model = rule("MlpPolicy", FiniteMDPEnv(MDP), 1e-12, policy_kwargs=NET, **options, **PLAIN, **POLICIES)
    model.projection_radius = None
    exact, theta = Probe(model.learn(0), None, 0, 0.0)(), weights(model)
    omega(model).copy_(exact.optimal_omega)
    mean = (weights(model.learn(400_000, log_interval=None)) - theta) / (400_000 * 1e-12)
    assert np.linalg.norm(mean + exact.gradient.numpy() / 2) < 0.05 * np.linalg.norm(mean)


def test_linear_tdc_with_traces_is_maeis_rule(backend):
    log = Transitions.from_mdp(MDP, BEHAVIOR, 40, seed=0)
    options = {"aux_learning_rate": 0.1, "gamma": 0.9, "trace_decay": 0.5, "policy_kwargs": DOUBLE, "backend": backend}
    model = TDC("LinearPolicy", None, 0.05, target_policy=TARGET, **options, **PLAIN).learn_from(log, 39)
    theta, w, z = np.zeros((3, 2))
    for i in range(39):
        x, y, a, gamma = log.observations[i], log.next_observations[i], log.actions[i], 0.9 * ~log.terminations[i]
        s = np.argmax((MDP.features == x).all(axis=1))
        z = TARGET[s, a] / BEHAVIOR[s, a] * (0.45 * z + x)
        delta = log.rewards[i] + gamma * theta @ y - theta @ x
        theta, w = theta + 0.05 * (delta * z - 0.5 * gamma * (z @ w) * y), w + 0.1 * (delta * z - (w @ x) * x)
        z = z * (gamma > 0)
    assert weights(model) == pytest.approx(theta, rel=1e-5)


@RULES
@pytest.mark.parametrize("options", [{"action_values": True}, {"per": "step"}])
def test_the_backends_agree_on_traces(rule, options):
    def run(backend):
        env = gym.wrappers.TimeLimit(FiniteMDPEnv(MDP), 4)
        network = {"net_arch": [9, 3], "activation_fn": torch.nn.Tanh, "layer_norm": True, **DOUBLE}
        model = rule("MlpPolicy", env, 0.01, trace_decay=0.7, backend=backend, policy_kwargs=network, seed=0, **own)
        return [*weights(model.learn(40)), *model._state.means.tolist()]

    own = options | POLICIES
    assert run("compiled") == pytest.approx(run("torch"), abs=1e-8)


@RULES
def test_traces_carry_a_late_reward_back(rule):
    moves = np.eye(51)[np.minimum(np.arange(51) + 1, 50), None]
    mdp = FiniteMDP(moves, np.arange(51)[:, None] == 49, start=np.eye(51)[0], terminal=np.arange(51) == 50)
    steps = 30_000 if rule in (TDC, GTD2) else 1000

    def error(decay):
        model = rule("LinearPolicy", FiniteMDPEnv(mdp), gamma=0.98, trace_decay=decay, seed=0).learn(steps)
        return np.linalg.norm(model.predict_values(mdp.features[:50]) - 0.98 ** np.arange(49, -1, -1))

    assert error(0.9) < error(0) / 2


def test_traces_refuse_data_that_cannot_serve_them():
    log = Transitions.from_mdp(ONE_HOT, UNIFORM, 20, seed=0)
    with pytest.raises(ValueError, match="leave no trace"):
        on_garnet(TD, trace_decay=0.5).learn_from(log, sampling="iid")
    log.behavior_log_probs = None
    with pytest.raises(ValueError, match="trace_decay=0"):
        TD("LinearPolicy", None, action_values=True, trace_decay=0.5).learn_from(log)


@RULES
@pytest.mark.parametrize("gamma", [0.9, 0.999])
@pytest.mark.parametrize("policy", ["LinearPolicy", pytest.param("MlpPolicy", marks=pytest.mark.slow)])
def test_the_defaults_find_the_values_of_garnet(rule, gamma, policy):
    with warnings.catch_warnings(action="error", category=RunWarning):
        found = on_garnet(rule, policy, gamma=gamma).learn(100_000).predict_values(ONE_HOT.features)
    truth = ONE_HOT.values(SKEWED, gamma)
    assert found == pytest.approx(truth, rel=0.02)
    assert (found - truth).std() < truth.std() / 5 or (rule, policy) == (GTD2, "MlpPolicy")


@pytest.mark.parametrize(("factor", "offset"), [(1e-6, 0), (-1e6, 0), (1, 1000)])
def test_the_defaults_do_not_depend_on_the_rewards_units(factor, offset):
    mdp = FiniteMDP(ONE_HOT.transitions, factor * ONE_HOT.rewards + offset)
    found = (on_garnet(TDC, mdp=mdp).learn(100_000).predict_values(mdp.features) - 100 * offset) / factor
    truth = ONE_HOT.values(SKEWED, 0.99)
    assert found == pytest.approx(truth, rel=0.02) and (found - truth).std() < truth.std() / 5


def test_many_short_calls_learn_as_one_long_one_does():
    model = on_garnet(TDC)
    for _ in range(20):
        model.learn(5000, reset_num_timesteps=False)
    errors = model.predict_values(ONE_HOT.features) - ONE_HOT.values(SKEWED, 0.99)
    assert errors.std() < ONE_HOT.values(SKEWED, 0.99).std() / 5 and np.abs(errors).max() < 2


@pytest.mark.parametrize("source", ["compiled", "python", "log"])
def test_reward_per_step_counts_the_restart_after_a_termination(source):
    mdp = FiniteMDP(MDP.transitions, MDP.rewards + 2 * np.arange(4)[:, None, None], None, np.eye(4)[0], MDP.terminal)
    model, n = TDC("LinearPolicy", FiniteMDPEnv(mdp), per="step", seed=0, **POLICIES), 30_000
    if source == "log":
        model.learn_from(Transitions.from_mdp(mdp, BEHAVIOR, n, seed=0), 10 * n)
    else:
        model.set_env(FiniteMDPEnv(mdp) if source == "compiled" else gym.Wrapper(FiniteMDPEnv(mdp)))
        assert model.learn(n).active_loop == source
    assert model.average_reward == pytest.approx(mdp.average_reward(TARGET), rel=0.03)
    assert (model.predict_values(mdp.features) - mdp.differential_values(TARGET))[:3].std() < 0.1


def test_reward_per_step_refuses_what_it_cannot_mean():
    with pytest.raises(ValueError, match="where its episodes start"):
        log = Transitions.from_mdp(MDP, BEHAVIOR, 500, iid=True, seed=0)
        TDC("LinearPolicy", None, per="step", **POLICIES).learn_from(log)
    with pytest.raises(ValueError, match="average_reward"):
        on_garnet(TDC, per="step").estimate(ONE_HOT.features)
    with pytest.raises(ValueError, match="Use 'step'"):
        on_garnet(TDC, per="episode")
    assert not hasattr(on_garnet(TDC), "average_reward")


@pytest.mark.parametrize("rule", [TDC, GTD2])
def test_the_defaults_converge_on_bairds_example(rule):
    policies = {"target_policy": np.tile([0, 1], (7, 1)), "behavior_policy": np.tile([6 / 7, 1 / 7], (7, 1))}
    model = rule("LinearPolicy", gym.make("tdac/Baird-v0", max_episode_steps=-1), seed=0, **policies)
    model.policy.load_from_vector(np.array([1, 1, 1, 1, 1, 1, 10, 1]))
    assert np.abs(model.learn(50_000).predict_values(model.env.get_attr("mdp")[0].features)).max() < 1


def test_tds_divergence_points_to_tdc():
    with pytest.raises(DivergenceError, match="Use TDC"):
        on_garnet(TD, **presets.tdc_algorithm_2() | {"learning_rate": 100}).learn(1000)


def test_centring_is_off_for_a_users_rule_and_for_a_users_steps_without_a_discount():
    class Own(TDC):
        def directions(self, step):
            return super().directions(step)

    assert on_garnet(TDC).center_rewards and on_garnet(Own, center_rewards=True).center_rewards
    assert not on_garnet(Own).center_rewards and not on_garnet(TDC, learning_rate=0.1, gamma=1).center_rewards


@pytest.mark.parametrize(("steps", "options"), [(500, {}), (500, {"per": "step"}), (50_000, presets.tdc_algorithm_2())])
def test_a_run_that_has_not_converged_says_so_when_it_is_read_even_after_saving(steps, options):
    model, file = on_garnet(TDC, **options), io.BytesIO()
    with warnings.catch_warnings(action="error", category=RunWarning):
        model.learn(5, Each(lambda _: model.predict_values(ONE_HOT.features) is not None))
        model.learn(steps).save(file)
    for one in model, TDC.load(file):
        with pytest.warns(RunWarning, match="not converged"):
            one.average_reward if one.per else one.predict_values(ONE_HOT.features)


def queue():
    """It mixes slowly, and the target keeps it far shorter than the uniform policy does."""
    down, up = (np.eye(20)[np.clip(np.arange(20) + move, 0, 19)] for move in (-1, 1))
    transitions = np.stack([0.6 * down + 0.4 * up, 0.4 * down + 0.6 * up], axis=1)
    return FiniteMDP(transitions, -np.tile(np.arange(20)[:, None], 2)), np.tile([0.8, 0.2], (20, 1))


def rare_endings():
    transitions = np.zeros((6, 2, 6))
    transitions[:5, :, :5], transitions[:5, :, 5] = 0.98 * ONE_HOT.transitions, 0.02
    rewards = 1e-4 * np.vstack([ONE_HOT.rewards, [0, 0]])
    return FiniteMDP(transitions, rewards, terminal=np.arange(6) == 5), np.vstack([SKEWED, [1, 0]])


def from_uniform_steps(rule, policy, problem, steps, seed=0, **options):
    mdp, target = problem
    policies = {"target_policy": target, "behavior_policy": np.full(target.shape, 0.5)}
    return rule(policy, FiniteMDPEnv(mdp), seed=seed, **policies, **options).learn(steps, log_interval=None)


@RULES
def test_the_defaults_find_undiscounted_values(rule):
    mdp, target = problem = rare_endings()
    found = from_uniform_steps(rule, "LinearPolicy", problem, 200_000, gamma=1).predict_values(mdp.features[:5])
    assert found == pytest.approx(mdp.values(target, 1)[:5], rel=0.1)


def test_the_level_does_not_run_away_before_the_first_termination():
    for seed in range(8):
        model = from_uniform_steps(TD, "LinearPolicy", rare_endings(), 0, seed, gamma=1)
        levels = []

        def until_an_ending(callback, levels=levels):
            levels.append(callback.model.policy.level.item())
            return not callback.locals["dones"].any()

        model.learn(60, Each(until_an_ending))
        assert np.abs(levels).max() < 1e-4 * 20_000


@pytest.mark.parametrize("policy", ["LinearPolicy", pytest.param("MlpPolicy", marks=pytest.mark.slow)])
def test_tdrc_finds_the_values_of_a_slowly_mixing_queue(policy):
    mdp, target = problem = queue()
    found, truth = (
        from_uniform_steps(TDRC, policy, problem, 100_000).predict_values(mdp.features),
        mdp.values(target, 0.99),
    )
    assert np.linalg.norm(found - truth) < 0.12 * np.linalg.norm(truth)


@pytest.mark.parametrize("options", [{}, {"per": "step"}])
def test_values_of_the_wrong_shape_get_a_warning_although_the_mean_td_error_is_0(options):
    model = from_uniform_steps(TDC, "LinearPolicy", queue(), 50_000, learning_rate=1e-3, **options)
    with pytest.warns(RunWarning, match="its values may be off"):
        model.predict_values(np.eye(20))


def test_values_can_be_read_after_a_call_with_no_steps():
    model = on_garnet(TDC).learn(5000).learn(0)
    assert model.predict_values(ONE_HOT.features) == pytest.approx(ONE_HOT.values(SKEWED, 0.99), rel=0.05)


def test_a_saved_model_holds_no_rows_unless_it_is_asked_to():
    def saved(n_rows, **options):
        log, file = Transitions.from_mdp(ONE_HOT, UNIFORM, n_rows, seed=0), io.BytesIO()
        model = TDRC("LinearPolicy", None, target_policy=SKEWED, trace_decay=0.5, seed=0).learn_from(log, 500)
        model.save(file, **options)
        return file, log, model.estimate(ONE_HOT.features)

    (small, _, _), (large, log, expected) = saved(200), saved(3000)
    assert abs(large.getbuffer().nbytes - small.getbuffer().nbytes) < 500
    loaded = TDRC.load(large)
    assert "learn_from(log, 0)" in loaded.estimate(ONE_HOT.features).warnings[0]
    assert loaded.learn_from(log, 0).estimate(ONE_HOT.features) == expected
    assert TDRC.load(saved(3000, include=["rows"])[0]).estimate(ONE_HOT.features) == expected
