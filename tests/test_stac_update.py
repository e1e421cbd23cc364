import copy
import inspect

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import integrate, stats
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

import oracles
from helpers import DOUBLE, Each, Toy, finite_differences, weights
from sb3_tdac import STAC, presets
from sb3_tdac.core.actions.truncated_normal import TruncatedNormal
from sb3_tdac.stac.algorithm_1 import Algorithm1

BOX = spaces.Box(0, 4, (1,), np.float64)


def literal(env, backend, network=None, **changes):
    settings = presets.stac_algorithm_1() | {"learning_rate": 0.1, "critic_learning_rate": 0.2}
    settings |= {"average_reward_learning_rate": 0.05, **changes}
    settings["policy_kwargs"] |= {"net_arch": [3], **DOUBLE, **(network or {})}
    return STAC("MlpPolicy", env, backend=backend, seed=0, **settings)


def split(model):
    return np.split(weights(model), [sum(p.numel() for p in model.policy.actor.parameters())])


def critic_value(observation):
    return lambda w: oracles.tanh_net(w, observation, (2, 3, 1))[0]


def test_one_transition_of_algorithm_1_by_hand(backend):
    env = Toy(action_space=BOX, reward=lambda *_: 2.0)
    model = literal(env, backend)
    actor, critic = split(model)
    model.learn(1)
    before, after = env.seen
    delta = 2 + critic_value(after)(critic) - critic_value(before)(critic)

    def log_prob(theta):
        mean = oracles.tanh_net(theta, before, (2, 3, 1))[0]
        return stats.truncnorm.logpdf(env.actions[0][0] / 2 - 1, -1 - mean, 1 - mean, loc=mean)

    assert split(model)[0] == pytest.approx(actor + 0.1 * delta * finite_differences(log_prob, actor), abs=1e-9)
    assert split(model)[1] == pytest.approx(critic + 0.2 * delta * oracles.jacobian(critic_value(before), critic))
    assert model.average_reward == pytest.approx(0.05 * 2)


@pytest.mark.parametrize("radius", [1e6, 0.05])
def test_the_engine_under_its_preset_is_the_printed_algorithm(backend, radius):
    env = Toy(reward=lambda step, action: np.float32(np.sin(step)) + action)
    model = literal(env, backend, projection_radius=radius)

    def network(weights, s, n_outputs):
        first, first_bias, last, last_bias = weights.split([6, 3, 3 * n_outputs, n_outputs])
        return last.view(n_outputs, 3) @ torch.tanh(first.view(3, 2) @ s + first_bias) + last_bias

    printed = Algorithm1(
        lambda omega, s: network(omega, s, 1)[0],
        lambda theta, a, s: network(theta, s, 2).log_softmax(0)[a],
        *map(torch.tensor, split(model)),
        *(0.1, 0.2, 0.05, radius),
    )
    model.learn(40)
    seen = torch.tensor(np.array(env.seen)).double()
    for step, action in enumerate(map(int, env.actions)):
        printed.update(seen[step], action, float(np.float32(env.reward(step + 1, action))), seen[step + 1])
    assert weights(model) == pytest.approx(torch.cat([printed.theta, printed.omega]).numpy(), abs=1e-9)
    assert model.average_reward == pytest.approx(printed.eta)


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize("source", ["reward", "td_error"])
@pytest.mark.parametrize("gamma", [1.0, 0.9])
def test_traces_entropy_and_resets_by_hand(backend, terminates, source, gamma):
    env = Toy(reward=lambda step, _: step - 2.5, ends=3, terminates=terminates)
    options = {"gamma": gamma, "trace_decay": 0.5, "ent_coef": 0.3, "reset_delay": 4, "average_reward_from": source}
    model = literal(env, backend, **options)
    (actor, critic), eta, actor_trace, critic_trace = split(model), 0, 0, 0
    model.learn(4)
    # The third step ends an episode: seen[3] is its last observation, and seen[4] the next one's first.
    for step, (here, there) in enumerate([(0, 1), (1, 2), (2, 4 if terminates else 3), (4, 5)]):
        delay, reward, value = 4 * (step == 2 and terminates), step - 1.5, critic_value(env.seen[here])
        delta = reward - eta * sum(gamma**k for k in range(delay + 1)) - value(critic)
        delta += gamma ** (1 + delay) * critic_value(env.seen[there])(critic)

        def objective(theta, here=here, step=step, delta=delta):
            pi = oracles.softmax(oracles.tanh_net(theta, env.seen[here], (2, 3, 2)))
            return np.log(pi[env.actions[step]]) - 0.3 * np.sign(delta) * (pi @ np.log(pi))

        decay = 0 if step == 3 else 0.5 * gamma
        actor_trace = decay * actor_trace + oracles.jacobian(objective, actor)
        critic_trace = decay * critic_trace + oracles.jacobian(value, critic)
        actor, critic = actor + 0.1 * delta * actor_trace, critic + 0.2 * delta * critic_trace
        eta += 0.05 * (reward - (1 + delay) * eta if source == "reward" else delta)
    assert weights(model) == pytest.approx(np.concatenate([actor, critic]))
    assert model.average_reward == pytest.approx(eta)


