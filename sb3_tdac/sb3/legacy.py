"""Pickles name classes by their modules, and some have moved since a release."""

import importlib
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_FOLDERS = {
    ("common", "core"): ("encoder", "errors", "flat", "networks", "normalization", "schedules", "spaces"),
    ("common", "sb3"): ("policy", "vec_env"),
    ("stac", "core.actions"): ("truncated_normal",),
    ("tdc", "policies"): ("frozen_model", "state_table"),
    ("tdc", "logs"): ("transitions",),
}
_MOVED = {
    "common": "core",
    "stac.distributions": "core.actions.heads",
    "tdc.fixed_policy": "policies.policy",
    **{f"{old}.{name}": f"{new}.{name}" for (old, new), names in _FOLDERS.items() for name in names},
}
_LOCK = threading.RLock()


@contextmanager
def released_module_names() -> Iterator[None]:
    """Inside the block the old names work too. A user's function may hold one of our policies, for example."""
    with _LOCK:
        aliases = {f"sb3_tdac.{old}": importlib.import_module(f"sb3_tdac.{new}") for old, new in _MOVED.items()}
        added = aliases.keys() - sys.modules.keys()
        sys.modules.update({name: aliases[name] for name in added})
        try:
            yield
        finally:
            for name in added:
                del sys.modules[name]
