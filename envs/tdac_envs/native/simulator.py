from tdac_envs.compiler.simulator import no_mask, observe_state, start_at_zero  # noqa: F401
