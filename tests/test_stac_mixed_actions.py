"""Dict and Tuple actions: a choice and an amount at once."""

import io

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from scipy import stats
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from helpers import DOUBLE, Each, Toy, same_state, state
from sb3_tdac import STAC, evaluate_average_reward
from tdac_envs import CompiledEnv
from test_backends import assert_agree

PARTS = [spaces.Box(0, 4, (2,)), spaces.Discrete(3, start=1), spaces.Box(-2, 2, (), np.int64), spaces.MultiBinary(2)]
SPACES = [spaces.Tuple(PARTS), spaces.Dict(dict(zip("abcd", PARTS, strict=True)))]
ORDER = spaces.Dict({"amount": spaces.Box(0, 4, (1,)), "supplier": spaces.Discrete(3)})
STATES = np.linspace(0.05, 0.95, 10, dtype=np.float32)[:, None]


class Mixed(Toy):
    def step(self, action):
        parts = list(action.values()) if isinstance(action, dict) else action
        assert all(space.contains(np.asarray(part)) for space, part in zip(PARTS, parts, strict=True))
        self.steps += 1
        return self.observe(), float(sum(map(np.sum, parts))), False, self.steps % 9 == 0, {}


def draw(state, params, rng):
    state[0] = rng.random()


def buy(state, action, params, rng):
    """The amount should be three times the state. A later supplier pays more, but the last is closed above 0.5."""
    reward = action[1] - 4 * (action[0] - 3 * state[0]) ** 2 - 1000 * (action[1] == 2 and state[0] > 0.5)
    state[0] = rng.random()
    return reward, False


def open_suppliers(state, params, out):
    out[0], out[1], out[2] = True, True, state[0] <= 0.5


def shop():
    return CompiledEnv(draw, buy, spaces.Box(0, 1, (1,)), ORDER, action_mask=open_suppliers)


def masks(states):
    return np.column_stack([states[:, 0] < 2, states[:, 0] < 2, states[:, 0] <= 0.5])


def assert_best(model):
    actions = model.predict(STATES, deterministic=True, action_masks=masks(STATES))[0]
    assert [action["supplier"] for action in actions] == [2] * 5 + [1] * 5
    assert [action["amount"][0] for action in actions] == pytest.approx(3 * STATES[:, 0], abs=0.25)


@pytest.fixture(scope="module")
def trained():
    return STAC("MlpPolicy", shop(), seed=0).learn(60_000)


@pytest.mark.parametrize("space", SPACES, ids=["Tuple", "Dict"])
def test_the_backends_agree_and_sb3s_tools_work(space):
    assert_agree(STAC, lambda: make_vec_env(lambda: Mixed(None, space), 2), 60)
    model = STAC("MlpPolicy", Mixed(None, space), action_repeat=2, seed=0).learn(20, Each(lambda _: True))
    assert np.isfinite(evaluate_policy(model, make_vec_env(lambda: Mixed(None, space), 2), 2)[0])
    first, held = model.predict([0, 0])
    assert type(first) is type(space.sample()) and str(model.predict([1, 1], held)[0]) == str(first)


def test_the_probability_is_the_product_of_the_parts():
    policy = STAC("MlpPolicy", shop(), seed=0, policy_kwargs=DOUBLE | {"net_arch": []}).policy
    policy.load_from_vector(np.array([0, 0, 0, 0, 0, 0.25, 0, 0, np.log(3), 9, 0, 0]))
    std = 2 * np.exp(-0.2)
    expected = stats.truncnorm.logpdf(1.0, -2.5 / std, 1.5 / std, 2.5, std) + np.log(0.75)
    log_prob = policy.evaluate_actions(torch.zeros(1, 1), torch.tensor([[1.0, 1]]), np.array([1, 1, 0]))[1]
    assert log_prob.item() == pytest.approx(expected)


def test_it_learns_both_parts_under_masks_in_either_loop(trained):
    assert trained.active_loop == "compiled" and trained.average_reward > 0.5
    assert_best(trained)
    assert evaluate_average_reward(trained, shop(), 500, seed=0).mean > 1.3
    runs = [STAC("MlpPolicy", shop(), seed=0).learn(300, callback) for callback in (None, Each(lambda _: True))]
    assert same_state(*map(state, runs))


def test_it_is_saved_and_exported(trained, tmp_path):
    trained.save(file := io.BytesIO())
    assert_best(loaded := STAC.load(file))
    loaded.export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    inputs = {"observations": STATES, "action_masks": masks(STATES)}
    amounts, suppliers = session.run(["actions.amount", "actions.supplier"], inputs)
    assert suppliers.tolist() == [2] * 5 + [1] * 5 and amounts == pytest.approx(3 * STATES, abs=0.25)


def test_it_imitates_a_rule_or_a_model(trained):
    for teacher in lambda seen: {"amount": 3 * seen, "supplier": 1 + (seen[0] <= 0.5)}, trained:
        assert_best(STAC("MlpPolicy", shop(), seed=0).imitate(teacher, 500))


def test_a_loop_of_ones_own_takes_masks_by_key_and_notices_an_override():
    model = STAC("MlpPolicy", None, observation_space=spaces.Box(0, 1, (1,)), action_space=ORDER, seed=0)
    action = model.act([0.5], action_masks={"supplier": [False, True, False]})
    assert action["supplier"] == 1 and ORDER.contains(action)
    with pytest.raises(ValueError, match="does not have the space's parts"):
        model.observe(0.0, [0.1], action={"amount": [1.0]})
    before = torch.nn.utils.parameters_to_vector(model.policy.actor.parameters()).clone()
    model.observe(0.0, [0.1], action=action | {"supplier": 0})
    assert torch.equal(torch.nn.utils.parameters_to_vector(model.policy.actor.parameters()), before)


@pytest.mark.parametrize("space", [spaces.Tuple([ORDER]), spaces.Tuple([spaces.Text(3)]), spaces.Dict({})], ids=str)
def test_other_parts_are_refused(space):
    with pytest.raises(ValueError, match="not supported"):
        STAC("MlpPolicy", None, observation_space=spaces.Discrete(2), action_space=space)
