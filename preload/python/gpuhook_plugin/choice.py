"""Whether the user asked for custom all-reduce.

Both frameworks store that wish as False, which is also the default. So it shows only where it was written.
"""

from __future__ import annotations

import dis
import inspect
import re
import sys
from types import FrameType
from typing import Iterator

FIELD = "disable_custom_all_reduce"

_FLAGS = ("--no-disable-custom-all-reduce", "--enable-custom-all-reduce")
# argparse takes any unambiguous start of a flag.
_SHORTEST_FLAG = len("--no-disable-cu")
_CONFIG_KEY = re.compile(r"""(^|[{,])\s*["']?(no[-_]disable|disable|enable)[-_]custom[-_]all[-_]reduce["']?\s*:""")
_CONFIG_LIMIT = 1 << 20
_NOT_THE_USER = ("vllm", "sglang", "gpuhook_plugin")


def on_command_line() -> bool:
    """By a flag, or in the file after `--config`."""
    words = [part for word in sys.argv[1:] for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for word, following in zip(words, [*words[1:], ""]):
        flag = word.replace("_", "-")
        if len(flag) >= _SHORTEST_FLAG and any(known.startswith(flag) for known in _FLAGS):
            return True
        if word == "--config" and _in_config(following):
            return True
    return False


def _in_config(path: str) -> bool:
    if not path.lower().endswith((".yaml", ".yml")):
        return False
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            lines = file.read(_CONFIG_LIMIT).splitlines()
    except OSError:
        return False
    return any(_CONFIG_KEY.search(line.partition("#")[0]) for line in lines)


def callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def by_keyword() -> bool:
    """Whether the user's code is now inside a call such as `LLM(disable_custom_all_reduce=False)`.

    No wrapper can see this: the plugin is loaded from within that call, and `LLM` passes the keyword on
    whether or not it was given.
    """
    return any(
        str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USER and _passes_keyword(frame)
        for frame in callers()
    )


def _passes_keyword(frame: FrameType) -> bool:
    constants = frame.f_code.co_consts
    names = [index for index, constant in enumerate(constants) if isinstance(constant, tuple) and FIELD in constant]
    if not names:
        return False
    steps = [
        step
        for step in dis.get_instructions(frame.f_code)
        if step.offset <= frame.f_lasti and step.opname not in ("PRECALL", "EXTENDED_ARG")
    ]
    # A call's keywords are one constant, named by the step before it: KW_NAMES in Python 3.11 and 3.12.
    previous, call = steps[-2:]
    named = previous.opname == "KW_NAMES" or (previous.opname == "LOAD_CONST" and call.opname.endswith("_KW"))
    return named and previous.arg in names
