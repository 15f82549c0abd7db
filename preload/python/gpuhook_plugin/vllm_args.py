"""Custom all-reduce in vLLM, decided just before `EngineArgs` becomes the engine's configuration."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

from . import choice
from .all_reduce import UnknownRanksError, leave_alone, settle, size
from .patching import before, survive


def install() -> None:
    engine_args = importlib.import_module("vllm.engine.arg_utils").EngineArgs
    if not before(engine_args, "create_engine_config", lambda args: settle("vLLM", args, _groups, _turn_off)):
        raise AttributeError("EngineArgs has no create_engine_config")
    before(engine_args, "__post_init__", _note_keyword)
    # vLLM loads its plugins from within the first object's __post_init__.
    for frame in choice.callers():
        if frame.f_code.co_name == "__post_init__" and isinstance(frame.f_locals.get("self"), engine_args):
            _note_keyword(frame.f_locals["self"])


def _note_keyword(arguments: Any) -> None:
    with survive(f"cannot tell whether {choice.FIELD} was given"):
        if choice.by_keyword():
            leave_alone(arguments)


def _turn_off(arguments: Any) -> None:
    setattr(arguments, choice.FIELD, True)


def _groups(arguments: Any) -> list[range]:
    """Local workers take the GPUs in order, with the tensor-parallel rank counting fastest."""
    if _uses_ray(arguments) or getattr(arguments, "distributed_executor_backend", None) not in (None, "mp"):
        raise UnknownRanksError("Ray or another executor places the ranks")
    if size(arguments, "nnodes") > 1 or getattr(arguments, "enable_elastic_ep", False):
        raise UnknownRanksError("the ranks may span nodes")
    if getattr(arguments, "device_ids", None):
        raise UnknownRanksError("device_ids places the ranks")
    if os.environ.get("VLLM_DP_SIZE", "1") != "1":
        raise UnknownRanksError("VLLM_DP_SIZE places the ranks")
    width = size(arguments, "tensor_parallel_size")
    count = 1
    for name in ("pipeline_parallel_size", "data_parallel_size", "prefill_context_parallel_size"):
        count *= size(arguments, name)
    return [range(group * width, (group + 1) * width) for group in range(count)]


def _uses_ray(arguments: Any) -> bool:
    """With no backend named, vLLM picks Ray by itself inside a Ray program."""
    running = getattr(sys.modules.get("ray"), "is_initialized", None)
    return getattr(arguments, "data_parallel_backend", None) == "ray" or (running is not None and running())
