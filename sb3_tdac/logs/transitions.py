"""A log of transitions."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv

from sb3_tdac.core.errors import check_choice, quiet
from sb3_tdac.core.spaces import DISCRETE_SPACES, Batch, take
from sb3_tdac.logs import loaders, sampling
from sb3_tdac.logs.columns import (
    Layout,
    as_column,
    check_column,
    check_finite,
    check_masks,
    flag_column,
    label_column,
    mask_column,
    observation_space_of,
    refuse_rows,
    scalar_column,
)
from sb3_tdac.logs.episodes import MODES, guess_resets
from sb3_tdac.logs.loaders import describe_space, named_arrays, read_archive, rebuild_space, write_archive
from tdac_envs import FiniteMDP

_COLUMNS = (
    *("observations", "actions", "rewards", "next_observations", "terminations", "truncations"),
    *("behavior_log_probs", "episode_ids", "episode_starts", "cluster_ids"),
    *("action_masks", "next_action_masks", "infos"),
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
    :param episode_starts: Whether each row is its episode's first, if that is known. Nothing is then guessed.
    :param cluster_ids: A label that episodes share if they may depend on each other, such as their shop.
    :param action_masks: Which actions were allowed in each row, by sb3-contrib's convention.
    :param next_action_masks: Those of the next observations. If left out, they are read from the rows that follow.
    :param infos: A column for each named number of ``info``.
    :param autoreset: How the rows cross a vector environment's automatic resets, in Gymnasium's words: ``"next_step"``
        spends a row on each, ``"same_step"`` loses each episode's last observation, and ``"disabled"`` does neither.
        By default it is guessed, with a warning unless there are none. Set the attribute to overrule that.
    """

    # A log from a table remembers its labels, and how much each row counts.
    _layout: Layout | None = None
    _weights: np.ndarray | None = None
    # A log of a finite MDP remembers the tables behind it, for policy tables and exact diagnostics.
    _mdp: FiniteMDP | None = None
    _behavior_table: np.ndarray | None = None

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
        episode_starts: ArrayLike | None = None,
        cluster_ids: ArrayLike | None = None,
        action_masks: ArrayLike | None = None,
        next_action_masks: ArrayLike | None = None,
        infos: Mapping[str, ArrayLike] | None = None,
        autoreset: str | None = None,
    ) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self.rewards = scalar_column("rewards", rewards)
        self.observations = as_column("observations", observations)
        self.next_observations = as_column("next_observations", next_observations)
        self.actions = as_column("actions", actions)
        self.terminations = flag_column("terminations", terminations)
        self.truncations = flag_column("truncations", truncations)
        self.behavior_log_probs = _optional(scalar_column, "behavior_log_probs", behavior_log_probs)
        self.episode_ids = _optional(label_column, "episode_ids", episode_ids)
        self.cluster_ids = _optional(label_column, "cluster_ids", cluster_ids)
        self.episode_starts = _optional(flag_column, "episode_starts", episode_starts)
        self.action_masks = _optional(mask_column, "action_masks", action_masks)
        self.next_action_masks = _optional(mask_column, "next_action_masks", next_action_masks)
        named = {} if infos is None else dict(infos)
        self.infos = {str(name): scalar_column(f"infos[{name!r}]", column) for name, column in named.items()}
        self._check()
        if autoreset is None and episode_starts is None:
            autoreset = guess_resets(columns_of(self))
        self.autoreset = "disabled" if autoreset is None else autoreset
        check_choice("autoreset", self.autoreset, MODES)

    def __len__(self) -> int:
        return len(self.rewards)

    def _check(self) -> None:
        for name, array in named_arrays(columns_of(self)).items():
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
        check_masks(self.action_masks, self.next_action_masks, self.actions, self.action_space)
        self._check_probabilities(self.action_space)

    def _check_probabilities(self, action_space: spaces.Space | None) -> None:
        if self.behavior_log_probs is not None and isinstance(action_space, DISCRETE_SPACES):
            problem = "but the log of a probability is at most 0. Pass np.log(probabilities)."
            refuse_rows("behavior_log_probs", self.behavior_log_probs, lambda rows: rows > 1e-6, problem)

    @classmethod
    def from_mdp(cls, mdp: FiniteMDP, policy: Any, n: int, iid: bool = False, seed: int | None = None) -> Self:
        """
        Sample ``n`` transitions of a finite MDP: one trajectory that restarts on termination, or, if ``iid``, each
        from a fresh state of the policy's stationary distribution. The log remembers the MDP, for exact diagnostics.
        """
        return cls._with_tables(*sampling.from_mdp(mdp, policy, n, iid, seed))

    @classmethod
    def collect(cls, env: GymEnv | str, policy: Any, n: int, seed: int | None = None) -> Self:
        """
        Run a policy for ``n`` transitions. ``None`` is the uniform policy; ``VecNormalize`` is looked through. The log
        keeps the action masks, and as ``infos`` the single numbers that every step's ``info`` has.
        """
        return cls._with_tables(*sampling.collect(env, policy, n, seed))

    @classmethod
    def _with_tables(cls, columns: dict[str, Any], mdp: FiniteMDP | None, behavior: np.ndarray | None) -> Self:
        log = cls(**columns)
        log._mdp = mdp
        log._behavior_table = behavior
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
        terminated: str | bool | None = None,
        propensity: str | None = None,
        gaps: str = "error",
        cluster: str | None = None,
        action_type: str | None = None,
        action_masks: Mapping[Any, str] | None = None,
        infos: str | Sequence[str] = (),
    ) -> Self:
        """
        From a pandas table with a row for each decision. A row's next observation is that of its episode's next row,
        so the last row of an episode that was cut off gives only that. Empty rows are dropped. So are
        repeated ones, with a warning, which also comes if rows have to be sorted.

        :param observation: The columns that were known before the decision: numbers, yes/no flags or labels. An
            A/B test has none.
        :param action: A column of labels or numbers, or several columns of amounts.
        :param reward: What the step earned.
        :param episode: Whose row it is, such as a customer's id. Without it, the table is one history.
        :param time: Numbers or dates that put an episode's rows in order. Without it, they must be in order.
        :param terminated: Whether the episode really ended with this row, and was not just cut off. ``True`` says
            that each row is a one-off decision, as does a table with no observation, episode or time.
        :param propensity: The probability, or for amounts the density, with which the row's action was chosen.
        :param gaps: What a gap in an episode's times means: ``"skip"`` that rows are missing, and ``"join"`` that no
            decision was due. By default it is an error.
        :param cluster: A label that rows or episodes share if they may depend on each other, such as their shop.
        :param action_type: Whether a numeric action is a ``"label"``, such as an item's id, or an ``"amount"``. By
            default up to 64 different numbers are a list to choose from, and more are amounts.
        :param action_masks: For each action that was not always allowed, the yes/no column that says where it was.
        :param infos: Columns of numbers to keep beside the reward, such as a step's duration.
        """
        from sb3_tdac.logs.table import Roles, read_table  # pandas is slow to import.

        roles = Roles(observation, action, infos, action_masks, reward, episode, time, terminated, propensity, cluster)
        arguments, layout, weights = read_table(table, roles, gaps, action_type)
        log = cls(**arguments)
        log._layout = layout
        log._weights = weights
        return log

    @classmethod
    def from_minari(cls, dataset: Any) -> Self:
        """From a ``MinariDataset``, or the id of a local one."""
        return cls(**loaders.from_minari(dataset), autoreset="disabled")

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
        columns = columns_of(self)
        if self._mdp is not None and self._behavior_table is not None:
            columns["behavior_table"] = self._behavior_table
            columns["mdp"] = {name: getattr(self._mdp, name) for name in _MDP_TABLES}
        header = {name: describe_space(getattr(self, name)) for name in ("observation_space", "action_space")}
        if self._layout:
            from sb3_tdac.logs.frames import describe_layout

            header["layout"] = describe_layout(self._layout)
        write_archive(path, header | {"autoreset": self.autoreset}, columns)

    @classmethod
    def load(cls, path: str | os.PathLike) -> Self:
        """Read a file written by :meth:`save`."""
        header, columns = read_archive(path)
        tables, behavior, weights = (columns.pop(name, None) for name in ("mdp", "behavior_table", "weights"))
        columns |= {name: rebuild_space(header[name]) for name in ("observation_space", "action_space")}
        columns["autoreset"] = header.get("autoreset", "disabled" if tables else None)
        log = cls._with_tables(columns, FiniteMDP(**tables) if tables else None, behavior)
        log._weights = weights
        if header.get("layout"):
            from sb3_tdac.logs.frames import rebuild_layout

            log._layout = rebuild_layout(header["layout"])
        return log


