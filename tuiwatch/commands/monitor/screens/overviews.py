"""These screens show one host's GPUs and processes, many hosts, and the ranks of a distributed job."""

from tuiwatch.commands.monitor.keymap import CLUSTER, CLUSTER_KEYS, OVERVIEW_KEYS, help_page, help_sections
from tuiwatch.commands.monitor.pages.all_hosts import cluster_findings, ranks_page
from tuiwatch.commands.monitor.pages.view import selected_device
from tuiwatch.commands.monitor.screens.host import HostScreen
from tuiwatch.commands.monitor.screens.page import PROCESS_WORDS, PageScreen, bindings
from tuiwatch.commands.monitor.state import ClusterState
from tuiwatch.commands.monitor.widgets import ListView
from tuiwatch.model.frame import Frame, Process
from tuiwatch.model.gpu import Gpu
from tuiwatch.render.layout import Page
from tuiwatch.render.panes.processes import CYCLED_SORTS
from tuiwatch.render.panes.ranks import grid_columns
from tuiwatch.render.text import Row
from tuiwatch.render.words import short_command

_SHIFT_STEP, _LONGEST_COMMAND = 12, 4000


class OverviewScreen(HostScreen):
    KEYS = OVERVIEW_KEYS
    BINDINGS = bindings(KEYS)
    LISTS = ("gpus", "processes")
    OTHER_PANES = ("details",)
    HOLDS_PAGES = True

    def subject(self, frame: Frame) -> Process | Gpu | None:
        return self.state.selected(frame).row

    def body(self, width: int, height: int) -> Page:
        return self.state.first_page(width, height)

    def facts(self) -> set[str]:
        return super().facts() | {"overview"}

    @property
    def current_list(self) -> ListView:
        return self.lists["gpus" if isinstance(self.state.selected().row, Gpu) else "processes"]

    def action_move(self, by: int) -> None:
        """Move the cursor. A single step crosses between the two lists, and a longer move stays in its own."""
        (processes, chosen), gpus = self.state.selected(), self.state.view.gpus(self.state.frame)
        if chosen:
            own = processes if isinstance(chosen, Process) else gpus
            rows: list[Process | Gpu] = (
                [*gpus, *processes] if abs(by) == 1 and not self.state.view.maximised else [*own]
            )
            place = next(place for place, each in enumerate(rows) if each is chosen)
            self.state.select(rows[max(0, min(len(rows) - 1, place + by))])

    def action_other_list(self) -> None:
        processes, chosen = self.state.selected()
        if others := self.state.view.gpus(self.state.frame) if isinstance(chosen, Process) else processes:
            self.state.select(others[0])

    def action_select_process(self, pid: int) -> None:
        if process := self.state.frame.process(pid):
            self.state.select(process)

    def action_select_gpu(self, index: int) -> None:
        if gpu := self.state.frame.gpu(index):
            self.state.select(gpu)

    def action_device(self, by: int) -> None:
        chosen = self.state.selected().row
        if isinstance(chosen, Process) and (device := selected_device(chosen, self.state.view)):
            self.state.select(chosen)
            self.state.change(device=chosen.devices.index(device) + by)

    def action_sort(self, by: int) -> None:
        sorts, now = list(CYCLED_SORTS), self.state.view.sort
        self._order(sorts[((sorts.index(now) if now in sorts else 0) + by) % len(sorts)], reverse=False)

    def action_sort_by(self, name: str) -> None:
        view = self.state.view
        self._order(name, reverse=name == view.sort and not view.reverse)

    def action_reverse(self) -> None:
        self._order(self.state.view.sort, reverse=not self.state.view.reverse)

    def _order(self, sort: str, *, reverse: bool) -> None:
        """Sort the processes, and put the cursor on the first."""
        self.state.change(sort=sort, reverse=reverse, pid=None, gpu_index=None, device=None)

    def action_shift(self, by: int) -> None:
        commands = (short_command(each, _LONGEST_COMMAND) for each in self.state.selected().processes)
        most = max(map(len, commands), default=0) - _SHIFT_STEP
        self.state.change(shift=max(0, min(self.state.view.shift + by * _SHIFT_STEP, most)))

    def action_maximise(self) -> None:
        self.state.change(maximised=not self.state.view.maximised)

    def action_hide(self, name: str) -> None:
        hidden = self.state.view.hidden ^ {name}
        self.state.change(hidden=hidden, maximised=False)
        self.app.message = f"The {name.replace('gpus', 'GPUs')} are hidden: the same key shows them." * (name in hidden)

    def action_tag(self) -> None:
        super().action_tag()
        if self._seen()[1]:
            self.action_move(1)

    def action_untag(self) -> None:
        self.state.change(tagged=())

    async def action_filter(self) -> None:
        await self.start_typing(self.state.view.search, PROCESS_WORDS, self._filter_by)

    def action_clear_filter(self) -> None:
        self._filter_by("")

    def _filter_by(self, search: str) -> None:
        if search != self.state.view.search:
            self.state.change(search=search, gpu_index=None if search else self.state.view.gpu_index)


