#!/usr/bin/env python3
"""Times opsel against a build of llama.cpp in alternating runs, and prints the median ratios.

The first use downloads each model and converts it, which needs the packages of requirements.txt,
mlx-lm and sentencepiece.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
FORMATS = ["bf16", "4-bit"]
FLASH_ATTENTION = ["off", "on"]
# A setting of the peer that is this far behind the other in the first two rounds is not run again.
CLEARLY_SLOWER = 0.85
SHORT_PROMPT = "The capital of France is"
SHORT_PROMPT_TOKENS = 5
SETTLE_SECONDS = 2.5


@dataclass(frozen=True)
class Work:
    """One measurement. With neither prefill nor decode, it is process start to first token."""

    title: str
    prefill: int = 0
    decode: int = 0
    depth: int = 0
    batch: int = 1

    @property
    def is_start(self) -> bool:
        return not (self.prefill or self.decode)


WORKS = {
    "decode": Work("Decode 128", decode=128),
    "prefill": Work("Prefill 512", prefill=512),
    "depth": Work("Decode at depth 2048", decode=128, depth=2048),
    "batch": Work("Decode, batch of 16", decode=128, batch=16),
    "start": Work("Start to first token"),
}


@dataclass
class Row:
    """Each round's speed: tokens a second, or starts a second."""

    model: str
    format: str
    work: Work
    opsel: list[float] = field(default_factory=list)
    llama_cpp: dict[str, list[float]] = field(default_factory=dict)

    def markdown(self) -> str:
        complete = {
            setting: speeds
            for setting, speeds in self.llama_cpp.items()
            if len(speeds) == len(self.opsel)
        }
        setting = max(complete, key=lambda setting: statistics.median(complete[setting]))
        ratios = [ours / theirs for ours, theirs in zip(self.opsel, complete[setting], strict=True)]
        medians = [statistics.median(speeds) for speeds in (self.opsel, complete[setting])]
        figures = [
            f"{1000 / speed:.0f} ms" if self.work.is_start else f"{speed:.1f}" for speed in medians
        ]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        cells = [
            self.model,
            self.format,
            self.work.title,
            *figures,
            setting,
            f"{statistics.median(ratios):.2f}",
            spread,
        ]
        return f"| {' | '.join(cells)} |"


