"""The papers' settings. Each function returns constructor arguments, without ``policy`` and ``env``."""

import math
from typing import Any

from torch import nn

from sb3_tdac.core.errors import check_count, check_range

__all__ = ["stac_algorithm_1", "stac_pendulum", "stac_theorem", "tdc_algorithm_2", "tdc_garnet", "tdc_spiral"]

_RADIUS = 100.0  # The papers project, but give no radius.
_SPIRALS: dict[int | str, dict[str, Any]] = {
    1: {"a": [0.94, -0.43, 0.18], "b": [0.21, -0.52, 0.76], "k": 0.866, "epsilon": 0.1},
    2: {"a": [0.21, -0.33, 0.29], "b": [0.68, 0.41, 0.82], "k": 0.866, "epsilon": 0.1},
    "divergent": {"a": [1, -0.7, -0.3], "b": [0.23094, 0.75056, -0.9815], "k": math.sqrt(3) / 2, "epsilon": 0.05},
}


def stac_algorithm_1() -> dict[str, Any]:
    """The printed rule on an ordinary tanh network: SGD, eta from the reward, a fixed unit spread, and nothing else."""
    return {
        "learning_rate": 1e-4,
        "critic_learning_rate": 1e-3,
        "average_reward_learning_rate": 1e-3,
        "average_reward_from": "reward",
        "projection_radius": _RADIUS,
        "gamma": 1.0,
        "per": "step",
        "reset_delay": 0,
        "trace_decay": 0.0,
        "ent_coef": 0.0,
        "search_flat_rewards": False,
        "step_rule": "sgd",
        "normalize_observations": False,
        "normalize_rewards": False,
        "policy_kwargs": {
            "net_arch": [64, 64],
            "activation_fn": nn.Tanh,
            "layer_norm": False,
            "log_std_init": 0.0,
            "learn_std": False,
        },
    }


def stac_pendulum(width: int = 200, depth: int = 2) -> dict[str, Any]:
    """The paper's experiment with a critic of this size. Its step is RMS-normalised: with SGD it barely learns."""
    preset: dict[str, Any] = stac_algorithm_1() | {
        "learning_rate": 5e-6,
        "critic_learning_rate": 5e-6,
        "step_rule": "rms",
    }
    preset["policy_kwargs"]["net_arch"] = {
        "pi": [64, 64],
        "vf": [check_count("width", width)] * check_count("depth", depth),
    }
    return preset


def stac_theorem(total_steps: int, ratio: float = 1.0) -> dict[str, Any]:
    """The theorem's steps for a run of this length: ``ratio / sqrt(T)`` for the actor, ``1 / sqrt(T)`` for the rest."""
    rate = 1 / math.sqrt(check_count("total_steps", total_steps))
    rates = {"critic_learning_rate": rate, "average_reward_learning_rate": rate}
    return stac_algorithm_1() | rates | {"learning_rate": check_range("ratio", ratio) * rate}


def tdc_algorithm_2() -> dict[str, Any]:
    """The printed rule at the paper's step sizes: SGD on raw observations and rewards, and nothing else."""
    return {
        "learning_rate": 0.01,
        "aux_learning_rate": 0.05,
        "projection_radius": _RADIUS,
        "step_rule": "sgd",
        "normalize_observations": False,
        "normalize_rewards": False,
        "center_rewards": False,
        "trace_decay": 0.0,
        "policy_kwargs": {},
    }


def tdc_garnet() -> dict[str, Any]:
    """For ``MlpPolicy``: the sigmoid 1-2-2-3-1 network, with a linear output."""
    return _tdc(0.95, {"net_arch": [2, 2, 3], "activation_fn": nn.Sigmoid, "layer_norm": False})


def tdc_spiral(example: int | str = 1) -> dict[str, Any]:
    """For ``SpiralPolicy``: the paper's 1 or 2, or ``"divergent"``, where TD diverges with ``direction=-1``."""
    if example not in _SPIRALS:
        raise ValueError(f"example is {example!r}, which is unknown. Use 1, 2 or 'divergent'.")
    return _tdc(0.9, {**_SPIRALS[example], "a": list(_SPIRALS[example]["a"]), "b": list(_SPIRALS[example]["b"])})


def _tdc(gamma: float, network: dict[str, Any]) -> dict[str, Any]:
    return tdc_algorithm_2() | {"gamma": gamma, "policy_kwargs": network}
