from tdac_envs.compiler.simulator import no_mask, observe_state, start_at_zero

__all__ = ["no_mask", "observe_state", "start_at_zero"]
