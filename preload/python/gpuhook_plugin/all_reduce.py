"""The decision on custom all-reduce, for either framework's arguments object."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Sequence

from . import choice
from .patching import say, survive
from .plan import Plan

# It is pickled with the object, so a worker keeps its launcher's decision.
_SETTLED = "_gpuhook_settled"


class UnknownRanksError(Exception):
    """The arguments do not tell which GPUs form a group. The message says why."""


def size(arguments: Any, name: str, default: int = 1) -> int:
    """A whole number that an older version may lack."""
    value = getattr(arguments, name, default)
    if not isinstance(value, int):
        raise UnknownRanksError(f"{name} is not a number")
    return value


def leave_alone(arguments: Any) -> None:
    with contextlib.suppress(AttributeError):
        setattr(arguments, _SETTLED, True)


def settle(
    framework: str,
    arguments: Any,
    groups_of: Callable[[Any], Sequence[Sequence[int]]],
    turn_off: Callable[[Any], None],
) -> None:
    """Turns custom all-reduce off, unless the user chose or each tensor-parallel group is a full mesh."""
    with survive(f"cannot turn custom all-reduce off in this {framework}; pass --disable-custom-all-reduce"):
        if getattr(arguments, _SETTLED, False):
            return
        leave_alone(arguments)
        if getattr(arguments, choice.FIELD) or choice.on_command_line() or choice.by_keyword():
            return
        reason = _doubt(arguments, groups_of)
        if reason is not None:
            turn_off(arguments)
            say(
                f"turned custom all-reduce off in {framework}: {reason}. "
                "To keep it on, set GPUHOOK_DISABLE_CUSTOM_ALL_REDUCE=0."
            )


def _doubt(arguments: Any, groups_of: Callable[[Any], Sequence[Sequence[int]]]) -> str | None:
    try:
        groups = groups_of(arguments)
    except UnknownRanksError as error:
        return str(error)
    if not groups or len(groups[0]) < 2:
        return "no tensor-parallel size of 2 or more is given"
    return Plan().doubt(groups)
