"""Bringing the models of earlier releases up to the present format. ``tests/fixtures/`` has a file for each case."""

import base64
import io
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

# The arguments that each format added, with the values that older files behaved as if they had.
_ADDED_TO_STAC: dict[int, dict[str, Any]] = {
    2: {"idle_reward": 0.0, "action_repeat": 1, "_width": 64},
    3: {"per": "step", "limits": None, "_first_radius": None, "_has_gate": False, "history": 0},
}
_ADDED_TO_TDC: dict[int, dict[str, Any]] = {
    4: {"per": None, "trace_decay": 0.0, "center_rewards": False, "_is_tuned": False},
}
_DROPPED = ("_reward_sum", "_reward_count", "_reported_obstacle")

# Up to format 3, STAC's numbers were kept by their place in a vector.
_ORDINARY = "n_events first_reward n_ordinary ordinary_mean ordinary_variance"
_ESTIMATES_2 = f"average_reward mean_value {_ORDINARY} n_terminations unused n_overridden".split()
_AGE_2 = 5
_ESTIMATES_3 = (
    f"average_reward memory duration drift drift_square last_outlier mean_value {_ORDINARY} n_overridden "
    "longest_episode n_truncations n_terminations last_reward"
).split()
_TALLY_3 = (
    *("n_steps", "n_updates", "n_rewards", "paid", "elapsed", "span", "centred", "squares"),
    *("n_changes", "n_endings", "n_terminations", "n_fined"),
)
_RENAMED_3 = ("n_trials", "count"), ("trials", "validation"), ("prices", "multipliers"), ("aims", "usual_costs")


class FunctionOfBatch(NamedTuple):
    """Up to format 3, a policy that was a bare function took a batch of observations."""

    function: Callable[..., Any]


def attributes(data: dict[str, Any], algorithm: str, version: int) -> dict[str, Any]:
    data = {name: value for name, value in data.items() if name not in _DROPPED}
    for since, added in (_ADDED_TO_STAC if algorithm == "STAC" else _ADDED_TO_TDC).items():
        if version < since:
            data |= added
    for name in ("target_policy", "behavior_policy"):
        if version < 4 and callable(data.get(name)):
            data[name] = FunctionOfBatch(data[name])
    if "rows" in (data.get("_evidence") or {}):  # Formats 2 and 3 always held rows.
        data["rows"] = data.pop("_evidence")["rows"]
    return data


def lacks_gate(parameters: dict[str, Any], actor: torch.nn.Module) -> bool:
    """Whether these are the weights of this gated actor as formats 1 and 2 had it, with one output fewer."""
    name, biases = [*actor.named_parameters("actor")][-1]
    return len(parameters.get("policy", {}).get(name, biases)) == len(biases) - 1


def stac_tensors(parameters: dict[str, Any], fresh: dict[str, torch.Tensor]) -> dict[str, Any]:
    """:param fresh: The state of a model that has learnt nothing. It supplies what a file lacks."""
    saved = parameters.get("_state", {})
    if "estimates" in saved:  # Formats 1 and 2. Learning goes on from the saved policy, at the run's last pace.
        estimates = dict(zip(_ESTIMATES_2, saved["estimates"], strict=False))
        estimates |= {"memory": estimates.get("n_ordinary", 0.0), "duration": 1.0}
        state = {name: tensor for name, tensor in saved.items() if name.endswith(("_squares", "_traces", "_centre"))}
        state |= {f"reviews.estimates.{name}": value for name, value in estimates.items()}
        state["reviews.course.age"] = saved["health"][_AGE_2] if "health" in saved else 0.0
        state["reviews.alarms.is_untaught"] = False
    elif "learnt" in saved:
        state = {reduce(lambda key, pair: key.replace(*pair), _RENAMED_3, name): saved[name] for name in saved}
        state |= {
            f"reviews.estimates.{name}": value for name, value in zip(_ESTIMATES_3, saved["learnt"], strict=False)
        }
        state |= {f"reviews.tally.{name}": value for name, value in zip(_TALLY_3, saved["tally"], strict=True)}
        state["n_readings"] = saved["learnt"][-1:]
    else:
        return parameters
    return parameters | {"_state": {name: torch.as_tensor(state.get(name, fresh[name])) for name in fresh}}


def stac_decisions(saved: dict[str, np.ndarray], parameters: dict[str, Any], record: np.dtype) -> dict[str, Any]:
    """The actions that were under way. Format 2 kept their rewards and durations, and not their centred rewards."""
    if "streams" not in saved:
        return saved
    old = {name: saved["streams"][name] for name in saved["streams"].dtype.names or ()}
    if "gain" in old:
        eta = parameters["_state"]["estimates"][0].item()
        old |= {"centred": old["gain"] - eta * old["duration"], "gap": old["reward"] - eta * old["elapsed"]}
    elif "surplus" in old:
        old["centred"] = old["surplus"]
    streams = np.zeros(len(saved["streams"]), record)
    for name in old.keys() & set(record.names or ()):
        streams[name] = old[name]
    return saved | {"streams": streams}


def unpickle(entries: dict[str, Any]) -> dict[str, Any]:
    """
    The attributes that SB3 could not read by itself: paths of another operating system, and a user's functions that
    hold objects of ours, such as a model. One that cannot be read here either is left for SB3 to report.
    """
    found = {}
    for name, entry in entries.items():
        if isinstance(entry, dict) and ":serialized:" in entry:
            content = base64.b64decode(entry[":serialized:"])
            if any(word in content for word in (b"sb3_tdac.", b"tdac_envs.", b"pathlib")):
                with suppress(RuntimeError, TypeError, AttributeError):
                    found[name] = _Unpickler(io.BytesIO(content)).load()
    return found


class _Unpickler(pickle.Unpickler):
    """A pickle names each class by its module, and our modules have moved. So ours are found by their names alone."""

    def find_class(self, module: str, name: str) -> Any:
        if name in ("PosixPath", "WindowsPath"):
            return Path
        package = module.partition(".")[0]
        if package not in ("sb3_tdac", "tdac_envs"):
            return super().find_class(module, name)
        folder = module.rpartition(".")[0]
        ours = [one for one in list(sys.modules) if one.partition(".")[0] == package]
        for candidate in sorted(ours, key=lambda one: (one != module, not one.startswith(folder))):
            if hasattr(sys.modules[candidate], name):
                return getattr(sys.modules[candidate], name)
        return super().find_class(module, name)
