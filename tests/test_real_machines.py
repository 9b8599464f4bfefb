"""tuiwatch on the simulator, loaded with what nvidia-smi printed on real machines."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gpusim import Machine, captures
from support.commands import MIB, TUIWATCH, eventually, snapshot
from support.programs import program
from tuiwatch.alerts.delivery import AlertSettings, Delivery, Receiver
from tuiwatch.alerts.events import HostAlerts
from tuiwatch.analysis.findings import findings
from tuiwatch.cli.alerts import EVENTS
from tuiwatch.collect.collector import Collector
from tuiwatch.model.frame import Node
from tuiwatch.render.snapshot import snapshot_text

ROOT = Path(__file__).parents[1]
PLACES = [os.environ.get("GPUSIM_CAPTURES"), ROOT / "shared/data/machines", ROOT.parent / "shared/data/machines"]
FOLDER = next((Path(place) for place in PLACES if place and Path(place).is_dir()), None)
CAPTURES = [
    pytest.param(path, state, id=f"{path.stem} {state}".strip())
    for path in (sorted(FOLDER.glob("*.*")) if FOLDER else ())
    for state in captures.states(path.read_text("utf-8"))
] or [
    pytest.param(None, None, marks=pytest.mark.skip("no captures of nvidia-smi: name their folder in GPUSIM_CAPTURES"))
]

# Each figure is the first value after these words in a GPU's part of the XML, or else of the text.
FIGURES = {
    "name": ("<product_name>", "Product Name"),
    "uuid": ("<uuid>", "GPU UUID"),
    "bus_id": ("<pci_bus_id>", "Bus Id"),
    "persistence": ("<persistence_mode>", "Persistence Mode"),
    "display_active": ("<display_active>", "Display Active"),
    "mig_enabled": ("<current_mig>", "MIG Mode.*?Current"),
    "ecc_enabled": ("<current_ecc>", "ECC Mode.*?Current"),
    "remap_pending": ("<remapped_row_pending>", "Remapped Rows\n.*?Pending"),
    "remap_failed": ("<remapped_row_failure>", "Remapping Failure Occurred"),
    "memory_total_bytes": ("</mig_devices>.*?<fb_memory_usage>.*?<total>", "  FB Memory Usage.*?Total"),
    "memory_reserved_bytes": ("</mig_devices>.*?<fb_memory_usage>.*?<reserved>", "  FB Memory Usage.*?Reserved"),
    "memory_used_bytes": ("</mig_devices>.*?<fb_memory_usage>.*?<used>", "  FB Memory Usage.*?Used"),
    "memory_free_bytes": ("</mig_devices>.*?<fb_memory_usage>.*?<free>", "  FB Memory Usage.*?Free"),
    "utilization_percent": ("<gpu_util>", "Utilization.*?G(?:PU|pu)"),
    "memory_utilization_percent": ("<memory_util>", "Utilization.*?Memory"),
    "encoder_percent": ("<encoder_util>", "Utilization.*?Encoder"),
    "decoder_percent": ("<decoder_util>", "Utilization.*?Decoder"),
    "fan_percent": ("<fan_speed>", "Fan Speed"),
    "pstate": ("<performance_state>", "Performance State"),
    "temperature_c": ("<gpu_temp>", "GPU Current Temp"),
    "temperature_margin_c": ("<gpu_temp_tlimit>", "GPU T.Limit Temp"),
    "slowdown_temperature_c": ("<gpu_temp_slow_threshold>", "GPU Slowdown Temp"),
    "memory_temperature_c": ("<memory_temp>", "Memory Current Temp"),
    "power_w": ("power_draw>(?=\\d)", "Power Draw(?= +: \\d)"),
    "power_limit_w": ("<(?:current|enforced)_power_limit>", "(?:Current|Enforced) Power Limit"),
    "sm_clock_mhz": ("<clocks>.*?<sm_clock>", "  Clocks\n.*?SM"),
    "memory_clock_mhz": ("<clocks>.*?<mem_clock>", "  Clocks\n.*?Memory"),
    "max_sm_clock_mhz": ("<max_clocks>.*?<sm_clock>", "Max Clocks.*?SM"),
    "max_memory_clock_mhz": ("<max_clocks>.*?<mem_clock>", "Max Clocks.*?Memory"),
    "pcie_generation": ("<current_link_gen>", "PCIe Generation.*?Current"),
    "pcie_max_generation": ("<max_link_gen>", "PCIe Generation.*?Max"),
    "pcie_width": ("<current_link_width>", "Link Width.*?Current"),
    "pcie_max_width": ("<max_link_width>", "Link Width.*?Max"),
    "pcie_tx_bytes_per_s": ("<tx_util>", "Tx Throughput"),
    "pcie_rx_bytes_per_s": ("<rx_util>", "Rx Throughput"),
}
WORDS = {"N/A": None, "Enabled": True, "Yes": True, "Disabled": False, "No": False}
UNITS = {" MiB": MIB, " KB/s": 1024}
# nvidia-smi rounds each size on its own, and tuiwatch keeps a tenth of a watt.
TOLERANCES = {"memory_free_bytes": 2 * MIB, "power_w": 0.051}

OLD_REPORT = """\
==============NVSMI LOG==============
Driver Version                : 470.82.01
CUDA Version                  : 11.4
Attached GPUs                 : 1
GPU 0000000A:3B:1E.0
    Product Name              : Tesla P100-PCIE-16GB
    Fan Speed                 : Unknown Error
    Clocks Throttle Reasons
        SW Power Cap          : Active
        HW Slowdown           : Not Active
            HW Thermal Slowdown : Active
    FB Memory Usage
        Total                 : 16280 MiB
        Used                  : 900 MiB
    Utilization
        Gpu                   : 40 %
    Ecc Mode
        Current               : Enabled
    ECC Errors
        Volatile
            Single Bit
                Total         : 9
            Double Bit
                Device Memory : 2
                Total         : 2
    Power Readings
        Power Draw            : 31.50 W
        Power Limit           : 250.00 W
        Enforced Power Limit  : 200.00 W
    Clocks
        Memory                : 715 MHz
    Processes
        Process ID            : 4100000
            Type              : C
            Used GPU Memory   : 901 MiB
