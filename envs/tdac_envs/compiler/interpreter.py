"""Runs a simulator whose functions are not compiled."""

from tdac_envs.compiler.roles import simulator_role
from tdac_envs.compiler.simulator import BUSY, EPISODE_STEPS, FILL_MASK, RESTART, STEPS, Simulator


def interpret(simulator: Simulator, what: int) -> tuple[float, bool]:
    """``operate``, in Python."""
    state, params, clock, reward, terminated = simulator.state, simulator.params, simulator.clock, 0.0, 0.0
    clock[BUSY] = what
    if what == FILL_MASK:
        simulator.mask[:] = False
        simulator_role("action_mask").run(simulator.action_mask, state, params, simulator.mask)
    elif what == RESTART:
        state[:] = clock[EPISODE_STEPS] = 0
        simulator_role("reset").run(simulator.reset, state, params, simulator.rng)
    else:
        clock[STEPS] += 1
        clock[EPISODE_STEPS] += 1
        role, arguments = simulator_role("step", len(simulator.info)), (state, simulator.action, params, simulator.rng)
        reward, terminated, *simulator.info[:] = role.run(simulator.step, *arguments)
    if what != FILL_MASK:
        simulator.observation[:] = 0
        simulator_role("observe").run(simulator.observe, state, params, simulator.observation)
    clock[BUSY] = 0
    return reward, bool(terminated)
