"""The environments draw nothing, but SB3 and RL Zoo pass ``render_mode`` to whatever they make."""

from typing import Any

RENDER_METADATA: dict[str, Any] = {"render_modes": []}


def check_render_mode(render_mode: str | None) -> str | None:
    """The mode that an environment which draws nothing reports."""
    return None