"""
MIG_REPORT = """\
<nvidia_smi_log><driver_version>535.54.03</driver_version><gpu id="00000000:01:00.0">
<product_name>NVIDIA A30</product_name><mig_mode><current_mig>Enabled</current_mig></mig_mode>
<mig_devices><mig_device><gpu_instance_id>5</gpu_instance_id><compute_instance_id>0</compute_instance_id>
<fb_memory_usage><total>5952 MiB</total><reserved>0 MiB</reserved><used>412 MiB</used></fb_memory_usage>
</mig_device></mig_devices><fb_memory_usage><total>Insufficient Permissions</total></fb_memory_usage>
<processes><process_info><gpu_instance_id>5</gpu_instance_id><compute_instance_id>0</compute_instance_id>
<pid>4100000</pid><type>M+C</type><used_memory>400 MiB</used_memory></process_info></processes>
</gpu></nvidia_smi_log>
"""


@pytest.fixture
def load(tmp_path):
    program("g++")
    return lambda path, state=None: Machine(path, tmp_path / "machine", state)


def report_of(path, state):
    text = path.read_text("utf-8")
    return text.split(f"# {state} :: query (-q)")[1].split(" :: ")[0] if state else text


def figure(part, key):
    in_xml, in_text = FIGURES[key]
    found = re.search(f"{in_xml}([^<]*)" if "</gpu>" in part else f"{in_text} +: ([^\n]*)", part, re.DOTALL)
    text = found[1].strip() if found else "N/A"
    if number := re.fullmatch(r"P?(-?[\d.]+)(.*)", text) if not key.endswith("_id") else None:
        return pytest.approx(float(number[1]) * UNITS.get(number[2], 1), abs=TOLERANCES.get(key, 0))
    return WORDS.get(text, text)


def sampled(machine):
    """The second frame, which has the rates that need two."""
    machine.load()
    with Collector(details=True) as collector:
        eventually(lambda: (gpus := collector.sample().gpus) and all(gpu.details for gpu in gpus))
        return collector.sample(30)


def alerts_about(frame):
    sent = []
    alerts = HostAlerts(Delivery(AlertSettings((Receiver("list", sent.append),), frozenset(EVENTS)), pytest.fail))
    for second in range(0, 300, 5):
        alerts.pass_through((Node("node-a", replace(frame, time=frame.time + second)),), second)
    alerts.close()
    return sent


@pytest.mark.parametrize(("path", "state"), CAPTURES)
def test_the_figures_equal_the_captures(load, path, state):
    report, shown = report_of(path, state), snapshot(load(path, state).env())
    head, *parts = re.split(r"<gpu id=|\nGPU \w+:", report)
    assert re.search(rf"(driver_version>|Driver Version +: ){shown['driver']['version']}[<\s]", head)
    assert re.search(rf"(cuda_version>|CUDA Version +: ){shown['driver']['cuda']}[<\s]", head)
    for gpu, part in zip(shown["gpus"], parts, strict=True):
        assert {key: gpu[key] for key in FIGURES} == {key: figure(part, key) for key in FIGURES}
        assert (gpu["state"], gpu["compute_mode"]) == ("ok", "default")
        assert gpu["ecc_uncorrected"] == (0 if gpu["ecc_enabled"] else None)
        assert len(gpu["throttle_reasons"]) == len(re.findall(r"(?:>|: )Active\b", part))
        assert ("idle" in gpu["throttle_reasons"]) == bool(re.search(r"(idle>|Idle +: )Active", part))
        assert ("power cap" in gpu["throttle_reasons"]) == bool(re.search(r"(power_cap>|Power Cap +: )Active", part))
        instances = re.findall(r"(?:MIG Device\n|<mig_device>).*?[Tt]otal\W+(\d+).*?[Uu]sed\W+(\d+)", part, re.DOTALL)
        assert [(each["memory_total_bytes"], each["memory_used_bytes"]) for each in gpu["instances"]] == [
            (int(total) * MIB, int(used) * MIB) for total, used in instances
        ]
        listed = re.findall(r"(?:Process ID +: |<pid>)(\d+).*?[Tt]ype\W+([CGM+]+).*?emory\W+(\d+)", part, re.DOTALL)
        uses = [(each["pid"], use) for each in shown["processes"] for use in each["gpus"]]
        assert {(pid, use["kind"], use["used_bytes"]) for pid, use in uses if use["index"] == gpu["index"]} == {
            (int(pid), kind, int(mib) * MIB) for pid, kind, mib in listed
        }
    text = path.read_text("utf-8")
    assert sum(gpu["nvlinks"] or 0 for gpu in shown["gpus"]) == len(re.findall(r"Link \d+: \d", text))
    for profile, uuid in re.findall(r"(MIG \S+) +Device.*UUID: (.*)\)", text):
        assert any(each["uuid"] == uuid and profile in each["name"] for g in shown["gpus"] for each in g["instances"])


@pytest.mark.parametrize(("path", "state"), CAPTURES)
def test_no_screen_has_a_column_of_unknowns_or_a_cut_name_or_size(load, monitor, path, state):
    frame = sampled(load(path, state))
    # A captured PID can be that of an unrelated process on this machine, whose command would then be shown.
    processes = tuple(type(each)(each.pid, gpus=each.gpus) for each in frame.processes)
    frame = replace(frame, processes=processes, gpus=tuple(replace(gpu, orphans=None) for gpu in frame.gpus))
    screens = monitor(frame)
    overview, page, text = screens.text, screens.press(*["tab"] * bool(processes), "enter"), snapshot_text(frame)
    for screen in (overview, page, text):
        lines = [line for line in screen.splitlines() if not line.startswith("* ")]
        assert [line for line in lines if "N/A" in line or "…" in line] == []
    assert f" {frame.gpus[0].name} " in page and "Clocks" in page
    for gpu in frame.gpus:
        name = re.escape(re.sub("NVIDIA |GeForce ", "", gpu.name))
        sizes = f"{gpu.memory_used_bytes // MIB}/{gpu.memory_total_bytes // MIB}"
        assert all(re.search(rf" {gpu.index} +{name} .* {sizes}\s", screen) for screen in (overview, text))


@pytest.mark.parametrize(("path", "state"), CAPTURES)
def test_a_healthy_machine_has_no_finding_and_sends_no_alert(load, spawn, path, state):
    machine = load(path, state)
    # The captured processes were alive, so live ones stand in for them.
    for section, keys in captures.describe(path.read_text("utf-8"), state).items():
        if listed := keys.get("processes"):
            alive = re.sub(r"\d+(?= [A-Z])", lambda _: str(spawn(["sleep", "600"]).pid), listed)
            machine.set(section, "processes", alive)
    frame = sampled(machine)
    assert (findings(frame), alerts_about(frame)) == ([], [])


@pytest.mark.parametrize(
    ("keys", "kinds"),
    [
        ({"pcie_width": 8, "pcie_generation": 1, "throttle": 0x1}, []),
        ({"throttle": 0x4 | 0x200 | 0x400, "utilization": 100, "temperature_margin": 1}, []),
        ({"throttle": 0x20 | 0x200, "utilization": 100}, ["throttled"]),
    ],
)
def test_ordinary_limits_are_no_faults_and_heat_is(machine, keys, kinds):
    node = machine("h100x4")
    for key, value in keys.items():
        node.set("gpu 0", key, value)
    assert [finding.kind for finding in findings(sampled(node))] == kinds


@pytest.mark.parametrize(("margin", "words"), [(24, "24C below"), (0, "0C below"), (-1, "1C over")])
def test_a_gpus_page_gives_its_temperature_margin(machine, monitor, margin, words):
    node = machine("h100x4")
    node.set("gpu", "slowdown_temperature", None)
    node.set("gpu", "temperature_margin", margin)
    assert f"GPU 33C, {words} its limit, memory 36C" in monitor(sampled(node)).press("enter")


def test_an_old_drivers_text_report_loads(load, tmp_path):
    (tmp_path / "old.txt").write_text(OLD_REPORT * 2)
    shown = snapshot(load(tmp_path / "old.txt").env())
    [gpu], [process] = shown["gpus"], shown["processes"]
    expected = {
        "bus_id": "0000000A:3B:1E.0",
        "memory_used_bytes": 900 * MIB,
        "memory_reserved_bytes": None,
        "utilization_percent": 40,
        "fan_percent": None,
        "power_w": 31.5,
        "power_limit_w": 200,
        "ecc_uncorrected": 2,
        "throttle_reasons": ["power cap", "hardware thermal"],
        "max_memory_clock_mhz": None,
    }
    assert {key: gpu[key] for key in expected} == expected
    assert [(use["used_bytes"], use["sm_percent"]) for use in process["gpus"]] == [(901 * MIB, None)]


def test_a_mig_instance_shows_where_the_whole_gpu_is_hidden(load, tmp_path):
    (tmp_path / "pod.xml").write_text(MIG_REPORT)
    frame = sampled(load(tmp_path / "pod.xml"))
    assert [(use.kind, use.used_bytes) for each in frame.processes for use in each.gpus] == [("C+M", 400 * MIB)]
    assert re.search(r"└ MIG device 0 .* 412/5952\n", snapshot_text(frame))


@pytest.mark.parametrize(
    ("text", "options", "status", "words"),
    [
        (f"# idle :: query (-q)\n{OLD_REPORT}# load :: query (-q)\n{MIG_REPORT}", ["--state", "load"], 0, "A30"),
        (f"# idle :: query (-q)\n{OLD_REPORT}", ["--state", "hot"], 2, "no state 'hot'; it has idle"),
        (MIG_REPORT[:200], [], 2, "XML is damaged"),
    ],
    ids=["a state", "no such state", "cut short"],
)
def test_the_command_line_takes_a_capture(tmp_path, text, options, status, words):
    program("g++")
    (tmp_path / "capture").write_text(text)
    command = [sys.executable, "-m", "gpusim", "--dir", tmp_path / "machine", *options, tmp_path / "capture"]
    result = subprocess.run(
        [*command, TUIWATCH, "snapshot"], cwd=ROOT / "tests", capture_output=True, text=True, timeout=180, check=False
    )
    assert result.returncode == status and words in result.stdout + result.stderr
