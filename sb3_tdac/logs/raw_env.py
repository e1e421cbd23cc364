"""A vector environment without its ``VecNormalize``, since a log holds raw data."""

from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize, unwrap_vec_normalize


def without_normalization(env: VecEnv) -> VecEnv:
    """The same environments. Frames that were stacked after normalising are stacked raw."""
    if unwrap_vec_normalize(env) is None:
        return env
    if isinstance(env, VecNormalize):
        return without_normalization(env.venv)
    if type(env) is not VecFrameStack:
        raise ValueError(
            f"A log holds raw data, but {type(env).__name__} hides VecNormalize. Make that the outermost wrapper, or "
            "leave it out: a trained model brings its own statistics."
        )
    stack = env.stacked_obs
    parts = getattr(stack, "sub_stacked_observations", {None: stack})
    orders = {key: "first" if part.channels_first else "last" for key, part in parts.items()}
    return VecFrameStack(without_normalization(env.venv), stack.n_stack, orders.get(None, orders))  # type: ignore[arg-type]
