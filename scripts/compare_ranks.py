#!/usr/bin/env python3
"""Times two ranks of one thread against one process of two, in turns, under Open MPI on Linux."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

# Runs one rank, and then says how many KiB it held at most.
WITH_PEAK = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
sys.stderr.write(f"peak {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss}\\n")
sys.exit(code)
"""
BASELINE = "2 threads"
# The threads of each process, and the transport if there are ranks.
SETUPS = {
    BASELINE: (2, None),
    "1 thread": (1, None),
    "2 ranks": (1, "vader"),
    "2 ranks, TCP": (1, "tcp"),
}
PHASES = ("prefill", "decode")


def measure(args: argparse.Namespace, threads: int, transport: str | None) -> dict[str, float]:
    command = [
        sys.executable,
        "-c",
        WITH_PEAK,
        args.opsel,
        "bench",
        args.model,
        "--strict",
        "--json",
    ]
    command += [
        "--threads",
        str(threads),
        "--prefill",
        str(args.prefill),
        "--decode",
        str(args.decode),
    ]
    command += ["--repetitions", "1"]
    if transport:
        launcher = [
            "mpirun",
            "-n",
            "2",
            "--bind-to",
            "none",
            "--oversubscribe",
            "--mca",
            "pml",
            "ob1",
        ]
        launcher += [
            "--mca",
            "btl",
            f"self,{transport}",
            *(["--allow-run-as-root"] if os.geteuid() == 0 else []),
        ]
        launcher += ["--mca", "btl_tcp_if_include", "lo", "--mca", "oob_tcp_if_include", "lo"]
        command = [*launcher, *command, "--tensor-parallel", "2"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"opsel exited with {done.returncode}: {done.stderr.strip()}")
    report = json.loads(done.stdout)
    peak = max(
        int(line.split()[1]) for line in done.stderr.splitlines() if line.startswith("peak ")
    )
    return {phase: report[phase]["tokens_per_second"] for phase in PHASES} | {
        "MB": peak * 1024 / 1e6
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument(
        "--opsel", default="target/release/opsel", help="a build with the feature `mpi`"
    )
    parser.add_argument("--prefill", type=int, default=128)
    parser.add_argument("--decode", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if min(args.rounds, args.prefill, args.decode) < 1:
        parser.error("--rounds, --prefill and --decode must be at least 1")

    rounds = [
        {name: measure(args, *setup) for name, setup in SETUPS.items()} for _ in range(args.rounds)
    ]
    for name in SETUPS:
        print(f"{name}: a process peaks at {max(run[name]['MB'] for run in rounds):.0f} MB")
        for phase in PHASES:
            speed = statistics.median(run[name][phase] for run in rounds)
            ratios = [run[name][phase] / run[BASELINE][phase] for run in rounds]
            spread = f"from {min(ratios):.2f} to {max(ratios):.2f}"
            print(
                f"  {phase}: {speed:.2f} tokens/s; ratio {statistics.median(ratios):.2f}, {spread}"
            )


if __name__ == "__main__":
    main()
