"""This module defines the one error that is told in a line, without a traceback."""

FAILED = 1
BAD_INPUT = 2


class UserError(Exception):
    """A `UserError` says what happened, to which file or device, and what to do."""

    def __init__(self, message: str, status: int = BAD_INPUT) -> None:
        super().__init__(message)
        self.status = status

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle it as it stands, since a subclass's `__init__` may take other arguments than its message."""
        return Exception.__new__, (type(self), *self.args), vars(self)


def install_extra(extra: str) -> str:
    return (
        f"It comes with tuiwatch[{extra}]. Install again with pip, pipx install --force or uv tool install, "
        f"and give '.[{extra}]' in a checkout, or else 'tuiwatch[{extra}] @ git+URL'."
    )
