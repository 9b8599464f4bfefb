import argparse
import json
import re
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote
from urllib.request import ProxyHandler, build_opener

import pytest
from hypothesis import given
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from support import frames
from support.commands import GIB, TUIWATCH, eventually, tuiwatch
from support.programs import program
from tuiwatch.cli.main import main
from tuiwatch.commands.export.command import LatestSample, parse_address
from tuiwatch.commands.export.prometheus import HELP, LONGEST_LABEL, MOST_PROCESSES, MOST_STAGES
from tuiwatch.model.ending import Ending
from tuiwatch.model.frame import Frame

ROOT = Path(__file__).parents[3]
ALERTS = ROOT / "examples/alerts.yml"
TRAIN = """
import torch, tuiwatch
model = torch.nn.Linear(1024, 1024, bias=False, device="cuda")
tuiwatch.watch(model)
with tuiwatch.stage("eval"):
    torch.empty(GIB, dtype=torch.uint8, device="cuda")
for _ in range(9):
    tuiwatch.step(samples=8)
pause()
torch.empty(500 * GIB, dtype=torch.uint8, device="cuda")
"""


def get(url):
    with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
        return response.read().decode()


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def found(text, name, **labels):
    wanted = {key: str(value) for key, value in labels.items()}.items()
    return [each.value for each in samples(text) if each.name == f"tuiwatch_{name}" and wanted <= each.labels.items()]


def served(*sequence):
    latest = LatestSample(SimpleNamespace(sample=iter(sequence).__next__))
    for _ in sequence:
        latest.sample()
    return generate_latest(latest).decode()


@pytest.fixture
def exporter(spawn):
    def start(env):
        command = [TUIWATCH, "export", "--listen", "0", "--interval", "0.1"]
        process = spawn(command, env=env, stderr=subprocess.PIPE, text=True)
        return process, re.search(r"http://127\.0\.0\.1:\d+/metrics", process.stderr.readline())[0]

    return start


def test_a_real_job_passes_promtool_and_leaves_only_its_fatal_oom(machine, script, exporter):
    node = machine("rtx3090x6")
    _, url = exporter(node.env())
    job = script(TRAIN, node.env(cuda=True))
    job.next()
    text = eventually(lambda: found(text := get(url), "job_steps_total", pid=job.pid) == [9] and text)
    check = subprocess.run([program("promtool"), "check", "metrics"], input=text, capture_output=True, text=True)
    assert check.returncode == 0, check.stderr
    assert found(text, "stage_peak_allocated_bytes", stage="eval", gpu=0)[0] >= GIB
    assert sum(found(text, "allocator_breakdown_bytes")) == found(text, "process_gpu_memory_bytes", pid=job.pid)[0]
    assert found(text, "gpu_ooms_total") == [0] * 6 and "job.py" not in text
    job.finish(status=1)
    eventually(lambda: f'pid="{job.pid}"' not in (text := get(url)) and found(text, "gpu_ooms_total", gpu=0) == [1])


def test_prometheus_scrapes_it(machine, exporter, spawn, tmp_path):
    _, url = exporter(machine("titanx4").env())
    scrape = {"job_name": "tuiwatch", "scrape_interval": "1s", "static_configs": [{"targets": [url.split("/")[2]]}]}
    config, log = tmp_path / "prometheus.yml", tmp_path / "prometheus.log"
    config.write_text(json.dumps({"scrape_configs": [scrape], "rule_files": [str(ALERTS)]}))
    options = [f"--config.file={config}", f"--storage.tsdb.path={tmp_path / 'data'}"]
    with log.open("w") as errors:
        spawn([program("prometheus"), *options, "--web.listen-address=127.0.0.1:0"], stderr=errors)
    eventually(lambda: "ready to receive" in log.read_text())
    address = eventually(lambda: re.search(r'"Listening on".* address=(127\.0\.0\.1:\d+)', log.read_text()))[1]
    query = f"http://{address}/api/v1/query?query=" + quote('sum(tuiwatch_gpu_state{state="ok"})')
    [result] = eventually(lambda: json.loads(get(query))["data"]["result"])
    assert result["value"][1] == "4"


def test_clocks_links_and_modes_are_served_only_where_they_are_known(machine, exporter):
    node = machine()
    node.set("gpu 1", "fail.nvmlDeviceGetClockInfo", "NOT_SUPPORTED")
    _, url = exporter(node.env())
    text = eventually(lambda: found(text := get(url), "gpu_nvlink_bytes_per_second") and text)
    check = subprocess.run([program("promtool"), "check", "metrics"], input=text, capture_output=True, text=True)
    assert check.returncode == 0, check.stdout + check.stderr
    assert found(text, "gpu_clock_hertz", gpu=0, domain="sm")[0] > 1e8 and not found(text, "gpu_clock_hertz", gpu=1)
    assert found(text, "gpu_mode_enabled", gpu=0, mode="ecc") == [1]
    assert found(text, "gpu_memory_temperature_celsius", gpu=0)[0] > 0


