"""A log read episode by episode, as the same ``Steps`` that an environment gives."""

from typing import NamedTuple, Self

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.errors import check_choice
from sb3_tdac.core.record import CONTINUED, TERMINATED, TRUNCATED, Steps
from sb3_tdac.core.spaces import take
from sb3_tdac.logs.columns import check_column
from sb3_tdac.logs.episodes import MODES, link, parts_of
from sb3_tdac.logs.transitions import Transitions, columns_of, provenance_of, subset

N_WINDOWS = 64


class Arrangement(NamedTuple):
    """
    :param order: The rows that are steps of the task, one episode after another. The rest is in this order.
    :param episodes: Each row's episode, counted from 0.
    :param starts: Whether an episode starts at the row; all do if the rows form no episodes.
    :param continues: Whether the next row follows on from it.
    :param in_order: False if rows that share an episode's label do not follow on from each other.
    """

    order: np.ndarray
    episodes: np.ndarray
    starts: np.ndarray
    continues: np.ndarray
    in_order: bool


class History(NamedTuple):
    """
    :param steps: ``streams`` numbers the episodes. A row is ``CONTINUED`` only if the next row follows on from it.
    :param rows: Each step's row in the log.
    :param weights: How much each step counts. Where a table cuts episodes off, terminations count for less.
    :param clusters: The same number for steps that may depend on each other: the user's clusters, or the episodes.
    :param log_probs: The logging policy's log-probability of each action, if it is known.
    :param next_masks: Those of the next observations. A row of False is a mask that was not seen.
    """

    steps: Steps
    rows: np.ndarray
    weights: np.ndarray
    clusters: np.ndarray
    log_probs: np.ndarray | None
    next_masks: np.ndarray | None
    in_order: bool

    def take(self, places: np.ndarray) -> Self:
        """:param places: Those of whole episodes, in order."""
        columns = (None if column is None else column[places] for column in self[1:-1])
        return type(self)._make([self.steps.take(places), *columns, self.in_order])


def arrange(log: Transitions) -> Arrangement:
    check_choice("autoreset", log.autoreset, MODES)
    links = link(columns_of(log))
    dropped = links.resets(log.autoreset)
    known = log.episode_starts
    continues = links.joins & ~links.ends & ~dropped & ~np.roll(dropped, -1)
    if known is not None:
        continues &= ~np.roll(starts := known[links.order], -1)
    elif links.is_labelled:
        starts = np.append(True, (links.ends | dropped)[:-1])
    else:
        starts = np.append(True, ~continues[:-1]) | (not links.are_chained)
    form_episodes = links.are_chained or known is not None
    if links.is_labelled:
        groups = links.streams
    elif form_episodes:
        groups = starts.cumsum()
    else:  # The rows may still depend on their neighbours, so they count as one history.
        groups = np.zeros_like(starts)
    kept = ~dropped
    episodes = np.unique(groups[kept], return_inverse=True)[1]
    in_order = form_episodes or not links.is_labelled
    return Arrangement(links.order[kept], episodes, starts[kept], continues[kept], in_order)


def history_of(log: Transitions, observation_space: spaces.Space, action_space: spaces.Space) -> History:
    """The log's steps as elements of these spaces, without the rows that only cross an automatic reset."""
    order, episodes, starts, continues, in_order = arrange(log)
    actions = actions_in(log, action_space)[order]
    log = subset(log, order)
    now, following = (
        check_column(name, getattr(log, name), observation_space, finite=False)
        for name in ("observations", "next_observations")
    )
    endings = np.where(log.terminations, TERMINATED, np.where(continues, CONTINUED, TRUNCATED))
    masks = log.action_masks
    weights = provenance_of(log).weights
    steps = Steps(now, actions, log.rewards, following, endings, episodes, starts, masks, log.infos or None)
    next_masks = log.next_action_masks
    if masks is not None and next_masks is None:
        next_masks = np.roll(masks, -1, axis=0) & continues[:, None]
    clusters = episodes if log.cluster_ids is None else np.unique(log.cluster_ids, return_inverse=True)[1]
    weights = np.ones(len(order)) if weights is None else weights
    return History(steps, order, weights, clusters, log.behavior_log_probs, next_masks, in_order)


def actions_in(log: Transitions, space: spaces.Space) -> np.ndarray:
    """A table's numeric actions are stored as codes, but a model with a space of its own acts in the numbers."""
    layout = provenance_of(log).layout
    actions = log.actions
    if layout is not None and (numbers := layout.numbers_in(space)) is not None:
        if log.action_masks is not None:
            raise ValueError(
                f"The log's masks are for the table's actions {layout.action_labels}, so they do not fit {space}. "
                f"Use {log.action_space}, whose actions count through those."
            )
        actions = numbers[actions]
    return check_column("actions", actions, space, finite=False)


def thinned(log: Transitions, most_rows: int, most_bytes: int) -> Transitions:
    """All rows if they fit, or else evenly spaced windows of them."""
    row_bytes = sum(part[:1].nbytes for column in columns_of(log).values() for part in parts_of(take(column, slice(1))))
    most = max(min(most_rows, most_bytes // row_bytes), 1)
    if len(log) <= most:
        return log
    length = max(most // N_WINDOWS, 1)
    firsts = np.linspace(0, len(log) - length, most // length).astype(np.int64)
    return subset(log, (firsts[:, None] + np.arange(length)).ravel())
