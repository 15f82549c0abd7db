"""A stand-in with the shape that the plugin relies on. tests/manual checks that shape in the real SGLang."""

from plugin_loader import load

from .srt.server_args import ServerArgs


class Engine:
    def __init__(self, **keywords):
        load("sglang.srt.plugins")
        self.arguments = ServerArgs(**keywords)
        self.arguments.resolve_once()
        self.arguments.check_server_args()
        self.off = self.arguments.disable_custom_all_reduce
