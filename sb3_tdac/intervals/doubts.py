"""Warnings as values."""

from typing import Any, Self


class Doubt(str):
    """
    A reason to distrust a result. It is its own message, and code tells one from another by ``kind``.

    :param kind: A short, stable name for the cause.
    :param error: The error that the cause could make, which widens the interval.
    :param policy: The name of the policy that it is about, or ``None`` if it is about the data.
    """

    kind: str
    error: float
    policy: str | None

    def __new__(cls, text: str, kind: str = "", error: float = 0.0, policy: str | None = None) -> Self:
        doubt = super().__new__(cls, text)
        doubt.kind, doubt.error, doubt.policy = kind, float(error), policy
        return doubt

    def about(self, policy: Any, prefix: str = "") -> Self:
        return type(self)(prefix + self, self.kind, self.error, policy)
