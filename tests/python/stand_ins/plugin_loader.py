"""Finds and runs a group's entry points once, as both frameworks do, but lets their failures through."""

import functools
from importlib.metadata import entry_points


@functools.lru_cache(maxsize=None)
def load(group):
    for entry in entry_points(group=group):
        entry.load()()
