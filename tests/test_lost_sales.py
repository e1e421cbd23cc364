"""Against Zipkin's published optima, simulation, and tables written out one state at a time."""

import pickle
from itertools import product

import gymnasium as gym
import numpy as np
import pytest
from scipy.stats import poisson

from tdac_envs import FiniteMDP
from tdac_envs.lost_sales import BaseStock, Inventory, bounded_cost

PUBLISHED = {
    4: (4.041, 4.395, 4.599, 4.729),
    9: (5.438, 6.094, 6.531, 6.836),
    19: (6.676, 7.664, 8.363, 8.887),
    39: (7.836, 9.107, 10.038, 10.794),
}


def make(**arguments):
    return gym.make("tdac/LostSales-v0", **arguments).unwrapped


def written_out(lead_time, penalty, mean_demand, max_order, top):
    """Every state with a stock up to ``top``, and the MDP on them."""
    states = list(product(range(top + 1), *[range(max_order + 1)] * (lead_time - 1)))
    index, chances = {state: i for i, state in enumerate(states)}, poisson.pmf(range(40), mean_demand)
    transitions, rewards = np.zeros((len(states), max_order + 1, len(states))), np.zeros((len(states), max_order + 1))
    for (i, (stock, *line)), order, demand in product(enumerate(states), range(max_order + 1), range(40)):
        arriving, *rest = *line, order
        transitions[i, order, index[min(max(stock - demand, 0) + arriving, top), *rest]] += chances[demand]
        rewards[i, order] -= chances[demand] * max(stock - demand, penalty * (demand - stock))
    return np.array(states), FiniteMDP(transitions, rewards, start=np.arange(len(states)) == 0)


@pytest.mark.parametrize("lead_time", [1, 2, 4])
def test_an_order_can_be_sold_after_its_lead_time(lead_time):
    env, demands = make(lead_time=lead_time, penalty=9), np.random.default_rng(3).poisson(5, 200)
    orders = [0] * lead_time + np.random.default_rng(0).integers(10, size=200).tolist()
    observation, left = env.reset(seed=3)[0], 0
    for t, demand in enumerate(demands):
        stock = left + orders[t]
        assert observation.tolist() == [stock, *orders[t + 1 : t + lead_time]]
        observation, *rest = env.step(orders[t + lead_time])
        left = max(stock - demand, 0)
        assert rest == [-left - 9 * max(demand - stock, 0), False, False, {}]


@pytest.mark.parametrize("penalty", PUBLISHED)
def test_the_optima_are_the_published_ones(penalty):
    costs = [-make(lead_time=lead_time, penalty=penalty).optimal_average_reward() for lead_time in (1, 2, 3, 4)]
    assert costs == pytest.approx(PUBLISHED[penalty], abs=7e-4)  # We find 9.1064 for their 9.107.


