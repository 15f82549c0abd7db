"""A stand-in with the shape that the plugin relies on. tests/manual checks that shape in the real vLLM."""

from .engine.arg_utils import EngineArgs


class LLM:
    def __init__(self, disable_custom_all_reduce=False, **keywords):
        arguments = EngineArgs(disable_custom_all_reduce=disable_custom_all_reduce, **keywords)
        self.off = arguments.create_engine_config()
