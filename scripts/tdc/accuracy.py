"""
How accurate the TDC family is at its defaults, against exact or Monte Carlo values. Each figure is the worst seed's,
with the median in brackets. It prints the tables of docs/benchmarks-evaluation.md.

    python -m scripts.tdc.accuracy --parts garnet per_step
"""

import argparse
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import scipy
from stable_baselines3.common.env_util import make_vec_env

from sb3_tdac import GTD2, STAC, TD, TDC, TDRC, DivergenceError, FixedPolicy, RunWarning, Transitions, presets
from sb3_tdac.sb3.periodic import PeriodicCallback
from tdac_envs import FiniteMDP, FiniteMDPEnv

RULES = (TDC, TDRC, GTD2, TD)
GAMMA, N_ROWS, N_UPDATES = 0.99, 30_000, 300_000


def cell(errors: Any, form: str = ".1%") -> str:
    return f"{np.max(errors):{form}} ({np.median(errors):{form}})"


def learnt(rule: Any, policy: str, mdp: FiniteMDP, target: np.ndarray, steps: int, seed: int, **options: Any) -> Any:
    """From the uniform policy's steps."""
    behavior = np.full(target.shape, 1 / mdp.n_actions)
    model = rule(policy, FiniteMDPEnv(mdp), target_policy=target, behavior_policy=behavior, seed=seed, **options)
    return model.learn(steps, log_interval=None)


def random_garnet(n_states: int, seed: int) -> tuple[FiniteMDP, np.ndarray]:
    mdp = gym.make("tdac/Garnet-v0", n_states=n_states, n_features=None, mdp_seed=seed).unwrapped.mdp
    return mdp, np.tile([0.3, 0.7], (n_states, 1))


def garnet(seeds: range) -> Iterator[list]:
    """The largest relative error of any state, and the root mean square error over the values' standard deviation."""
    yield ["Network", "States", "γ", *(rule.__name__ for rule in RULES), "TDC, of the spread", "TDRC, of the spread"]
    for policy, n_states, gamma in itertools.product(("LinearPolicy", "MlpPolicy"), (5, 50), (0.9, 0.99, 0.999)):
        relative, of_spread = np.zeros((2, len(RULES), len(seeds)))
        for (index, rule), seed in itertools.product(enumerate(RULES), seeds):
            mdp, target = random_garnet(n_states, seed)
            truth = mdp.values(target, gamma)
            errors = learnt(rule, policy, mdp, target, 100_000, seed, gamma=gamma).predict_values(mdp.features) - truth
            relative[index, seed] = np.abs(errors / truth).max()
            of_spread[index, seed] = errors.std() / truth.std()
        yield [policy, n_states, gamma, *map(cell, relative), *(cell(row, ".2f") for row in of_spread[:2])]


def monte_carlo(task: str, target: Any, deterministic: bool, starts: np.ndarray) -> float:
    """The mean discounted return from the starts, with no time limit. All of them take their steps together."""
    observations = starts if deterministic else np.tile(starts, (8, 1))
    if task == "CartPole":
        env: Any = gym.make_vec("CartPole-v1", len(observations), "vector_entry_point", max_episode_steps=10**6)
        env.reset(seed=0)
        env.state = observations.T.astype(float)
    else:  # Pendulum's step broadcasts over a last axis.
        env = gym.make("Pendulum-v1").unwrapped
        env.state = np.array([np.arctan2(observations[:, 1], observations[:, 0]), observations[:, 2]], float)
    running, total = np.ones(len(observations), bool), 0.0
    for index in range(round(8 / (1 - GAMMA))):
        actions = target.predict(observations, deterministic=deterministic)[0]
        observations, rewards, terminated, _, _ = env.step(actions if task == "CartPole" else actions.T)
        observations = observations if task == "CartPole" else observations.T
        total += GAMMA**index * rewards @ running
        running &= np.logical_not(terminated)
    return total / len(running)


def error_at_starts(rule: Any, log: Transitions, starts: np.ndarray, truth: float, **options: Any) -> float:
    model = rule("MlpPolicy", None, **options).learn_from(log, N_UPDATES, log_interval=None)
    return abs(model.predict_values(starts).mean() / truth - 1)


