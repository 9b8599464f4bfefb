"""This module finds the line at which each of the job's DataLoader workers is.

A worker has no hook. It has one sleeping thread, which tells its own user's processes where the worker is.
"""

import json
import os
import select
import socket
import sys
import threading
from contextlib import suppress
from itertools import takewhile
from time import monotonic

from tuiwatch.allocation_lines import users_place
from tuiwatch.hook import call_stack, process_tree, threads
from tuiwatch.hook.call_stack import Sources
from tuiwatch.hook.publish.descriptors import Descriptor, Socket
from tuiwatch.model.ending import LoaderWorker
from tuiwatch.system import paths

_PATIENCE_S = 0.5
_MOST_FRAMES, _MOST_BYTES = 60, 1 << 17


def _address(pid: str) -> str:
    """Return a name outside the file system, so that a worker that is killed leaves nothing behind."""
    return f"\0tuiwatch-worker-{pid}-{process_tree.start_ticks(pid)}"


def answer_parent() -> None:
    """Start the thread in a worker. Whatever goes wrong, the worker goes on without it."""
    main = threading.get_ident()

    def serve() -> None:
        with suppress(Exception):
            while _is_readable(listener, None):
                with suppress(BlockingIOError, ConnectionError), Socket(listener) as asker:
                    if paths.peer(asker.link)[1] == os.geteuid():
                        asker.link.send(_answer(main), socket.MSG_NOSIGNAL)

    with suppress(OSError, RuntimeError):
        listener = Socket()
        listener.link.bind(_address(str(os.getpid())))
        listener.link.listen()
        threads.start(serve)


def _answer(main: int) -> bytes:
    lines = [each for each in call_stack.stack(main) if not call_stack.is_ours(each)]
    # A forked worker's stack goes on into its parent's.
    own = [*takewhile(lambda line: line.code.co_name != "_worker_loop", lines)]
    is_idle = not own or own[-1].code.co_filename.endswith(("multiprocessing/queues.py", "data/_utils/worker.py"))
    frames = [(each.code.co_filename, each.number, each.code.co_name) for each in own[:_MOST_FRAMES]]
    number = getattr(sys.modules["torch.utils.data"].get_worker_info(), "id", None)
    return json.dumps(None if is_idle else [number, frames]).encode()


def _is_readable(link: Descriptor, timeout_s: float | None) -> bool:
    (poller := select.poll()).register(link.fileno(), select.POLLIN)
    return bool(threads.rest(poller.poll, None if timeout_s is None else max(0, timeout_s) * 1000))


def workers_at_work(sources: Sources) -> list[LoaderWorker]:
    """Return the workers that are making a batch, and then those that do not answer. Call this on a hook thread."""
    found, deadline = [], monotonic() + _PATIENCE_S
    for pid in process_tree.descendants():
        with suppress(OSError, ValueError), Socket() as own:
            own.link.connect(_address(pid))
            if paths.peer(own.link)[0] != int(pid):
                continue
            if not _is_readable(own, max(deadline - monotonic(), _PATIENCE_S / 10)):
                found.append(LoaderWorker(None, int(pid)))
            elif answer := json.loads(own.link.recv(_MOST_BYTES)):
                frames = tuple(sources.line(*each) for each in answer[1])
                found.append(LoaderWorker(answer[0], int(pid), frames, users_place(frames)))
    return sorted(found, key=lambda each: not each.frames)
