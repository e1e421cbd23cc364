"""What the numbers of a log stood for in the table that it came from."""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

Label = str | float | bool


class Column(NamedTuple):
    """
    :param kind: ``"number"``, ``"whole"`` and ``"flag"`` take one entry of an observation, and ``"labels"`` one for
        each label, of which the row's is 1.
    :param spellings: For each label, or for a flag's False and True, the ways the table wrote it, commonest first.
    :param dtype: The name of the type that the table gave the column, if it is known.
    :param cells: The table's own cell for each label; or for each of ``numbers``, if those were stored as text.
    :param categories: All those of a Categorical, in its order, and ``ordered`` its flag.
    """

    name: str | int
    kind: str
    spellings: list[list[Label]]
    dtype: str | None = None
    cells: list[Any] | None = None
    numbers: list[float] | None = None
    categories: list[Any] | None = None
    ordered: bool = False

    @property
    def entry_names(self) -> list[str]:
        if self.kind == "labels":
            return [f"{self.name} == {ways[0]!r}" for ways in self.spellings]
        return [str(self.name)]


class Layout(NamedTuple):
    """
    :param observations: With none, as in an A/B test, an observation is a single 0.
    :param action_labels: What each Discrete action stands for; empty if the actions are amounts.
    :param action_type: ``"label"`` or ``"amount"``, if the user said which.
    """

    observations: list[Column]
    action_names: list[str | int]
    action_labels: list[Label]
    action_type: str | None = None

    @property
    def entry_names(self) -> list[str]:
        return [name for column in self.observations for name in column.entry_names]

    @property
    def ends(self) -> list[int]:
        """Where each column's entries end in an observation."""
        return list(accumulate(len(column.entry_names) for column in self.observations))

    @property
    def lists_numbers(self) -> bool:
        return bool(self.action_labels) and all(type(label) in (int, float) for label in self.action_labels)

    def numbers_in(self, space: spaces.Space) -> np.ndarray | None:
        """The action of ``space`` that each code stands for, or ``None`` if the codes are its actions themselves."""
        numbers = np.array(self.action_labels)
        if isinstance(space, spaces.Box) and self.action_labels and (self.action_type or not self.lists_numbers):
            raise ValueError(
                f"The table's actions are the labels {self.action_labels[:20]}, so they are no amounts in {space}. "
                f"Use Discrete({len(numbers)}), whose actions count through them."
            )
        if not self.lists_numbers or space == spaces.Discrete(len(numbers)):
            return None
        return numbers
