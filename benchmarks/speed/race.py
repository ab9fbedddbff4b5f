"""Race batchwright and its peers on a GPU, each in a fresh process. Run nothing else on the card meanwhile.

The figure is real tokens a second, over whole steps after five of warm-up. Models have random weights in their real
shapes, the rows are real, and every racer takes the same steps. Compare only figures from one sitting.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from racers import CAUSAL_ONLY, RACERS, WARM_UP
from run import write_job
from workloads import GPU_WORKLOADS, OTHER_SHAPES

ALL = GPU_WORKLOADS | OTHER_SHAPES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the data folder")
    parser.add_argument("--only", nargs="+", choices=list(ALL), default=list(GPU_WORKLOADS), metavar="NAME")
    parser.add_argument("--racers", nargs="+", choices=RACERS, default=RACERS[:3], metavar="RACER")
    parser.add_argument("--run-length", type=int, default=5000, help="the steps that batchwright plans for")
    parser.add_argument("--whole", action="store_true", help="time default runs, from the start to the saved model")
    parser.add_argument("--unsloth", type=Path, help="a folder to put on its path, since it needs an older TRL")
    parser.add_argument("--hub", type=Path, help="a folder with each hub model's config and tokenizer, under its name")
    parser.add_argument("--layers", type=int, help="cut the models to so many, to try the script without a card")
    arguments = parser.parse_args()
    for name in arguments.only:
        workload = ALL[name]
        workload = replace(workload, steps=WARM_UP + workload.steps)
        if arguments.hub and (arguments.hub / workload.model).is_dir():
            workload = replace(workload, model=str(arguments.hub / workload.model))
        if arguments.layers:
            workload = replace(workload, shape={**(workload.shape or {}), "num_hidden_layers": arguments.layers})
        with tempfile.TemporaryDirectory() as scratch:
            write_job(workload, arguments.data, Path(scratch))
            racers = [racer for racer in arguments.racers if workload.objective == "causal" or racer not in CAUSAL_ONLY]
            results: dict[str, dict[str, Any]] = {}
            for racer in sorted(racers, key=RACERS.index):
                steps = results.get("batchwright", {}).get("steps", arguments.run_length)
                results[racer] = timed(Path(scratch) / "job.json", racer, steps, arguments)
        report(name, results)


def timed(job_file: Path, racer: str, steps: int, arguments: argparse.Namespace) -> dict[str, Any]:
    environment = dict(os.environ)
    if racer == "unsloth" and arguments.unsloth:
        environment["PYTHONPATH"] = os.pathsep.join([str(arguments.unsloth), environment.get("PYTHONPATH", "")])
    command = [sys.executable, Path(__file__).with_name("racers.py"), job_file, racer, str(steps)]
    command += ["whole"] if arguments.whole else []
    began = time.time()
    finished = subprocess.run(command, capture_output=True, errors="replace", env=environment, check=False)
    if finished.returncode:
        return {"error": finished.stderr[-2000:]}
    result: dict[str, Any] = json.loads(job_file.with_name("result.json").read_text(encoding="utf-8"))
    return result | {"began": began}


def report(name: str, results: dict[str, dict[str, Any]]) -> None:
    print(f"\n{name}")
    for racer, result in results.items():
        if "error" in result:
            print(f"  {racer:12} failed:\n{result['error']}")
        elif "saved_at" in result:
            print(
                f"  {racer:12} saved after {result['saved_at'] - result['began']:.0f} s and {result['steps']:,} steps"
            )
        else:
            print(f"  {racer:12} {result['tokens_per_second']:9,.0f} tokens/s; {result['peak_bytes'] / 2**30:5.1f} GiB")
    rates = {racer: result["tokens_per_second"] for racer, result in results.items() if "tokens_per_second" in result}
    peers = [rate for racer, rate in rates.items() if racer not in ("batchwright", "speed_up")]
    if peers and "batchwright" in rates:
        print(f"  {rates['batchwright'] / max(peers):.2f} times the best peer")
    sys.stdout.flush()


if __name__ == "__main__":
    main()
