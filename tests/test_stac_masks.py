"""STAC takes only allowed actions, and learns the policy that is left once the others are removed."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import oracles
from helpers import DOUBLE, SMALL, Each, Toy, weights
from sb3_tdac import STAC, evaluate_average_reward
from tdac_envs import CompiledEnv
from test_stac_update import critic_value, literal, split

# Each space with the number of values, and the first value, of its components.
SPACES = {
    "discrete": (spaces.Discrete(4, start=-1), [4], [-1]),
    "multi": (spaces.MultiDiscrete([3, 2], start=[1, 0]), [3, 2], [1, 0]),
    "binary": (spaces.MultiBinary(2), [2, 2], [0, 0]),
}
KINDS = pytest.mark.parametrize("kind", SPACES)


def random_mask(kind, rng):
    parts = [(rng.random(n) < 0.5) | (np.arange(n) == rng.integers(n)) for n in SPACES[kind][1]]
    return np.concatenate(parts)


def is_allowed(kind, action, mask):
    _, sizes, starts = SPACES[kind]
    return mask[np.cumsum(sizes) - sizes + np.ravel(action) - starts].all()


class Guarded(Toy):
    """Has a new mask in every state, and fails on a forbidden action."""

    def __init__(self, kind, **options):
        super().__init__(action_space=SPACES[kind][0], ends=7, **options)
        self.kind, self.masks = kind, []

    def observe(self):
        self.masks.append(random_mask(self.kind, self.np_random))
        return super().observe()

    def action_masks(self):
        return self.masks[-1]

    def step(self, action):
        assert is_allowed(self.kind, action, self.masks[-1])
        return super().step(action)


@KINDS
@pytest.mark.parametrize("terminates", [False, True])
def test_no_forbidden_action_is_taken_and_the_backends_agree(kind, terminates):
    def run(backend):
        env = make_vec_env(lambda: Guarded(kind, terminates=terminates), 2)
        return STAC("MlpPolicy", env, 1e-2, seed=0, backend=backend, policy_kwargs=SMALL | DOUBLE).learn(80)

    assert weights(run("compiled")) == pytest.approx(weights(run("torch")), abs=1e-7)


@pytest.mark.parametrize("wrapper", [VecNormalize, lambda env: VecFrameStack(env, 2)], ids=["normalize", "stack"])
def test_masks_are_found_through_wrappers(wrapper):
    def make():
        return ActionMasker(Toy(action_space=spaces.Discrete(3)), lambda env: [env.steps % 2, 0, 1 - env.steps % 2])

    env = wrapper(make_vec_env(make))
    STAC("MlpPolicy", env, seed=0).learn(20)
    assert env.get_attr("actions") == [[2, 0] * 10]


def test_one_update_by_hand(backend):
    """The score and the entropy are those of the softmax over the allowed actions alone."""
    env = Toy(action_space=spaces.Discrete(4), reward=lambda *_: 2.0)
    env.action_masks = lambda: [True, False, True, True]
    model = literal(env, backend, ent_coef=0.3)
    actor, critic = split(model)
    model.learn(1)
    delta = 2 + critic_value(env.seen[1])(critic) - critic_value(env.seen[0])(critic)

    def objective(theta):
        pi = oracles.softmax(oracles.tanh_net(theta, env.seen[0], (2, 3, 4))[[0, 2, 3]])
        return np.log(pi[[0, 2, 3].index(env.actions[0])]) - 0.3 * np.sign(delta) * (pi @ np.log(pi))

    assert split(model)[0] == pytest.approx(actor + 0.1 * delta * oracles.jacobian(objective, actor))


def reset(state, params, rng):
    state[0] = rng.integers(0, 3)


def step(state, action, params, rng):
    """The action that the state names would pay most, but it is forbidden. The next one round is the best left."""
    if action[0] == state[0]:
        raise ValueError("forbidden")
    reward = 1.0 if action[0] == (state[0] + 1) % 3 else 0.0
    state[0] = rng.integers(0, 3)
    return reward, rng.random() < 0.1


def others(state, params, out):
    for i in range(3):
        out[i] = i != state[0]


@pytest.mark.parametrize("loop", ["compiled", "python"])
def test_either_loop_learns_the_best_allowed_action_and_evaluations_obey(loop):
    def make():
        return CompiledEnv(reset, step, spaces.Discrete(3), spaces.Discrete(3), action_mask=others)

    model = STAC("MlpPolicy", make(), 1e-3, reset_delay=0, seed=0)
    model.learn(3000, Each(lambda _: True) if loop == "python" else None)
    assert model.active_loop == loop
    assert evaluate_average_reward(model, make(), 100).mean == 1
    returns, lengths = evaluate_policy(model, make(), 5, return_episode_rewards=True, warn=False)
    assert returns == lengths


def with_logits(space, logits, backend):
    model = literal(Toy(action_space=space), backend, {"net_arch": []})
    model.policy.load_from_vector(np.concatenate([np.zeros(2 * len(logits)), logits, np.zeros(3)]))
    return model


@pytest.mark.parametrize("favourite", [3.0, 1e4])
def test_predict_shares_a_forbidden_actions_probability_among_the_rest(favourite, backend):
    model, mask = with_logits(SPACES["discrete"][0], [0, np.log(3), 0, favourite], backend), [1, 1, 0, 0]
    assert model.predict(np.zeros(2), deterministic=True)[0] == 2
    assert model.predict(np.zeros(2), deterministic=True, action_masks=mask)[0] == 0
    draws = model.predict(np.zeros((4000, 2)), action_masks=mask)[0]
    assert set(draws) == {-1, 0} and np.mean(draws == 0) == pytest.approx(0.75, abs=0.03)
    _, log_prob, entropy = model.policy.evaluate_actions(torch.zeros(1, 2), torch.tensor([0]), torch.tensor(mask))
    assert (log_prob.item(), entropy.item()) == pytest.approx((np.log(0.75), np.log(4) - 0.75 * np.log(3)))


@KINDS
@pytest.mark.parametrize("deterministic", [False, True])
def test_predict_takes_a_mask_for_each_row(kind, deterministic, backend):
    rng = np.random.default_rng(0)
    model, masks = STAC("MlpPolicy", Guarded(kind), backend=backend), [random_mask(kind, rng) for _ in range(100)]
    actions, _ = model.predict(rng.normal(size=(100, 2)), deterministic=deterministic, action_masks=masks)
    assert all(is_allowed(kind, *pair) for pair in zip(actions, masks, strict=True))


BAD_MASKS = pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([1, 1, 1], r"mask of shape \(3,\).*Give 5 flags"),
        ([1, 1, 1, 0, 0], "allows nothing in one of its components.*Always allow"),
        ([1, 0.5, 1, 1, 1], "the value 0.5"),
        ([1, np.nan, 1, 1, 1], "the value nan"),
        ([0, 2, 0, 1, 1], "the value 2"),
        ("11111", "not made of real numbers"),
    ],
)


@BAD_MASKS
def test_a_bad_mask_is_refused_in_learn_and_in_predict(mask, message):
    env = Toy(action_space=SPACES["multi"][0])
    env.action_masks = lambda: mask if env.steps == 2 else [[1, 1, 1], [1, 1]]
    model = STAC("MlpPolicy", env)
    with pytest.raises(ValueError, match=f"At step 3 .*{message}"):
        model.learn(5)
    assert env.steps == model._n_updates == 2
    with pytest.raises(ValueError, match=message):
        model.predict(np.zeros(2), action_masks=mask)


def test_a_box_has_no_masks():
    env = ActionMasker(gym.make("Pendulum-v1"), lambda _: [True])
    with pytest.warns(UserWarning, match="action_masks.. is not used"):
        model = STAC("MlpPolicy", env).learn(2)
    with pytest.raises(ValueError, match="no list of actions"):
        model.predict(np.zeros(3), action_masks=[True])