class ClusterScreen(PageScreen):
    KEYS = CLUSTER_KEYS
    BINDINGS = bindings(KEYS)
    state: ClusterState

    def action_back(self) -> None:
        super().action_back()
        # A local monitor's own screens have no key that would end this pause.
        self.state.paused &= isinstance(self.app.screen, ClusterScreen)


class ClusterFindingsScreen(ClusterScreen):
    def rows(self, width: int, height: int) -> list[Row]:
        return cluster_findings(self.state.summary, width)


class ClusterHelpScreen(ClusterScreen):
    def rows(self, width: int, height: int) -> list[Row]:
        return help_page(help_sections(CLUSTER), width)


class HostsScreen(ClusterScreen):
    LISTS = ("hosts", "jobs")
    OTHER_PANES = ("details",)
    HOLDS_PAGES = True

    def body(self, width: int, height: int) -> Page:
        return self.state.first_page(width, height)

    def facts(self) -> set[str]:
        return super().facts() | self.state.first_facts()

    @property
    def current_list(self) -> ListView:
        return self.lists["hosts" if len(self.state.summary.nodes) > self.state.cursor else "jobs"]

    def action_select(self, place: int) -> None:
        summary = self.state.summary
        self.state.cursor = max(0, min(place, len(summary.nodes) + len(summary.jobs) - 1))

    def action_move(self, by: int) -> None:
        self.action_select(self.state.cursor + by)

    def action_other_list(self) -> None:
        hosts = len(self.state.summary.nodes)
        self.action_select(0 if self.state.cursor >= hosts else hosts)

    async def action_enter(self) -> None:
        state, nodes, jobs = self.state, self.state.summary.nodes, self.state.summary.jobs
        if state.cursor >= len(nodes):
            if jobs:
                state.job_key, state.rank = jobs[state.cursor - len(nodes)].key, 0
                await self.app.push_screen(RanksScreen(state))
        elif nodes[state.cursor].frame is None:
            self.app.message = "Nothing has come from that host yet."
        else:
            await self.app.push_screen(OverviewScreen(state.host(nodes[state.cursor])))


class RanksScreen(ClusterScreen):
    LISTS = ("ranks",)
    OTHER_PANES = ("details",)
    HOLDS_PAGES = True

    def body(self, width: int, height: int) -> Page:
        return ranks_page(self.state.summary, self.state.job, self.state.rank, width, height)

    def facts(self) -> set[str]:
        return super().facts() | ({"list", "ranks"} if self.state.job else set())

    def action_select(self, place: int) -> None:
        if job := self.state.job:
            self.state.rank = max(0, min(place, len(job.members) - 1))

    async def action_stacks(self) -> None:
        await self.action_open("stacks")

    def action_rank(self, by: int) -> None:
        self.action_select(self.state.rank + by)

    def action_move(self, by: int) -> None:
        self.action_rank(by * grid_columns(self.app.size.width))

    async def action_enter(self) -> None:
        if job := self.state.job:
            member = job.members[self.state.rank]
            host = self.state.host(member.node)
            host.turn_to(member.process.pid)
            await self.app.push_screen(OverviewScreen(host))