def run(*command: object) -> str:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error}")
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} exited with {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout


def starts_per_second(*command: object) -> float:
    """From the start of a process to its first output. An earlier run warms the file cache."""
    run(*command)
    # A virtual machine may hand freed memory back to its host. A user's start pays for that too.
    time.sleep(SETTLE_SECONDS)
    words = [str(word) for word in command]
    start = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        printed = process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode != 0 or not printed:
        sys.exit(f"{' '.join(words)} printed nothing or failed")
    return 1 / seconds


def made_once(path: Path, make: Callable[[Path], object]) -> Path:
    if not path.exists():
        print(f"making {path}", file=sys.stderr)
        partial = path.with_name(f"partial-{path.name}")
        shutil.rmtree(partial, ignore_errors=True)
        make(partial)
        partial.rename(path)
    return path


@dataclass(frozen=True)
class Programs:
    opsel: Path
    opsel_flags: list[str]
    llama_bin: Path
    llama_source: Path
    cache: Path
    threads: int

    def weights(self, model: str, form: str) -> tuple[Path, Path]:
        """The checkpoint and the GGUF file. Both 4-bit forms spend 4.5 bits on a weight."""
        folder, name = Path(model), Path(model).resolve().name
        if not folder.is_dir():
            from huggingface_hub import snapshot_download

            folder = Path(
                snapshot_download(
                    model, allow_patterns=["*.json", "model*.safetensors", "merges.txt"]
                )
            )
        convert = [
            sys.executable,
            self.llama_source / "convert_hf_to_gguf.py",
            folder,
            "--outtype",
            "bf16",
        ]
        bf16 = made_once(
            self.cache / f"{name}-bf16.gguf", lambda out: run(*convert, "--outfile", out)
        )
        if form == "bf16":
            return folder, bf16
        mlx = [sys.executable, "-m", "mlx_lm", "convert", "-q", "--hf-path", folder]
        quantize = [self.llama_bin / "llama-quantize", "--pure", bf16]
        return (
            made_once(self.cache / f"{name}-4bit", lambda out: run(*mlx, "--mlx-path", out)),
            made_once(self.cache / f"{name}-q4_0.gguf", lambda out: run(*quantize, out, "Q4_0")),
        )

    def time_opsel(self, folder: Path, work: Work) -> float:
        shared = [folder, "--threads", self.threads, "--strict", *self.opsel_flags]
        if work.is_start:
            return starts_per_second(
                self.opsel, "run", *shared, "--prompt", SHORT_PROMPT, "--max-tokens", 1
            )
        sizes = [
            "--prefill",
            work.prefill,
            "--decode",
            work.decode,
            "--depth",
            work.depth,
            "--batch",
            work.batch,
        ]
        report = json.loads(run(self.opsel, "bench", *shared, *sizes, "--repetitions", 1, "--json"))
        return float(report["prefill" if work.prefill else "decode"]["tokens_per_second"])

    def time_llama_cpp(self, gguf: Path, work: Work, flash_attention: str) -> float:
        shared = ["-m", gguf, "-t", self.threads, "-fa", flash_attention, "-ngl", 0]
        bench = [self.llama_bin / "llama-bench", *shared, "-r", 1, "-o", "jsonl"]
        if work.is_start:
            return starts_per_second(*bench, "-p", SHORT_PROMPT_TOKENS, "-n", 0, "--no-warmup")
        if work.batch == 1:
            sizes = ["-p", work.prefill, "-n", work.decode, "-d", work.depth]
            return float(json.loads(run(*bench, *sizes))["avg_ts"])
        # This program needs a prompt: each sequence gets one token, which is not timed.
        sizes = [
            "-npp",
            1,
            "-ntg",
            work.decode,
            "-npl",
            work.batch,
            "-c",
            work.batch * (work.decode + 1),
        ]
        batched = [
            self.llama_bin / "llama-batched-bench",
            *shared,
            "-tb",
            self.threads,
            "--output-format",
            "jsonl",
        ]
        lines = [line for line in run(*batched, *sizes).splitlines() if line.startswith("{")]
        if not lines:
            sys.exit("llama-batched-bench printed no result")
        return float(json.loads(lines[-1])["speed_tg"])

    def compare(self, model: str, form: str, work: Work, rounds: int) -> Row:
        folder, gguf = self.weights(model, form)
        row = Row(
            Path(model).resolve().name,
            form,
            work,
            llama_cpp={setting: [] for setting in FLASH_ATTENTION},
        )
        settings = list(FLASH_ATTENTION)
        for index in range(rounds):
            # opsel runs next to each setting of the peer, and neither program always goes first.
            order = [settings[0], None, *settings[1:]]
            for setting in reversed(order) if index % 2 else order:
                if setting is None:
                    row.opsel.append(self.time_opsel(folder, work))
                else:
                    row.llama_cpp[setting].append(self.time_llama_cpp(gguf, work, setting))
            if index == 1:
                floor = CLEARLY_SLOWER * max(min(speeds) for speeds in row.llama_cpp.values())
                settings = [setting for setting in settings if max(row.llama_cpp[setting]) >= floor]
        return row


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def main() -> None:
    target = Path(__file__).resolve().parent.parent / "target"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--llama-source", type=Path, required=True, help="llama.cpp's source folder"
    )
    parser.add_argument(
        "--llama-bin", type=Path, help="its programs (default: build/bin in the source folder)"
    )
    parser.add_argument(
        "--opsel", type=Path, default=target / "release/opsel", help="a release build of opsel"
    )
    parser.add_argument(
        "--cache", type=Path, default=target / "compare", help="where converted models are kept"
    )
    parser.add_argument(
        "--models", nargs="+", default=MODELS, help="bf16 checkpoints: folders or Hugging Face ids"
    )
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--works", nargs="+", default=list(WORKS), choices=list(WORKS))
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument(
        "--disable", action="append", default=[], help="a provider for opsel to leave out"
    )
    parser.add_argument("--json", type=Path, help="also write every sample to this file")
    args = parser.parse_args()

    flags = [word for provider in args.disable for word in ("--disable", provider)]
    llama_bin = args.llama_bin or args.llama_source / "build/bin"
    programs = Programs(args.opsel, flags, llama_bin, args.llama_source, args.cache, args.threads)
    for program in (programs.opsel, llama_bin / "llama-bench"):
        if not os.access(program, os.X_OK):
            parser.error(f"{program} is not a program: build it first")
    args.cache.mkdir(parents=True, exist_ok=True)

    print("| Model | Weights | Work | opsel | llama.cpp | Its `-fa` | Ratio | Range |")
    print("|---|---|---|--:|--:|---|--:|---|", flush=True)
    rows = []
    for model in args.models:
        for form in args.formats:
            for work in args.works:
                rows.append(programs.compare(model, form, WORKS[work], args.rounds))
                print(rows[-1].markdown(), flush=True)
    if args.json:
        partial = args.json.with_name(f"partial-{args.json.name}")
        report = {"version": 1, "threads": args.threads, "rows": [asdict(row) for row in rows]}
        partial.write_text(json.dumps(report, indent=1) + "\n")
        partial.replace(args.json)


if __name__ == "__main__":
    main()
