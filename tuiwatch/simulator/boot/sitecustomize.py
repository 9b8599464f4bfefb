"""This module starts the simulator's part in each Python of a trial, and then gives way to the next of its name."""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start() -> None:
    try:
        from tuiwatch.simulator.job.start import start

        start()
    except Exception as error:
        # Python would only print the error, and run the script with nothing held back.
        sys.stderr.write("tuiwatch: the simulator could not start: " + repr(error) + "\n")
        os._exit(1)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    _this_module = sys.modules.pop(__name__)
    try:
        __import__("sitecustomize")  # This is the hook's, which finds tuiwatch for an environment that lacks it.
    finally:
        if sys.version_info >= (3, 10):  # noqa: UP036
            _start()
