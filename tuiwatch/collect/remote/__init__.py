"""Frames from other hosts, over the system's ssh."""

from tuiwatch.collect.remote.remotes import Remotes

__all__ = ["Remotes"]
