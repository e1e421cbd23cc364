"""The arguments of PPO and A2C that have no meaning for STAC, and what to write in their place."""

from typing import Any

from stable_baselines3 import A2C, PPO

from tdac_envs.stdlib import signature

_NO_ROLLOUTS = "learns from each transition as it comes, with no rollouts, batches or epochs. Leave it out"
_BOUNDED = "normalises and bounds its own steps. Leave it out; for smaller steps, lower learning_rate"
_ADVICE = {
    **dict.fromkeys(
        ("n_steps", "batch_size", "n_epochs", "rollout_buffer_class", "rollout_buffer_kwargs"), _NO_ROLLOUTS
    ),
    **dict.fromkeys(("clip_range", "clip_range_vf", "target_kl", "max_grad_norm", "normalize_advantage"), _BOUNDED),
    **dict.fromkeys(("use_sde", "sde_sample_freq"), "has no gSDE. For smooth exploration, write action_repeat=4"),
    **dict.fromkeys(("use_rms_prop", "rms_prop_eps"), "has its own step rules. Leave it out, or write step_rule"),
    "gae_lambda": "has eligibility traces instead. Leave it out, or write trace_decay",
    "vf_coef": "has no joint loss. Leave it out, or write critic_learning_rate",
}


def check_unused(arguments: dict[str, Any]) -> None:
    """An argument at PPO's or A2C's own default asks for nothing, and is accepted."""
    for name, value in arguments.items():
        if name not in _ADVICE:
            raise TypeError(f"STAC got an unexpected keyword argument {name!r}. Check its spelling.")
        known = [signature(kind).parameters.get(name) for kind in (PPO, A2C)]
        if value not in [parameter.default for parameter in known if parameter]:
            raise TypeError(f"{name}={value!r} would have no effect, since STAC {_ADVICE[name]}.")
