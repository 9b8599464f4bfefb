"""These screens are about one GPU or one process: its details, peaks, environment, process tree and layers."""

from dataclasses import replace
from functools import partial

from tuiwatch.analysis.findings import findings
from tuiwatch.analysis.selection import on_gpus
from tuiwatch.collect.host.inspection import Identity, identify
from tuiwatch.commands.monitor.keymap import LAYER_KEYS, LAYERS
from tuiwatch.commands.monitor.pages.layer_tree import moved_in_tree, shown_lines, tree_page, with_search
from tuiwatch.commands.monitor.pages.processes import environment_page, process_tree_page
from tuiwatch.commands.monitor.pages.view import TreeView, is_tagged
from tuiwatch.commands.monitor.screens.host import HostScreen
from tuiwatch.commands.monitor.screens.page import bindings
from tuiwatch.commands.monitor.state import HostState
from tuiwatch.model.frame import Frame, Process
from tuiwatch.model.gpu import Gpu
from tuiwatch.model.layers import Model
from tuiwatch.render.layout import Page, document
from tuiwatch.render.panes.gpus import gpu_graph, gpu_pane
from tuiwatch.render.panes.peaks import peaks_page
from tuiwatch.render.panes.process_page import process_page, unhooked_page
from tuiwatch.render.panes.processes import filtered, process_layout
from tuiwatch.render.table import cursor_row
from tuiwatch.render.text import BLANK, IN_MIB, Row, row, rule

_LEAST_GRAPH_ROWS, _MOST_GRAPH_ROWS = 5, 20
_NOT_LIVE = "only a live monitor of this machine can read it"


class GpuScreen(HostScreen):
    """A `GpuScreen` shows one GPU and its processes. Keys act on the process under the cursor."""

    HAS_SUBJECT = FILTERS_PROCESSES = True

    def __init__(self, state: HostState) -> None:
        super().__init__(state)
        self._gpu_index, self._follows = state.view.gpu_index, False

    def listed(self, frame: Frame) -> list[Process]:
        here = [each for each in filtered(frame, self.search).processes if self._gpu_index in each.gpu_indices]
        own = (on_gpus(each, [self._gpu_index or 0]) for each in here if not each.has_ended)
        return sorted(own, key=lambda process: -(process.used_bytes or 0))

    def subject(self, frame: Frame) -> Process | Gpu | None:
        here = self.listed(frame)
        chosen = [each for each in here if each.pid == self.state.view.pid]
        return next(iter([*chosen, *here]), frame.gpu(self._gpu_index))

    def body(self, width: int, height: int) -> Page:
        (frame, history), width = self.state.shown, max(0, width - 1)
        if (gpu := frame.gpu(self._gpu_index)) is None:
            return {"body": document([BLANK, row((" That GPU has gone.", "yellow"))], height)}
        here, chosen = self.listed(frame), self.subject(frame)
        rows = [*gpu_pane(gpu, width, details=True), rule(f"Processes on GPU {gpu.index}", width, IN_MIB)]
        first, cursor = len(rows) + 1, None
        heading, *lines = process_layout(here, frame.time, width - 2).rows()
        nobody = "None matches." if self.search else "None that can be seen here."
        rows.append(row("  ", *heading) if here else row((nobody, "dim")))
        for process, spans in zip(here, lines, strict=True):
            tag = ("●", "bold yellow") if is_tagged(process, self.state.view) else " "
            cursor = len(rows) if process == chosen else cursor
            rows.append(cursor_row(row(tag, *spans), process == chosen, width))
        room = max(_LEAST_GRAPH_ROWS, min(height - len(rows) - 1, _MOST_GRAPH_ROWS))
        rows += [rule("Load and memory", width), *gpu_graph(gpu, history, width, room)]

        def click(_: int, line: int) -> str | None:
            return f"select({line - first})" if 0 <= line - first < len(here) else None

        in_sight = None if cursor is None or not self._follows else range(cursor, cursor + 1)
        return {"body": document(rows, height)._replace(cursor=in_sight, click=click)}

    def action_select(self, place: int) -> None:
        for process in self.listed(self.state.frame)[place : place + 1]:
            self.state.change(pid=process.pid, device=None, tree=TreeView())
            self._follows = True

    def action_move(self, by: int) -> None:
        """Move the cursor among the processes. Beyond the first or the last, scroll the page."""
        here, chosen = self.listed(self.state.frame), self.subject(self.state.frame)
        place = here.index(chosen) + by if isinstance(chosen, Process) else -1
        self.action_select(max(0, min(place, len(here) - 1)))
        if not 0 <= place < len(here):
            self._follows = False
            self.current_list.scroll_lines(by)

    def action_tag(self) -> None:
        super().action_tag()
        self.action_move(1)

    def facts(self) -> set[str]:
        return super().facts() - {"gpu"}

    def on_mount(self) -> None:
        self.state.actions.show_details(self._gpu_index)

    def on_unmount(self) -> None:
        if not any(isinstance(screen, GpuScreen) and screen is not self for screen in self.app.screen_stack):
            self.state.actions.show_details(None)


