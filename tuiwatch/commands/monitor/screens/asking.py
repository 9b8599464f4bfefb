"""These screens ask a running job a question: `w` asks why it holds its memory, and `S` where its threads are."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tuiwatch.analysis.jobs import DistributedJob
from tuiwatch.analysis.peak import with_job_peaks
from tuiwatch.commands.monitor.bars import State
from tuiwatch.commands.monitor.keymap import CLUSTER_STACK_KEYS, STACK_KEYS, WHY, WHY_KEYS
from tuiwatch.commands.monitor.screens.details import ProcessScreen
from tuiwatch.commands.monitor.screens.overviews import ClusterScreen
from tuiwatch.commands.monitor.screens.page import PageScreen, bindings
from tuiwatch.commands.monitor.state import Cancel, ClusterState, HostState
from tuiwatch.commands.why.output import LineKey, WhyBlock, why_blocks, why_pane, why_text
from tuiwatch.model.frame import Process
from tuiwatch.model.holders import ProcessStacks
from tuiwatch.render.layout import Page
from tuiwatch.render.panes.process_page import unhooked_page
from tuiwatch.render.panes.stacks import RankStacks, stacks_page
from tuiwatch.render.text import BLANK, Row, clean, plain_text, row, rule, wrap
from tuiwatch.wire.jobs import Reply

_WHY_WIDTH, _WHY_LINES = 100, 30
_STACKS_WIDTH = 120
_ASKING = Reply(status="Asking the job…")

Question = Callable[[Callable[[Reply], None]], Cancel]
"""A `Question` is asked by calling it with a function, which then gets each reply on another thread."""


class AskingScreen(PageScreen):
    """An `AskingScreen` asks when it opens and on `a`, redraws as replies come, and cancels when it closes."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.replies: dict[HostState, Reply] = {}
        """This holds the latest reply of each host that has sent one."""
        self._cancels: list[Cancel] = []

    def questions(self) -> dict[HostState, Question | Reply]:
        """Return the question for each host, or the reply itself where the host need not or cannot be asked."""
        raise NotImplementedError

    def on_mount(self) -> None:
        self.action_ask_again()

    def on_unmount(self) -> None:
        self._stop_asking()

    def action_ask_again(self) -> None:
        self._stop_asking()
        questions, wake = self.questions(), self.app.wake
        # A late reply to a cancelled question lands in the dictionary that this one replaces.
        self.replies = replies = {}

        def take(host: HostState, reply: Reply) -> None:
            replies[host] = reply
            wake()

        for host, question in questions.items():
            if isinstance(question, Reply):
                take(host, question)
            else:
                self._cancels.append(question(partial(take, host)))

    def _stop_asking(self) -> None:
        while self._cancels:
            self._cancels.pop()()


class WhyScreen(AskingScreen, ProcessScreen):
    KEYS = WHY_KEYS
    BINDINGS = bindings(KEYS)
    HELP_FIRST = WHY
    state: HostState

    _cursor: LineKey | None = None
    _follows = True
    _stage: str | None = None
    """This stage is traced. With None, it is the next whole step."""
    _opened: frozenset[LineKey] = frozenset()
    _drawn: tuple[object, list[WhyBlock]] = (None, [])

    @property
    def _reply(self) -> Reply:
        return self.replies.get(self.state, _ASKING)

    def questions(self) -> dict[HostState, Question | Reply]:
        return {self.state: self._question()}

    def _question(self) -> Question | Reply:
        state, process = self.state, self.subject(self.state.frame)
        if state.player and process and process.pid in state.player.answers:
            reply = state.player.answers[process.pid]
            why, job = reply.answer, process.job
            return replace(reply, answer=with_job_peaks(why, job)) if why and job else reply
        if self.app.preferences.readonly:
            return Reply(refusal="a job is not traced under --readonly.")
        if state.player or state.actions.ask_why is None:
            return Reply(refusal="only a running job can be asked. For the holders at an OOM, press p.")
        if process and process.has_ended:
            return Reply(refusal="the job has ended. For the holders at an OOM, press p.")
        if process and (process.job or process.hook_error):
            ask, chosen = state.actions.ask_why, [self._stage] if self._stage else []
            return lambda take: ask(process.pid, take, *chosen)
        return self._reply  # There is no job to ask, so the page keeps what it has.

    def action_ask_again(self) -> None:
        self._cursor, self._opened, self._drawn = None, frozenset(), (None, [])
        super().action_ask_again()

    def rows_of(self, process: Process, width: int, height: int) -> list[Row]:
        if not (process.job or process.hook_error):
            return unhooked_page(process, width)
        reply = self._reply
        text, style = (f"No answer: {reply.refusal}", "yellow") if reply.refusal else (reply.status or "", "dim")
        return [rule(f"Why, PID {process.pid}", width), BLANK, *wrap(text, width, style, (" ", ""))]

    def _stages(self) -> list[str | None]:
        """Return what can be traced: the next step, and then the stages, the highest first."""
        process = self.subject(self.state.frame)
        if not (process and process.job) or process.has_ended or self.state.player or self.app.preferences.readonly:
            return []
        stages = sorted(process.job.stages, key=lambda stage: -(stage.peak_allocated_bytes or 0))
        return [None, *dict.fromkeys(stage.name for stage in stages)] if stages else []

    def action_next_stage(self, by: int) -> None:
        stages = self._stages()
        self._stage = stages[((stages.index(self._stage) if self._stage in stages else 0) + by) % len(stages)]
        self.action_ask_again()

    def body(self, width: int, height: int) -> Page:
        if not (stages := self._stages()) or height < 4:
            return self._answer(width, height)
        names = [(f" {clean(each or 'next step')} ", "reverse" if each == self._stage else "") for each in stages]
        choices = row((" tab", "bold cyan"), (" traces: ", "dim"), *names)
        pane = self._answer(width, height - 1)["body"]
        return {"body": pane._replace(height=height, heading=1, draw=lambda top: [choices, *pane.draw(top)])}

    def _answer(self, width: int, height: int) -> Page:
        if (why := self._reply.answer) is None:
            return super().body(width, height)
        if self._drawn[0] != (shape := (id(why), self._opened, width, height)):
            self._drawn = shape, why_blocks(why, self._opened, width, height)
        keys = self._keys()
        self._cursor = self._cursor if self._cursor in keys else next(iter(keys), None)
        pane = why_pane(self._drawn[1], self._cursor, width, height)
        return {"body": pane if self._follows else pane._replace(cursor=None)}

    def facts(self) -> set[str]:
        holding = {"answer": self._reply.answer, "stages": self._stages()}
        return super().facts() | {name for name, holds in holding.items() if holds}

    def snapshot(self) -> str:
        why = self._reply.answer
        own = "\n" + why_text(why, _WHY_WIDTH, _WHY_LINES, self.app.preferences.ascii_only) if why else ""
        return super().snapshot() + own

    def _keys(self) -> list[LineKey]:
        return [block.key for block in self._drawn[1] if block.key] if self._reply.answer else []

    def action_move(self, by: int) -> None:
        """Move the cursor to the next or previous line. Scroll instead beyond the last, or for a longer move."""
        keys, view = self._keys(), self.current_list
        place = keys.index(self._cursor) + by if self._cursor in keys else -1
        is_above = not self._follows and by < 0 and view.top > 0
        if abs(by) == 1 and 0 <= place < len(keys) and not is_above:
            self.action_select(place)
        else:
            self._follows = False
            view.scroll_lines(by)

    def action_page(self, pages: int) -> None:
        self._follows = False
        self.current_list.scroll_lines(pages * self.page_length())

    def action_select(self, place: int) -> None:
        for key in self._keys()[place : place + 1]:
            self._cursor, self._follows = key, True

    def action_open_line(self, opens: bool | None = None) -> None:
        if key := self._cursor:
            opens = key not in self._opened if opens is None else opens
            self._opened, self._follows = self._opened | {key} if opens else self._opened - {key}, True
            if opens and key[1] < 0:
                self._cursor = key[0], sum(each[0] == key[0] for each in self._keys()) - 1


