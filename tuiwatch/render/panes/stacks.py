"""This module draws the stacks of a job's threads, grouping the ranks that are in the same place."""

from collections.abc import Sequence
from typing import NamedTuple

from tuiwatch.allocation_lines import is_plumbing, is_users_file
from tuiwatch.model.holders import ProcessStacks, ThreadStack
from tuiwatch.render.panes.holders import with_code
from tuiwatch.render.text import BLANK, Row, clean, row, rule, wrap
from tuiwatch.units import ranges

_MOST_RANKS = 100_000


class RankStacks(NamedTuple):
    rank: int | None
    stacks: ProcessStacks
    world_size: int = 0


def stacks_page(members: Sequence[RankStacks], width: int) -> list[Row]:
    """Group the processes by where their main threads are. The smallest comes first, as others usually wait for it."""
    groups: dict[object, list[RankStacks]] = {}
    for member in members:
        main = member.stacks.threads[0].frames if member.stacks.threads else ()
        # Hosts may keep the same code in different folders.
        places = tuple((each.file.rpartition("/")[2], each.line) for each in main if "/tuiwatch/hook/" not in each.file)
        groups.setdefault(member.stacks.error or (member.stacks.is_stopped, places), []).append(member)
    known = sorted((group for group in groups.values() if not group[0].stacks.error), key=len)
    world_size = min(_MOST_RANKS, max((each.world_size for each in members), default=0))
    missing = set(range(world_size)) - {each.rank for each in members}
    rows = wrap(f"Not seen from here: rank {ranges(missing)}.", width, "yellow") if missing else []
    for group in [*known, *(group for group in groups.values() if group[0].stacks.error)]:
        first = group[0].stacks
        is_odd = len(known) > 1 and group is known[0] and len(known[0]) < len(known[1])
        notes = [f"{len(group)} of {max(len(members), world_size)}"] * (len(members) > 1) + [
            "from py-spy"
        ] * first.by_py_spy
        aside = (
            row(
                ("stopped  " if first.is_stopped else "differs from the others  " * is_odd, "bold yellow"),
                (", ".join(notes), "dim"),
            )
            if notes
            else BLANK
        )
        rows += [*[BLANK] * bool(rows), rule(_group_title(group), width, aside)]
        rows += wrap(f"Not available: {first.error}.", width, "yellow") if first.error else []
        threads = [each for each in first.threads if each.name != "QueueFeederThread"]
        for thread in threads if len(group) == 1 or len(known) == 1 else threads[:1]:
            rows += thread_rows(thread, width)
    return rows


def _group_title(group: Sequence[RankStacks]) -> str:
    ranks = [each.rank for each in group if each.rank is not None]
    if len(group) == 1:
        return f"Rank {ranks[0]}, PID {group[0].stacks.pid}" if ranks else f"PID {group[0].stacks.pid}"
    return f"Ranks {ranges(ranks)}" if len(ranks) == len(group) else f"PIDs {ranges(each.stacks.pid for each in group)}"


def thread_rows(thread: ThreadStack, width: int) -> list[Row]:
    """Show a thread from its innermost frame, without the frames that only pass a call on."""
    rows = [row((clean(thread.name) or "A thread", "magenta"))]
    for depth, frame in enumerate(thread.frames):
        if depth == 0 or not is_plumbing(frame.file):
            rows += with_code(row("  "), frame, "bold" if is_users_file(frame.file) else "", width)
    return rows