class ProcessScreen(HostScreen):
    HAS_SUBJECT = True

    def subject(self, frame: Frame) -> Process | None:
        return frame.process(self.state.view.pid)

    def on_mount(self) -> None:
        self.state.actions.show_process(self.state.view.pid)

    def on_unmount(self) -> None:
        if not any(isinstance(screen, ProcessScreen) and screen is not self for screen in self.app.screen_stack):
            self.state.actions.show_process(None)

    def rows(self, width: int, height: int) -> list[Row]:
        if process := self.subject(self.state.frame):
            return self.rows_of(process, width, height)
        return [BLANK, row((f" PID {self.state.view.pid} has ended.", "yellow"))]

    def rows_of(self, process: Process, width: int, height: int) -> list[Row]:
        frame, history = self.state.shown
        return process_page(frame, process, history, width, max(10, height * 2 // 5), findings(frame))


class PeaksScreen(ProcessScreen):
    def rows_of(self, process: Process, width: int, height: int) -> list[Row]:
        return peaks_page(process.job, width) if process.job else unhooked_page(process, width)


class EnvironmentScreen(ProcessScreen):
    def rows_of(self, process: Process, width: int, height: int) -> list[Row]:
        reader, read, target = self.state.reader, self.state.actions.read_environment, identify(process)
        reader.notify = self.app.wake
        if read is None or self.state.player:
            reader.drop(_NOT_LIVE)
        elif isinstance(target, Identity):
            reader.want(target, partial(read, target))
        else:
            reader.drop(target)
        return environment_page(process, reader.reading, width)

    def on_unmount(self) -> None:
        self.state.reader.drop()
        self.app.wake()


class ProcessTreeScreen(ProcessScreen):
    _read_for: Frame | None = None
    _has_found_process = False

    def body(self, width: int, height: int) -> Page:
        frame, reader, read = self.state.frame, self.state.reader, self.state.actions.read_process_tree
        reader.notify = self.app.wake
        if read is None or self.state.player:
            reader.drop(_NOT_LIVE)
        else:
            targets = [each for each in map(identify, frame.processes) if isinstance(each, Identity)]
            reader.want("tree", partial(read, targets), afresh=frame is not self._read_for)
            self._read_for = frame
        rows, line = process_tree_page(frame, reader.reading, self.state.view.pid, max(0, width - 1))
        pane = document(rows, height)
        if line and not self._has_found_process:
            self._has_found_process = True
            pane = pane._replace(cursor=range(line, line + height // 2) if line >= height else None)
        return {"body": pane}


class LayersScreen(ProcessScreen):
    KEYS = LAYER_KEYS
    BINDINGS = bindings(KEYS)
    OTHER_PANES = ("details",)
    HELP_FIRST = LAYERS

    @property
    def models(self) -> tuple[Model, ...]:
        process = self.subject(self.state.frame)
        return process.job.models if process and process.job else ()

    def rows_of(self, process: Process, width: int, height: int) -> list[Row]:
        if process.job is None:
            return unhooked_page(process, width)
        return [rule("Layers", width), row(("No model is watched yet.", "dim"))]

    def body(self, width: int, height: int) -> Page:
        models = self.models
        return tree_page(models, self.state.view.tree, width, height) if models else super().body(width, height)

    def facts(self) -> set[str]:
        facts = super().facts()
        if self.models and "typing" not in facts:
            facts |= {"layers", "layer filter"} if self.state.view.tree.search else {"layers"}
        return facts

    def action_move(self, by: int) -> None:
        self.state.change(tree=moved_in_tree(self.state.view.tree, self.models, by=by))

    def action_tree_key(self, key: str) -> None:
        self.state.change(tree=moved_in_tree(self.state.view.tree, self.models, key))

    def action_toggle_layer(self) -> None:
        self.action_tree_key("enter")

    def action_select(self, number: int) -> None:
        for line in shown_lines(self.state.view.tree, self.models)[number : number + 1]:
            self.state.change(tree=replace(self.state.view.tree, cursor=line.key))

    def action_sort_layers(self) -> None:
        tree = replace(self.state.view.tree, by_size=not self.state.view.tree.by_size, cursor=())
        self.state.change(tree=tree)

    async def action_filter_layers(self) -> None:
        await self.start_typing(self.state.view.tree.search, "any part of a tensor's name", self._filter_by)

    def action_clear_layer_filter(self) -> None:
        self._filter_by("")

    def _filter_by(self, search: str) -> None:
        self.state.change(tree=with_search(self.state.view.tree, search, self.models))
