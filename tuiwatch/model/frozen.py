"""`frozen` makes a frozen, slotted dataclass in a fraction of the usual time.

The standard decorator compiles six methods for each class, which took a quarter of the time of a snapshot. Here all
classes share their methods, except `__init__`, which is compiled when the first instance is made.
"""

from collections.abc import Callable
from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

_Class = TypeVar("_Class", bound=type)

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_: object) -> Callable[[object], object]:
        """Do nothing. Only type checkers read this mark, which Python 3.10 lacks."""
        return lambda marked: marked


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(plain: _Class) -> _Class:
    # With no docstring, `dataclass` would spend a long time on making one up.
    plain.__doc__ = plain.__doc__ or plain.__name__
    kind: Any = dataclass(init=False, repr=False, eq=False, slots=True)(plain)
    values = attrgetter(*kind.__match_args__)

    def first_init(self: object, /, *arguments: object, **named: object) -> None:
        kind.__init__ = _compiled_init(kind)
        kind.__init__(self, *arguments, **named)

    def equals(self: object, other: object) -> Any:
        return values(self) == values(other) if other.__class__ is self.__class__ else NotImplemented

    kind.__init__, kind.__eq__, kind.__hash__ = first_init, equals, lambda self: hash(values(self))
    kind.__repr__, kind.__reduce__ = _described, _for_pickle
    kind.__setattr__ = kind.__delattr__ = _refuse
    return kind  # type: ignore[no-any-return]


def _compiled_init(kind: type) -> Any:
    """Return an `__init__` that fills the slots directly, since assigning to a field is refused."""
    scope: dict[str, Any] = {}
    parameters, body = [], []
    for each in fields(kind):
        name = value = each.name
        scope[f"_set_{name}"], scope[f"_default_{name}"] = getattr(kind, name).__set__, each.default
        if each.default_factory is not MISSING:
            scope[f"_new_{name}"] = each.default_factory
            value = f"_new_{name}() if {name} is _default_{name} else {name}"
        is_required = each.default is each.default_factory is MISSING
        parameters.append(name if is_required else f"{name}=_default_{name}")
        body.append(f"_set_{name}(self, {value})")
    source = f"def __init__(self, {', '.join(parameters)}): {'; '.join(body)}"
    # Running a string would make Python forget an uncaught Ctrl-C, and so change a job's exit status.
    exec(compile(source, "<frozen type>", "exec"), scope)
    scope["__init__"].__qualname__ = f"{kind.__qualname__}.__init__"
    return scope["__init__"]


def _described(self: Any) -> str:
    return f"{type(self).__qualname__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self.__match_args__)})"


def _for_pickle(self: Any) -> tuple[type, tuple[object, ...]]:
    return type(self), tuple(getattr(self, name) for name in self.__match_args__)


def _refuse(self: object, name: str, value: object = None) -> NoReturn:
    raise FrozenInstanceError(f"cannot change the field {name!r}")