def test_several_environments_make_one_mean_update(backend):
    envs = [Toy(reward=lambda *_, r=r: r) for r in (1.0, -3.0)]
    model = literal(DummyVecEnv([lambda env=env: env for env in envs]), backend)
    critic = split(model)[1]
    model.learn(2)
    steps = [
        (r + critic_value(env.seen[1])(critic) - critic_value(env.seen[0])(critic))
        * oracles.jacobian(critic_value(env.seen[0]), critic)
        for env, r in zip(envs, (1, -3), strict=True)
    ]
    assert split(model)[1] == pytest.approx(critic + 0.2 * np.mean(steps, axis=0))


def test_the_critics_projection_binds_round_its_first_weights(backend):
    model = literal(Toy(), backend, projection_radius=0.01)
    first, distances = split(model)[1], []
    model.learn(30, Each(lambda _: distances.append(np.linalg.norm(split(model)[1] - first))))
    assert max(distances) == pytest.approx(0.01)


def test_equation_5_has_no_biases_and_a_fixed_output(backend):
    model = literal(Toy(action_space=BOX), backend, {"network": "equation_5", "net_arch": [4, 9]})
    output, before = model.policy.critic.layers[-1].weight.numpy().copy(), weights(model)
    first, second = np.split(split(model.learn(20))[1], [8])
    s = np.array([0.3, -0.5])
    expected = output @ (np.tanh(second.reshape(9, 4) @ np.tanh(first.reshape(4, 2) @ s) / 2) / 3) / 3
    assert model.policy.predict_values(torch.tensor(s[None])).item() == pytest.approx(expected[0])
    assert (weights(model) != before).all()


@pytest.mark.parametrize(("mean", "std"), [(0.3, 1), (-0.9, 0.05), (0, 30), (3, 0.5), (-9, 0.1), (60, 0.2)])
def test_truncated_gaussian_matches_scipy(mean, std):
    oracle = stats.truncnorm((-1 - mean) / std, (1 - mean) / std, mean, std)
    ours = TruncatedNormal(*torch.tensor([[mean], [std], [-1], [1]], dtype=torch.float64))
    shares = np.array([1e-4, 0.2, 0.5, 0.9, 0.9999])
    points = oracle.ppf(shares)
    assert ours.icdf(torch.tensor(shares)).numpy() == pytest.approx(points, abs=1e-9)
    assert ours.log_prob(torch.tensor(points)).numpy() == pytest.approx(oracle.logpdf(points), abs=1e-8)
    entropy = -integrate.quad(lambda share: oracle.logpdf(oracle.ppf(share)), 0, 1, epsabs=1e-5)[0]
    assert ours.entropy().item() == pytest.approx(entropy, abs=1e-4)


@pytest.mark.parametrize("mean", [0.4, -40.0])
def test_learn_samples_and_scores_the_truncated_gaussian_also_far_in_the_tail(backend, mean):
    env = Toy(action_space=BOX, reward=lambda *_: 1.0)
    model = literal(
        env, backend, {"net_arch": []}, learning_rate=0, critic_learning_rate=0, average_reward_learning_rate=0
    )
    model.policy.load_from_vector(np.array([0, 0, mean, 0, 0, 0]))
    model.learn(400)
    assert stats.kstest(np.ravel(env.actions) / 2 - 1, stats.truncnorm(-1 - mean, 1 - mean, mean).cdf).pvalue > 1e-3
    model.learning_rate = 1
    model.learn(1)
    score = env.actions[-1][0] / 2 - 1 - stats.truncnorm.mean(-1 - mean, 1 - mean, mean)
    assert weights(model)[2] - mean == pytest.approx(score, abs=1e-8)


