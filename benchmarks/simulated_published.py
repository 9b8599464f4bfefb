"""Compares `fit --simulate` with what others have measured on A100s. It needs no GPU.

    python benchmarks/simulated_published.py [--only PATTERN] [--largest]

The rows are from foundation-model-stack/fms-acceleration at 876e2ed, scripts/benchmarks/refs/a100_80gb.csv and
a100_80gb_liger.csv. Each is run by simulated_trainer.py, on a checkpoint whose files have true headers and are sparse.
Exits with 1 if a target is missed, a row cannot be simulated, or a row with no stated cause is over 10% off.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from plan_published import A100_RUNS, CONFIGS, GIB, MAX_UNEXPLAINED_ERROR, MIB, table

MAX_MEDIAN_ERROR, MAX_MEDIAN_USED_ERROR = 0.05, 0.08
MAX_TRIAL_S, MAX_TRIAL_BYTES, MAX_SEARCH_S = 10, 2 * GIB, 90
CAUSES: dict[str, str] = {}
"""A row that is over 10% off needs its cause here, by its name."""


def shards(config):
    """Yield the shapes in each file of a checkpoint, under the names that the published one has."""
    hidden, inner, words = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    yield {"model.embed_tokens": (words, hidden), "model.norm": (hidden,), "lm_head": (words, hidden)}
    layer = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    layer |= {f"self_attn.{name}_proj": (keys if name in "kv" else hidden, hidden) for name in "qkvo"}
    shapes = (inner, hidden), (hidden, inner), (inner, hidden)
    if experts := config.get("num_local_experts"):
        layer["block_sparse_moe.gate"] = experts, hidden
        for expert in range(experts):
            layer |= {f"block_sparse_moe.experts.{expert}.w{place}": own for place, own in enumerate(shapes, 1)}
    else:
        layer |= zip(("mlp.gate_proj", "mlp.down_proj", "mlp.up_proj"), shapes, strict=True)
    for number in range(config["num_hidden_layers"]):
        yield {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}


def write_checkpoint(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    files = {}
    for number, shapes in enumerate(shards(config)):
        header, end, path = {}, 0, folder / f"model-{number:05}.safetensors"
        for name, shape in shapes.items():
            start, end = end, end + 2 * math.prod(shape)
            header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
        files |= dict.fromkeys(header, path.name)
        text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
        text += b" " * (-len(text) % 8)
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def fit(folder, row, *options):
    if not (model := folder / row.model).exists():
        write_checkpoint(model, CONFIGS[row.model])
    launcher = f"-m torch.distributed.run --nproc-per-node {row.gpus}" if row.gpus > 1 else ""
    script = [
        Path(__file__).with_name("simulated_trainer.py"),
        model,
        "--method",
        row.method,
        "--batch",
        str(row.batch),
    ]
    own = f"-m tuiwatch fit --simulate --json --cards a100-80gb --gpus {row.gpus}".split()
    job = [sys.executable, *launcher.split(), *script, *row.option.split()]
    command = [sys.executable, *own, "--logs", folder / "logs", *options, "--", *job]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL).stdout)


def compared(published, simulated):
    """Return the error, if there is one, and three cells of the table."""
    error = simulated / published - 1 if published and simulated else None
    sizes = (f"{each / GIB:.2f}" if each else "" for each in (published, simulated))
    return error, [*sizes, "" if error is None else f"{round(error, 3) + 0:+.1%}"]


def costs(trial):
    """Return the seconds and CPU seconds beyond the imports, and the peak of RAM, as the script last printed them."""
    found = re.findall(r"^costs (\S+) (\S+) (\d+)$", Path(trial["log"]).read_text(), re.MULTILINE)
    return (float(found[-1][0]), float(found[-1][1]), int(found[-1][2]) << 10) if found else None


def compare(folder, rows):
    """Print the table, and yield each target that is missed."""
    titles = "Peak, GiB", "Simulated", "Error", "nvidia-smi", "Simulated", "Error", "Verdict", "s", "CPU s", "RAM, GiB"
    table("Run", *titles)
    peak_errors, used_errors, wrong_fits = [], [], 0
    for row in rows:
        (trial,) = fit(folder, row)["trials"]
        if trial["status"] == "failed":
            yield f"{row}: {trial['reason']}"
            continue
        (word,), is_ok, spent = trial["verdicts"].values(), trial["status"] == "ok", costs(trial)
        peak_error, peak_cells = compared(row.peak_bytes, is_ok and trial["peak_allocated_bytes"])
        used_error, used_cells = compared(row.used_mib and row.used_mib * MIB, is_ok and trial["peak_used_bytes"])
        spent_cells = [f"{each:.1f}" for each in (*spent[:2], spent[2] / GIB)] if spent else [""] * 3
        cells = str(row), peak_cells[0] or "out of memory", *peak_cells[1:], *used_cells, str(word), *spent_cells
        print(f"| {' | '.join(cells)} |", flush=True)
        peak_errors += [] if peak_error is None else [abs(peak_error)]
        used_errors += [] if used_error is None else [abs(used_error)]
        wrong_fits += word in ("fits", "tight") and not row.peak_bytes
        is_off = max(abs(peak_error or 0), abs(used_error or 0)) > MAX_UNEXPLAINED_ERROR
        if (is_off or (word == "does not fit") == bool(row.peak_bytes)) and str(row) not in CAUSES:
            yield f"{row} is off, and has no stated cause."
        if row == A100_RUNS[0] and (not spent or min(spent[:2]) > MAX_TRIAL_S or spent[2] > MAX_TRIAL_BYTES):
            yield f"{row} takes over {MAX_TRIAL_S} s beyond its imports, or over {MAX_TRIAL_BYTES // GIB} GiB of RAM."
    print("", *(f"{row}: {CAUSES[str(row)]}" for row in rows if str(row) in CAUSES), sep="\n")
    for name, errors, most in (
        ("peak", peak_errors, MAX_MEDIAN_ERROR),
        ("nvidia-smi", used_errors, MAX_MEDIAN_USED_ERROR),
    ):
        if errors:
            median = statistics.median(errors)
            print(f"{name}: the median error of {len(errors)} rows is {median:.1%} (target {most:.0%}).")
            if median > most:
                yield f"The median error of {name} is too large."
    print(f'Wrong "fits": {wrong_fits}.')
    if wrong_fits:
        yield "A run that ran out of memory was said to fit."


def time_search(folder):
    began = time.monotonic()
    result = fit(folder, A100_RUNS[0]._replace(batch="{batch}"), "--largest", "batch")
    seconds, largest = time.monotonic() - began, result["searches"][0]["largest"]
    print(f"--largest found {largest} in {len(result['trials'])} trials and {seconds:.0f} s (target {MAX_SEARCH_S}).")
    if seconds > MAX_SEARCH_S or not largest:
        yield "--largest is too slow, or found nothing."


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", metavar="PATTERN", help="run only the rows whose name matches")
    parser.add_argument("--largest", action="store_true", help="time a search for the first row's batch instead")
    options = parser.parse_args()
    rows = [row for row in A100_RUNS if re.search(options.only, str(row))]
    with tempfile.TemporaryDirectory() as folder:
        missed = [*(time_search(Path(folder)) if options.largest else compare(Path(folder), rows))]
    print(*missed, sep="\n")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
