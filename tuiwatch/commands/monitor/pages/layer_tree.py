"""This module shows the layer map above a tree with a cursor and a filter. Only the rows in sight are formatted."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tuiwatch.analysis.layer_map import BlockKey, blocks_inside
from tuiwatch.analysis.layers import LayerNode, TreeLine, cached_by_identity, forest, lines, place_of, revealing
from tuiwatch.commands.monitor.pages.view import TreeView
from tuiwatch.model.job import Job
from tuiwatch.model.layers import Model
from tuiwatch.render.layout import Page, Pane, still
from tuiwatch.render.palette import METER
from tuiwatch.render.panes.layer_map import Zoom, layer_strips
from tuiwatch.render.panes.layers import dtype_text, layer_layout, model_foot, model_title, split_text
from tuiwatch.render.table import Layout
from tuiwatch.render.text import BLANK, Row, cells, clean, crop_start, fit, restyle, row, rule
from tuiwatch.units import exact_count, exact_mib, shape_text, size

_HEAD_ROWS = 2
_LEAST_TREE_ROWS = 8
_LEAST_MAP_ROWS = 4


class _Section(NamedTuple):
    """A `_Section` is one model's part of the page."""

    head: list[Row]
    layout: Layout[TreeLine]
    foot: list[Row]


def tree_lines(models: Sequence[Model], tree: TreeView) -> list[list[TreeLine]]:
    return lines(forest(models, tree.search), tree.opened, tree.by_size)


