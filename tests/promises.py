"""
What a release promises to programs written against it: its names and arguments, and the weights that a seed gives
under the papers' rules. STAC's own rules of thumb may improve.

With that release installed, `python tests/promises.py tests/fixtures/<version>` records them.
"""

import contextlib
import importlib
import inspect
import io
import itertools
import json
import re
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.utils import LinearSchedule

import sb3_tdac
from sb3_tdac import cli, presets

MODULES = ("sb3_tdac", *(f"sb3_tdac.{one}" for one in ("stac", "tdac", "tdc", "callbacks", "presets")), "tdac_envs")
UNIFORM, TARGET = np.full((5, 2), 0.5), np.eye(2)[[0, 1, 1, 0, 1]] * 0.6 + 0.2
NETWORK = {"net_arch": [6, 5], "dtype": torch.float64}
# The defaults of 0.1.0. A later release may tune its defaults, but not what these values mean.
STAC = {
    "learning_rate": 2e-5,
    "critic_learning_rate": 2.5e-4,
    "average_reward_learning_rate": 1e-3,
    "average_reward_from": "td_error",
    "projection_radius": None,
    "gamma": 1.0,
    "reset_delay": 100,
    "trace_decay": 0.8,
    "ent_coef": 0.06,
    "search_flat_rewards": True,
    "step_rule": "rms",
    "normalize_observations": True,
    "normalize_rewards": True,
    "policy_kwargs": NETWORK
    | {"activation_fn": torch.nn.LeakyReLU, "layer_norm": True, "log_std_init": -0.2, "learn_std": True},
}
# Arguments that came later, with the values that do what 0.1.0 did.
LATER = {"idle_reward": 0.0, "action_repeat": 1}


def is_ours(thing):
    return thing.__module__.startswith(("sb3_tdac", "tdac_envs"))


def arguments(function):
    """Those that may be given by position, in order; those that may be named; and those that must be given."""
    all_of_them = [p for p in inspect.signature(function).parameters.values() if p.name[0] != "_" and p.name != "self"]
    named = [p for p in all_of_them if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return {
        "positional": [p.name for p in named if p.kind == p.POSITIONAL_OR_KEYWORD],
        "named": [p.name for p in named],
        "required": [p.name for p in named if p.default is p.empty],
    }


def constructor(kind):
    """A `**kwargs` passes on to the next base class."""
    found = arguments(kind.__init__)
    chain = [base.__init__ for base in kind.__mro__ if is_ours(base) and "__init__" in vars(base)]
    for function, following in itertools.pairwise(chain):
        if inspect.getfullargspec(function).varkw is None:
            break
        found["named"] += [name for name in arguments(following)["named"] if name not in found["named"]]
    return found


def members(kind):
    names = {name for base in kind.__mro__ if is_ours(base) for name in vars(base) if name[0] != "_"}
    values = {name: getattr(kind, name) for name in sorted(names)}
    return {name: arguments(value) if inspect.isroutine(value) else None for name, value in values.items()}


def interface():
    """Each public name, with its arguments if it can be called."""
    things = {}
    for module in map(importlib.import_module, MODULES):
        things |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    things |= {name: type(gym.make(name).unwrapped) for name in gym.registry if name.startswith("tdac/")}
    found = {}
    for name, thing in things.items():
        if inspect.isclass(thing):
            found |= {name: constructor(thing)} | {f"{name}.{key}": value for key, value in members(thing).items()}
        else:
            found[name] = arguments(thing) if callable(thing) else None
    for name in ("STAC", "TDAC", "TDC", "TDRC"):
        model = getattr(sb3_tdac, name)("MlpPolicy", "tdac/Garnet-v0")
        found |= {f"{name}().{key}": None for key in dir(model) if key[0] != "_" and hasattr(model, key)}
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        cli.main(["compare", "--help"])
    return found | {f"sb3-tdac compare {flag}": None for flag in re.findall(r"--[a-z-]+", text.getvalue())}


def stac(env, **changes):
    known = inspect.signature(sb3_tdac.STAC).parameters
    later = {name: value for name, value in LATER.items() if name in known}
    return sb3_tdac.STAC("MlpPolicy", env, seed=3, **STAC | later | changes).learn(1000)


def evaluator(name, env="tdac/Garnet-v0", policy="MlpPolicy", **changes):
    own = {"gamma": 0.9, "target_policy": TARGET, "behavior_policy": UNIFORM, "policy_kwargs": NETWORK}
    if "center_rewards" in inspect.signature(sb3_tdac.TDC).parameters:  # Spell out the defaults of 0.1.0.
        own["center_rewards"] = False
        if name == "TDRC":
            own["learning_rate"] = LinearSchedule(0.05, 0.0, 1.0)
        else:
            own["step_rule"] = "sgd"
    return getattr(sb3_tdac, name)(policy, env, seed=3, **own | changes)


def from_a_log(**changes):
    log = sb3_tdac.Transitions.collect("tdac/Garnet-v0", UNIFORM, 400, seed=0)
    return evaluator("TDRC", None, action_values=True, behavior_policy=None, **changes).learn_from(log, 1000)


def small(preset):
    return preset | {"policy_kwargs": preset["policy_kwargs"] | NETWORK}


RUNS = {
    "STAC as printed": lambda: stac("tdac/Garnet-v0", **small(presets.stac_algorithm_1())),
    **{name: lambda name=name: evaluator(name).learn(1000) for name in ("TDC", "TDRC", "GTD2", "TD")},
    "linear TDC": lambda: evaluator("TDC", policy="LinearPolicy", policy_kwargs={"dtype": torch.float64}).learn(1000),
    "TDRC from a log": from_a_log,
}


def weights(run):
    return RUNS[run]().policy.parameters_to_vector().tolist()


def write(path, entries):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    with open(path, "x") as file:  # A released record is never overwritten.
        file.write(f"{{\n{lines}\n}}\n")


def documented():
    """The part of the interface whose names the manual shows as code."""
    root = Path(__file__).parents[1]
    text = "".join(page.read_text() for page in [root / "README.md", *root.glob("docs/*.md")])
    shown = set(re.findall(r"[\w-]+", " ".join(re.findall(r"```.*?```|`.*?`", text, re.DOTALL))))
    return {name: value for name, value in interface().items() if re.split(r"[./ ]", name)[-1] in shown}


if __name__ == "__main__":
    write(Path(sys.argv[1], "interface.json"), documented())
    write(Path(sys.argv[1], "weights.json"), {run: [round(weight, 9) for weight in weights(run)] for run in RUNS})
