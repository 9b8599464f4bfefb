"""This module draws distributed jobs: a row for each, and the grid of one job's ranks."""

from collections.abc import Sequence

from tuiwatch.analysis.jobs import DistributedJob, RankProcess
from tuiwatch.analysis.step_time import SlowRank
from tuiwatch.model.job import DATA
from tuiwatch.render.charts import bar
from tuiwatch.render.palette import METER
from tuiwatch.render.table import Column, table
from tuiwatch.render.text import Row, clean, crop, fit, flow, labelled, restyle, row, rule, wrap
from tuiwatch.render.words import known, short_command
from tuiwatch.units import duration, mib, rate

_CELL_WIDTH = 19
RANK_WIDTH = _CELL_WIDTH + 1
_SLOW_MARK = "●"


def memory_range(job: DistributedJob) -> str:
    least, most = map(mib, job.memory_bytes)
    return most if least == most else f"{least}–{most}"


def _ranks(job: DistributedJob) -> tuple[str, str]:
    live = sum(member.is_live for member in job.members)
    return f"{live}/{job.world_size}", "" if live == job.world_size else "yellow"


def jobs_table(jobs: Sequence[DistributedJob], width: int) -> list[Row]:
    slow = {job.key: f"rank {found.rank}" for job in jobs if (found := job.slow_rank)}
    waits: Column[DistributedJob] = Column("Waits for", lambda job: (slow.get(job.key, "-"), "yellow"), left=True)
    columns: list[Column[DistributedJob]] = [
        Column("Ranks", _ranks),
        Column("Hosts", lambda job: str(len(job.hosts)), spare=5),
        Column("MiB a rank", memory_range),
        Column("Worst", lambda job: f"rank {job.worst.rank}", left=True, spare=1),
        Column("Step", lambda job: known(job.step), spare=3),
        Column("Samples/s", lambda job: rate(job.samples_per_s), spare=2),
        *([waits] if slow else []),
        Column("User", lambda job: known(job.members[0].process.user), left=True, most=10, spare=4),
        Column("Command", lambda job: short_command(job.members[0].process), left=True, least=16),
    ]
    return table(columns, jobs, width)


def slow_rank_rows(slow: SlowRank | None, width: int) -> list[Row]:
    if slow is None:
        return []
    doing = "waiting for data" if slow.stage == DATA else f"in {slow.stage}"
    text = f"The others wait for rank {slow.rank}. It spends {duration(slow.seconds)} of a {duration(slow.step_s)} step"
    text += f" {doing}, while the others spend at most {duration(slow.others_s)} ({slow.clock} time)."
    return wrap(text, width, lead=(f"{_SLOW_MARK} ", "yellow"))


def jobs_pane(jobs: Sequence[DistributedJob], width: int) -> list[Row]:
    slow = [spans for job in jobs for spans in slow_rank_rows(job.slow_rank, width)]
    return [rule("Distributed jobs", width), *jobs_table(jobs, width), *slow]


def grid_columns(width: int) -> int:
    return max(1, width // RANK_WIDTH)


def rank_grid(job: DistributedJob, cursor: int, width: int) -> list[Row]:
    """Return a cell for each rank, with its memory against the largest, or with what has become of it."""
    least, most = job.memory_bytes
    slow = found.rank if (found := job.slow_rank) else None
    waiting = job.waiting
    cells = [
        _cell(each, least, most, place == cursor, each.rank == slow, _trouble(each, each.rank in waiting))
        for place, each in enumerate(job.members)
    ]
    across = grid_columns(width)
    return [
        tuple(span for cell in cells[start : start + across] for span in (*cell, (" ", "")))
        for start in range(0, len(cells), across)
    ]


def _trouble(member: RankProcess, is_waiting: bool) -> str | None:
    job = member.process.job
    if member.node.error:
        return "no link"
    if job and job.ending:
        return job.state
    is_stalled = job and job.stall and not job.stall.may_be_idle
    return "no data" if member.process.hook_error else "stalled" if is_stalled and not is_waiting else None


def _cell(
    member: RankProcess, least: int | None, most: int | None, selected: bool, is_slow: bool, trouble: str | None
) -> Row:
    name = (f"{'▸' if selected else ' '}{member.rank:>3}", "bold reverse" if selected else "bold")
    if trouble:
        return fit(row(name, (f" {trouble}", "red")), _CELL_WIDTH)
    is_worst = member.memory_bytes == most != least
    share = bar([(member.memory_bytes or 0, (METER, "yellow" if is_worst else "cyan"))], most or 0, 7)
    mark = (_SLOW_MARK, "yellow") if is_slow else " "
    return fit(
        row(name, mark, *share, f"{mib(member.memory_bytes):>6}", ("▲" if is_worst else "", "yellow")), _CELL_WIDTH
    )


def rank_facts(member: RankProcess, width: int) -> list[Row]:
    process, job = member.process, member.process.job
    facts = [
        restyle(row(f"Rank {member.rank}"), "bold"),
        labelled("host", crop(clean(member.node.target), 40)),
        labelled("PID", process.pid),
    ]
    facts += [labelled("GPU", ",".join(map(str, process.gpu_indices)) or "-")]
    if job:
        facts += [
            labelled("step", known(job.step)),
            labelled("stage", job.stage or "-"),
            labelled("peak", f"{mib(job.peak_allocated_bytes)} MiB"),
        ]
    return flow(facts, width)
