"""Problems whose policies have known values, for the benchmarks of `evaluate_policies`. None of this uses its code."""

from functools import cache, cached_property
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pandas as pd
import scipy
import torch
from sklearn.neural_network import MLPClassifier
from sklearn.tree import DecisionTreeClassifier

from sb3_tdac import FixedPolicy, Transitions


class Finite:
    """
    A problem given by its tables, so that values and their least possible standard errors are exact.

    :param outcomes: Arrays ``[state, action, outcome]`` of probabilities, next states and rewards.
    """

    def __init__(self, outcomes, features, start, behavior, targets, gamma, length):
        self.chances, self.successors, self.rewards = outcomes
        self.features, self.start, self.behavior, self.targets = features, start, behavior, targets
        self.gamma, self.length = gamma, length
        self._rows = {row.tobytes(): state for state, row in enumerate(features)}

    def log(self, n_rows, seed):
        generator, length = np.random.default_rng(seed), self.length or n_rows

        def draw(chances):
            return (chances.cumsum(axis=1)[:, :-1] < generator.random((len(chances), 1))).sum(axis=1)

        states, steps = draw(np.tile(self.start, (n_rows // length, 1))), []
        for _ in range(length):
            actions = draw(self.behavior[states])
            outcome = states, actions, draw(self.chances[states, actions])
            steps.append((states, actions, self.rewards[outcome], states := self.successors[outcome]))
        states, actions, rewards, successors = (np.ravel(column, "F") for column in zip(*steps, strict=True))
        return Transitions(
            **{"observations": self.features[states], "next_observations": self.features[successors]},
            **{"actions": actions, "rewards": rewards, "behavior_log_probs": np.log(self.behavior[states, actions])},
            **{"terminations": np.zeros(n_rows, bool), "truncations": np.arange(n_rows) % length == length - 1},
            action_space=gym.spaces.Discrete(self.behavior.shape[1]),
        )

    def policies(self):
        def function(table):
            def act(observations):
                states = [self._rows[row.tobytes()] for row in observations.numpy()]
                return torch.distributions.Categorical(torch.as_tensor(table[states]), validate_args=False)

            return FixedPolicy(act)

        return {name: function(table) for name, table in self.targets.items()}

    def weighted(self, n_rows, seed):
        """What importance weighting needs: each row's episode, reward, end, and ratio for each policy."""
        log = self.log(n_rows, seed)
        taken = [self._rows[row.tobytes()] for row in log.observations], log.actions
        ratios = {name: table[taken] / self.behavior[taken] for name, table in self.targets.items()}
        return np.arange(n_rows) // (self.length or n_rows), log.rewards, log.terminations, ratios

    def _chain(self, table):
        chain = np.zeros((len(table), len(table)))
        np.add.at(chain, (np.arange(len(table))[:, None, None], self.successors), table[..., None] * self.chances)
        return chain

    def _solve(self, table, gamma):
        """The value, the states' values, and how often the policy is in each state."""
        chain, rewards = self._chain(table), (table[..., None] * self.chances * self.rewards).sum(axis=(1, 2))
        if gamma is not None:
            matrix = np.eye(len(table)) - gamma * chain
            values = np.linalg.solve(matrix, rewards)
            return self.start @ values, values, np.linalg.solve(matrix.T, self.start)
        matrix = np.eye(len(table)) - chain + self.start
        visits = np.linalg.solve(matrix.T, self.start)
        return visits @ rewards, np.linalg.solve(matrix, rewards), visits

    def truth(self, gamma):
        """Each policy's value; that of the logging policy is under `None`."""
        return {name: self._solve(table, gamma)[0] for name, table in {None: self.behavior, **self.targets}.items()}

    def efficient_errors(self, gamma, n_rows):
        """
        For each policy, the least standard error of its value and of its gain that an estimate can have if it assumes
        only the Markov property: the root mean square of the efficient influence function, over the root of `n_rows`.
        """
        length, chain, shares = self.length or n_rows, self._chain(self.behavior), [self.start]
        for _ in range(min(length, 2000) - 1):
            shares.append(shares[-1] @ chain)
        logged = np.maximum(np.mean(shares, axis=0), 1e-300)
        mass = (logged[:, None] * self.behavior)[..., None] * self.chances

        def influence(table):
            _, values, visits = self._solve(table, gamma)
            returns = self.rewards + (gamma or 1) * values[self.successors]
            means = (self.chances * returns).sum(axis=2, keepdims=True)
            if table is self.behavior:  # which is unknown, so its choice of action is noise too
                means = (table[..., None] * means).sum(axis=1, keepdims=True)
            weights = (visits / logged)[:, None] * table / np.maximum(self.behavior, 1e-300)
            return weights[..., None] * (returns - means), (values - self.start @ values) * (gamma is not None)

        def error(steps, starts):
            return np.sqrt(((mass * steps**2).sum() + length * self.start @ starts**2) / n_rows)

        base, parts = influence(self.behavior), {name: influence(table) for name, table in self.targets.items()}
        return {name: (error(*part), error(part[0] - base[0], part[1] - base[1])) for name, part in parts.items()}


def lost_sales(level=17, most=24, max_order=10, penalty=4, mean_demand=5):
    """
    Lost sales with a lead time of 2, in 100-week histories. The state is the stock and the order under way. The log
    orders up to `level`, give or take, and now and then at random. The candidates are capped base-stock rules.
    """
    pairs = [(stock, due) for stock in range(most + 1) for due in range(max_order + 1) if stock + due <= most]
    stock, due = np.array(pairs).T[..., None, None]
    orders, demands = np.arange(max_order + 1)[:, None], np.arange(25)
    placed, left = np.minimum(orders, most - stock - due), np.maximum(stock - demands, 0)
    index = np.zeros((most + 1, max_order + 1), int)
    index[stock.ravel(), due.ravel()] = np.arange(len(pairs))
    chances = scipy.stats.poisson.pmf(demands, mean_demand)
    outcomes = chances / chances.sum(), index[left + due, placed], -left - penalty * np.maximum(demands - stock, 0.0)

    def rule(level, cap):
        return np.eye(max_order + 1)[np.clip(level - stock - due, 0, cap).ravel()]

    behavior = 0.8 * np.mean([rule(level + shift, max_order) for shift in range(-2, 4)], axis=0) + 0.2 / (max_order + 1)
    targets = {"lean": rule(15, max_order), "capped": rule(17, 5), "full": rule(19, max_order)}
    start = np.eye(len(pairs))[index[5, 5]]
    return Finite(np.broadcast_arrays(*outcomes), np.array(pairs, np.float32), start, behavior, targets, 0.95, 100)


def garnet(seed=0, n_states=20, n_actions=3, branching=4):
    """A random MDP with one-hot states, logged as one unbroken run."""
    generator, shape = np.random.default_rng(seed), (n_states, n_actions, branching)
    outcomes = generator.dirichlet(np.ones(branching), shape[:2]), generator.integers(n_states, size=shape)
    rewards = generator.normal(size=(*shape[:2], 1)) + generator.normal(size=shape)
    behavior, mixed = generator.dirichlet(np.full(n_actions, 4.0), (2, n_states))
    targets = {"mixed": mixed, "first": np.eye(n_actions)[[0] * n_states]}
    targets["near"] = 0.9 * behavior + 0.1 * np.eye(n_actions)[rewards.mean(axis=2).argmax(axis=1)]
    return Finite(
        (*outcomes, rewards), np.eye(n_states, dtype=np.float32), np.eye(n_states)[0], behavior, targets, 0.9, None
    )


class Regulator:
    """`x' = A x + B u + noise` in two dimensions, at a cost of `x.x + u^2 / 2`. Policies are `u = K x + noise`."""

    gamma, length = 0.9, 50
    A, B, NOISE = np.array([[0.9, 0.2], [0.0, 0.8]]), np.array([0.1, 0.5]), 0.5
    GAINS: ClassVar = {
        None: ([-0.2, -0.4], 0.8),
        "firm": ([-0.5, -0.7], 0.0),
        "soft": ([-0.1, -0.2], 0.0),
        "noisy": ([-0.4, -0.5], 0.4),
    }

    def log(self, n_rows, seed):
        generator, (gain, spread) = np.random.default_rng(seed), self.GAINS[None]
        x, steps = generator.normal(size=(n_rows // self.length, 2)), []
        for _ in range(self.length):
            u = x @ gain + spread * generator.normal(size=len(x))
            reward = -(x**2).sum(axis=1) - u**2 / 2
            steps.append(
                (x, u, reward, x := x @ self.A.T + np.outer(u, self.B) + self.NOISE * generator.normal(size=x.shape))
            )
        x, u, rewards, following = (np.concatenate(np.swapaxes(column, 0, 1)) for column in zip(*steps, strict=True))
        return Transitions(
            **{"observations": x, "actions": u, "rewards": rewards, "next_observations": following},
            behavior_log_probs=scipy.stats.norm.logpdf(u, x @ gain, spread),
            **{
                "terminations": np.zeros(n_rows, bool),
                "truncations": np.arange(n_rows) % self.length == self.length - 1,
            },
            action_space=gym.spaces.Box(-20, 20, (1,)),
        )

    def policies(self):
        def function(gain, spread):
            def act(x):
                mean = x @ torch.tensor(gain, dtype=x.dtype)[:, None]
                return torch.distributions.Normal(mean, spread) if spread else mean

            return FixedPolicy(act)

        return {name: function(*settings) for name, settings in self.GAINS.items() if name}

    def truth(self, gamma):
        def value(gain, spread):
            moves, cost = self.A + np.outer(self.B, gain), np.eye(2) + np.outer(gain, gain) / 2
            curvature = scipy.linalg.solve_discrete_lyapunov(np.sqrt(gamma or 1) * moves.T, cost)
            noise = np.trace(curvature @ (self.NOISE**2 * np.eye(2) + spread**2 * np.outer(self.B, self.B)))
            each_step = (gamma or 1) * noise + spread**2 / 2
            return -each_step if gamma is None else -np.trace(curvature) - each_step / (1 - gamma)

        return {name: value(*settings) for name, settings in self.GAINS.items()}


class Subscriptions:
    """
    A table of customers and weeks. Offers cost money and keep customers. Customers join over 40 weeks, at the end of
    which the log cuts them off. Each has a margin of their own, which no column shows, and two columns are irrelevant.

    :param effect: 0 makes offers free and useless, so that all policies are worth the same.
    """

    gamma, WEEKS, OFFERS = 0.95, 40, np.array(["none", "discount", "call"])

    def __init__(self, effect=1.0, n_policies=3):
        self.effect, self.n_policies = effect, n_policies

    def policies(self):
        rules = {
            "thrifty": lambda t: np.where(t["usage"] < -0.5, "discount", "none"),
            "calls": lambda t: np.where((t["plan"] == "premium") & (t["usage"] < 0.5), "call", "none"),
            "never": lambda t: np.full(len(t["usage"]), "none"),
            "always": lambda t: np.full(len(t["usage"]), "discount"),
            "big spenders": lambda t: np.where(t["spend"] > 25, "call", "none"),
            "by age": lambda t: np.where(t["age"] < 35, "discount", "call"),
        }
        return dict(list(rules.items())[: self.n_policies])

    def _weeks(self, rule, n_customers, generator):
        """Each week's columns for all customers, as though none left."""
        normal = lambda: generator.normal(size=n_customers)  # noqa: E731
        premium, own_margin, usage, spend = normal() > 0.5, 2 * normal(), normal(), np.exp(3 + 0.5 * normal())
        fixed = {"plan": np.where(premium, "premium", "basic"), "age": generator.integers(18, 70, n_customers)}
        while True:
            seen = {"spend": spend, "usage": usage, "visits": generator.poisson(3, n_customers), **fixed}
            chances = np.where(usage[:, None] < 0, [0.4, 0.4, 0.2], [0.6, 0.25, 0.15])
            drawn = (chances.cumsum(axis=1)[:, :-1] < generator.random((n_customers, 1))).sum(axis=1)
            offer = self.OFFERS[drawn] if rule is None else rule(seen)
            discount, call = self.effect * (offer == "discount"), self.effect * (offer == "call")
            margin = spend * (0.4 - 0.2 * discount) + 4 * premium - 5 * call + own_margin + 3 * normal()
            risk = scipy.special.expit(
                -3 - 0.9 * usage - 1.2 * discount * scipy.special.expit(-2 * usage) - call * premium
            )
            yield seen | {"offer": offer, "margin": margin, "p": chances[np.arange(n_customers), drawn]}, risk
            usage = 0.8 * usage + 0.15 * call + 0.6 * normal()
            spend = np.exp(3 + 0.8 * (np.log(spend) - 3) + 0.05 * np.tanh(usage) + 0.3 * normal())

    def table(self, n_rows, seed):
        """About `n_rows` rows."""
        generator, n_customers, parts = np.random.default_rng(seed), round(n_rows / 11), []
        joined, here = generator.integers(self.WEEKS, size=n_customers), np.ones(n_customers, bool)
        for age, (columns, risk) in zip(range(self.WEEKS), self._weeks(None, n_customers, generator), strict=False):
            here &= joined + age < self.WEEKS
            churned = generator.random(n_customers) < risk
            columns |= {"customer": np.arange(n_customers), "week": joined + age, "churned": churned}
            parts.append({name: column[here] for name, column in columns.items()})
            here &= ~churned
        return pd.DataFrame({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})

    def log(self, n_rows, seed):
        roles = {"action": "offer", "reward": "margin", "episode": "customer", "time": "week", "terminated": "churned"}
        observed = ["spend", "usage", "plan", "age", "visits"]
        return Transitions.from_dataframe(self.table(n_rows, seed), observed, propensity="p", **roles)

    def weighted(self, n_rows, seed):
        table = self.table(n_rows, seed)
        ratios = {name: (rule(table) == table.offer) / table.p for name, rule in self.policies().items()}
        return table.customer, table.margin, table.churned, ratios

    @cache  # noqa: B019
    def _sums(self, name):
        """The mean margin and the share of customers left, week by week, of 100,000 simulated customers."""
        left, sums = 1.0 + np.zeros(100_000), []
        weeks = self._weeks(self.policies().get(name), len(left), np.random.default_rng(10**6))
        for _, (columns, risk) in zip(range(200), weeks, strict=False):
            sums.append((np.mean(left * columns["margin"]), left.mean()))
            left = left * (1 - risk)
        return np.array(sums).T

    def truth(self, gamma):
        def value(name):
            margins, left = self._sums(name if self.effect else None)
            return margins.sum() / left.sum() if gamma is None else margins @ gamma ** np.arange(len(margins))

        return {name: value(name) for name in [None, *self.policies()]}


class Ward:
    """
    Stays that last from a day to hundreds, and end with +1 (well) or -1. The right dose rises with the illness, and a
    wrong one slows the recovery by its squared error. The logged rule has noise.
    """

    gamma, NOISE = 0.99, 14

    def policies(self):
        return {"45": lambda t: 45 + 0 * t["illness"], "50": lambda t: 50 + 0 * t["illness"], "graded": self._graded}

    @staticmethod
    def _graded(rows):
        return 42 + 10 * rows["illness"]

    def _days(self, rule, n_patients, seed):
        generator, ids = np.random.default_rng(seed), np.arange(n_patients)
        illness, age = generator.normal(0, 0.7, n_patients), generator.integers(30, 90, n_patients)
        for day in range(600):
            seen = {"illness": illness, "age": age}
            dose = rule(seen) if rule else 45 + 5 * illness + self.NOISE * generator.normal(size=len(ids))
            dose = dose.clip(0, 100)
            drift = ((dose - 40 - 20 * illness) / 40) ** 2 + (age - 60) / 400 - 0.25
            after = illness + drift + 0.3 * generator.normal(size=len(ids))
            outcome = 1.0 * (after < -1.5) - (after > 2)
            yield seen | {"id": ids, "day": np.full(len(ids), day), "dose": dose, "outcome": outcome}
            ids, illness, age = (column[outcome == 0] for column in (ids, after, age))

    def log(self, n_rows, seed):
        days = list(self._days(None, n_rows // 30, seed))
        table = pd.DataFrame({name: np.concatenate([day[name] for day in days]) for name in days[0]})
        roles = {"episode": "id", "time": "day", "terminated": "left"}
        table["left"] = table.outcome != 0
        return Transitions.from_dataframe(table, ["illness", "age"], "dose", "outcome", **roles)

    @cache  # noqa: B019
    def truth(self, gamma, n_patients=40_000):
        def value(rule):
            days = enumerate(self._days(rule, n_patients, 10**6))
            return sum(gamma**day * rows["outcome"].sum() for day, rows in days) / n_patients

        return {name: value(rule) for name, rule in {None: None, **self.policies()}.items()}


class Shops:
    """
    One-off offers in 700 shops, each with 20 traits. Which of three offers is best depends on the traits in fine detail
    and on the shop itself. The candidates are a tree, a look-up table and a network, all learnt from an earlier trial.

    :param targeted: Whether the log favours an offer by the traits that also raise sales. If not, it is randomised.
    :param n_wild: How many cells of a trait that matters are mistyped.
    """

    gamma, N_SHOPS, COLUMNS = 0.0, 700, tuple(f"x{i}" for i in range(20))

    def __init__(self, targeted=False, n_wild=0):
        self.n_wild, generator = n_wild, np.random.default_rng(0)
        self.traits = x = generator.normal(size=(self.N_SHOPS, len(self.COLUMNS)))
        waves = np.sin(3 * x[:, 2:5]) * np.sign(x[:, 5:8]) + generator.normal(size=(self.N_SHOPS, 3))
        large = (x[:, 0] > 0.3) & (x[:, 1] > -0.5)
        self.means = (large + 0.3 * x[:, 8])[:, None] + 0.1 * waves
        self.behavior = scipy.special.softmax(targeted * np.outer(1.5 * large + 0.4 * x[:, 8] - 0.5, [1, 0, -1]), 1)

    def _draw(self, n_rows, seed, behavior):
        generator = np.random.default_rng(seed)
        shops = generator.integers(self.N_SHOPS, size=n_rows)
        offers = (behavior[shops].cumsum(axis=1)[:, :-1] < generator.random((n_rows, 1))).sum(axis=1)
        return shops, offers, self.means[shops, offers] + 0.5 * generator.normal(size=n_rows)

    def log(self, n_rows, seed):
        shops, offers, sales = self._draw(n_rows, seed, self.behavior)
        table = pd.DataFrame(self.traits[shops], columns=self.COLUMNS)
        table = table.assign(offer=offers, sales=sales, p=self.behavior[shops, offers])
        table.loc[table.index < self.n_wild, "x8"] = 9999
        roles = {"terminated": "done", "propensity": "p"}
        return Transitions.from_dataframe(table.assign(done=True), self.COLUMNS, "offer", "sales", **roles)

    def weighted(self, n_rows, seed):
        shops, offers, sales = self._draw(n_rows, seed, self.behavior)
        ratios = {name: (own[shops] == offers) / self.behavior[shops, offers] for name, own in self._choices.items()}
        return np.arange(n_rows), sales, np.ones(n_rows, bool), ratios

    @cached_property
    def _choices(self):
        """Each candidate's offer in each shop."""
        shops, offers, sales = self._draw(100_000, 10**6, np.full(self.means.shape, 1 / 3))
        best = pd.Series(sales).groupby([shops, offers]).mean().unstack().to_numpy().argmax(axis=1)
        tree = DecisionTreeClassifier(max_depth=10, random_state=0).fit(self.traits, best)
        network = MLPClassifier((64,), learning_rate_init=0.01, tol=1e-2, random_state=0).fit(self.traits, best)
        return {"tree": tree.predict(self.traits), "table": best, "network": network.predict(self.traits)}

    def policies(self):
        shops = pd.Index(self.traits[:, 0])
        return {name: lambda t, own=own: own[shops.get_indexer(t["x0"])] for name, own in self._choices.items()}

    def truth(self, gamma):
        tables = {None: self.behavior} | {name: np.eye(3)[own] for name, own in self._choices.items()}
        return {name: (table * self.means).sum(axis=1).mean() for name, table in tables.items()}


class Balance:
    """CartPole, which has no noise. The candidate never drops the pole; the log follows it in 70% of its steps."""

    gamma, GAINS = 0.95, np.array([0.1, 0.3, 3.0, 1.0], np.float32)

    def policies(self):
        return {"steady": FixedPolicy(lambda x: (x @ torch.as_tensor(self.GAINS) > 0).long())}

    def log(self, n_rows, seed):
        env = gym.make_vec("CartPole-v1", n_rows // 100, "vector_entry_point")
        generator, x, alive, steps = np.random.default_rng(seed), env.reset(seed=seed)[0], True, []
        for _ in range(100):
            obeys = generator.random(len(x)) < 0.7
            actions = ((x @ self.GAINS > 0) == obeys).astype(np.int64)
            following, _, fell, _, _ = env.step(actions)
            steps.append((x, actions, following, fell, np.where(obeys, 0.7, 0.3), alive & np.ones(len(x), bool)))
            x, alive = following, alive & ~fell
        *columns, kept = (np.concatenate(np.swapaxes(column, 0, 1)) for column in zip(*steps, strict=True))
        x, actions, following, fell, chances = (column[kept] for column in columns)
        return Transitions(
            **{"observations": x, "actions": actions, "rewards": np.ones(len(x)), "next_observations": following},
            **{"terminations": fell, "truncations": np.flatnonzero(kept) % 100 == 99},
            **{"behavior_log_probs": np.log(chances), "episode_ids": np.flatnonzero(kept) // 100},
        )

    def truth(self, gamma):
        return {None: np.nan, "steady": 1 / (1 - gamma)}