def control(seeds: range) -> Iterator[list]:
    """Each seed has its own log, in which a fifth of the actions are random."""
    yield ["Task", "Target and values", "TDC", "TDRC"]
    targets = {task: STAC("MlpPolicy", f"tdac/{task}-v0", seed=0).learn(200_000) for task in ("CartPole", "Pendulum")}
    for deterministic, (task, trained) in itertools.product((True, False), targets.items()):
        options = {"target_policy": FixedPolicy(trained, deterministic), "action_values": deterministic}
        errors = []
        for seed in seeds:
            logger = FixedPolicy(trained, deterministic, epsilon=0.2)
            log = Transitions.collect(make_vec_env(f"{task}-v1", 30), logger, N_ROWS, seed=1000 * seed)
            starts = log.observations[np.unique(log.episode_ids, return_index=True)[1]]
            truth = monte_carlo(task, trained, deterministic, starts)
            errors.append([error_at_starts(rule, log, starts, truth, seed=seed, **options) for rule in RULES[:2]])
        yield [task, "deterministic, Q" if deterministic else "stochastic, V", *map(cell, np.transpose(errors))]


def access_control() -> tuple[FiniteMDP, np.ndarray]:
    """The target mostly refuses the two low priorities while few servers are free."""
    free, priority = np.divmod(np.arange(44), 4)
    accepts = np.where((priority >= 2) | (free > 3), 0.9, 0.1)
    return gym.make("tdac/AccessControl-v0").unwrapped.mdp, np.column_stack([1 - accepts, accepts])


def per_step(seeds: range) -> Iterator[list]:
    """The relative error of `average_reward`, with a linear network."""
    yield ["Task", "Steps", *(rule.__name__ for rule in RULES)]
    for name, steps in ("Garnet, 50 states", 100_000), ("Access control", 1_000_000):
        errors = np.zeros((len(RULES), len(seeds)))
        for (index, rule), seed in itertools.product(enumerate(RULES), seeds):
            mdp, target = access_control() if name == "Access control" else random_garnet(50, seed)
            model = learnt(rule, "LinearPolicy", mdp, target, steps, seed, per="step")
            errors[index, seed] = abs(model.average_reward / mdp.average_reward(target) - 1)
        yield [name, f"{steps:,}", *(cell(row, ".2%") for row in errors)]


def peak_value(rule: Any, problem: str, seed: int, **settings: Any) -> float:
    """The largest size of a value at 50 moments of 50,000 steps, over that at the start."""
    if problem == "Baird":
        env = gym.make("tdac/Baird-v0", max_episode_steps=-1)
        policies = {"target_policy": np.tile([0, 1], (7, 1)), "behavior_policy": np.tile([6 / 7, 1 / 7], (7, 1))}
        model = rule("LinearPolicy", env, seed=seed, **policies, **settings)
        model.policy.load_from_vector(np.array([1, 1, 1, 1, 1, 1, 10, 1]))
    else:
        env = gym.make("tdac/Spiral-v0", direction=-1, max_episode_steps=-1)
        spiral = presets.tdc_spiral("divergent")
        model = rule(
            "SpiralPolicy", env, seed=seed, **settings | {key: spiral[key] for key in ("gamma", "policy_kwargs")}
        )
    watch = Peaks(env.unwrapped.mdp.features)
    try:
        model.learn(50_000, watch, log_interval=None)
    except DivergenceError:
        return np.inf
    return max(watch.history["peak"]) / watch.history["peak"][0]


class Peaks(PeriodicCallback):
    def __init__(self, features: np.ndarray) -> None:
        super().__init__(1000)
        self.features = features

    def _measure(self) -> dict[str, float]:
        return {"peak": np.abs(self.model.predict_values(self.features)).max()}


def stability(seeds: range) -> Iterator[list]:
    yield ["Problem", "TDC", "GTD2", "TD as printed, its best seed"]
    for problem in ("Baird", "Spiral"):
        bounded = [cell([peak_value(rule, problem, seed) for seed in seeds], ".2f") for rule in (TDC, GTD2)]
        printed = min(peak_value(TD, problem, seed, **presets.tdc_algorithm_2()) for seed in seeds)
        yield [problem, *bounded, f"{printed:.3g}"]


