"""What the numbers of a log stood for in the table that it came from."""

from itertools import accumulate
from typing import Any, NamedTuple, Self

Label = str | float | bool


class Column(NamedTuple):
    """
    :param kind: ``"number"``, ``"whole"`` and ``"flag"`` take one entry of an observation, and ``"labels"`` one for
        each label, of which the row's is 1.
    :param spellings: For each label, or for a flag's False and True, the ways the table wrote it, commonest first.
    """

    name: str | int
    kind: str
    spellings: list[list[Label]]

    @property
    def entry_names(self) -> list[str]:
        if self.kind == "labels":
            return [f"{self.name} == {ways[0]!r}" for ways in self.spellings]
        return [str(self.name)]


class Layout(NamedTuple):
    """:param action_labels: What each Discrete action stands for; empty if the actions are amounts."""

    observations: list[Column]
    action_names: list[str | int]
    action_labels: list[Label]

    @property
    def entry_names(self) -> list[str]:
        return [name for column in self.observations for name in column.entry_names]

    @property
    def ends(self) -> list[int]:
        """Where each column's entries end in an observation."""
        return list(accumulate(len(column.entry_names) for column in self.observations))

    def describe(self) -> dict[str, Any]:
        return self._asdict() | {"observations": [column._asdict() for column in self.observations]}

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> Self:
        columns = [Column(**column) for column in description["observations"]]
        return cls(columns, description["action_names"], description["action_labels"])
