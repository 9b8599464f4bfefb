"""The one kind of record: a frozen dataclass with slots."""

from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar, cast

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_: object) -> Any:
        return lambda decorator: decorator


T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(kind: type[T]) -> type[T]:
    """Like `dataclass(frozen=True, slots=True)`, but quicker to import: three of its methods need no compiling."""
    # Without a docstring, dataclass would derive one from the signature.
    kind.__doc__ = kind.__doc__ or kind.__name__
    made: Any = dataclass(frozen=True, slots=True, eq=False, repr=False)(kind)
    values = attrgetter(*made.__slots__)
    made.__eq__ = lambda one, other: values(one) == values(other) if type(other) is made else NotImplemented
    made.__hash__ = lambda one: hash(values(one))
    made.__repr__ = _represent
    return cast("type[T]", made)


def altered(record: T, /, **changes: Any) -> T:
    """Like `dataclasses.replace`, in half the time: for what is copied for each job in each frame."""
    kind: Any = type(record)
    copy: T = object.__new__(kind)
    for name, setter in _setters(kind):
        setter(copy, changes.pop(name) if name in changes else getattr(record, name))
    if changes:
        raise TypeError(f"{kind.__name__} has no field {', '.join(changes)}")
    return copy


@cache
def _setters(kind: Any) -> list[tuple[str, Any]]:
    return [(name, getattr(kind, name).__set__) for name in kind.__slots__]


def _represent(value: Any) -> str:
    return f"{type(value).__name__}({', '.join(f'{name}={getattr(value, name)!r}' for name in value.__slots__)})"
