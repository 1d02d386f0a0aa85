#!/usr/bin/env python3
"""Times greedy decoding in opsel and in mlx_lm, on one checkpoint and stream, in alternating runs.

Needs the package mlx-lm, and an opsel built with `--features metal`. Prints the median ratios by
the clock, which is the figure for a GPU, and by CPU time, which holds up on a busy machine.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

FIRST_TOKEN = 1


@dataclass(frozen=True)
class Cost:
    """Seconds, by the clock and summed over all threads."""

    clock: float
    cpu: float


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_opsel(args: argparse.Namespace) -> Cost:
    """The cost of a token. CPU time is the difference of two runs, which leaves loading out."""

    def bench(tokens: int) -> Cost:
        command = [args.opsel, "bench", args.model, "--device", args.device, "--strict", "--json"]
        command += ["--prefill", "0", "--decode", str(tokens), "--repetitions", "1"]
        before = children_cpu_seconds()
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(f"opsel exited with {done.returncode}: {done.stderr.strip()}")
        speed = json.loads(done.stdout)["decode"]["tokens_per_second"]
        return Cost(1 / speed, children_cpu_seconds() - before)

    short, full = bench(2), bench(2 + args.tokens)
    return Cost(full.clock, (full.cpu - short.cpu) / args.tokens)


class Peer:
    """mlx_lm's own generation loop, on a model that is loaded once."""

    def __init__(self, args: argparse.Namespace) -> None:
        import mlx.core as mx

        # mlx_lm makes its stream on the default device when it is imported.
        mx.set_default_device(mx.gpu if args.device == "metal" else mx.cpu)
        if args.device == "metal":
            mx.set_wired_limit(mx.device_info()["max_recommended_working_set_size"])
        from mlx_lm.generate import generate_step, generation_stream
        from mlx_lm.utils import load_model

        model, _ = load_model(args.model)

        def decode(tokens: int) -> None:
            for _ in generate_step(mx.array([FIRST_TOKEN]), model, max_tokens=tokens):
                pass
            mx.synchronize(generation_stream)

        self.decode = decode

    def time(self, tokens: int) -> Cost:
        """The cost of a forward pass. The loop runs one ahead of the tokens that it yields."""
        clock, cpu = time.perf_counter(), time.process_time()
        self.decode(tokens - 1)
        return Cost((time.perf_counter() - clock) / tokens, (time.process_time() - cpu) / tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a checkpoint's folder")
    parser.add_argument("--device", choices=["metal", "mlx-cpu"], default="metal")
    parser.add_argument("--opsel", default="opsel", help="the binary")
    parser.add_argument("--tokens", type=int, default=128, help="decoding steps in a run")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.tokens < 2 or args.rounds < 1:
        parser.error("--tokens must be at least 2, and --rounds at least 1")
    if not (args.model / "config.json").is_file():
        parser.error(f"{args.model} has no config.json")

    # Both compile kernels on first use.
    time_opsel(argparse.Namespace(**{**vars(args), "tokens": 1}))
    peer = Peer(args)
    peer.time(2)

    rounds = []
    print("ms a token   opsel  mlx_lm   opsel, CPU  mlx_lm, CPU")
    for number in range(1, args.rounds + 1):
        ours, theirs = time_opsel(args), peer.time(args.tokens)
        rounds.append((ours, theirs))
        ms = [1e3 * seconds for seconds in (ours.clock, theirs.clock, ours.cpu, theirs.cpu)]
        print(
            f"round {number:<4} {ms[0]:7.2f} {ms[1]:7.2f} {ms[2]:12.2f} {ms[3]:12.2f}", flush=True
        )
    clock = statistics.median(theirs.clock / ours.clock for ours, theirs in rounds)
    cpu = statistics.median(theirs.cpu / ours.cpu for ours, theirs in rounds)
    print(f"opsel's speed over mlx_lm's: {clock:.2f} by the clock, {cpu:.2f} by CPU time")


if __name__ == "__main__":
    main()
