#!/usr/bin/env python3
"""Times decoding of a mixture with its chosen experts against all of them, in alternating runs."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from architecture import write_json


def tokens_per_second(args: argparse.Namespace, model: Path) -> float:
    command = [args.opsel, "bench", model, "--device", args.device, "--strict", "--json"]
    # The first repetition also repacks experts that the warm-up missed, so take a median.
    command += ["--prefill", "0", "--decode", str(args.tokens), "--repetitions", "3"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"opsel exited with {done.returncode}: {done.stderr.strip()}")
    return float(json.loads(done.stdout)["decode"]["tokens_per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the folder of a mixture")
    parser.add_argument("--opsel", default="target/release/opsel")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not (args.model / "config.json").is_file():
        parser.error(f"{args.model} has no config.json")
    config = json.loads((args.model / "config.json").read_text(encoding="utf-8-sig"))
    chosen = config.get("num_experts_per_tok")
    experts = config.get("num_local_experts") or config.get("num_experts")
    if not (chosen and experts):
        parser.error("config.json does not give the numbers of experts")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        whole = Path(folder)
        for file in args.model.glob("*.safetensors*"):
            (whole / file.name).symlink_to(file.resolve())
        write_json(whole / "config.json", config | {"num_experts_per_tok": experts})
        for index in range(args.rounds):
            order = (whole, args.model) if index % 2 else (args.model, whole)
            speeds = {model: tokens_per_second(args, model) for model in order}
            few, every = speeds[args.model], speeds[whole]
            ratios.append(few / every)
            print(f"{chosen} of {experts}: {few:.1f} tokens/s; all: {every:.1f}", flush=True)
    print(f"ratio {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
