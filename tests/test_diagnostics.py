import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import oracles
from helpers import SKEWED, SMALL, UNIFORM, Toy, finite_differences, garnet, random_mdp, random_policy, weights
from sb3_tdac import GTD2, STAC, TD, TDAC, TDC, TDRC, Transitions, presets
from sb3_tdac.callbacks import GradientNormCallback, Probe, TrackingErrorCallback, UpdateVarianceCallback
from tdac_envs import FiniteMDP, FiniteMDPEnv
from test_tdc_update import NET, PLAIN, omega, one_row

MDP = random_mdp(0)
TARGET, BEHAVIOR = random_policy(1, MDP), random_policy(2, MDP)


def measured(model, steps, **options):
    """The last value of each key, without its prefix."""
    callbacks = [GradientNormCallback(10**6, **options), TrackingErrorCallback(10**6, **options)]
    callbacks += [UpdateVarianceCallback(10**6)] * (type(model) not in (PPO, A2C, TDAC) and "eval_env" not in options)
    model.learn(steps, callbacks)
    return {key.split("/")[-1]: values[-1] for callback in callbacks for key, values in callback.history.items()}


def evaluator(rule, **options):
    options = {"target_policy": TARGET, "behavior_policy": BEHAVIOR, "policy_kwargs": NET, "seed": 0} | options
    options.setdefault("center_rewards", False)
    return rule("MlpPolicy", FiniteMDPEnv(MDP), 0.02, aux_learning_rate=0.05, gamma=0.9, **options)


@pytest.mark.parametrize("ridge", [0, 0.01])
@pytest.mark.parametrize("action_values", [False, True])
def test_tdcs_diagnostics_match_their_definitions(ridge, action_values):
    model = evaluator(TDC, action_values=action_values)
    found, theta = measured(model, 40, ridge=ridge), weights(model)

    def value(w):
        return oracles.tanh_net(w, MDP.features, (2, 3, 1 + action_values)).squeeze()

    def objective(w):
        return oracles.projected_error(value, w, MDP, TARGET, BEHAVIOR, 0.9, ridge)

    gradient = finite_differences(lambda w: objective(w)[0], theta)
    assert Probe(model, None, 0, ridge)().gradient.numpy() == pytest.approx(gradient, abs=1e-5)
    assert (found["objective"], found["grad_norm_sq"]) == pytest.approx(
        (objective(theta)[0], gradient @ gradient), rel=1e-4
    )
    assert found["tracking_error_sq"] == pytest.approx(
        np.sum((omega(model).numpy() - objective(theta)[1]) ** 2), rel=1e-5
    )
    mu = oracles.visits(MDP, BEHAVIOR)
    lags = oracles.jacobian(value, theta) @ (omega(model).numpy() - objective(theta)[1])
    shares = mu[:, None] * BEHAVIOR if action_values else mu
    assert found["tracking_error_mu_sq"] == pytest.approx(np.sum(shares * lags**2), rel=1e-5)
    errors = model.predict_values(MDP.features) - MDP.values(TARGET, 0.9)
    assert found["value_error_sq"] == pytest.approx(oracles.visits(MDP, BEHAVIOR) @ errors**2)


@pytest.mark.parametrize("rule", [TD, TDC, GTD2, TDRC])
@pytest.mark.parametrize("action_values", [False, True])
def test_update_variance_is_that_of_the_learners_own_steps(rule, action_values):
    model = evaluator(rule, action_values=action_values, **PLAIN | {"center_rewards": not action_values})
    found, start, steps, chances = measured(model, 40), copy.deepcopy(model.get_parameters()), [], []
    theta = weights(model)
    for s, a, t, chance, _ in oracles.outcomes(MDP, BEHAVIOR):
        model.set_parameters(start)
        steps.append((weights(model.learn_from(one_row(MDP, BEHAVIOR, s, a, t))) - theta) / 0.02)
        chances.append(chance)
    assert found["update_variance"] == pytest.approx(np.trace(np.cov(np.transpose(steps), aweights=chances, bias=True)))
    assert ("tracking_error_mu_sq" in found) == (rule is not TD)


def test_tdrcs_tracking_error_starts_as_the_squared_expected_td_error():
    model = TDRC("LinearPolicy", FiniteMDPEnv(MDP), target_policy=TARGET, behavior_policy=BEHAVIOR)
    expected = np.einsum("sa,sat,sat->s", TARGET, MDP.transitions, MDP.rewards)
    assert measured(model, 0)["tracking_error_mu_sq"] == pytest.approx(oracles.visits(MDP, BEHAVIOR) @ expected**2)


