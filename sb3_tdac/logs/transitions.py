"""A log of transitions, and its file format."""

import json
import os
import warnings
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv

from sb3_tdac.core.errors import check_choice
from sb3_tdac.core.files import atomic_write, check_format
from sb3_tdac.core.spaces import DISCRETE_SPACES, Batch
from sb3_tdac.logs import loaders, sampling
from sb3_tdac.logs.columns import (
    as_column,
    check_column,
    check_finite,
    flag_column,
    observation_space_of,
    refuse_rows,
    scalar_column,
)
from sb3_tdac.logs.episodes import Chain, reset_warning
from sb3_tdac.logs.layout import Layout
from sb3_tdac.logs.space_format import describe_space, rebuild_space
from tdac_envs import FiniteMDP

FORMAT_VERSION = 2  # adds what a table gives; other logs are still written as version 1
_COLUMNS = (
    *("observations", "actions", "rewards", "next_observations", "terminations", "truncations"),
    *("behavior_log_probs", "episode_ids"),
)
_MDP_TABLES = ("transitions", "rewards", "features", "start", "terminal")


class Transitions:
    """
    Logged transitions, one for each row. Arrays are kept as they are, not copied; lists and pandas columns work too.

    :param observations: Raw observations; a dict of arrays for a Dict space.
    :param actions: As the environment executed them.
    :param rewards: In the environment's units.
    :param next_observations: On an episode's last step, its own last observation.
    :param terminations: Whether the task ended. A row that is both terminated and truncated is a termination.
    :param truncations: Whether the episode was cut short, for example by a time limit.
    :param behavior_log_probs: The logging policy's log-probability of each action. Action values do not need them.
    :param episode_ids: A label for each row's episode.
    :param observation_space: If left out, the model's, or else an unbounded Box.
    :param action_space: If left out, the model's or its target policy's.
    """

    # A log from a table remembers its labels, how much each row counts, and which rows start an episode.
    _layout: Layout | None = None
    _marks: Mapping[str, np.ndarray] = MappingProxyType({})

    def __init__(
        self,
        *,
        observations: Batch,
        actions: ArrayLike,
        rewards: ArrayLike,
        next_observations: Batch,
        terminations: ArrayLike,
        truncations: ArrayLike,
        behavior_log_probs: ArrayLike | None = None,
        episode_ids: ArrayLike | None = None,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.rewards = scalar_column("rewards", rewards)
        self.observations = as_column("observations", observations)
        self.next_observations = as_column("next_observations", next_observations)
        self.actions = as_column("actions", actions)
        self.terminations = flag_column("terminations", terminations)
        self.truncations = flag_column("truncations", truncations)
        logged = behavior_log_probs is not None
        self.behavior_log_probs = scalar_column("behavior_log_probs", behavior_log_probs) if logged else None
        self.episode_ids = None if episode_ids is None else np.asarray(episode_ids).reshape(-1)
        if self.episode_ids is not None and self.episode_ids.dtype == object:
            self.episode_ids = np.array(self.episode_ids.tolist(), dtype=str)
        # A log of a finite MDP remembers the tables behind it, for policy tables and exact diagnostics.
        self._mdp: FiniteMDP | None = None
        self._behavior_table: np.ndarray | None = None
        self._check()
        if problem := reset_warning(chain_of(self)):
            warnings.warn(problem, stacklevel=2)

    def __len__(self) -> int:
        return len(self.rewards)

    def _check(self) -> None:
        for name, array in self._arrays().items():
            if len(array) != len(self):
                raise ValueError(
                    f"{name} has {len(array)} rows but rewards has {len(self)}, so the rows do not line up. "
                    "Give every field one entry for each transition."
                )
        space = self.observation_space or observation_space_of(self.observations)
        for name in ("observations", "next_observations"):
            checked = check_column(name, getattr(self, name), space)
            if self.observation_space is not None:
                setattr(self, name, checked)
        if self.action_space is None:
            check_finite("actions", self.actions)
        else:
            self.actions = check_column("actions", self.actions, self.action_space)
            self._check_probabilities(self.action_space)

    def _check_probabilities(self, action_space: spaces.Space) -> None:
        if self.behavior_log_probs is not None and isinstance(action_space, DISCRETE_SPACES):
            problem = "but the log of a probability is at most 0. Pass np.log(probabilities)."
            refuse_rows("behavior_log_probs", self.behavior_log_probs, lambda rows: rows > 1e-6, problem)

    def _arrays(self) -> dict[str, np.ndarray]:
        """Every array by name. A Dict's are named ``field/key``."""
        arrays = {}
        for name in _COLUMNS:
            column = getattr(self, name)
            if isinstance(column, dict):
                arrays.update({f"{name}/{key}": part for key, part in column.items()})
            elif column is not None:
                arrays[name] = column
        return arrays

    @classmethod
    def from_mdp(cls, mdp: FiniteMDP, policy: Any, n: int, iid: bool = False, seed: int | None = None) -> Self:
        """
        Sample ``n`` transitions of a finite MDP: one trajectory that restarts on termination, or, if ``iid``, each
        from a fresh state of the policy's stationary distribution. The log remembers the MDP, for exact diagnostics.
        """
        return cls._with_tables(*sampling.from_mdp(mdp, policy, n, iid, seed))

    @classmethod
    def collect(cls, env: GymEnv | str, policy: Any, n: int, seed: int | None = None) -> Self:
        """Run a policy for ``n`` transitions. ``None`` is the uniform policy; ``VecNormalize`` is looked through."""
        return cls._with_tables(*sampling.collect(env, policy, n, seed))

    @classmethod
    def _with_tables(cls, columns: dict[str, Any], mdp: FiniteMDP | None, behavior: np.ndarray | None) -> Self:
        log = cls(**columns)
        log._mdp, log._behavior_table = mdp, behavior
        return log

    @classmethod
    def from_dataframe(
        cls,
        table: Any,
        observation: str | Sequence[str],
        action: str | Sequence[str],
        reward: str,
        *,
        episode: str | None = None,
        time: str | None = None,
        terminated: str | None = None,
        propensity: str | None = None,
        gaps: str = "error",
    ) -> Self:
        """
        From a pandas table with a row for each decision. A row's next observation is that of its episode's next row,
        so the last row of an episode that was cut off gives only that. Empty and repeated rows are dropped.

        :param observation: The columns that were known before the decision: numbers, yes/no flags or labels.
        :param action: A column of labels or numbers, or several columns of amounts.
        :param reward: What the step earned.
        :param episode: Whose row it is, such as a customer's id. Without it, the table is one history.
        :param time: Numbers or dates that put an episode's rows in order. Without it, they must be in order.
        :param terminated: Whether the episode really ended with this row, and was not just cut off.
        :param propensity: The probability, or for amounts the density, with which the row's action was chosen.
        :param gaps: What a gap in an episode's times means: ``"skip"`` that rows are missing, and ``"join"`` that no
            decision was due. By default it is an error.
        """
        from sb3_tdac.logs.table import Roles, read_table  # pandas is slow to import.

        check_choice("gaps", gaps, ("error", "skip", "join"))
        roles = Roles(observation, action, reward, episode, time, terminated, propensity)
        arguments, layout, marks = read_table(table, roles, gaps)
        log = cls(**arguments)
        log._layout, log._marks = layout, marks
        return log

    @classmethod
    def from_minari(cls, dataset: Any) -> Self:
        """From a ``MinariDataset``, or the id of a local one."""
        return cls(**loaders.from_minari(dataset))

    @classmethod
    def from_replay_buffer(cls, buffer: ReplayBuffer, scaled_actions: bool | None = None) -> Self:
        """
        From an SB3 replay buffer, oldest first, one environment after another.

        :param scaled_actions: Whether Box actions are stored in [-1, 1], as SB3's algorithms store them, and not in
            the environment's units. By default their range decides, with a warning if it leaves doubt.
        """
        return cls(**loaders.from_replay_buffer(buffer, scaled_actions))

    @classmethod
    def from_d4rl(
        cls, dataset: Any, observation_space: spaces.Space | None = None, action_space: spaces.Space | None = None
    ) -> Self:
        """From a dict with D4RL's keys. Rows whose successor is unknown are dropped, with a warning."""
        return cls(**loaders.from_d4rl(dataset), observation_space=observation_space, action_space=action_space)

    def save(self, path: str | os.PathLike) -> None:
        """Write an ``.npz`` file without pickles. An earlier file stays until the new one is whole."""
        arrays = self._arrays()
        if self._mdp is not None and self._behavior_table is not None:
            arrays["behavior_table"] = self._behavior_table
            arrays.update({f"mdp/{name}": getattr(self._mdp, name) for name in _MDP_TABLES})
        arrays.update({f"marks/{name}": column for name, column in self._marks.items()})
        header = {
            "format_version": FORMAT_VERSION if self._layout else 1,
            "layout": self._layout and self._layout.describe(),
            "arrays": list(arrays),
            "observation_space": describe_space(self.observation_space),
            "action_space": describe_space(self.action_space),
        }
        # Members are numbered because a Dict's keys may hold anything.
        members: dict[str, Any] = {f"array_{index}": array for index, array in enumerate(arrays.values())}
        with atomic_write(path if os.fspath(path).endswith(".npz") else f"{os.fspath(path)}.npz") as file:
            np.savez(file, header=json.dumps(header), allow_pickle=False, **members)

    @classmethod
    def load(cls, path: str | os.PathLike) -> Self:
        """Read a file written by :meth:`save`."""
        path = Path(path) if Path(path).is_file() or os.fspath(path).endswith(".npz") else Path(f"{path}.npz")
        fields: dict[str, Any] = {}
        with path.open("rb") as file:
            try:
                archive = np.load(file, allow_pickle=False)
                header = json.loads(str(archive["header"]))
                version = header["format_version"]
                for index, name in enumerate(header["arrays"] if version <= FORMAT_VERSION else ()):
                    field, slash, key = name.partition("/")
                    array = archive[f"array_{index}"]
                    fields[field] = {**fields.get(field, {}), key: array} if slash else array
            except (zipfile.BadZipFile, zlib.error, ValueError, LookupError, EOFError) as error:
                raise ValueError(
                    f"{path} is cut off, damaged or not written by Transitions.save, so it cannot be loaded. "
                    "Pass arrays of your own to Transitions(...) or Transitions.from_d4rl."
                ) from error
        check_format(path, version, FORMAT_VERSION)
        tables, behavior = fields.pop("mdp", None), fields.pop("behavior_table", None)
        fields |= {name: rebuild_space(header[name]) for name in ("observation_space", "action_space")}
        marks = fields.pop("marks", {})
        log = cls._with_tables(fields, FiniteMDP(**tables) if tables else None, behavior)
        log._layout, log._marks = header.get("layout") and Layout.rebuild(header["layout"]), marks
        return log


class Provenance(NamedTuple):
    """What a log remembers of its source, besides its rows."""

    mdp: FiniteMDP | None
    layout: Layout | None


def provenance_of(log: Transitions) -> Provenance:
    return Provenance(log._mdp, log._layout)


def chain_of(log: Transitions) -> Chain:
    return Chain(**{name: getattr(log, name) for name in _COLUMNS}, **log._marks)
