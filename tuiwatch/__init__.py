"""See why a PyTorch job holds its GPU memory. The names in `__all__` are the whole public API."""

from tuiwatch.version import __version__ as __version__

# Names load on first use, so that importing tuiwatch costs a job or a command next to nothing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from tuiwatch.api import readings, snapshot, why
    from tuiwatch.hook.calls import budget, mark, metrics, peak_bytes, stage, step, watch

__all__ = ["budget", "mark", "metrics", "peak_bytes", "readings", "snapshot", "stage", "step", "watch", "why"]
_IN_API = ("readings", "snapshot", "why")


def __getattr__(name: str) -> object:
    if name == "load_ipython_extension":
        return getattr(__import__("tuiwatch.api", fromlist=[name]), name)
    if name not in __all__:
        raise AttributeError(f"module 'tuiwatch' has no attribute {name!r}")
    home = __import__("tuiwatch.api" if name in _IN_API else "tuiwatch.hook.calls", fromlist=[name])
    # All of them at once, since an old torch.compile finds only what is already here.
    globals().update({each: getattr(home, each) for each in __all__ if hasattr(home, each) and each not in globals()})
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
