"""Turns an error from inside Numba into a line of the user's, a reason and a fix."""

import re
import traceback

from tdac_envs.compiler.guards import IN_PLACE
from tdac_envs.compiler.refusals import place

# By a word in Numba's error
_FIXES = {
    "OptionalType": "Start the variable at a number, such as -1, and not at None",
    "DictType": "Give a dictionary's keys one type and its values one: use int() for keys, and floats for values",
    "setitem(readonly": "An array from outside the function cannot change. Keep that in state, or copy it",
    **dict.fromkeys(("is not defined", "null()"), "Give each variable a value before the branch or loop that sets it"),
    "BLAS": "Convert both arrays with astype(float)",
    "": "Give each variable and list one type, make indices with int(), and write other calls as loops",
}
_IN_PLACE = (
    "it updates an array that cannot hold the result, or one from outside the function. "
    "Make it with dtype=float, or keep it in state"
)


def explain(error: Exception, fallback: str) -> str:
    """:param fallback: The place to name if the error shows none."""
    text = re.sub(r"\x1b\[\d*m", "", str(error))
    quoted = re.findall(r'File "(.*)", line (\d+)', text) + re.findall(r" at (.*) \((\d+)\)", text)
    # An error that Numba did not expect quotes no line, but the part of it that was at work knows its own.
    at_work = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
    at_work = [part for part in at_work if hasattr(getattr(part, "loc", None), "line")]
    places = [*(f"{file}, line {line}" for file, line in quoted), *(place(part.loc) for part in at_work)]  # type: ignore[union-attr]
    where = next((one for one in places if not re.search(r"[/\\](numba|tdac_envs)[/\\]|<string>", one)), fallback)
    if at_work and any(getattr(at_work[0], "func", None) is function for function in IN_PLACE):
        return f"{where}: {_IN_PLACE}"
    return f"{where}: {_reason(text) or type(error).__name__}. {next(_FIXES[sign] for sign in _FIXES if sign in text)}"


def _reason(text: str) -> str:
    lines = [
        line.strip(" >") for line in text.splitlines() if line.strip() and not line.startswith(("Failed in", "- "))
    ]
    reason = " ".join(lines[: 2 if lines and lines[0].endswith(":") else 1])
    return f"it has no version of {lines[1]}" if reason.startswith("No implementation") else reason.rstrip(".")
