"""
Stored logs, as the arguments of ``Transitions``: those of other libraries, and our own ``.npz`` file, which has a JSON
header and numbered arrays, and no pickles.
"""

import json
import os
import zipfile
import zlib
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_tdac.core.errors import check_flag, warn
from sb3_tdac.core.files import atomic_write, check_format
from sb3_tdac.core.spaces import SIMPLE_SPACES, Batch, bounds, by_key, concatenate, map_batch, take
from sb3_tdac.logs.columns import as_column, flag_column
from sb3_tdac.logs.episodes import fingerprints

WARM_UP = 100  # uniformly random actions with which SB3's off-policy algorithms start, by default


# 2 added a table's labels. 3 adds masks, infos, clusters, the episodes' boundaries and the types of a table's columns.
FORMAT_VERSION = 3
_SPACE_FIELDS = {
    "Box": ("low", "high", "dtype"),
    "Discrete": ("n", "start", "dtype"),
    "MultiDiscrete": ("nvec", "start", "dtype"),
    "MultiBinary": ("n",),
}


def from_minari(dataset: Any) -> dict[str, Any]:
    if isinstance(dataset, str):
        try:
            import minari
        except ImportError as error:
            raise ImportError("Opening a dataset by its id needs Minari. Install sb3-tdac's extra 'minari'.") from error
        dataset = minari.load_dataset(dataset)
    space = dataset.observation_space
    if not isinstance(dataset.action_space, SIMPLE_SPACES):
        raise _unreadable("actions", dataset.action_space)
    nested = not all(isinstance(part, SIMPLE_SPACES) for part in by_key(space).values())
    episodes = [
        _episode_columns(episode, _flattened(episode.observations, space) if nested else episode.observations)
        for episode in dataset.iterate_episodes()
    ]
    if not episodes:
        raise ValueError("The Minari dataset is empty, so there is nothing to learn from. Add episodes to it.")
    columns = {name: concatenate([episode[name] for episode in episodes]) for name in episodes[0]}
    if nested:
        warn(
            f"The nested observations were flattened as by FlattenObservation, in the order of {space}. Minari sorts "
            "a Dict's keys, so a model that is to act on this log must have been trained with them in that order.",
            "flattened",
        )
        space = spaces.flatten_space(space)
    return {**columns, "observation_space": space, "action_space": dataset.action_space}


def _episode_columns(episode: Any, observations: Batch) -> dict[str, Any]:
    """An episode holds one more observation than actions."""
    return {
        "observations": take(observations, slice(None, -1)),
        "next_observations": take(observations, slice(1, None)),
        "episode_ids": np.full(len(episode.rewards), episode.id),
        **{name: getattr(episode, name) for name in ("actions", "rewards", "terminations", "truncations")},
    }


