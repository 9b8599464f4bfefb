import csv
import dataclasses
import io
import json
import signal
import subprocess
import sys
from datetime import datetime

import pytest

from support.commands import MIB, TUIWATCH, eventually, snapshot, tuiwatch
from tuiwatch.model.gpu import Activity, Gpu, GpuDetails


def rows_in(text):
    return list(csv.DictReader(io.StringIO(text)))


def rows(env, *words):
    result = tuiwatch("snapshot", "--csv", *words, env=env)
    assert (result.returncode, result.stderr) == (0, "")
    return rows_in(result.stdout)


def test_each_gpu_has_a_row_in_which_the_unknown_is_empty(machine):
    simulated = machine("titanx4")
    simulated.set("gpu 3", "fail.*", "GPU_IS_LOST")
    first, lost = rows(simulated.env(), "--gpu", "0,3")
    assert (first["gpu"], first["state"], first["nvlink_tx_mib_per_s"]) == ("0", "ok", "")
    assert round(float(first["memory_used_mib"])) == 7263
    assert datetime.fromisoformat(first["time"]).timestamp() == pytest.approx(float(first["unix_time_s"]), abs=1.1)
    assert (lost["state"], lost["memory_used_mib"]) == ("lost", "")
    assert "fallen off the bus" in lost["error"]


def test_a_process_has_a_row_on_each_gpu_and_its_command_stays_text(machine, spawn):
    words = ["=cmd", "-c", "input()", 'a,"b"\nc', b"\xff", "--token", "hunter2"]
    process = spawn(words, executable=sys.executable, stdin=subprocess.PIPE, env={"PYTHONHOME": sys.base_prefix})
    simulated = machine("titanx4")
    for index in (1, 2):
        simulated.set(f"gpu {index}", "processes", f"{process.pid} C {index}00")
    found = rows(simulated.env(), "--processes", "--pid", process.pid)
    assert [(row["gpu"], row["used_mib"], row["allocated_mib"]) for row in found] == [
        ("1", "100", ""),
        ("2", "200", ""),
    ]
    command = found[0]["command"]
    assert command.startswith("'")
    assert 'a,"b"\\nc' in command
    assert "hunter2" not in command


def test_the_json_has_every_reading_of_a_gpu(machine):
    simulated = machine()
    simulated.set("gpu", "pcie_mib_s", 500)
    simulated.set("gpu", "nvlink_mib_s", 9000)
    gpu = snapshot(simulated.env())["gpus"][0]
    names = {field.name for kind in (Gpu, GpuDetails, Activity) for field in dataclasses.fields(kind)}
    assert names - gpu.keys() == {"details", "activity", "minor_number"}
    assert gpu["pcie_tx_bytes_per_s"] == 500 * MIB
    assert gpu["nvlink_tx_bytes_per_s"] > 0 < gpu["sm_clock_mhz"]


def test_a_log_is_flushed_ends_quietly_and_is_taken_up_again(machine, spawn, tmp_path):
    env, path = machine("titanx4").env(), tmp_path / "gpus.csv"
    words = ["snapshot", "--csv", "--gpu", "0", "-o", path, "--interval"]
    process = spawn([TUIWATCH, *words, "600"], env=env, stderr=subprocess.PIPE)
    first = eventually(lambda: path.exists() and path.read_text())
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=30)[1], process.returncode) == (b"", 0)
    assert tuiwatch(*words, "0.05", "--count", 2, env=env).returncode == 0
    whole = path.read_text()
    assert whole.startswith(first)
    assert [row["gpu"] for row in rows_in(whole)] == ["0"] * 3
    refusal = tuiwatch(*words, "1", "--processes", env=env)
    assert (refusal.returncode, path.read_text()) == (2, whole)
    assert "Name another file" in refusal.stderr
    assert "add --count 1" in tuiwatch(*words[:-1], env=env).stderr
    assert path.read_text() == whole


def test_fields_come_in_the_order_given_and_an_unknown_one_is_refused(machine):
    env, words = machine("titanx4").env(), ["snapshot", "--csv", "--gpu", 1, "--fields"]
    fields = "driver_version,gpu,memory_temperature_c,pstate"
    assert tuiwatch(*words, fields, "--no-header", env=env).stdout == "384.66,1,,8\n"
    refusal = tuiwatch(*words, "gpu,memory.used", env=env)
    assert refusal.returncode == 2 and "Did you mean memory_used_mib? The fields are: time, " in refusal.stderr
    assert "needs --processes" in tuiwatch(*words, "pid", env=env).stderr


def test_an_earlier_releases_log_goes_on_in_its_own_columns(machine, tmp_path):
    env, path = machine("titanx4").env(), tmp_path / "gpus.csv"
    words = ["snapshot", "--csv", "--gpu", 0, "-o", path]
    header = tuiwatch("snapshot", "--csv", env=env).stdout.partition(",memory_temperature_c")[0]
    assert header.endswith(",uuid,error") and header.count(",") == 28
    path.write_text(old := f"{header}\n2026-01-01 00:00:00,1767225600.000,vm{',' * 26}\n")
    assert tuiwatch(*words, "--count", 2, "--interval", 0.05, env=env).returncode == 0
    whole = path.read_text()
    assert whole.startswith(old) and [len(row) for row in csv.reader(io.StringIO(whole))] == [29] * 4
    for more in ([], ["--fields", "gpu"], ["--fields", "gpu", "--count", 1]):
        assert (tuiwatch(*words, *more, env=env).returncode, path.read_text()) == (2, whole)


def test_json_takes_a_line_a_sample_until_the_time_is_up(machine):
    result = tuiwatch("snapshot", "--json", "--interval", 0.05, "--duration", 0.4, env=machine("titanx4").env())
    times = [json.loads(line)["time"] for line in result.stdout.splitlines()]
    assert 2 <= len(set(times)) == len(times) <= 9


def test_a_closed_pipe_ends_a_log_before_its_next_sample(machine, spawn):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = spawn([TUIWATCH, "snapshot", "--csv", "--interval", "600"], env=machine("titanx4").env(), **pipes)
    assert process.stdout.readline().startswith(b"time,")
    process.stdout.close()
    assert process.wait(30) == 0
    with process.stderr:
        assert process.stderr.read() == b""


def test_hosts_are_logged_by_name_and_one_that_is_down_says_so(machine, tmp_path):
    ssh = tmp_path / "ssh"
    ssh.write_text(
        '#!/bin/sh\ncase " $* " in *" down "*) echo No route >&2; exit 255;; esac\nfor a; do :; done; exec sh -c "$a"'
    )
    ssh.chmod(0o755)
    hosts = ["--hosts", "up,down", "--ssh", ssh, "--remote", TUIWATCH]
    found = rows(machine("titanx4").env(), *hosts, "--gpu", 1, "--interval", 0.3, "--count", 2)
    assert {(row["host"], row["gpu"], bool(row["error"])) for row in found} == {("up", "1", False), ("down", "", True)}
    assert [row["host"] for row in found].count("down") == 2
    up, down = tuiwatch("snapshot", "--brief", *hosts, "--gpu", 1, env=machine("titanx4").env()).stdout.splitlines()
    assert up.startswith("up    1  GTX TITAN X") and down.startswith("down  ") and "No route" in down


def test_text_is_printed_once_whatever_the_monitors_interval(machine):
    assert tuiwatch("-1", "--interval", 0.1, env=machine("titanx4").env(), timeout=30).stdout.count("384.66") == 1
    assert "needs --csv, --json or --brief" in tuiwatch("snapshot", "--interval", 1).stderr