def test_the_score_is_the_gradient_of_evaluate_actions_at_the_executed_action(backend):
    env = Toy(action_space=spaces.Box(-3, 1, (2,), np.float32))
    model = STAC(
        "MlpPolicy", env, step_rule="sgd", trace_decay=0, ent_coef=0, seed=0, backend=backend, policy_kwargs=DOUBLE
    )
    before = model.learn(20).policy.__class__(**model.policy._get_constructor_parameters())
    before.load_state_dict(model.policy.state_dict())
    actor = split(model)[0]
    model.learn(1, reset_num_timesteps=False)
    _, log_prob, _ = before.evaluate_actions(torch.tensor(env.seen[-2][None]), torch.tensor(env.actions[-1][None]))
    score = torch.cat([part.ravel() for part in torch.autograd.grad(log_prob, list(before.actor.parameters()))]).numpy()
    change = split(model)[0] - actor
    assert abs(change @ score) / np.linalg.norm(change) / np.linalg.norm(score) == pytest.approx(1, abs=1e-10)


@pytest.mark.parametrize(("scale", "stretch", "shift"), [(1000, 1, 0), (0.001, 1, 0), (1, 1000, 5000), (1, 1e-3, -7)])
def test_the_units_of_rewards_and_observations_do_not_matter(scale, stretch, shift):
    def run(scale, stretch, shift):
        env = gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda r: scale * r)
        space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
        env = gym.wrappers.TransformObservation(env, lambda o: o.astype(float) * stretch + shift, space)
        return STAC("MlpPolicy", env, seed=0, policy_kwargs=DOUBLE).learn(300)

    plain, changed = run(1, 1, 0), run(scale, stretch, shift)
    assert weights(changed) == pytest.approx(weights(plain), abs=1e-4)
    assert changed.average_reward == pytest.approx(scale * plain.average_reward, rel=1e-4)


def test_by_default_each_environments_transition_is_an_update_of_its_own(backend):
    model = STAC("MlpPolicy", DummyVecEnv([Toy] * 4), seed=0, backend=backend).learn(12)
    assert model._n_updates == 12


@pytest.mark.parametrize("size", [1, 4])
def test_the_actors_step_is_its_bound_over_the_norm_of_its_score_where_that_is_less_than_its_rate(backend, size):
    """The first normalised step moves every weight by the rate."""

    def first_step(rate):
        options = {"seed": 0, "backend": backend, "normalize_rewards": False, "policy_kwargs": DOUBLE}
        env = Toy(action_space=spaces.Box(-1, 1, (size,)), reward=lambda *_: 1.0)
        model = STAC("MlpPolicy", env, rate, normalize_observations=False, ent_coef=0.2, **options)
        before, policy = split(model)[0], copy.deepcopy(model.policy)
        moved = np.abs(split(model.learn(1))[0] - before).max()
        seen, taken = torch.tensor(env.seen[0][None]), torch.tensor(np.array(env.actions))
        _, log_prob, entropy = policy.evaluate_actions(seen, taken)
        gradient = torch.autograd.grad(log_prob + 0.2 * entropy, list(policy.actor.parameters()))
        return moved, torch.cat([part.ravel() for part in gradient]).norm().item()

    assert first_step(1e-5)[0] == pytest.approx(1e-5)
    moved, norm = first_step(1.0)
    assert moved == pytest.approx(3e-3 * size**0.5 / norm, rel=0.01)


@pytest.mark.parametrize("name", ["use_sde", "n_steps", "gae_lambda", "clip_range", "max_grad_norm"])
def test_an_argument_of_ppo_is_accepted_at_its_default_and_else_says_what_to_write(name):
    default = inspect.signature(PPO).parameters[name].default
    assert STAC("MlpPolicy", Toy(), **{name: default}).learn(1).num_timesteps == 1
    with pytest.raises(TypeError, match=r"would have no effect.*(Leave it out|write action_repeat)"):
        STAC("MlpPolicy", Toy(), **{name: default + 1})