def _optional(read: Callable[[str, Any], np.ndarray], name: str, values: Any) -> np.ndarray | None:
    return None if values is None else read(name, values)


class Provenance(NamedTuple):
    """What a log remembers of its source, besides its rows."""

    mdp: FiniteMDP | None
    layout: Layout | None
    weights: np.ndarray | None


def provenance_of(log: Transitions) -> Provenance:
    return Provenance(log._mdp, log._layout, log._weights)


def columns_of(log: Transitions) -> dict[str, Any]:
    """All that the log has for each row, by name."""
    columns = {name: getattr(log, name) for name in _COLUMNS} | {"weights": log._weights}
    return {name: column for name, column in columns.items() if column is not None and len(column)}


def from_columns(columns: dict[str, Any]) -> Transitions:
    """The inverse of :func:`columns_of`, which also takes the rows that release 0.2.0 saved with a model."""
    columns = dict(columns)
    weights = columns.pop("weights", None)
    starts = columns.pop("starts", None)
    masks = [columns.pop(name, None) for name in ("action_masks", "next_action_masks")]  # Their check needs a space.
    with quiet():  # The log gave them when it was made.
        log = Transitions(**{"episode_starts": starts} | columns)
    log.action_masks, log.next_action_masks = masks
    log._weights = weights
    return log


def subset(log: Transitions, rows: np.ndarray) -> Transitions:
    """Some rows, such as those of some episodes, as a log that remembers the same source."""
    part = copy.copy(log)
    for name, column in columns_of(log).items():
        setattr(part, "_weights" if name == "weights" else name, take(column, rows))
    return part
