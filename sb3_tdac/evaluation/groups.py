"""The groups of a log's episodes that ``by`` asks for."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_tdac.evaluation.rows import LogRows

MOST_GROUPS = 64


def split(rows: LogRows, by: str | int) -> dict[Any, np.ndarray]:
    """The rows of each group. An episode stays whole, in the group of its first row."""
    import pandas as pd  # It is slow to import.

    starts = rows.history.steps.starts | (np.diff(rows.history.steps.streams, prepend=-1) != 0)
    codes, labels = pd.factorize(_column(rows, by)[starts], sort=True)
    if len(labels) > MOST_GROUPS:
        raise ValueError(
            f"Column {by!r} has {len(labels):,} different values, but by= reports at most {MOST_GROUPS} groups. Add a "
            "column of bands to the observation, such as pd.qcut(column, 4), and name that."
        )
    if starts.sum() == 1:
        raise ValueError("The log is one history, which by= cannot split. Name its episodes, or leave out by.")
    of_row = codes[starts.cumsum() - 1]
    return {label: np.flatnonzero(of_row == code) for code, label in enumerate(labels.tolist())}


def _column(rows: LogRows, by: str | int) -> Any:
    from sb3_tdac.logs.frames import to_frame

    steps, space = rows.history.steps, rows.observation_space
    if rows.layout is not None:
        columns = dict(to_frame(rows.layout, steps.observations).items())
    else:
        named = steps.observations if isinstance(space, spaces.Dict) else {}
        columns = {name: part.ravel() for name, part in named.items() if part.size == len(rows)}
        columns |= {} if named else dict(enumerate(steps.observations.reshape(len(rows), -1).T))
    columns |= {name: column for name, column in (steps.infos or {}).items() if name not in columns}
    if not isinstance(by, str | int) or by not in columns:
        raise ValueError(
            f"by is {by!r}, but the log has only the columns {list(columns)[:40]}. Use one of those, or add the column "
            "to the observation when you make the log."
        )
    return columns[by]
