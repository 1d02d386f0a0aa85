#!/usr/bin/env python3
"""Times opsel against builds of llama.cpp in alternating runs, and prints the median ratios.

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

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]
FORMATS = ["bf16", "4-bit", "Q4_K_M"]
OTHER_MIXES = ["Q2_K", "Q3_K_M", "IQ4_NL", "IQ4_XS", "Q5_K_M", "Q6_K", "Q8_0"]
FLASH_ATTENTION = ["off", "on"]
SETTLE_SECONDS = 2.5
HEADER = """\
| Model | Weights | Work | opsel | llama.cpp | Ratio (range) | ik_llama.cpp | Ratio (range) |
|---|---|---|--:|--:|---|--:|---|"""


@dataclass(frozen=True)
class Work:
    """One measurement. With `prompt`, it is from the start of a process to its first token."""

    title: str
    prefill: int = 0
    decode: int = 0
    depth: int = 0
    batch: int = 1
    prompt: int = 0

    @property
    def has_many_rows(self) -> bool:
        return max(self.prefill, self.batch, self.prompt) >= 16


def works(steps: int = 1, prefill: int = 1) -> dict[str, Work]:
    return {
        "decode": Work("Decode", decode=steps),
        "prefill": Work(f"Prefill {prefill}", prefill=prefill),
        "depth": Work("Decode at depth 2048", decode=steps, depth=2048),
        "batch": Work("Decode, batch of 16", decode=steps, batch=16),
        "start": Work("First token, prompt of 5", prompt=5),
        "first": Work("First token, prompt of 512", prompt=512),
    }


@dataclass
class Row:
    """Each round's speed for each setting of each program: tokens a second, or starts a second."""

    model: str
    format: str
    work: Work
    opsel: dict[str, list[float]] = field(default_factory=dict)
    llama_cpp: dict[str, list[float]] = field(default_factory=dict)
    ik_llama_cpp: dict[str, list[float]] = field(default_factory=dict)

    def as_json(self) -> dict[str, object]:
        ours = {"opsel": self.opsel["f32"], "opsel_bf16": self.opsel.get("bf16", [])}
        return asdict(self) | ours

    def figure(self, speeds: list[float]) -> str:
        speed = statistics.median(speeds)
        return f"{1 / speed:.2f} s" if self.work.prompt else f"{speed:.1f}"

    def against(self, ours: list[float], peer: dict[str, list[float]]) -> list[str]:
        complete = [speeds for speeds in peer.values() if len(speeds) == len(ours)]
        if not complete:
            return ["", ""]
        theirs = max(complete, key=statistics.median)
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        return [self.figure(theirs), spread]

    def markdown(self) -> str:
        lines = []
        for activations, speeds in self.opsel.items():
            title = self.work.title + (", `activations=bf16`" if activations == "bf16" else "")
            cells = [self.model, self.format, title, self.figure(speeds)]
            cells += self.against(speeds, self.llama_cpp) + self.against(speeds, self.ik_llama_cpp)
            lines.append(f"| {' | '.join(cells)} |")
        return "\n".join(lines)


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
    """From the start of a process to its first output."""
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