def chain(n_states: int, forward: float, left_reward: float, start: int) -> FiniteMDP:
    """States on a line between two terminal ones. The right end pays 1. The one action goes right by this chance."""
    states = np.arange(n_states + 2)
    left, right = (np.eye(len(states))[np.clip(states + move, 0, n_states + 1)] for move in (-1, 1))
    transitions = (forward * right + (1 - forward) * left)[:, None]
    rewards = np.zeros(transitions.shape)
    rewards[..., 0], rewards[..., -1] = left_reward, 1
    return FiniteMDP(transitions, rewards, start=states == start, terminal=states % (n_states + 1) == 0)


def traces(seeds: range) -> Iterator[list]:
    """The median relative error of a linear network, without traces and with `trace_decay=0.9`."""
    yield ["Task", "Steps", *(rule.__name__ for rule in RULES)]
    tasks = ("Random walk, 19 states", chain(19, 0.5, -1, 10), 1), ("Reward after 50 steps", chain(50, 1, 0, 1), 0.98)
    for (name, mdp, gamma), steps in itertools.product(tasks, (3000, 30_000)):
        only = np.ones((mdp.n_states, 1))
        live, truth = ~mdp.terminal, mdp.values(only, gamma)
        errors = np.zeros((len(RULES), len(seeds), 2))
        for (index, rule), seed, traced in itertools.product(enumerate(RULES), seeds, (0, 1)):
            model = learnt(rule, "LinearPolicy", mdp, only, steps, seed, gamma=gamma, trace_decay=0.9 * traced)
            errors[index, seed, traced] = np.linalg.norm((model.predict_values(mdp.features) - truth)[live])
        medians = np.median(errors, axis=1) / np.linalg.norm(truth)
        yield [name, f"{steps:,}", *(f"{plain:.1%} → {traced:.1%}" for plain, traced in medians)]


def frozen_lake() -> tuple[FiniteMDP, np.ndarray]:
    """Gymnasium's slippery lake. The target takes the best action seven times in ten."""
    lake: Any = gym.make("FrozenLake-v1").unwrapped
    transitions, rewards = np.zeros((2, 16, 4, 16))
    for state, action in np.ndindex(16, 4):
        for chance, following, reward, _ in lake.P[state][action]:
            transitions[state, action, following] += chance
            rewards[state, action, following] = reward
    terminal = np.isin(lake.desc.ravel(), [b"H", b"G"])
    best = [0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0]
    return FiniteMDP(transitions, rewards, start=np.eye(16)[0], terminal=terminal), 0.1 + 0.6 * np.eye(4)[best]


def held_out(seeds: range) -> Iterator[list]:
    """Two problems that took no part in tuning. The figure is the relative error at the start."""
    yield ["Task", "TDC", "TDRC"]
    mdp, target = frozen_lake()
    truth = mdp.values(target, GAMMA)[0]
    models = ([learnt(rule, "LinearPolicy", mdp, target, 1_000_000, seed) for seed in seeds] for rule in RULES[:2])
    errors = [[abs(model.predict_values(mdp.features[0])[0] / truth - 1) for model in row] for row in models]
    yield ["FrozenLake, linear, 1,000,000 steps", *map(cell, errors)]

    drift = 0.96 * np.eye(3) + 0.02 * (np.eye(3, k=1) + np.eye(3, k=-1))
    cost = scipy.linalg.solve_discrete_lyapunov(np.sqrt(GAMMA) * drift, 0.01 * np.eye(3))
    truth = -GAMMA * np.trace(cost) / (1 - GAMMA)
    options = {"target_policy": FixedPolicy(lambda states: 0 * states), "action_values": True}
    errors = []
    for seed in seeds:
        log = Transitions.collect(make_vec_env("tdac/LQR-v0", 30), None, N_ROWS, seed=1000 * seed)
        errors.append([error_at_starts(rule, log, np.zeros(3), truth, seed=seed, **options) for rule in RULES[:2]])
    yield ["LQR, doing nothing, MLP, from a log of random actions", *map(cell, np.transpose(errors))]


PARTS = {part.__name__: part for part in (garnet, control, per_step, stability, traces, held_out)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    warnings.simplefilter("ignore", RunWarning)
    for name in args.parts:
        print(f"\n{name}\n")
        for index, row in enumerate(PARTS[name](range(args.seeds))):
            print("|", " | ".join(map(str, row)), "|" + ("\n" + "|---" * len(row) + "|") * (index == 0), flush=True)


if __name__ == "__main__":
    main()
