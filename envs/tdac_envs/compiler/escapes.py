"""What compiled code tells Python as it runs: where it is, and that now is a time to look for Ctrl-C."""

from functools import cache
from typing import Any

import numpy as np

from tdac_envs.compiler.internals import cgutils, intrinsic, ir, types

_ROUNDS_BETWEEN_LOOKS = 1024
_texts: list[str] = [""]
_latest = np.zeros(1, np.int64)


@cache
def site(text: str) -> int:
    """A number for :func:`mark`, which stands for a line and the advice to give if that line often fails."""
    _texts.append(text)
    return len(_texts) - 1


def latest_site() -> str:
    """The text of the last mark since the last call."""
    text, _latest[0] = _texts[_latest[0]], 0
    return text


def word_at(builder: Any, address: int) -> Any:
    return builder.inttoptr(cgutils.intp_t(address), ir.IntType(64).as_pointer())


@intrinsic
def mark(_: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        builder.store(values[0], word_at(builder, _latest.ctypes.data))
        return context.get_dummy_value()

    return types.none(types.int64), emit


@intrinsic
def heed_signals(_: Any) -> Any:
    """For the top of a loop. Now and then it runs Python's signal handlers, and passes on what they raise."""

    def emit(context: Any, builder: Any, _: Any, __: Any) -> Any:
        with builder.goto_entry_block():
            counter = builder.alloca(cgutils.intp_t)
            builder.store(cgutils.intp_t(0), counter)
        builder.store(rounds := builder.add(builder.load(counter), cgutils.intp_t(1)), counter)
        with cgutils.if_unlikely(
            builder, cgutils.is_null(builder, builder.urem(rounds, rounds.type(_ROUNDS_BETWEEN_LOOKS)))
        ):
            python = context.get_python_api(builder)
            check = cgutils.get_or_insert_function(
                builder.module, ir.FunctionType(ir.IntType(32), []), "PyErr_CheckSignals"
            )
            lock = python.gil_ensure()
            has_raised = cgutils.is_not_null(builder, builder.call(check, []))
            python.gil_release(lock)
            with builder.if_then(has_raised):
                context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    return types.none(), emit