class _Stacks(AskingScreen):
    _asked: dict[HostState, list[Process]]

    def subjects(self) -> dict[HostState, list[Process]]:
        raise NotImplementedError

    def ranks_of(self, job: DistributedJob | None) -> dict[HostState, list[Process]]:
        hosts: dict[HostState, list[Process]] = {}
        for member in job.members if job else ():
            hosts.setdefault(self.app.cluster.host(member.node), []).append(member.process)
        return hosts

    def questions(self) -> dict[HostState, Question | Reply]:
        self._asked = self.subjects()
        return {host: _stacks_question(host, processes) for host, processes in self._asked.items()}

    def rows(self, width: int, height: int) -> list[Row]:
        if not self._asked:
            return [BLANK, *wrap("It has ended.", width, "yellow", (" ", ""))]
        answered = [host for host in self._asked if host in self.replies]
        members = [each for host in answered for each in _rank_stacks(self._asked[host], self.replies[host])]
        waiting = [BLANK, row((" Reading…", "dim"))] if len(answered) < len(self._asked) else []
        return (stacks_page(members, width) if members else [rule("Stacks", width)]) + waiting

    def snapshot(self) -> str:
        own = plain_text(self.rows(_STACKS_WIDTH, 0), _STACKS_WIDTH, self.app.preferences.ascii_only)
        return f"{super().snapshot()}\n{own}"


def _stacks_question(host: HostState, processes: list[Process]) -> Question | Reply:
    if host.player or host.actions.ask_stacks is None:
        return Reply(refusal="only a running process has stacks")
    if pids := [each.pid for each in processes if each.job or not each.foreign]:
        return partial(host.actions.ask_stacks, pids)
    return Reply(refusal="its PID is the host's, and cannot be looked up here")


def _rank_stacks(processes: list[Process], reply: Reply) -> list[RankStacks]:
    by_pid, error = {each.pid: each for each in reply.stacks}, (reply.refusal or "it did not answer").rstrip(".")
    return [
        RankStacks(
            each.rank,
            by_pid.get(each.pid) or ProcessStacks(each.pid, error=error),
            each.group.size if each.group and not each.is_unrelated_task else 0,
        )
        for each in processes
    ]


class StacksScreen(_Stacks, ProcessScreen):
    KEYS = STACK_KEYS
    BINDINGS = bindings(KEYS)
    state: HostState

    def subjects(self) -> dict[HostState, list[Process]]:
        process = self.subject(self.state.frame)
        for ranks in map(self.ranks_of, self.app.cluster.summary.jobs) if process else ():
            if any(each.pid == self.state.view.pid for each in ranks.get(self.state, ())):
                return ranks
        return {self.state: [process]} if process else {}


class JobStacksScreen(_Stacks, ClusterScreen):
    KEYS = CLUSTER_STACK_KEYS
    BINDINGS = bindings(KEYS)
    state: ClusterState

    def subjects(self) -> dict[HostState, list[Process]]:
        return self.ranks_of(self.state.job)