@pytest.mark.parametrize("lead_time", [1, 2, 3, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("penalty", PUBLISHED)
def test_larger_orders_and_more_stock_lower_no_cost(penalty, lead_time):
    roomy = bounded_cost(Inventory(lead_time, penalty, 5, 17), order=17, position=50)
    assert -make(lead_time=lead_time, penalty=penalty).optimal_average_reward() == pytest.approx(roomy, rel=1e-7)


@pytest.mark.parametrize(
    "case", [(2, 7.5, 1.3, 5, 16), (3, 3, 0.6, 2, 9), (1, 30, 3, 3, 90), (2, 9, 4, 2, 25), (1, 0.2, 0.1, 2, 5)]
)
def test_other_instances_match_their_tables_also_where_max_order_binds(case):
    env = make(**dict(zip(("lead_time", "penalty", "mean_demand", "max_order"), case, strict=False)))
    states, mdp = written_out(*case)
    values = np.zeros(len(states))
    for _ in range(10_000):
        gains = (mdp.rewards + mdp.transitions @ values).max(axis=1) - values
        values += gains / 2
    assert env.optimal_average_reward() == pytest.approx(gains[0], rel=1e-6)
    rule = BaseStock(5, 2)
    assert env.average_reward(rule) == pytest.approx(mdp.average_reward(np.eye(mdp.n_actions)[rule(states)]), rel=1e-7)


@pytest.mark.parametrize(("lead_time", "penalty"), [(1, 39), (2, 4)])
def test_no_rule_of_its_kind_beats_the_best(lead_time, penalty):
    env = make(lead_time=lead_time, penalty=penalty)
    rewards = {rule: env.average_reward(rule) for rule in (BaseStock(a, b) for a in range(9, 24) for b in range(4, 16))}
    assert rewards[env.best_capped_base_stock()] == pytest.approx(max(rewards.values()))
    assert env.best_base_stock() == max((rule for rule in rewards if rule.cap == 15), key=rewards.get)


@pytest.mark.slow
def test_the_rules_gaps_on_the_published_instances():
    gaps = []
    for penalty, lead_time in product(PUBLISHED, (1, 2, 3, 4)):
        env = make(lead_time=lead_time, penalty=penalty)
        rules = env.best_base_stock(), env.best_capped_base_stock()
        gaps.append([100 * (env.average_reward(rule) / env.optimal_average_reward() - 1) for rule in rules])
    assert np.min(gaps, axis=0) == pytest.approx([0.3, 0.1], abs=0.05)
    assert np.max(gaps, axis=0) == pytest.approx([9.9, 1.5], abs=0.05)


def test_a_rule_earns_its_exact_reward_in_the_environment():
    env = make(lead_time=3)
    rule, observation, rewards = pickle.loads(pickle.dumps(env.best_capped_base_stock())), env.reset(seed=0)[0], []
    for _ in range(30_000):
        observation, reward, *_ = env.step(rule(observation))
        rewards.append(reward)
    assert np.mean(rewards) == pytest.approx(env.average_reward(rule), rel=0.03)


def test_the_space_grows_with_the_policy():
    env = make(lead_time=1)
    assert env.average_reward(BaseStock(200, 15)) == pytest.approx(-190, rel=1e-4)  # Less two periods' demand.
    assert env.average_reward(lambda observations: np.zeros(len(observations))) == pytest.approx(-20)


@pytest.mark.parametrize(
    "policy",
    [lambda x: np.full(len(x), 5), lambda x: np.full(len(x), 15), lambda x: np.where(x[:, 0] > 12, 9, 4)],
    ids=["no drift", "always", "once the stock is high"],
)
def test_a_stock_that_runs_away_gets_no_figure(policy):
    with pytest.raises(ValueError, match=r"run away.*cut off at"):
        make().average_reward(policy)


def test_the_optimum_follows_params():
    env = make()
    env.params[0] = 19
    assert env.optimal_average_reward() == pytest.approx(-PUBLISHED[19][1], abs=5e-4)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: make(lead_time=0), "lead_time is 0"),
        (lambda: make(max_order=2.5), "max_order is 2.5"),
        (lambda: make(penalty=np.nan), "penalty is nan"),
        (lambda: make(mean_demand="5"), "mean_demand is '5'"),
        (lambda: make(lead_time=10).optimal_average_reward(), "too large"),
        (lambda: make(lead_time=10**5).best_base_stock(), "too large"),
        (lambda: make(mean_demand=1e6, max_order=10**7).optimal_average_reward(), "too large"),
        (lambda: make(mean_demand=1e300).optimal_average_reward(), "too much stock"),
        (lambda: make(lead_time=30).average_reward(BaseStock(99, 5)), "transitions"),
        (lambda: make().average_reward(lambda x: x[:, 0] + 16), r"action 16.0 in state \[0 0\]"),
        (lambda: make().average_reward(lambda x: x), "one for each"),
    ],
)
def test_bad_input_is_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