@pytest.mark.parametrize("delay", [0, 5])
def test_stacs_diagnostics_match_their_definitions(delay):
    options = presets.stac_theorem(400) | {"reset_delay": delay}
    options["policy_kwargs"] |= NET
    model = STAC("MlpPolicy", FiniteMDPEnv(MDP), seed=0, **options)
    found, (actor, critic), eta = measured(model, 60), np.split(weights(model), [17]), model.average_reward

    def table(theta):
        return oracles.softmax(oracles.tanh_net(theta, MDP.features, (2, 3, 2)))

    def objective(theta):
        return oracles.reward_per_step(MDP, table(theta), delay)

    gradient, values = finite_differences(objective, actor), oracles.tanh_net(critic, MDP.features, (2, 3, 1))[:, 0]
    assert Probe(model, None, 0, None)().gradient.numpy() == pytest.approx(gradient, abs=1e-7)
    assert (found["objective"], found["grad_norm_sq"]) == pytest.approx((objective(actor), gradient @ gradient))
    assert found["average_reward_error_sq"] == pytest.approx((eta - objective(actor)) ** 2)
    errors = values - MDP.differential_values(table(actor), delay)
    assert found["tracking_error_sq"] == pytest.approx(
        np.cov(errors, aweights=oracles.visits(MDP, table(actor)), bias=True)
    )
    scores, steps, chances = oracles.jacobian(lambda theta: np.log(table(theta)), actor), [], []
    for s, a, t, chance, reward in oracles.outcomes(MDP, table(actor)):
        for following, share in enumerate(MDP.start if MDP.terminal[t] else np.eye(4)[t]):
            steps.append((reward - eta * (1 + delay * MDP.terminal[t]) + values[following] - values[s]) * scores[s, a])
            chances.append(chance * share)
    assert found["update_variance"] == pytest.approx(np.trace(np.cov(np.transpose(steps), aweights=chances, bias=True)))


@pytest.mark.parametrize("algo", [PPO, A2C])
def test_ppo_and_a2c_are_judged_at_their_own_gamma_under_vec_normalize(algo):
    env = VecNormalize(make_vec_env(lambda: FiniteMDPEnv(MDP), 2), norm_reward=False)
    model = algo("MlpPolicy", env, n_steps=32, gamma=0.7, seed=0)
    found, seen = measured(model, 64), torch.tensor(env.normalize_obs(MDP.features))
    table = model.policy.get_distribution(seen).distribution.probs.detach().numpy()
    errors = model.policy.predict_values(seen).detach().numpy().ravel() - MDP.values(table, 0.7)
    assert found["objective"] == pytest.approx(oracles.reward_per_step(MDP, table.astype(float), 0), rel=1e-3)
    mu = MDP.stationary_distribution(table)
    assert found["value_error_sq"] == pytest.approx(mu @ errors**2, rel=1e-4)
    assert found["tracking_error_sq"] == pytest.approx(np.cov(errors, aweights=mu, bias=True), rel=1e-4)


@pytest.mark.parametrize("algo", [STAC, TDAC, TDC, TDRC, A2C])
@pytest.mark.parametrize("name", ["tdac/Garnet-v0", "Pendulum-v1"])
def test_diagnostics_never_change_the_run(algo, name):
    options = {"eval_env": name, "n_steps": 24} if name == "Pendulum-v1" else {}
    callbacks = [GradientNormCallback(15, **options), TrackingErrorCallback(15, **options)]
    plain, watched = (
        weights(algo("MlpPolicy", name, seed=0, policy_kwargs=dict(SMALL)).learn(30, c)) for c in (None, callbacks)
    )
    assert (plain == watched).all()
    assert np.isfinite(callbacks[0].history[f"{'estimated' if options else 'exact'}/grad_norm_sq"]).all()