def warm_file_cache(path: Path) -> None:
    for file in path.iterdir() if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb") as stream:
                while stream.read(1 << 20):
                    pass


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
    ik_bench: Path | None
    cache: Path
    threads: int
    bf16_activations: bool

    def weights(self, model: str, form: str) -> tuple[Path, Path]:
        """What opsel reads, and the peers. MLX's 4-bit and Q4_0 both spend 4.5 bits on a weight."""
        folder, name = Path(model), Path(model).resolve().name
        if folder.is_file():
            return folder, folder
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
        if form != "4-bit":
            mixed = made_once(
                self.cache / f"{name}-{form.lower()}.gguf",
                lambda out: run(self.llama_bin / "llama-quantize", bf16, out, form),
            )
            return mixed, mixed
        mlx = [sys.executable, "-m", "mlx_lm", "convert", "-q", "--hf-path", folder]
        quantize = [self.llama_bin / "llama-quantize", "--pure", bf16]
        return (
            made_once(self.cache / f"{name}-4bit", lambda out: run(*mlx, "--mlx-path", out)),
            made_once(self.cache / f"{name}-q4_0.gguf", lambda out: run(*quantize, out, "Q4_0")),
        )

    def time_opsel(self, folder: Path, work: Work, activations: str) -> float:
        shared = [folder, "--threads", self.threads, "--strict", *self.opsel_flags]
        shared += ["--device-opt", f"activations={activations}"]
        if work.prompt:
            # Each of these words is one token.
            prompt = " the" * work.prompt
            return starts_per_second(
                self.opsel, "run", *shared, "--prompt", prompt, "--max-tokens", 1, "--json"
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
        if work.prompt:
            return starts_per_second(*bench, "-p", work.prompt, "-n", 0, "--no-warmup")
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

    def time_ik_llama_cpp(self, gguf: Path, work: Work, flash_attention: str) -> float:
        shared = ["-m", gguf, "-t", self.threads, "-fa", int(flash_attention == "on"), "-rtr", 1]
        sizes = ["-p", work.prefill, "-n", work.decode]
        report = run(self.ik_bench, *shared, *sizes, "-r", 1, "-o", "json")
        return float(json.loads(report[report.index("[") :])[0]["avg_ts"])

    def compare(self, model: str, form: str, work: Work, rounds: int, trials: int) -> Row:
        folder, gguf = self.weights(model, form)
        for path in {folder, gguf}:
            warm_file_cache(path)
        row = Row(Path(model).resolve().name, form, work)
        rounds_too = self.bf16_activations and form == "bf16" and work.has_many_rows
        activations = ["f32", "bf16"] if rounds_too else ["f32"]
        order: list[tuple[dict[str, list[float]], str, Callable[[Path, Work, str], float], Path]]
        order = [(row.llama_cpp, setting, self.time_llama_cpp, gguf) for setting in FLASH_ATTENTION]
        order += [(row.opsel, setting, self.time_opsel, folder) for setting in activations]
        # Its `llama-bench` has no batches or depths, and it repacks all weights before it starts.
        if self.ik_bench and work.batch == 1 and not work.prompt + work.depth:
            timer = self.time_ik_llama_cpp
            order += [(row.ik_llama_cpp, setting, timer, gguf) for setting in FLASH_ATTENTION]
        for index in range(rounds):
            # opsel runs between the peers, and no program always goes first.
            for samples, setting, time_once, weights in reversed(order) if index % 2 else order:
                if index < trials or samples is row.opsel or setting == best(samples, trials):
                    samples.setdefault(setting, []).append(time_once(weights, work, setting))
        return row


def best(samples: dict[str, list[float]], trials: int) -> str:
    return max(samples, key=lambda setting: statistics.median(samples[setting][:trials]))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def located(text: str) -> Path:
    """`Path` drops the dot of `./opsel`, which would then be looked for on the PATH."""
    return Path(text).absolute()


def main() -> None:
    target = Path(__file__).resolve().parent.parent / "target"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--llama-source", type=Path, required=True, help="llama.cpp's source folder"
    )
    parser.add_argument(
        "--llama-bin", type=located, help="its programs (default: build/bin in the source folder)"
    )
    parser.add_argument(
        "--ik-bench", type=located, help="ik_llama.cpp's llama-bench, as a second peer"
    )
    parser.add_argument(
        "--opsel", type=located, default=target / "release/opsel", help="a release build of opsel"
    )
    parser.add_argument(
        "--cache", type=Path, default=target / "compare", help="where converted models are kept"
    )
    parser.add_argument(
        "--models",
        nargs="+",
        default=MODELS,
        help="bf16 checkpoints, as folders or Hugging Face ids; or GGUF files, to time as they are",
    )
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS + OTHER_MIXES)
    parser.add_argument("--works", nargs="+", default=list(works()), choices=list(works()))
    parser.add_argument("--steps", type=positive, default=128, help="decoding steps in a run")
    parser.add_argument("--prefill", type=positive, default=512, help="tokens in a prefill")
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument(
        "--trials", type=positive, default=2, help="rounds that try both -fa settings of a peer"
    )
    parser.add_argument(
        "--disable", action="append", default=[], help="a provider for opsel to leave out"
    )
    parser.add_argument(
        "--bf16-activations", action="store_true", help="also time prompts and batches with them"
    )
    parser.add_argument("--json", type=Path, help="also write every sample to this file")
    args = parser.parse_args()

    flags = [word for provider in args.disable for word in ("--disable", provider)]
    llama_bin = args.llama_bin or args.llama_source / "build/bin"
    programs = Programs(
        args.opsel,
        flags,
        llama_bin,
        args.llama_source,
        args.ik_bench,
        args.cache,
        args.threads,
        args.bf16_activations,
    )
    for program in (programs.opsel, llama_bin / "llama-bench"):
        if not os.access(program, os.X_OK):
            parser.error(f"{program} is not a program: build it first")
    args.cache.mkdir(parents=True, exist_ok=True)

    print(HEADER, flush=True)
    rows = []
    for model in args.models:
        for form in ["GGUF"] if Path(model).is_file() else args.formats:
            for name in args.works:
                work = works(args.steps, args.prefill)[name]
                rows.append(programs.compare(model, form, work, args.rounds, args.trials))
                print(rows[-1].markdown(), flush=True)
    if args.json:
        partial = args.json.with_name(f"partial-{args.json.name}")
        report = {"version": 1, "threads": args.threads, "rows": [row.as_json() for row in rows]}
        partial.write_text(json.dumps(report, indent=1) + "\n")
        partial.replace(args.json)


if __name__ == "__main__":
    main()
