#!/usr/bin/env python3
"""Runs the real `openai` client and lm-eval against a server, and holds it to `transformers`.

It needs the packages `openai` and `lm_eval[api]`, and no torch. Flags that it does not know, such
as --device, go to the server.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal

import lm_eval
import openai
import pydantic
from lm_eval.tasks import TaskManager

import evaluations
from serving import Server, serve

TOLERANCE = 0.002
# The gate's limit for one token on a device that rounds its activations to 16 bits.
REDUCED_NATS = 0.25


def check(holds: bool, what: str, found: object) -> None:
    if not holds:
        sys.exit(f"FAILED: {what}: {found!r}")
    print(f"ok: {what}")


def check_client(server: Server) -> None:
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key, max_retries=0)
    model = client.models.list().data[0].id
    ask: dict[str, Any] = {
        "model": model,
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Is the sea wet?"}]}],
        "temperature": 0,
    }

    whole = client.chat.completions.create(**ask, max_tokens=12, logprobs=True, top_logprobs=3)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    tokens = whole.choices[0].logprobs.content
    best = all(token.logprob == token.top_logprobs[0].logprob for token in tokens)
    check(best and len(tokens) == whole.usage.completion_tokens, "a chat has log-probs", whole)

    usage = {"include_usage": True}
    with client.chat.completions.stream(**ask, max_tokens=12, stream_options=usage) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        joined = stream.current_completion_snapshot.choices[0].message.content
    same = joined == whole.choices[0].message.content
    same &= chunks[-1].usage.total_tokens == whole.usage.total_tokens
    check(same, "a stream has the same text and usage", chunks)

    prompts = ["The tide", "A boat"]
    texts = client.completions.create(model=model, prompt=prompts, n=2, echo=True, max_tokens=4)
    echoes = [choice.text.startswith(prompts[choice.index // 2]) for choice in texts.choices]
    check(echoes == [True] * 4, "two prompts have two choices each", texts)

    class Verdict(pydantic.BaseModel):  # type: ignore[misc, unused-ignore]
        wet: bool
        colour: Literal["blue", "green"]

    parsed = client.chat.completions.parse(**ask, response_format=Verdict, max_tokens=300)
    check(isinstance(parsed.choices[0].message.parsed, Verdict), "JSON follows a schema", parsed)

    for what, attempt, kind in [
        ("best_of", client, openai.BadRequestError),
        (None, client.with_options(api_key="wrong"), openai.AuthenticationError),
    ]:
        try:
            answer = attempt.completions.create(model=model, prompt="a", best_of=2)
        except openai.APIStatusError as error:
            answer = error
        check(isinstance(answer, kind) and answer.param == what, f"{kind.__name__}", answer)


def check_evaluations(server: Server, expected: Any, nats: float) -> None:
    os.environ["OPENAI_API_KEY"] = server.key
    settings = {
        "model": "any",
        "base_url": f"{server.url}/v1/completions",
        "tokenizer_backend": "remote",
        "auth_token": server.key,
        "num_concurrent": 4,
        "batch_size": 2,
        "max_retries": 1,
    }
    with tempfile.TemporaryDirectory() as cache:
        samples = lm_eval.simple_evaluate(
            model="local-completions",
            model_args=settings,
            tasks=evaluations.tasks(cache),
            task_manager=TaskManager(include_defaults=False),
            bootstrap_iters=0,
            torch_random_seed=None,
        )["samples"]
    found = {
        task: [row["filtered_resps"] for row in sorted(rows, key=lambda row: row["doc_id"])]
        for task, rows in samples.items()
    }
    likelihoods = {
        "choice": [likelihood for row in found["choice"] for likelihood, _ in row],
        "perplexity": [row[0] for row in found["perplexity"]],
    }
    wanted = {**expected, "choice": [value for row in expected["choice"] for value in row]}
    for task, values in likelihoods.items():
        pairs = list(zip(values, wanted[task], strict=True))
        worst = max(abs(a / b - 1) for a, b in pairs)
        what = f"{task}: the worst of {len(values)} log-likelihoods is off by {worst:.4%}"
        check(all(abs(a - b) <= max(TOLERANCE * abs(b), nats) for a, b in pairs), what, values)
    texts = [row[0] for row in found["generation"]]
    check(texts == expected["generation"], f"generation: {len(texts)} texts are the same", texts)


def generated_alone(server: Server, run: list[str], document: Any) -> str:
    """What the command `run` gives for the ids that lm-eval sends."""
    text = {"prompt": document["context"], "add_special_tokens": False}
    ids = ",".join(map(str, server.json("/tokenize", text)["tokens"]))
    flags = ["--prompt-ids", ids, "--max-tokens", str(evaluations.MAX_TOKENS), "--json"]
    output = json.loads(subprocess.check_output([*run, *flags]))["outputs"][0]
    return output["text"].split(evaluations.STOP)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("program", help="opsel, or a backend's own program")
    parser.add_argument("model")
    parser.add_argument("expected", type=Path, help="what expected_evaluations.py wrote")
    parser.add_argument(
        "--reduced",
        action="store_true",
        help=f"for a device in the reduced precision class: also allow {REDUCED_NATS} nats",
    )
    args, flags = parser.parse_known_args()
    expected = json.loads(args.expected.read_bytes())
    with serve(args.program, args.model, flags) as server:
        if args.reduced:
            # Rounding may turn a near-tie, after which the texts have nothing in common.
            run, prompts = (
                [args.program, "run", args.model, *flags],
                evaluations.documents("generation"),
            )
            expected["generation"] = [generated_alone(server, run, prompt) for prompt in prompts]
        check_client(server)
        check_evaluations(server, expected, REDUCED_NATS if args.reduced else 0)
        proof = server.json("/proof")
        passes = proof["usage"]["forward_passes"]
        check(proof["holds"], f"the proof holds over {passes} passes", proof["problems"])


if __name__ == "__main__":
    main()