@pytest.mark.parametrize(
    ("algo", "own"),
    [
        (STAC, {}),
        (TDAC, {}),
        (TDC, {"gamma": 0.5}),
        (TDC, {"per": "step", "trace_decay": 0.5}),
        (TDRC, {"gamma": 0.9, "action_values": True}),
    ],
)
def test_estimated_squares_are_never_negative_and_within_their_stated_error_of_the_exact_ones(algo, own):
    if algo in (TDC, TDRC):
        own = own | {"target_policy": SKEWED, "behavior_policy": UNIFORM}
    model = algo("MlpPolicy", garnet(n_features=None), seed=0, policy_kwargs=dict(SMALL), **own).learn(20)
    exact, scores = measured(model, 0), []
    for model.seed in range(4):
        found = measured(model, 0, eval_env=make_vec_env(lambda: garnet(n_features=None), 16), n_steps=8000)
        keys = [key for key in exact if f"{key}_stderr" in found]
        if algo is TDAC:  # Its estimated critic is compared with the value of the exploring policy, not of one action.
            keys.remove("tracking_error_sq")
        assert all(found[key] >= 0 for key in keys) and found["grad_norm_sq_stderr"] < exact["grad_norm_sq"]
        scores += [(found[key] - exact[key]) / found[f"{key}_stderr"] for key in keys]
    assert np.abs(scores).max() < 5 and 0.3 < np.std(scores) < 2


def test_estimates_at_their_defaults_take_a_fraction_of_the_runs_steps():
    watched, callback = Toy(), GradientNormCallback(eval_env=Toy(), n_steps=50)
    TD("LinearPolicy", watched).learn(1000, callback)
    assert callback.history["timesteps"] == [0, 500, 1000] and callback.eval_env.steps == 150


def test_a_model_that_counts_per_episode_is_judged_by_its_return():
    model = STAC("MlpPolicy", FiniteMDPEnv(MDP), per="episode", seed=0)
    found = measured(model, 50)
    table = model.policy.get_distribution(torch.tensor(MDP.features)).distribution.probs.detach().double().numpy()
    assert found["objective"] == pytest.approx(MDP.start @ MDP.values(table / table.sum(1, keepdims=True), 1), rel=1e-4)


def test_callbacks_fire_at_the_start_on_schedule_and_at_the_end():
    periodic, listed = GradientNormCallback(4), TrackingErrorCallback([3, 1, 99])
    model = TDC("LinearPolicy", make_vec_env(garnet, 2)).learn(18, [periodic, listed])
    assert (periodic.history["timesteps"], listed.history["timesteps"]) == ([0, 8, 16, 18], [0, 2, 6, 18])
    periodic = GradientNormCallback(4)
    model.learn_from(Transitions.from_mdp(garnet().unwrapped.mdp, UNIFORM, 8), callback=periodic)
    assert periodic.history["timesteps"] == [0, 4, 8]


def test_a_log_of_an_mdp_gives_exact_diagnostics_without_an_environment(tmp_path):
    Transitions.from_mdp(MDP, BEHAVIOR, 10).save(tmp_path / "log")
    callback, options = (
        GradientNormCallback(5),
        {"gamma": 0.9, "target_policy": TARGET, "policy_kwargs": NET, "seed": 0},
    )
    TDC("MlpPolicy", None, 0.02, **options).learn_from(Transitions.load(tmp_path / "log"), callback=callback)
    assert callback.history["exact/objective"][0] == pytest.approx(measured(evaluator(TDC), 0)["objective"])


class Halving(gym.Wrapper):
    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return observation / 2, info


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: STAC("MlpPolicy", "Pendulum-v1"), "pass eval_env"),
        (lambda: STAC("MlpPolicy", gym.wrappers.NormalizeObservation(garnet())), "ObservationWrapper"),
        (lambda: STAC("MlpPolicy", Halving(garnet())), "a wrapper changes them"),
        (lambda: STAC("MlpPolicy", VecFrameStack(make_vec_env(garnet), 2)), "VecFrameStack"),
        (lambda: DQN("MlpPolicy", garnet(), buffer_size=1), "STAC, PPO, A2C"),
        (lambda: TDC("MlpPolicy", garnet(n_states=400), policy_kwargs={"net_arch": [512, 512]}), "too large"),
    ],
)
def test_what_is_not_exact_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build().learn(1, GradientNormCallback())


def test_a_short_time_limit_earns_a_warning():
    ring = FiniteMDP(np.roll(np.eye(5), 1, axis=1)[:, None], np.zeros((5, 1)), start=np.eye(5)[0])
    with pytest.warns(UserWarning, match="time limit of 2 steps, 60%"):
        TDC("LinearPolicy", gym.wrappers.TimeLimit(FiniteMDPEnv(ring), 2)).learn(1, GradientNormCallback())
