"""What a callback sees of a step."""

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback

from sb3_tdac.core.record import Steps
from sb3_tdac.core.spaces import Batch, as_tensors
from sb3_tdac.sb3.boundary import Boundary

_FIXES = {
    "rewards": "gymnasium.wrappers.TransformReward",
    "new_obs": "gymnasium.wrappers.TransformObservation",
    "actions": "gymnasium.wrappers.TransformAction",
    "dones": "a wrapper such as gymnasium.wrappers.TimeLimit",
}


def show_step(hooks: BaseCallback, steps: Steps, boundary: Boundary, device: torch.device) -> bool:
    """
    Call the callbacks with A2C's ``locals``, and return whether to go on. The step has been learnt from by now, so an
    edit to it, which would change A2C's run, is refused.
    """
    originals = {"rewards": steps.rewards, "new_obs": boundary.observations, "actions": steps.actions}
    originals["dones"] = boundary.starts
    shown = {name: _copy(value) for name, value in originals.items()}
    more = {"clipped_actions": steps.actions.copy(), "obs_tensor": as_tensors(steps.observations, device)}
    hooks.update_locals({**shown, **more, "infos": boundary.infos, "env": boundary.env})
    going = bool(hooks.on_step())
    for name, value in shown.items():
        if _content(value) != _content(originals[name]):
            raise ValueError(
                f"At step {boundary.n_steps} a callback changed locals[{name!r}], but the step has been learnt from by "
                f"then, so the change would have no effect. Make it in the environment, with {_FIXES[name]}."
            )
    return going


def _copy(batch: Batch) -> Batch:
    return batch.copy() if isinstance(batch, np.ndarray) else {key: part.copy() for key, part in batch.items()}


def _content(batch: Batch) -> object:
    return batch.tobytes() if isinstance(batch, np.ndarray) else [part.tobytes() for part in batch.values()]
