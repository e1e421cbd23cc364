"""A ``CompiledEnv``'s four functions: their machine code, or how they run where they have none."""

import inspect
from collections.abc import Callable
from typing import Any

import cloudpickle

from tdac_envs import stdlib
from tdac_envs.compiler.jit import CompileError, unavailable
from tdac_envs.compiler.reading import Version, only_rebinds, plain
from tdac_envs.compiler.refusals import NotCompilable, warn
from tdac_envs.compiler.simulator import (
    BUSY,
    EPISODE_STEPS,
    FILL_MASK,
    RESTART,
    SIGNATURES,
    STEPS,
    Simulator,
    built_in,
    no_code,
)
from tdac_envs.compiler.translation import PARAMETERS, simulator_role, translate

_MANY_VERSIONS = 10
_OFTEN_COMPILED = "This CompiledEnv compiles again whenever a global that it reads changes. Move that one to params."


class Program:
    """
    ``code`` has a pointer for each function. It is None before :meth:`update`, and empty if they must run as Python,
    which ``reason`` then explains.
    """

    def __init__(self, functions: dict[str, Callable[..., Any]], reason: str = "", n_info: int = 0) -> None:
        self.functions, self.reason, self.n_info = functions, reason, n_info
        self.code: list[Any] | None = None
        self._versions: list[Version] = []
        self._count = 0

    def update(self) -> bool:
        """Compile, unless that is done and all that the functions read is as it was. Returns whether code changed."""
        if self.code is not None and all(map(Version.is_current, self._versions)):
            return False
        versions: list[Version] = []
        try:
            found = self._compile(versions)
        except (NotCompilable, CompileError) as error:
            found = []
            self.report(str(error))
        changed, self.code, self._versions = found != self.code, found, versions
        self._count += changed
        if changed and self._count == _MANY_VERSIONS:
            warn("often compiled", _OFTEN_COMPILED)
        return changed

    def report(self, reason: str) -> None:
        if reason != self.reason:
            warn(
                "not compiled", f"This CompiledEnv runs as Python, which is slower, since Numba cannot compile {reason}"
            )
            self.reason = reason

    def _compile(self, versions: list[Version]) -> list[Any]:
        functions = dict(self.functions)
        if self.n_info:
            functions["step_with_info"] = functions.pop("step")
        found = {role: _code(role, function, versions, self.n_info) for role, function in functions.items()}
        return [found.get(role) or no_code(role) for role in SIGNATURES]

    def __deepcopy__(self, memo: dict) -> "Program":
        return Program(self.functions, self.reason, self.n_info)

    def __reduce__(self) -> Any:
        """Machine code is made again where it is needed. Functions go by value, so that a notebook's travel too."""
        return _unpickle, (stdlib.dumps(self.functions), self.reason, self.n_info)


def _unpickle(functions: bytes, reason: str, n_info: int) -> Program:
    return Program(cloudpickle.loads(functions), reason, n_info)


def _code(role: str, function: Any, versions: list[Version], n_info: int) -> Any:
    """Adds to ``versions`` the one that it compiles, also if that fails."""
    function = plain(function)
    if reason := unavailable():
        raise NotCompilable(f"anything: {reason}")
    if not inspect.isfunction(function):
        raise NotCompilable(f"{role}: it is a {type(function).__name__}, not a plain function. Wrap it in one")
    if _is_ours(function):
        return built_in(role, getattr(function, "filling_info", function))  # A step's twin writes its numbers out.
    versions.append(Version(function))
    return translate(simulator_role("step", n_info) if role == "step_with_info" else simulator_role(role), versions[-1])


def check_function(role: str, function: Any) -> None:
    """Refuses one that cannot take its role's arguments, and warns of one whose result would be lost."""
    function, names = plain(function), PARAMETERS[role]
    if not callable(function):
        raise TypeError(f"{role} is a {type(function).__name__}, which cannot be called. Pass a function.")
    if not inspect.isfunction(function) or _is_ours(function):
        return
    signature = stdlib.signature(function, follow_wrapped=False)
    try:
        signature.bind(*names)
    except TypeError as error:
        raise TypeError(
            f"{role} takes {signature}, so it cannot be called. Write {role}({', '.join(names)})."
        ) from error
    if only_rebinds(function, names.index(filled := "out" if "out" in names else "state")):
        message = f"{role} assigns a new array to {filled}, which the environment never sees. Write {filled}[:] = ..."
        warn("lost result", message)


def _is_ours(function: Any) -> bool:
    return str(function.__module__).startswith("tdac_envs.")


def interpret(simulator: Simulator, what: int) -> tuple[float, bool]:
    """``operate``, in Python."""
    state, params, clock, reward, terminated = simulator.state, simulator.params, simulator.clock, 0.0, 0.0
    clock[BUSY] = what
    if what == FILL_MASK:
        simulator.mask[:] = False
        simulator_role("action_mask").run(simulator.action_mask, state, params, simulator.mask)
    elif what == RESTART:
        state[:] = 0
        clock[EPISODE_STEPS] = 0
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
