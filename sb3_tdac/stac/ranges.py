from typing import Any


def note_only(model: Any, observations: Any) -> None:
    model.describe_task(observations, {})
