"""Time batchwright and its peer in turn on the same rows, each in a fresh process. Run nothing else meanwhile.

Every peer setting runs once in each arithmetic; the fastest and batchwright then alternate until each has run
`--repeats` times. A run's figure is the time inside all its steps, the cold first one included, divided by the
workload's steps.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from workloads import WORKLOADS, Workload, model_folder, write_rows

from batchwright.heads import CausalHead
from batchwright.model.device.hardware import DTYPES, cpu_has_bf16

PEER_SETTINGS = ("padded", "single", "grouped", "grouped-whole", "packing")
ARITHMETIC = ("fp32", "bf16", "bf16-eager")  # on a CPU, eager attention can be the faster one in bf16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the data folder; without it the generated workload runs")
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--peers", nargs="*", choices=PEER_SETTINGS, default=PEER_SETTINGS, metavar="SETTING")
    precision = "bf16" if cpu_has_bf16() else "fp32"
    parser.add_argument("--precision", choices=("fp32", "bf16"), default=precision, help="ours")
    parser.add_argument("--arithmetic", nargs="+", choices=ARITHMETIC, default=ARITHMETIC[: 1 + 2 * cpu_has_bf16()])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, help="in place of each workload's own 2 to 8")
    parser.add_argument("--stock-products", action="store_true", help="also run once in fp32 with oneDNN turned off")
    arguments = parser.parse_args()
    names = arguments.only or [name for name, w in WORKLOADS.items() if bool(w.file) == bool(arguments.data)]
    if arguments.data is None and any(WORKLOADS[name].file for name in names):
        parser.error("those workloads need --data")

    peak = matrix_product_peak(arguments.precision)
    print(f"Matrix-product peak in {arguments.precision}: {peak / 1e9:.0f} GFLOP/s")
    for name in names:
        workload = replace(WORKLOADS[name], steps=arguments.steps or WORKLOADS[name].steps)
        with tempfile.TemporaryDirectory() as scratch:
            job = write_job(workload, arguments.data, Path(scratch))
            report(name, job, contest(workload, Path(scratch) / "job.json", arguments), peak)


def write_job(workload: Workload, data: Path | None, scratch: Path) -> dict[str, Any]:
    from batchwright.dataset.dataset import prepare_dataset
    from batchwright.model.files.source import ModelSource
    from batchwright.options import DataOptions, build

    rows = scratch / "rows.jsonl"
    count = workload.steps * workload.batch_size
    write_rows(workload, data, count, rows)
    model = model_folder(workload, data, scratch)
    dataset = prepare_dataset(ModelSource.open(model), rows, build(DataOptions, workload.options), hold_out=False)
    steps = dataset.steps(workload.batch_size, seed=0)
    drawn = [example for step in range(workload.steps) for example in steps.stored_examples(step + 1)]
    examples = [{"input_ids": example.input_ids, "labels": example.labels} for example in drawn]
    per_row = 2 if workload.objective in ("prefer", "embed") else 1
    assert len(examples) == per_row * count, "the peer's steps are counted in examples, so rows must give as many"
    targets = sum(len(example["labels"]) for example in examples) if workload.objective == "seq2seq" else 0
    job = {
        name: getattr(workload, name) for name in ("batch_size", "steps", "objective", "options", "lora", "peer_rows")
    }
    job |= {
        "model": model,
        "rows": str(rows),
        "file": data and workload.file and str(data / workload.file),
        "examples": examples,
    }
    job["tokens"] = targets + sum(len(example["input_ids"]) for example in examples)
    (scratch / "job.json").write_text(json.dumps(job), encoding="utf-8")
    return job


def contest(workload: Workload, job_file: Path, arguments: argparse.Namespace) -> dict[str, list[dict[str, Any]]]:
    us, peers = ("speed_up", ["trainer"]) if workload.lent else ("ours", arguments.peers)
    peers = [peer for peer in peers if peer != "packing" or workload.objective == "causal"]
    peers = [peer for peer in peers if peer != "grouped-whole" or workload.objective != "prefer"]
    us = f"{us}/{arguments.precision}"
    peers = [f"{peer}/{each}" for peer in peers for each in arguments.arithmetic]
    runs = {name: [timed(job_file, name)] for name in (us, *peers)}
    best = sorted(peers, key=lambda name: sum(runs[name][0]["seconds"]))[:1]
    for _ in range(arguments.repeats - 1):
        for name in (us, *best):
            runs[name].append(timed(job_file, name))
    if arguments.stock_products and not workload.lent:
        runs["ours-stock-products"] = [timed(job_file, "ours-stock-products/fp32")]
    return runs


def timed(job_file: Path, contestant: str) -> dict[str, Any]:
    began = time.perf_counter()
    command = [sys.executable, str(Path(__file__).with_name("contestants.py")), str(job_file), contestant]
    finished = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=False)
    if finished.returncode:
        sys.exit(f"{contestant} exited with {finished.returncode}:\n{finished.stderr[-3000:]}")
    result: dict[str, Any] = json.loads(job_file.with_name("result.json").read_text(encoding="utf-8"))
    return result | {"outside": time.perf_counter() - began - sum(result["seconds"])}


def report(name: str, job: dict[str, Any], runs: dict[str, list[dict[str, Any]]], peak: float) -> None:
    times = {who: [sum(run["seconds"]) / job["steps"] for run in results] for who, results in runs.items()}
    medians = {who: statistics.median(values) for who, values in times.items()}
    us = next(iter(runs))
    print(f"\n{name}: {job['steps']} steps of {job['batch_size']} rows, {job['tokens']:,} tokens")
    for who, results in runs.items():
        memory = max(r["peak_bytes"] for r in results) / 2**30
        outside = max(r["outside"] for r in results)
        spread = f"{min(times[who]):.2f} to {max(times[who]):.2f}, {len(results)} runs"
        last = statistics.median(r["seconds"][-1] for r in results)
        print(f"  {who:20} {medians[who]:6.2f} s a step ({spread}); last step {last:.2f} s;", end=" ")
        print(f"{memory:.1f} GiB; {outside:.0f} s outside steps")
    if peers := {who: median for who, median in medians.items() if who != us and not who.startswith("ours")}:
        print(f"  {min(peers.values()) / medians[us]:.2f} times the peer's best")
    if computed := runs[us][0].get("computed_tokens"):
        print(f"  computed {computed / job['tokens']:.0%} of a perfect padding-free trainer's tokens")
        if job["objective"] == "causal" and not job["lora"]:
            rate = useful_flops(job, computed) / (medians[us] * job["steps"])
            print(f"  {rate / 1e9:.0f} useful GFLOP/s, {rate / peak:.0%} of the peak")
    sys.stdout.flush()


def useful_flops(job: dict[str, Any], computed: int) -> float:
    """Six for each weight and token: the blocks at computed tokens, the head at supervised ones. Not attention."""
    from batchwright.model.files.source import ModelSource
    from batchwright.model.weights.size import measure

    info = ModelSource.open(job["model"])
    size = measure(info, CausalHead())
    head = size.hidden * info.config.vocab_size
    blocks = size.parameters - head * (1 if info.config.tie_word_embeddings else 2)
    supervised = sum(label != -100 for example in job["examples"] for label in example["labels"][1:])
    return float(6 * (blocks * computed + head * supervised))


def matrix_product_peak(precision: str) -> float:
    """The best of twenty products of 2,048 cubed, through the library that training uses."""
    import torch

    from batchwright.model.cpu.products import product

    matrix = torch.randn(2048, 2048).to(DTYPES[precision])
    seconds = []
    for _ in range(20):
        began = time.perf_counter()
        product(matrix, matrix)
        seconds.append(time.perf_counter() - began)
    return 2 * 2048**3 / min(seconds)


if __name__ == "__main__":
    main()
