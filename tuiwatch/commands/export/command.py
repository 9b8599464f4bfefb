"""Serve this host's GPUs, jobs and findings as Prometheus metrics, until Ctrl-C."""

import argparse
import errno
import re
import signal
import threading
from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from tuiwatch.cli.console import say
from tuiwatch.cli.options import add_interval
from tuiwatch.cli.output import emit
from tuiwatch.cli.systemd import unit_text
from tuiwatch.collect.collector import Collector
from tuiwatch.commands.export.prometheus import OomCounts, families
from tuiwatch.errors import FAILED, UserError, install_extra
from tuiwatch.system.sampling import every, stop_on

if TYPE_CHECKING:
    from wsgiref.simple_server import WSGIServer

    from prometheus_client import Metric

EXAMPLES = """\
  tuiwatch export                         http://127.0.0.1:9835/metrics
  tuiwatch export --listen 0              a free port, which is named on stderr
  tuiwatch export --listen 0.0.0.0:9835   open to the network, with no password"""

_LOOPBACK = "127.0.0.1"
_ADDRESS = re.compile(r"(?:(?:\[(?P<v6>[0-9a-f]*:[\w:.%-]+)\]|(?P<host>[\w.-]*)):)?(?P<port>\d{1,5})", re.A | re.I)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def serve(address: Address, interval_s: float) -> None:
    """Sample this host and serve its metrics, until a signal comes."""
    stopping = stop_on(signal.SIGINT, signal.SIGTERM)
    with Collector(activity=True) as collector:
        collector.show_all_details()
        latest, turns = LatestSample(collector), every(interval_s, stopping)
        next(turns)
        latest.sample()
        server = _listen(address, latest)
        say(f"Serving http://{Address(address.host, server.server_port)}/metrics. Ctrl-C stops.")

        def keep_sampling() -> None:
            while not next(turns, True):
                latest.sample()

        threading.Thread(target=keep_sampling, name="tuiwatch-export", daemon=True).start()
        # A signal that lands on another thread is only handled once this one wakes.
        while not stopping.wait(0.5):
            pass
        server.shutdown()
        server.server_close()


class LatestSample:
    """This holds the last sample's metrics. One thread calls `sample`, and scrapes only read what it left."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._families = families(None)
        self._ooms: OomCounts | None = None
        self._failure: str | None = None

    def sample(self) -> None:
        try:
            frame = self._collector.sample()
            self._ooms = self._ooms.after(frame) if self._ooms else OomCounts.since(frame)
            self._families, self._failure = families(frame, self._ooms), None
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
            if failure != self._failure:
                say(f"tuiwatch: a sample failed, and will be tried again. {failure}")
            self._families, self._failure = families(None), failure

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        for family in self._families:
            kind = CounterMetricFamily if family.kind == "counter" else GaugeMetricFamily
            metric = kind(family.name, family.help, labels=family.labels)
            for labels, value in family.series.items():
                metric.add_metric(labels, value)
            yield metric


def _listen(address: Address, latest: LatestSample) -> "WSGIServer":
    from prometheus_client import CollectorRegistry, start_http_server

    registry = CollectorRegistry()
    registry.register(latest)
    try:
        return start_http_server(address.port, address.host, registry)[0]
    except OSError as error:
        reason, is_busy = error.strerror or str(error), error.errno == errno.EADDRINUSE
    except UnicodeError:
        reason, is_busy = "that is no host name", False
    if is_busy:
        raise UserError(f"cannot listen on {address}: it is in use. Choose another port with --listen.", FAILED)
    raise UserError(f"cannot listen on {address}: {reason}. Give --listen an address of this machine.")


def parse_address(text: str) -> Address:
    match = _ADDRESS.fullmatch(text)
    if match is None or int(match["port"]) > 65535:
        raise argparse.ArgumentTypeError(f"expected PORT, HOST:PORT or [IPV6]:PORT, with a port to 65535, not {text!r}")
    return Address(match["v6"] or match["host"] or _LOOPBACK, int(match["port"]))


def configure(parser: argparse.ArgumentParser) -> None:
    default = Address(_LOOPBACK, 9835)
    purpose = "only this machine can connect, unless you give a host (default: %(default)s)"
    parser.add_argument("--listen", metavar="[HOST:]PORT", type=parse_address, default=default, help=purpose)
    add_interval(parser)
    parser.add_argument("--systemd", action="store_true", help="print a systemd unit that serves like this, and exit")


def run(arguments: argparse.Namespace) -> int:
    if find_spec("prometheus_client") is None:
        raise UserError(f"export needs prometheus_client. {install_extra('export')}", FAILED)
    if arguments.systemd:
        options = ["--listen", str(arguments.listen), "--interval", f"{arguments.interval:g}"]
        emit(unit_text("export", options, port=arguments.listen.port))
    else:
        serve(arguments.listen, arguments.interval)
    return 0