def _flattened(values: Any, space: spaces.Space) -> np.ndarray:
    """Rows as Gymnasium's ``FlattenObservation`` gives them, which is how an SB3 model sees a nested space."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return np.concatenate([_flattened(values[key], part) for key, part in parts], axis=1)
    if isinstance(space, spaces.Box):
        return np.asarray(values, space.dtype).reshape(len(values), -1)
    if not isinstance(space, SIMPLE_SPACES):
        raise _unreadable("observations", space)
    return np.array([spaces.flatten(space, row) for row in values])


def _unreadable(name: str, space: spaces.Space) -> ValueError:
    return ValueError(
        f"The dataset's {name} hold {space}, which a log cannot. Take the parts that you need, as numbers, from "
        "dataset.iterate_episodes(), and pass those arrays to Transitions(...)."
    )


def _episodes(observations: Batch, following: Batch, terminations: np.ndarray, cuts: np.ndarray) -> dict[str, Any]:
    """
    The flags and labels of episodes. One is also cut short where the next row does not start from its last successor.

    :param cuts: Ends that are known to be no terminations.
    """
    gaps = np.append(fingerprints(observations)[1:] != fingerprints(following)[:-1], False)
    ends = terminations | cuts | gaps
    truncations = cuts | (gaps & ~terminations)
    return {"terminations": terminations, "truncations": truncations, "episode_ids": ends.cumsum() - ends}


def from_replay_buffer(buffer: ReplayBuffer, scaled_actions: bool | None = None) -> dict[str, Any]:
    if not isinstance(buffer, ReplayBuffer):
        raise TypeError(f"Got a {type(buffer).__name__}, not a ReplayBuffer. Pass model.replay_buffer.")
    if buffer.size() == 0:
        raise ValueError("The replay buffer is empty, so there is nothing to learn from. Train, or load the buffer.")
    slots = (np.arange(buffer.size()) + (buffer.pos if buffer.full else 0)) % buffer.buffer_size
    shared = buffer.optimize_memory_usage
    if shared and buffer.full:
        slots = slots[1:]  # The newest successor has overwritten the oldest observation.

    def column(array: Any, at: np.ndarray = slots) -> Any:
        return map_batch(lambda part: part[at].swapaxes(0, 1).reshape(-1, *part.shape[2:]), array)

    dones = column(buffer.dones) > 0
    timeouts = column(buffer.timeouts) > 0
    if dones.any() and not buffer.handle_timeout_termination:
        warn("This buffer does not mark time limits, so every episode's end counts as a termination.", "time_limits")
    actions = column(buffer.actions)
    space = buffer.action_space
    if isinstance(space, spaces.Box):
        if scaled_actions is None:
            scaled_actions = _look_scaled(actions, space)
        actions = actions.reshape(-1, *space.shape)
        if check_flag("scaled_actions", scaled_actions):
            actions = space.low + (actions + 1) / 2 * (space.high - space.low)
    observations = column(buffer.observations)
    if shared:
        following = column(buffer.observations, (slots + 1) % buffer.buffer_size)
    else:
        following = column(buffer.next_observations)
    # Each environment's rows stop in the middle of an episode, which the next environment's do not continue.
    last_of_env = np.arange(len(dones)) % len(slots) == len(slots) - 1
    episodes = _episodes(observations, following, dones & ~timeouts, (dones & timeouts) | last_of_env)
    episodes["truncations"][last_of_env] = (dones & timeouts)[last_of_env]
    return {
        "observations": observations,
        "actions": actions,
        "rewards": column(buffer.rewards),
        "next_observations": following,
        **episodes,
        "observation_space": buffer.observation_space,
        "action_space": space,
    }


def _look_scaled(actions: np.ndarray, space: spaces.Box) -> bool:
    """Whether they are in [-1, 1], as SB3's algorithms store them, or in the environment's units, as a script may."""
    low, high = bounds(space)
    least = actions.min(axis=0)
    most = actions.max(axis=0)
    if (low == -1).all() and (high == 1).all():
        return False
    fits_unit, fits_space = (((least >= a - 1e-5) & (most <= b + 1e-5)).all() for a, b in ((-1, 1), (low, high)))
    if not (fits_unit and fits_space):
        return bool(fits_unit)
    scaled = bool(np.mean(high - low) >= 2)  # Actions tend to fill their range, so the narrower one is the likelier.
    like_warm_up = (float((most - least).min()) / 2) ** min(len(actions), WARM_UP) > 1e-4
    if not (scaled and like_warm_up):
        warn(
            f"The buffer's actions fit both [-1, 1], in which SB3's algorithms store them, and {space}, so their units "
            f"are unknown. They were {'stretched from [-1, 1]' if scaled else 'kept as they are'}. Pass "
            "scaled_actions=True if an SB3 model filled the buffer, or False if you added the environment's actions.",
            "action_units",
        )
    return scaled


def from_d4rl(dataset: Any) -> dict[str, Any]:
    required = ("observations", "actions", "rewards", "terminals")
    for key in required:
        if key not in dataset:
            raise ValueError(
                f"The dataset has no {key!r}, so it is not in D4RL's form. It needs {', '.join(required)}."
            )
    optional = [key for key in ("timeouts", "next_observations", "infos/action_log_probs") if key in dataset]
    data = {key: as_column(key, dataset[key]) for key in (*required, *optional)}
    n_rows = len(data["rewards"])
    for key, array in data.items():
        if len(array) != n_rows:
            raise ValueError(f"{key} has {len(array)} rows but rewards has {n_rows}. Give every key the same number.")
    terminals = flag_column("terminals", data["terminals"])
    timeouts = flag_column("timeouts", data.get("timeouts", np.zeros(n_rows, bool)))
    ends = terminals | timeouts
    columns = {
        **{key: data[key] for key in required[:3]},
        "terminations": terminals,
        "truncations": timeouts,
        "episode_ids": ends.cumsum() - ends,
    }
    if "infos/action_log_probs" in data:
        columns["behavior_log_probs"] = data["infos/action_log_probs"]
    if "next_observations" in data:
        following = data["next_observations"]
        if following[0].size != data["observations"][0].size:
            raise ValueError("The rows of next_observations and observations differ in shape. Give them the same.")
        episodes = _episodes(data["observations"], following, terminals, timeouts)
        return {**columns, **episodes, "next_observations": following}
    if "timeouts" not in data:
        warn(
            "The dataset has neither timeouts nor next_observations, so the end of an episode by a time limit cannot "
            "be seen, and would be read as a step to the next start. If there were such ends, add a 'timeouts' array.",
            "time_limits",
        )
    # A termination needs no successor, so its own observation stands in.
    unknown = (timeouts | (np.arange(n_rows) == n_rows - 1)) & ~terminals
    rows = np.flatnonzero(~unknown)
    if unknown.any():
        warn(f"Dropped {unknown.sum()} of {n_rows} rows, whose next observation was not logged.", "dropped_rows")
    columns["truncations"] = np.roll(unknown, -1) & ~terminals
    following = data["observations"][rows + ~terminals[rows]]
    return {**{key: array[rows] for key, array in columns.items()}, "next_observations": following}


def named_arrays(columns: dict[str, Any]) -> dict[str, np.ndarray]:
    """Every array by name. Those of a dict are named ``field/key``."""
    arrays: dict[str, np.ndarray] = {}
    for name, column in columns.items():
        if isinstance(column, dict):
            arrays |= {f"{name}/{key}": part for key, part in column.items()}
        else:
            arrays[name] = column
    return arrays


def _with_suffix(path: str | os.PathLike) -> str:
    return os.fspath(path).removesuffix(".npz") + ".npz"


def write_archive(path: str | os.PathLike, header: dict[str, Any], columns: dict[str, Any]) -> None:
    arrays = named_arrays(columns)
    text = json.dumps({"format_version": FORMAT_VERSION, "arrays": list(arrays), **header})
    # Members are numbered because a Dict's keys may hold anything.
    members: dict[str, Any] = {f"array_{index}": array for index, array in enumerate(arrays.values())}
    with atomic_write(_with_suffix(path)) as file:
        np.savez(file, header=text, allow_pickle=False, **members)


def read_archive(path: str | os.PathLike) -> tuple[dict[str, Any], dict[str, Any]]:
    """The header and the columns, with the names that the present format gives them."""
    if not os.path.isfile(path):
        path = _with_suffix(path)
    columns: dict[str, Any] = {}
    with open(path, "rb") as file:
        try:
            archive = np.load(file, allow_pickle=False)
            header = json.loads(str(archive["header"]))
            version = header["format_version"]
            for index, name in enumerate(header["arrays"] if version <= FORMAT_VERSION else ()):
                field, slash, key = name.partition("/")
                array = archive[f"array_{index}"]
                columns[field] = {**columns.get(field, {}), key: array} if slash else array
        except (zipfile.BadZipFile, zlib.error, ValueError, LookupError, EOFError) as error:
            raise ValueError(
                f"{path} is cut off, damaged or not written by Transitions.save, so it cannot be loaded. "
                "Pass arrays of your own to Transitions(...) or Transitions.from_d4rl."
            ) from error
    check_format(path, version, FORMAT_VERSION)
    if marks := columns.pop("marks", None):
        columns |= {"weights": marks["weights"], "episode_starts": marks["starts"]}
    return header, columns


def describe_space(space: spaces.Space | None) -> dict[str, Any] | None:
    if space is None:
        return None
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "parts": [[key, describe_space(part)] for key, part in space.items()]}
    kind = next(kind for kind in _SPACE_FIELDS if isinstance(space, getattr(spaces, kind)))
    values = {name: getattr(space, name) for name in _SPACE_FIELDS[kind]}
    return {"kind": kind} | {k: str(v) if k == "dtype" else np.asarray(v).tolist() for k, v in values.items()}


def rebuild_space(description: dict[str, Any] | None) -> Any:
    if description is None:
        return None
    values = dict(description)
    kind = values.pop("kind")
    if kind == "Dict":
        return spaces.Dict([(key, rebuild_space(part)) for key, part in values["parts"]])
    if kind == "Box":
        values.update({name: np.array(values[name], dtype=values["dtype"]) for name in ("low", "high")})
    return getattr(spaces, kind)(**values)
