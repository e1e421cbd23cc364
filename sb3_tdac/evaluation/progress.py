"""The progress bar of the calls that give a report."""

import sys

from tqdm.auto import tqdm


def progress(shown: bool, total: float, description: str, unit: str) -> tqdm:
    """It appears after a second and leaves nothing behind. Outside a terminal or a notebook it never appears."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(desc=description, total=total, unit=unit, leave=False, delay=1, disable=not (shown and watched))
