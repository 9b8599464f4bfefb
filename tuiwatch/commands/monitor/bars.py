"""This module draws the lines around every page: the title, the tabs, a replay's time, a message and the keys."""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from tuiwatch.commands.monitor.keymap import CLUSTER, CLUSTER_KEYS, OVERVIEW_KEYS, Keymap, offered
from tuiwatch.commands.monitor.player import playback_row
from tuiwatch.commands.monitor.state import ClusterState, HostState
from tuiwatch.render.layout import Page, Pane, page_rows, still
from tuiwatch.render.text import BLANK, Row, exactly, finish, row, row_width, wrap
from tuiwatch.units import sizes_in_mib

State = HostState | ClusterState

WAITING = row(("tuiwatch", "bold cyan"), ("  waiting for the driver…", "dim"))

_TABS = {
    "details": "enter",
    "layers": "open_process('layers')",
    "peaks": "open_process('peaks')",
    "why": "open_process('why')",
    "findings": "open('findings')",
    "stacks": "open_process('stacks')",
    "tree": "open_process('tree')",
    "env": "open_process('environment')",
    "users": "open('users')",
    "jobs": "open('jobs')",
}
"""These are the pages that have a tab, each with the action of the key that opens it."""
_LEAST_HEIGHT_FOR_TABS = 12


class Place(NamedTuple):
    """A `Place` names the open page, and the home page that Esc leads back to. They may be the same."""

    home: str
    page: str


def with_bars(
    state: State, body: Callable[[int, int], Page], bars: tuple[Pane, Pane], message: str, width: int, height: int
) -> Page:
    """Return the page between the tabs and the footer in `bars`. A very small screen loses the tabs first."""
    (tabs, keys), position = bars, state.position if height > 3 else None
    above = {"title": still([state.title(width)], min(1, height)), "tabs": tabs}
    below = {
        "time": still([playback_row(position, width)] if position else []),
        "message": message_pane(message, width, min(3, max(0, height - 3))),
        "footer": keys._replace(height=min(1, max(0, height - 1))),
    }
    page = body(width, max(0, height - sum(pane.height for pane in (above | below).values())))
    return {**above, "findings": page.pop("findings", still([])), **page, **below}


@lru_cache(maxsize=16)
def tabs_and_footer(
    keymap: Keymap, facts: frozenset[str], place: Place, width: int, height: int, paused: bool = False
) -> tuple[Pane, Pane]:
    """Return the tabs that fit, with the open page always among them, and a footer of the other keys."""
    if height < _LEAST_HEIGHT_FOR_TABS:
        return still([]), footer(keymap, facts, width, paused=paused)
    keys = {key.action: key.short_label for group in keymap for key in group.keys}
    if CLUSTER in keymap:  # There, Enter opens a host or a rank.
        del keys["enter"]
    working = {key.action for key in offered(keymap, facts)} | {"open('home')", "enter"}
    tabs = {place.home: ("esc", "open('home')")}
    tabs |= {name: (keys[action], action) for name, action in _TABS.items() if action in keys}
    tabs.setdefault(place.page, ("", ""))
    drawn: dict[str, Row] = {}
    for name, (key, action) in tabs.items():
        styles = ("bold cyan", "") if action in working else ("dim", "dim")
        spans = row((f" {key}" * bool(key), styles[0]), (f" {name} ", styles[1]))
        # The brackets mark the open page where there is no reverse video, as in copied text.
        drawn[name] = row((f"[{f'{key} {name}'.strip()}]", "bold reverse")) if name == place.page else spans
    while len(drawn) > 1 and sum(map(row_width, drawn.values())) > width:
        del drawn[next(name for name in reversed(drawn) if name != place.page)]
    pane = _clickable([(spans, None if name == place.page else tabs[name][1]) for name, spans in drawn.items()])
    return pane, footer(keymap, facts, width, paused=paused, without={tabs[name][1] for name in drawn})


def _clickable(items: Sequence[tuple[Row, str | None]]) -> Pane:
    """Return one row of these items, each of which runs its action when it is clicked."""
    actions = [action for spans, action in items for _ in range(row_width(spans))]
    pane = still([tuple(span for spans, _ in items for span in spans)])
    return pane._replace(click=lambda column, _: actions[column] if column < len(actions) else None)


def time_facts(state: State) -> set[str]:
    position, live = state.position, set() if state.is_replay else {"live"}
    return live if position is None else live | ({"past"} if position.speed is None else {"past", "playing"})


def message_pane(message: str, width: int, most: int) -> Pane:
    return still(wrap(message, width, "bold")[:most] if message else [])


def footer(
    keymap: Keymap, facts: Collection[str], width: int, *, paused: bool = False, without: Collection[str] = ()
) -> Pane:
    """Return a footer with as many keys as fit, in the keymap's order, except for those with these actions."""
    state = row((" PAUSED ", "bold reverse yellow")) if paused else BLANK
    items: list[tuple[Row, str | None]] = []
    room = width - row_width(state)
    for key in (key for key in offered(keymap, facts) if key.hint and key.action not in without):
        spans = row("  " * bool(items), (key.short_label, "bold cyan"), (f" {key.hint}", "dim"))
        if row_width(spans) > room - paused:
            break
        items.append((spans, key.first_action))
        room -= row_width(spans)
    return _clickable([*items, (row(" " * room, *state), None)])


@sizes_in_mib()
def first_rows(cluster: ClusterState, width: int, height: int) -> list[Row]:
    """Return the first screen as Textual will draw it, so that it can be shown before Textual is imported."""
    state, keymap = (cluster.only, OVERVIEW_KEYS) if cluster.only else (cluster, CLUSTER_KEYS)
    rows = [WAITING]
    if cluster.has_frames:
        facts, home = frozenset(state.first_facts() | time_facts(state)), "overview" if cluster.only else "hosts"
        bars = tabs_and_footer(keymap, facts, Place(home, home), width, height)
        rows = page_rows(with_bars(state, state.first_page, bars, "", width, height))
    return finish(exactly(rows, height), width, cluster.preferences.ascii_only, cluster.preferences.colour)
