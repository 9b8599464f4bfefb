"""What a frame has to say in words."""

from tuiwatch.model.frame import Frame
from tuiwatch.render.text import Row, wrap


def driver_notice(frame: Frame, width: int) -> list[Row]:
    """Stands in for the table when there is no GPU to show."""
    return wrap(frame.driver.error or "No GPU to show.", width, "yellow", ("! ", "bold yellow"))


def notices(frame: Frame, width: int, most: int | None = None) -> list[Row]:
    rows = driver_notice(frame, width) if frame.gpus and frame.driver.error else []
    for note in frame.notes:
        rows += wrap(note, width, "dim", ("* ", "dim"))
    return rows[:most]
