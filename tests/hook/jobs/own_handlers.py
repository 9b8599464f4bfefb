"""The job has its own signal handlers or its own faulthandler, and then gets a signal or crashes."""

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import sys
import time

how = sys.argv[1]
if how == "early":
    faulthandler.enable(all_threads=False)
if how == "by-name":
    from faulthandler import enable, register

import torch  # noqa: E402
from common import mlp, train  # noqa: E402

libc = ctypes.CDLL(None)


def say(*values):
    print(*values, flush=True)


def send(number):
    """Signal this process from native code, as another process would."""
    libc.kill(os.getpid(), number)
    time.sleep(0.2)


def write_and_exit():
    file = open("result", "w")  # noqa: SIM115, since it is to be flushed only as its frame is freed
    file.write("result")
    sys.exit(0)


def then_die(number, _):
    say("saving")
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


train(mlp(device="cpu"), torch.zeros(2, 64), 3)
time.sleep(0.6)
say(faulthandler.is_enabled(), [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)])
say(signal.pthread_sigmask(signal.SIG_BLOCK, []), faulthandler.unregister(signal.SIGUSR2))
if how == "handlers":
    say(signal.signal(signal.SIGUSR1, lambda *_: say("usr1")), signal.signal(signal.SIGHUP, signal.SIG_IGN))
    faulthandler.register(signal.SIGUSR1, all_threads=False, chain=True)
    faulthandler.register(signal.SIGQUIT, all_threads=False)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGXCPU])
    signal.raise_signal(signal.SIGXCPU)
    time.sleep(1.2)
    for each in (signal.SIGUSR1, signal.SIGHUP, signal.SIGQUIT):
        send(each)
    say(signal.sigwait([signal.SIGXCPU]))
    if (child := os.fork()) == 0:
        send(signal.SIGTERM)
    say(os.waitpid(child, 0)[1])
    signal.signal(signal.SIGTERM, then_die)
    send(signal.SIGTERM)
elif how == "by-name":
    enable(all_threads=False), register(signal.SIGUSR1, all_threads=False)
    time.sleep(1.2)
    send(signal.SIGUSR1)
elif how == "term":
    send(signal.SIGTERM)
elif how == "exit":
    (child := multiprocessing.get_context("fork").Process(target=write_and_exit)).start(), child.join()
    say(os.path.getsize("result"))
    error = SystemExit(1)
    error.code += 6
    raise error
if how in ("late", "overflow") and not faulthandler.is_enabled():
    faulthandler.enable(all_threads=False)
    time.sleep(1.2)
if how == "off":
    faulthandler.enable()
    say(faulthandler.disable(), faulthandler.disable())
faulthandler._stack_overflow() if how == "overflow" else ctypes.string_at(0)
