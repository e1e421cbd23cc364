"""Bringing the models of earlier releases up to the present format. ``tests/fixtures/`` has a file for each case."""

import base64
import importlib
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
    4: {"_has_log_scale": False},
}
_ADDED_TO_TDC: dict[int, dict[str, Any]] = {
    4: {"per": None, "trace_decay": 0.0, "center_rewards": False, "_is_tuned": False},
}
_DROPPED = ("_reward_sum", "_reward_count", "_reported_obstacle", "_automatic_entropy")

# Up to format 3, STAC's numbers were kept by their place in a vector.
_ORDINARY = "n_events first_reward n_ordinary ordinary_mean ordinary_variance"
_ESTIMATES_2 = f"eta mean_value {_ORDINARY} n_terminations unused n_overridden".split()
_AGE_2 = 5
_ESTIMATES_3 = (
    f"eta memory duration drift drift_square last_outlier mean_value {_ORDINARY} n_overridden "
    "longest_episode n_truncations n_terminations last_reward n_readings"
).split()
_RENAMED_3 = ("n_trials", "count"), ("trials", "validation"), ("prices", "multipliers"), ("aims", "usual_costs")


class FunctionOfBatch(NamedTuple):
    """Up to format 3, a policy that was a bare function took a batch of observations."""

    function: Callable[..., Any]


def attributes(data: dict[str, Any], algorithm: str, version: int) -> dict[str, Any]:
    data = {name: value for name, value in data.items() if name not in _DROPPED}
    for since, added in (_ADDED_TO_STAC if algorithm == "STAC" else _ADDED_TO_TDC).items():
        if version < since:
            data |= added
    if algorithm == "STAC" and version < 4:
        if data["average_reward_from"] == "td_error":  # It was the default, with the safeguards of its day.
            data["average_reward_from"] = "auto"
        if data["idle_reward"] == "auto":
            data |= {"idle_reward": 0.0, "_guesses_endings": True}
    for name in ("target_policy", "behavior_policy"):
        if version < 4 and callable(data.get(name)):
            data[name] = FunctionOfBatch(data[name])
    if "rows" in (data.get("_evidence") or {}):  # Formats 2 and 3 always held rows.
        data["rows"] = data.pop("_evidence")["rows"]
    return data


def earlier_shape(parameters: dict[str, Any], policy: Any, has_gate: bool) -> dict[str, Any]:
    """The attributes that a new STAC model must change in order to take these weights, if it has other defaults."""
    saved, changes = parameters.get("policy", {}), {}
    name, biases = [*policy.actor.named_parameters("actor")][-1]
    if name in saved and hasattr(policy, "log_scale") and "log_scale" not in saved:
        changes["_has_log_scale"] = False
    if has_gate and len(saved.get(name, biases)) == len(biases) - 1:
        changes["_has_gate"] = False
    return changes


def stac_idle_steps(data: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """
    Up to format 3, ``idle_reward="auto"`` left the idle steps out after a fined failure among costs, and after a paid
    goal among gains. A model keeps the objective that this had come to.
    """
    if not data.pop("_guesses_endings", False):
        return {}
    state = parameters["_state"]
    estimates = _old_estimates(state)
    eta, ordinary = estimates["eta"], estimates.get("ordinary_mean", 0.0)
    is_fined = eta < 0 and bool(state.get("reviews.alarms.has_been_fined", eta < ordinary))
    is_paid = eta > max(ordinary, 0) and estimates.get("n_terminations", 0) > 0
    return {"reset_delay": 0} if is_fined or is_paid else {}


def _old_estimates(state: dict[str, torch.Tensor]) -> dict[str, float]:
    if "learnt" in state:
        return dict(zip(_ESTIMATES_3, state["learnt"].tolist(), strict=True))
    estimates = dict(zip(_ESTIMATES_2, state["estimates"].tolist(), strict=False))
    return estimates | {"memory": estimates.get("n_ordinary", 0.0), "duration": 1.0}


def stac_tensors(parameters: dict[str, Any], fresh: dict[str, torch.Tensor]) -> dict[str, Any]:
    """
    Learning goes on from the saved policy, at the age that its run had reached, with a new block of steps.

    :param fresh: The state of a model that has learnt nothing. It supplies what a file lacks.
    """
    saved = parameters.get("_state", {})
    if "learnt" not in saved and "estimates" not in saved:
        return parameters
    estimates = _old_estimates(saved)
    estimates |= {"earned": estimates["eta"], "earned_in": 1.0, "n_earned": estimates["memory"]}
    state: dict[str, Any]
    if "learnt" in saved:
        state = {reduce(lambda key, pair: key.replace(*pair), _RENAMED_3, name): saved[name] for name in saved}
        state["totals"] = fresh["totals"]
        state["n_readings"] = [estimates["n_readings"]]
        if length := estimates["longest_episode"]:  # Eta was per episode.
            state["reviews.counts_episodes"] = True
            estimates["eta"] /= length
            estimates["n_earned"] /= length
            estimates["duration"] = 1.0
            estimates["time_limit"] = length if estimates["n_truncations"] else 0.0
    else:
        state = {name: tensor for name, tensor in saved.items() if name.endswith(("_squares", "_traces", "_centre"))}
        state["reviews.course.age"] = saved["health"][_AGE_2] if "health" in saved else 0.0
        state["reviews.alarms.is_untaught"] = False
    state |= {f"reviews.estimates.{name}": value for name, value in estimates.items()}
    tensors = {name: torch.as_tensor(state.get(name, tensor), dtype=tensor.dtype) for name, tensor in fresh.items()}
    return parameters | {"_state": tensors}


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
        if package == "tdac_envs":  # These two are loaded on demand, and their rules serve as policies.
            importlib.import_module("tdac_envs.criss_cross")
            importlib.import_module("tdac_envs.lost_sales")
        folder = module.rpartition(".")[0]
        ours = [one for one in list(sys.modules) if one.partition(".")[0] == package]
        for candidate in sorted(ours, key=lambda one: (one != module, not one.startswith(folder))):
            if hasattr(sys.modules[candidate], name):
                return getattr(sys.modules[candidate], name)
        return super().find_class(module, name)
