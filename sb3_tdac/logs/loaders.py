"""Other libraries' logs, as the arguments of ``Transitions``."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_tdac.core.spaces import concatenate, map_batch, take
from sb3_tdac.logs.columns import as_column, flag_column


def from_minari(dataset: Any) -> dict[str, Any]:
    if isinstance(dataset, str):
        try:
            import minari
        except ImportError as error:
            raise ImportError("Opening a dataset by its id needs Minari. Install sb3-tdac's extra 'minari'.") from error
        dataset = minari.load_dataset(dataset)
    episodes = [
        {
            # An episode holds one more observation than actions.
            "observations": take(episode.observations, slice(None, -1)),
            "next_observations": take(episode.observations, slice(1, None)),
            "episode_ids": np.full(len(episode.rewards), episode.id),
            **{name: getattr(episode, name) for name in ("actions", "rewards", "terminations", "truncations")},
        }
        for episode in dataset.iterate_episodes()
    ]
    if not episodes:
        raise ValueError("The Minari dataset is empty, so there is nothing to learn from. Add episodes to it.")
    columns = {name: concatenate([episode[name] for episode in episodes]) for name in episodes[0]}
    return {**columns, "observation_space": dataset.observation_space, "action_space": dataset.action_space}


def from_replay_buffer(buffer: ReplayBuffer) -> dict[str, Any]:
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

    dones, timeouts = column(buffer.dones) > 0, column(buffer.timeouts) > 0
    if dones.any() and not buffer.handle_timeout_termination:
        warnings.warn(
            "This buffer does not mark time limits, so every episode's end counts as a termination.", stacklevel=3
        )
    actions, space = column(buffer.actions), buffer.action_space
    if isinstance(space, spaces.Box):  # SB3 stores them rescaled to [-1, 1].
        actions = space.low + (actions.reshape(-1, *space.shape) + 1) / 2 * (space.high - space.low)
    starts = np.roll(dones, 1) | (np.arange(len(dones)) % len(slots) == 0)
    following = (buffer.observations, (slots + 1) % buffer.buffer_size) if shared else (buffer.next_observations,)
    return {
        "observations": column(buffer.observations),
        "actions": actions,
        "rewards": column(buffer.rewards),
        "next_observations": column(*following),
        "terminations": dones & ~timeouts,
        "truncations": dones & timeouts,
        "episode_ids": starts.cumsum() - 1,
        "observation_space": buffer.observation_space,
        "action_space": space,
    }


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
        **{key: data[key] for key in ("observations", "actions", "rewards")},
        "terminations": terminals,
        "truncations": timeouts,
        "episode_ids": ends.cumsum() - ends,
        **({"behavior_log_probs": data["infos/action_log_probs"]} if "infos/action_log_probs" in data else {}),
    }
    if "next_observations" in data:
        return {**columns, "next_observations": data["next_observations"]}
    if "timeouts" not in data:
        warnings.warn(
            "The dataset has neither timeouts nor next_observations, so the end of an episode by a time limit cannot "
            "be seen, and would be read as a step to the next start. If there were such ends, add a 'timeouts' array.",
            stacklevel=3,
        )
    # A termination needs no successor, so its own observation stands in.
    unknown = (timeouts | (np.arange(n_rows) == n_rows - 1)) & ~terminals
    rows = np.flatnonzero(~unknown)
    if unknown.any():
        warnings.warn(f"Dropped {unknown.sum()} of {n_rows} rows, whose next observation was not logged.", stacklevel=3)
    columns["truncations"] = np.roll(unknown, -1) & ~terminals
    following = data["observations"][rows + ~terminals[rows]]
    return {**{key: array[rows] for key, array in columns.items()}, "next_observations": following}
