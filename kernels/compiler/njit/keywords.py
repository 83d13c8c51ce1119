"""Keeps a call's keywords inside a `try`, on Python 3.11 and 3.12.

There Numba ends a block after each instruction, and forgets the names with it. So it would pass the values by position,
with no error. This is the one correction that applies to all `@njit` code, since the callee is not known yet.
"""

import sys
from typing import Any

from numba.core.byteflow import TraceRunner

_call = TraceRunner.op_CALL


def _note_names(runner: Any, state: Any, instruction: Any) -> None:
    call = instruction
    while call.opname != "CALL":
        call = state._bytecode[call.next]
    vars(runner).setdefault("_names_by_call", {})[call.offset] = instruction.arg


def _call_with_names(runner: Any, state: Any, instruction: Any) -> None:
    if (names := vars(runner).get("_names_by_call", {}).get(instruction.offset)) is not None:
        state.set_kw_names(names)
    _call(runner, state, instruction)


if sys.version_info < (3, 13):
    TraceRunner.op_KW_NAMES, TraceRunner.op_CALL = _note_names, _call_with_names
