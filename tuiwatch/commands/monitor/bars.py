"""This module draws the lines around every page: the title, a replay's time, a message, and the footer of keys."""

from collections.abc import Callable, Collection
from functools import lru_cache

from tuiwatch.commands.monitor.keymap import CLUSTER_KEYS, OVERVIEW_KEYS, Keymap, offered
from tuiwatch.commands.monitor.player import playback_row
from tuiwatch.commands.monitor.state import ClusterState, HostState
from tuiwatch.render.layout import Page, Pane, page_rows, still
from tuiwatch.render.text import BLANK, Row, exactly, finish, row, row_width, spread, wrap

State = HostState | ClusterState

WAITING = row(("tuiwatch", "bold cyan"), ("  waiting for the driver…", "dim"))


def with_bars(
    state: State, body: Callable[[int, int], Page], keys: Pane, message: str, width: int, height: int
) -> Page:
    """Return the page with its bars. A very small screen loses the time and the message first."""
    position = state.position if height > 3 else None
    below = {
        "time": still([playback_row(position, width)] if position else []),
        "message": message_pane(message, width, min(3, max(0, height - 3))),
        "footer": keys._replace(height=min(1, max(0, height - 1))),
    }
    room = max(0, height - 1 - sum(pane.height for pane in below.values()))
    return {"title": still([state.title(width)], min(1, height)), **body(width, room), **below}


def time_facts(state: State) -> set[str]:
    position, live = state.position, set() if state.is_replay else {"live"}
    return live if position is None else live | ({"past"} if position.speed is None else {"past", "playing"})


def message_pane(message: str, width: int, most: int) -> Pane:
    return still(wrap(message, width, "bold")[:most] if message else [])


def footer(keymap: Keymap, facts: Collection[str], width: int, *, paused: bool = False) -> Pane:
    return _footer(keymap, frozenset(facts), width, paused)


@lru_cache(maxsize=16)
def _footer(keymap: Keymap, facts: frozenset[str], width: int, paused: bool) -> Pane:
    """Return a footer with as many keys as fit, in the keymap's order."""
    state = row((" PAUSED ", "bold reverse yellow")) if paused else BLANK
    spans: Row = BLANK
    ends: list[tuple[int, str]] = []
    for key in (key for key in offered(keymap, facts) if key.hint):
        more = (*spans, ("  " * bool(spans), ""), (key.short_label, "bold cyan"), (f" {key.hint}", "dim"))
        if row_width(more) > width - row_width(state) - paused:
            break
        spans = more
        ends.append((row_width(spans), key.first_action))
    pane = still([spread(spans, state, width)])
    return pane._replace(click=lambda column, _: next((action for end, action in ends if column <= end), None))


def first_rows(cluster: ClusterState, width: int, height: int) -> list[Row]:
    """Return the first screen as Textual will draw it, so that it can be shown before Textual is imported."""
    state, keymap = (cluster.only, OVERVIEW_KEYS) if cluster.only else (cluster, CLUSTER_KEYS)
    rows = [WAITING]
    if cluster.has_frames:
        keys = footer(keymap, state.first_facts() | time_facts(state), width)
        rows = page_rows(with_bars(state, state.first_page, keys, "", width, height))
    return finish(exactly(rows, height), width, cluster.preferences.ascii_only, cluster.preferences.colour)