def tree_page(job: Job, tree: TreeView, width: int, height: int, hint: str = "") -> Page:
    """Lay out the map and the tree. A click selects a line by its number in `shown_lines`."""
    models, whole_width, width = job.models, width, width - 1
    groups = tree_lines(models, tree)
    deep = tuple(any(line.is_open for line in group) for group in groups)
    items: list[tuple[_Section, Row | TreeLine]] = []
    for section, group in zip(_sections(models, tree.search, tree.by_size, deep, width), groups, strict=True):
        items += [(items[-1][0], BLANK)] if items else []
        own: list[Row | TreeLine] = [*section.head, *group, *section.foot]
        items += [(section, item) for item in own]
    shown = [line for group in groups for line in group]
    number = place_of(tree.cursor, shown)
    cursor = shown[number] if shown else None
    map_height = min(height - _LEAST_TREE_ROWS, max(height * 3 // 5, height - len(items) - 1))
    strips = layer_strips(
        job, width, map_height * (map_height >= _LEAST_MAP_ROWS), hint, *_chosen(models, shown, number)
    )
    height -= len(strips)
    room = max(0, height - 1)
    numbers = [place for place, (_, item) in enumerate(items) if isinstance(item, TreeLine)]

    def draw(top: int) -> list[Row]:
        window = items[top : top + room]
        rows = [_item_row(section, item, item is cursor, width) for section, item in window]
        if covers(top):
            rows[:_HEAD_ROWS] = window[0][0].head
        return rows

    def covers(top: int) -> bool:
        """Tell whether a model's heading covers the top rows, so as to stay above its lines."""
        return room > _HEAD_ROWS and top + _HEAD_ROWS < len(items) and items[top][0] is items[top + _HEAD_ROWS][0]

    def click(_: int, line: int) -> str | None:
        return f"select({numbers.index(line)})" if line in numbers else None

    # The cursor never rests on a total or a note, so they come into sight with the line above them.
    at, end = [*numbers, len(items)][number : number + 2] if cursor else (0, 0)
    lines = range(at - min(_HEAD_ROWS, max(0, room - 1)), end)
    return {
        "map": still(strips),
        "body": Pane(room, draw, len(items), 0, lines, click),
        "details": still([_description(cursor.node, whole_width)] if cursor else [], height - room),
    }


def _chosen(models: Sequence[Model], shown: Sequence[TreeLine], number: int) -> tuple[frozenset[BlockKey], Zoom | None]:
    """Return the layers under the cursor, and the inside of the row that it has opened or is in."""
    if not shown:
        return frozenset(), None
    line = shown[number]
    path = [each for each in shown[: number + 1] if each.key == line.key[: len(each.key)]]
    model, top = int(line.key[0]), path[0].node
    layers = (path[1].node,) if top.members and line.depth else top.members or (top,)
    cursor = frozenset((model, each.path) for each in layers)
    if not (opened := next((each.node for each in reversed(path) if each.is_open), None)):
        return cursor, None
    own = frozenset([(model, line.node.figures.name)] if line.node is not opened else ())
    name = opened.figures.name if opened.members else opened.path
    return cursor, Zoom(name, blocks_inside(models, model, opened, bool(top.members) and opened is top), own)


@cached_by_identity(8)
def _sections(
    models: Sequence[Model], search: str, by_size: bool, deep: tuple[bool, ...], width: int
) -> list[_Section]:
    sections = []
    for model, nodes, is_deep in zip(models, forest(models, search), deep, strict=True):
        layout = layer_layout(nodes, width - 1, in_tree=True, deep=is_deep)
        title = model_title(model) + (f' with "{clean(search)}"' if search else "")
        aside = row(("largest first, MiB" if by_size else "MiB", "dim"))
        foot = [_total_of_matches(nodes)] if search else model_foot(model, nodes, width - 1)
        head = [rule(title, width, aside), row(" ", *layout.heading())]
        sections.append(_Section(head, layout, [row(" ", *spans) for spans in foot]))
    return sections


def _total_of_matches(nodes: Sequence[LayerNode]) -> Row:
    if not nodes:
        return row(("None matches. Esc clears the filter.", "dim"))
    parameters, weights = sum(node.figures.parameters for node in nodes), sum(node.figures.bytes for node in nodes)
    return row(("Matching ", "bold"), f"{exact_count(parameters)} parameters, ", (f"{exact_mib(weights)} MiB", "bold"))


def _item_row(section: _Section, item: Row | TreeLine, has_cursor: bool, width: int) -> Row:
    if not isinstance(item, TreeLine):
        return item
    spans = section.layout.row(item)
    # Reverse video would turn a bar inside out, so it ends where the last column begins.
    text = next((place for place, (words, _) in enumerate(spans) if words.startswith(METER)), len(spans))
    if not has_cursor:
        return row(" ", *spans)
    return fit((*restyle(row("▸", *spans[:text]), "reverse"), *spans[text:]), width)


def _description(node: LayerNode, width: int) -> Row:
    """Describe the cursor's row in words, with what its columns may have cut."""
    layer = node.figures
    facts = [
        f"tied to {clean(layer.tied_to)}" if layer.tied_to else "",
        shape_text(node.tensor.shape) if node.tensor else clean(layer.kind),
        "" if layer.kept_bytes is None else f"keeps {size(layer.kept_bytes)}",
        "" if layer.transient_bytes is None else f"transient {size(layer.transient_bytes)}",
        dtype_text(layer),
        split_text(layer) if len(layer.devices) > 1 else "",
        f"{exact_mib(node.members[0].figures.bytes)} MiB each" if node.members and layer.bytes else "",
        f"{exact_count(layer.parameters)} parameters" if layer.parameters and not node.members else "",
        "frozen" if layer.parameters and not layer.trainable_parameters else "",
        f"buffers {exact_mib(layer.buffer_bytes)} MiB" if layer.buffer_bytes else "",
    ]
    name = crop_start(clean(node.path), max(1, width * 2 // 3))
    words = ""
    for fact in filter(None, facts):
        if not words or 1 + cells(f"{name}{words}  {fact}") <= width:
            words += f"  {fact}"
    return row(" ", (name, "bold"), (words, "dim"))


def shown_lines(tree: TreeView, models: Sequence[Model]) -> list[TreeLine]:
    return [line for group in tree_lines(models, tree) for line in group]


def moved_in_tree(tree: TreeView, models: Sequence[Model], key: str = "", by: int = 0) -> TreeView:
    """Return the view after the key `enter`, `left` or `right`, or else after a move of `by` lines."""
    shown = shown_lines(tree, models)
    if not shown:
        return tree
    place = place_of(tree.cursor, shown)
    line = shown[place]
    if key in ("enter", "left") and line.is_open:
        return replace(tree, cursor=line.key, opened=tree.opened - {line.key})
    if key in ("enter", "right") and line.node.opens and not line.is_open:
        return replace(tree, cursor=line.key, opened=tree.opened | {line.key})
    if key == "left":
        return replace(tree, cursor=line.key[:-1] if line.depth else line.key)
    by = 1 if key == "right" and line.is_open else by
    return replace(tree, cursor=shown[max(0, min(len(shown) - 1, place + by))].key)


def with_search(tree: TreeView, search: str, models: Sequence[Model]) -> TreeView:
    """Return the view with a new filter, which opens the way to its matches. Clearing it restores the tree."""
    if search == tree.search:
        return tree
    unfiltered = tree.unfiltered or tree
    if not search:
        return replace(unfiltered, by_size=tree.by_size)
    return TreeView((), revealing(forest(models, search), search), search, tree.by_size, unfiltered)
