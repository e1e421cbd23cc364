"""How often the two 95% intervals hold the exact answer."""

import gymnasium as gym
import numpy as np

from experiment import parse, sweep
from sb3_tdac import TDRC, Transitions, evaluate_average_reward

GAMMA, N_ROWS = 0.9, 5000


def run(seed: int, steps: int, network: str | None, action_values: bool = False) -> dict:
    if network is None:  # Always accepting, on the queue.
        env = gym.make("tdac/AccessControl-v0", max_episode_steps=-1)
        truth = env.unwrapped.mdp.average_reward(np.tile([0.0, 1.0], (44, 1)))
        low, high = evaluate_average_reward(lambda _: 1, env, N_ROWS, seed=seed).interval
    else:  # Every seed has its own MDP, target and log.
        mdp = gym.make("tdac/Garnet-v0", n_states=10, branching=3, n_features=None, mdp_seed=seed).unwrapped.mdp
        target = np.random.default_rng(seed).dirichlet([1, 1], 10)
        log = Transitions.from_mdp(mdp, np.full((10, 2), 0.5), N_ROWS, seed=seed)
        model = TDRC(network, None, gamma=GAMMA, target_policy=target, action_values=action_values, seed=seed)
        truth = mdp.values(target, GAMMA)[0]
        low, high = model.learn_from(log, steps).estimate(mdp.features[:1]).interval
    return {"covers": bool(low <= truth <= high), "width": (high - low) / abs(truth)}


def main() -> None:
    cases = {
        "evaluate_average_reward": {"network": None},
        "estimate, linear V": {"network": "LinearPolicy"},
        "estimate, MLP Q": {"network": "MlpPolicy", "action_values": True},
    }
    for name, data in sweep("coverage", run, cases, parse(__doc__, seeds=100, steps=50_000)).items():
        print(f"{name}: covers {data['covers'].mean():.0%}, median width {np.median(data['width']):.1%} of the truth")


if __name__ == "__main__":
    main()
