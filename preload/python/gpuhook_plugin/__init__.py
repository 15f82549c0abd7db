"""Applies the container's plan inside vLLM and SGLang, which find it through their entry points.

It runs in the user's interpreter: Python 3.7 or later, the standard library alone.
"""

import os

from . import memory, sglang_args, vllm_args
from .patching import survive


def load_in_vllm() -> None:
    if _all_reduce_is_unsafe():
        with survive("cannot turn custom all-reduce off in this vLLM; pass --disable-custom-all-reduce"):
            vllm_args.install()
    memory.install(("vllm.third_party.pynvml", "pynvml"))


def load_in_sglang() -> None:
    if _all_reduce_is_unsafe():
        with survive("cannot turn custom all-reduce off in this SGLang; pass --disable-custom-all-reduce"):
            sglang_args.install()
    memory.install(("pynvml",))


def _all_reduce_is_unsafe() -> bool:
    return os.environ.get("GPUHOOK_DISABLE_CUSTOM_ALL_REDUCE") == "1"
