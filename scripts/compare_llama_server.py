#!/usr/bin/env python3
"""Loads `opsel serve` and llama-server from one client, on one GGUF file, and prints the ratios.

Each server runs alone, in turn. llama-server runs once for each --peer setting, and each ratio is
against the setting that is best at that row. It needs only Python's own library.
"""

import argparse
import itertools
import json
import os
import random
import secrets
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from serving import Server, serve

PEER_SETTINGS = ["-fa on", "-fa off", "-fa on -b 128", "-fa off -b 128"]
LISTENERS = 4
# After random ids a model may write bytes that are not UTF-8. llama-server then fails.
TEXT = (
    " boats that floated at noon lie on the mud by six and gulls walk between them looking for"
    " crabs while nobody in this small village needs a clock to know which hour it is"
)
THROUGHPUT = "Output tokens/s, all clients"
FIRST_TOKEN = "Median first token, s"
GAP = "99th percentile between tokens while prompts arrive, s"
WORST_GAP = "Longest time between tokens while prompts arrive, s"
DECODE = "Decoding with one client, tokens/s"
# Two seconds after a large process ends, a virtual machine may hand the freed memory back to its
# host, which slows whatever runs then by a tenth.
SETTLING_SECONDS = 4

Figures = dict[str, float]


class Client:
    """Its prompts are `words` in random order, so that no server finds one in its cache."""

    def __init__(self, server: Server, args: argparse.Namespace, words: list[int]) -> None:
        self.server, self.args, self.words, self.random = server, args, words, random.Random(1)

    def prompt(self, tokens: int) -> list[int]:
        return self.random.choices(self.words, k=tokens)

    def stream(
        self, prompt: list[int], tokens: int, leaves: Callable[[], bool] | None = None
    ) -> list[float]:
        """When the request was sent, and then when each chunk of its text came."""
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        times, generated = [time.perf_counter()], None
        with self.server.open("/v1/completions", body) as response:
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    sys.exit(f"{self.server.url}: {event['error']}")
                if event.get("choices"):
                    times.append(time.perf_counter())
                generated = (event.get("usage") or {}).get("completion_tokens", generated)
                if leaves and leaves():
                    return times
        if generated != tokens:
            sys.exit(f"{self.server.url} generated {generated} tokens, and not {tokens}")
        return times

    def under_load(self) -> Figures:
        args = self.args
        prompts = [self.prompt(args.prompt_tokens) for _ in range(args.clients * args.requests)]
        start = time.perf_counter()
        with ThreadPoolExecutor(args.clients) as pool:
            streams = list(pool.map(lambda ids: self.stream(ids, args.output_tokens), prompts))
        return {
            THROUGHPUT: len(prompts) * args.output_tokens / (time.perf_counter() - start),
            FIRST_TOKEN: statistics.median(times[1] - times[0] for times in streams),
        }

    def while_prompts_arrive(self) -> Figures:
        """A few clients decode, and another sends a long prompt once they all do."""
        done, decoding = threading.Event(), threading.Barrier(LISTENERS + 1, timeout=3600)

        def listen(prompt: list[int]) -> list[float]:
            chunks = itertools.count()

            def leaves() -> bool:
                if next(chunks) == 0:
                    decoding.wait()
                return done.is_set()

            return self.stream(prompt, self.args.long_prompt_tokens, leaves)

        with ThreadPoolExecutor(LISTENERS) as pool:
            streams = pool.map(listen, [self.prompt(4) for _ in range(LISTENERS)])
            decoding.wait()
            self.stream(self.prompt(self.args.long_prompt_tokens), 1)
            done.set()
            gaps = [b - a for times in streams for a, b in itertools.pairwise(times[1:])]
        percentile = statistics.quantiles(gaps, n=100, method="inclusive")[98]
        return {GAP: percentile, WORST_GAP: max(gaps)}

    def alone(self) -> float:
        times = self.stream(self.prompt(1), self.args.output_tokens + 1)
        return self.args.output_tokens / (times[-1] - times[1])

    def measure(self) -> Figures:
        self.stream(self.prompt(32), 2)
        return self.under_load() | {DECODE: self.alone()} | self.while_prompts_arrive()


