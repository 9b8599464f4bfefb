"""This module calls a function once the job has imported a module, so that no library is loaded only to be patched."""

import sys
from collections.abc import Callable, Mapping
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from typing import Any

_waiting: dict[str, list[Callable[[Any], object]]] = {}


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting or self not in sys.meta_path:
            return None
        later = (each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec and spec.origin:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                for action in _waiting.pop(module.__name__, ()):
                    action(sys.modules.get(module.__name__, module))

            loader.exec_module = exec_module
        return spec


def after_import(name: str, action: Callable[[Any], object]) -> None:
    """Call `action` with the module as soon as it has run, before any other module can take names from it."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    if not any(isinstance(each, _Finder) for each in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    _waiting.setdefault(name, []).append(action)


def wrap_function(module: Any, path: str, stand_in: Callable[..., Any]) -> None:
    """Have a function or method, if this release has it, call `stand_in` with the original and the arguments."""
    class_name, _, name = path.rpartition(".")
    owner = getattr(module, class_name, None) if class_name else module
    if found := getattr(owner, "__dict__", {}).get(name):
        real = getattr(found, "__func__", found)
        replaced = wraps(real)(lambda *args, **kwargs: stand_in(real, *args, **kwargs))
        setattr(owner, name, classmethod(replaced) if isinstance(found, classmethod) else replaced)


def wrap_after_import(stand_ins: Mapping[str, Callable[..., Any]]) -> None:
    """Wrap each function once its module has loaded. The names have the form `module:Class.method`."""
    for name, stand_in in stand_ins.items():
        module, _, path = name.partition(":")
        after_import(module, partial(wrap_function, path=path, stand_in=stand_in))
