"""Trees that sort rows into leaves within which a number has one distribution."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from sb3_tdac.fitting.dataset import Regressor

MOST_LEAVES = 512
MOST_POOLED = 256  # numbers that stand for a leaf's distribution
CUTS = 0.03, 0.15, 0.38, 0.62, 0.85, 0.97  # quantiles between which amounts count as alike


class Tree(NamedTuple):
    """:param nodes: Rows of an input's place, a threshold and two children. A leaf has -1 and its number for those."""

    inputs: Sequence[Regressor]
    nodes: np.ndarray

    @classmethod
    def stump(cls) -> Self:
        return cls([], np.array([[0.0, 0, -1, 0]]))

    @classmethod
    def grow(cls, inputs: Sequence[Regressor], x: np.ndarray, classes: np.ndarray, least: int) -> Self:
        """
        A split stays only if it gains more log-likelihood than chance would, among so many.

        :param least: Rows in a leaf.
        """
        from sklearn.tree import DecisionTreeClassifier  # It is slow to import.

        different, classes = np.unique(classes, return_inverse=True)
        if not len(inputs) or len(different) < 2:
            return cls.stump()
        centres = x.mean(0)  # The trees work in float32.
        scales = x.std(0) + 1e-300
        grower = DecisionTreeClassifier(
            criterion="entropy", min_samples_leaf=least, max_leaf_nodes=MOST_LEAVES, random_state=0
        ).set_params(min_impurity_decrease=(2 + len(different) ** 0.5) / len(x))
        full = grower.fit((x - centres) / scales, classes).tree_
        costs = full.impurity * full.n_node_samples * np.log(2)
        penalties = np.log(full.n_node_samples * len(inputs)) + (full.value[:, 0] > 0).sum(1) - 1
        is_split = np.zeros(full.node_count, bool)
        for node in np.flatnonzero(full.children_left >= 0)[::-1]:
            below = costs[full.children_left[node]] + costs[full.children_right[node]] + penalties[node]
            is_split[node] = below < costs[node]
            costs[node] = min(below, costs[node])
        kept = [0]
        nodes = []
        n_leaves = 0
        for node in kept:
            if is_split[node]:
                at = full.feature[node]
                nodes.append([at, centres[at] + scales[at] * full.threshold[node], len(kept), len(kept) + 1])
                kept += [full.children_left[node], full.children_right[node]]
            else:
                nodes.append([0, 0, -1, n_leaves])
                n_leaves += 1
        table = np.array(nodes, float)
        used, table[is_split[kept], 0] = np.unique(table[is_split[kept], 0], return_inverse=True)
        return cls([inputs[int(at)] for at in used], table)

    @property
    def n_leaves(self) -> int:
        return int((self.nodes[:, 2] < 0).sum())

    def leaves(self, x: np.ndarray) -> np.ndarray:
        """:param x: A column for each of ``inputs``."""
        at = np.zeros(len(x), np.int64)
        while (rows := np.flatnonzero(self.nodes[at, 2] >= 0)).size:
            place, threshold, left, right = self.nodes[at[rows]].T
            at[rows] = np.where(x[rows, place.astype(np.int64)] <= threshold, left, right)
        return self.nodes[at, 3].astype(np.int64)


def classes_of(amounts: np.ndarray) -> np.ndarray:
    """Few different amounts are each a class."""
    different, classes = np.unique(amounts, return_inverse=True)
    return classes if len(different) <= 16 else np.quantile(amounts, CUTS).searchsorted(amounts)


def pool(values: np.ndarray, weights: np.ndarray, are_labels: bool) -> tuple[np.ndarray, float]:
    """Equally likely numbers with about this distribution, and its mean, or its commonest label."""
    order = values.argsort()
    values = values[order]
    weights = weights[order]
    shares = np.append(0, weights.cumsum() / weights.sum())
    size = min(8 * len(values), MOST_POOLED)
    edges = np.linspace(0, 1, (1 if values[0] == values[-1] else size) + 1)
    if are_labels:
        labels, places = np.unique(values, return_inverse=True)
        middles = shares.searchsorted((edges[1:] + edges[:-1]) / 2) - 1
        return values[middles], float(labels[np.bincount(places, weights).argmax()])
    totals = np.append(0, (values * np.diff(shares)).cumsum())
    return np.diff(np.interp(edges, shares, totals)) * (len(edges) - 1), float(totals[-1])