def test_activity_is_served_for_the_gpus_that_have_it(machine, exporter):
    node = machine("h100x4")
    node.set("gpu 1", "gpm", 0)
    text = get(exporter(node.env())[1])
    for name, busy in (("sm_activity", 0.815), ("tensor_activity", 0.42), ("memory_bandwidth", 0.37)):
        assert [found(text, f"gpu_{name}_ratio", gpu=index) for index in (0, 1, 3)] == [[busy], [], [0]]


def test_the_example_rules_are_valid():
    check = subprocess.run([program("promtool"), "check", "rules", ALERTS], capture_output=True, text=True)
    assert check.returncode == 0, check.stderr


def test_the_manual_has_every_metric_and_alert():
    manual, rules = (ROOT / "docs/reference/metrics.md").read_text(), ALERTS.read_text()
    assert set(re.findall(r"tuiwatch_(\w+)", manual + rules)) == set(HELP)
    assert all(alert in manual for alert in re.findall(r"alert: (\w+)", rules))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_quietly(machine, exporter, number):
    process, url = exporter(machine("titanx4").env())
    assert found(get(url), "driver_up") == [1]
    process.send_signal(number)
    assert (process.wait(30), process.stderr.read()) == (0, "")


def test_a_busy_port_is_named(machine):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = tuiwatch("export", "--listen", port, env=machine("titanx4").env())
    assert result.returncode == 1 and f"127.0.0.1:{port}: it is in use" in result.stderr


def test_a_missing_library_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    assert main(["export", "--listen", "0"]) == 1
    assert "tuiwatch[export]" in capsys.readouterr().err


def test_an_address_is_loopback_unless_it_has_a_host():
    parsed = [str(parse_address(text)) for text in ("80", ":80", "[::1]:80", "node-a:0")]
    assert parsed == ["127.0.0.1:80", "127.0.0.1:80", "[::1]:80", "node-a:0"]


@pytest.mark.parametrize("text", ["", "node", "node:", "65536", "-1", "::1:80", "[]:80", "http://a:80", "٨٠"])
def test_a_bad_address_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError):
        parse_address(text)


def test_what_is_unknown_or_old_is_absent():
    gpus = [frames.gpu(0, state="stale"), frames.gpu(1, power_w=None, utilization_percent=50)]
    silent = frames.process(7, index=1, job=frames.job(), hook_error="no answer")
    text = served(frames.frame(gpus, [frames.process(job=frames.job()), silent]))
    assert found(text, "gpu_state", gpu=0, state="stale") == [1] and found(text, "gpu_utilization_ratio") == [0.5]
    assert not found(text, "gpu_power_watts") and not found(text, "process_gpu_memory_bytes", gpu=0)
    assert not found(text, "allocator_breakdown_bytes", part="outside")
    assert found(text, "hook_up", pid=7) == [0] and not found(text, "allocator_reserved_bytes", pid=7)


def test_a_failed_sample_serves_no_old_readings(capsys):
    latest = LatestSample(SimpleNamespace(sample=iter([frames.frame()]).__next__))
    for _ in range(3):
        latest.sample()
    assert [(each.name, each.value) for each in samples(generate_latest(latest).decode())] == [
        ("tuiwatch_sample_success", 0)
    ]
    assert capsys.readouterr().err.count("a sample failed") == 1


def test_what_exceeds_a_cap_is_counted():
    stages = frames.stages(**{f"{'x' * 99}{n}": GIB for n in range(MOST_STAGES + 3)})
    crowd = [frames.process(1000 + n, 9 * GIB) for n in range(MOST_PROCESSES + 1)]
    text = served(frames.frame(processes=[*crowd, frames.process(job=frames.job(stages=stages))]))
    assert (found(text, "dropped", what="processes"), found(text, "dropped", what="stages")) == ([2], [3])
    assert len(found(text, "stage_peak_allocated_bytes")) == MOST_STAGES


def test_each_new_oom_is_counted_once_and_outlives_its_job():
    def after(ooms, **fields):
        job = frames.job(devices=(frames.allocator(ooms=ooms),), events=(frames.oom(),), **fields)
        return frames.frame(processes=[replace(frames.process(job=job), gpus=())])

    assert found(served(after(5)), "findings", kind="oom", pid=100, gpu=0) == [1]
    text = served(after(5), after(6), frames.frame(), after(6), after(7, ending=Ending(frames.NOW)))
    assert found(text, "gpu_ooms_total") == [2] and 'pid="100"' not in text


@given(frames.values(Frame))
def test_any_frame_gives_distinct_series_with_bounded_labels(frame):
    text = served(frame, replace(frame, gpus=frame.gpus * 2, processes=frame.processes * 2))
    assert found(text, "sample_success") == [1]
    series = [(each.name, frozenset(each.labels.items())) for each in samples(text)]
    assert len(series) == len(set(series))
    assert all(len(value) <= LONGEST_LABEL and value.isprintable() for _, labels in series for _, value in labels)