def positions(args: argparse.Namespace) -> int:
    return max(args.prompt_tokens + args.output_tokens, args.long_prompt_tokens) + 16


@contextmanager
def llama_server(args: argparse.Namespace, setting: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server, slots = Server(f"http://127.0.0.1:{port}", secrets.token_hex(16)), args.clients
    command = [args.llama_server, "-m", args.model, "--host", "127.0.0.1", "--port", port]
    command += ["-t", args.threads, "-np", slots, "-c", slots * positions(args), "--cache-ram", 0]
    words = [*map(str, command), *shlex.split(setting)]
    environment = {**os.environ, "LLAMA_API_KEY": server.key}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(words, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            while process.poll() is None:
                with suppress(OSError):
                    server.json("/health")
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                sys.exit(f"{shlex.join(words)} ended:\n{log.read()[-2000:]}")
            yield server
        finally:
            process.terminate()


def bench(args: argparse.Namespace) -> float:
    command = [args.opsel, "bench", args.model, "--prefill", 0, "--decode", args.output_tokens]
    command += ["--threads", args.threads, "--repetitions", 1, "--json"]
    report = json.loads(subprocess.check_output([str(word) for word in command]))
    time.sleep(SETTLING_SECONDS)
    return float(report["decode"]["tokens_per_second"])


def against_bench(args: argparse.Namespace, client: Client) -> list[float]:
    """The server's speed with one client over that of `opsel bench`, in alternating order."""
    ratios = []
    for pair in range(args.pairs):
        if pair % 2:
            served, alone = client.alone(), bench(args)
        else:
            alone, served = bench(args), client.alone()
        ratios.append(served / alone)
    return ratios


def median_of(rounds: list[Figures]) -> Figures:
    return {row: statistics.median(figures[row] for figures in rounds) for row in rounds[0]}


def report(ours: Figures, peers: dict[str, Figures]) -> None:
    print("| Measure | opsel | llama-server | with | opsel over llama-server |")
    print("|---|--:|--:|---|--:|")
    for row, figure in ours.items():
        best = max if row in (THROUGHPUT, DECODE) else min
        theirs, setting = best((figures[row], setting) for setting, figures in peers.items())
        print(f"| {row} | {figure:.2f} | {theirs:.2f} | `{setting}` | {figure / theirs:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--opsel", default="target/release/opsel")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument(
        "--peer", action="append", help="flags of llama-server, as in --peer='-fa on'; repeatable"
    )
    for flag, default in [
        ("--threads", os.cpu_count()),
        ("--clients", 16),
        ("--requests", 1),
        ("--prompt-tokens", 64),
        ("--output-tokens", 64),
        ("--long-prompt-tokens", 512),
        ("--prefill-chunk", 128),
        ("--rounds", 1),
        ("--pairs", 4),
    ]:
        parser.add_argument(flag, type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    if args.clients <= LISTENERS:
        parser.error(f"--clients must be more than {LISTENERS}")

    flags = ["--threads", args.threads, "--prefill-chunk", args.prefill_chunk]
    flags += ["--max-positions", positions(args)]
    ours, ratios = list[Figures](), list[float]()
    peers: dict[str, list[Figures]] = {setting: [] for setting in args.peer or PEER_SETTINGS}
    for _ in range(args.rounds):
        with serve(args.opsel, args.model, [str(flag) for flag in flags]) as server:
            words = server.json("/tokenize", {"prompt": TEXT, "add_special_tokens": False})
            client = Client(server, args, words["tokens"])
            ours.append(client.measure())
            ratios += against_bench(args, client)
            if not server.json("/proof")["holds"]:
                sys.exit("opsel's proof does not hold")
        print("opsel", ours[-1], file=sys.stderr)
        for setting, rounds in peers.items():
            with llama_server(args, setting) as server:
                rounds.append(Client(server, args, client.words).measure())
            print("llama-server", setting, rounds[-1], file=sys.stderr)

    report(median_of(ours), {setting: median_of(rounds) for setting, rounds in peers.items()})
    spread = f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"\nWith one client, decoding is {spread} times as fast as in `opsel bench`.")


if __name__ == "__main__":
    main()
