"""The one kind of record: a frozen dataclass with slots."""

from dataclasses import dataclass, field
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


def _represent(value: Any) -> str:
    return f"{type(value).__name__}({', '.join(f'{name}={getattr(value, name)!r}' for name in value.__slots__)})"
