#!/usr/bin/env python3
"""Writes what `transformers` scores and generates on the tasks that check_server.py runs."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from checkpoint import InputError, load_model, load_tokenizer, locate, write_compact_json
from evaluations import MAX_TOKENS, STOP, documents


class Oracle:
    def __init__(self, source: Path) -> None:
        self.model, self.tokenizer = load_model(source), load_tokenizer(source)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def logprobs(self, ids: list[int]) -> torch.Tensor:
        with torch.no_grad():
            return self.model(torch.tensor([ids])).logits[0].double().log_softmax(-1)

    def likelihood(self, ids: list[int], start: int) -> float:
        """Of the tokens from `start` on."""
        rows = self.logprobs(ids)
        return sum(rows[at - 1, ids[at]].item() for at in range(start, len(ids)))

    def choices(self, document: Any) -> list[float]:
        start = len(self.encode(document["context"]))
        texts = (f"{document['context']} {choice}" for choice in document["choices"])
        return [self.likelihood(self.encode(text), start) for text in texts]

    def whole(self, text: str) -> float:
        first = self.tokenizer.bos_token_id or self.tokenizer.eos_token_id
        return self.likelihood([first, *self.encode(text)], 1)

    def greedy(self, context: str) -> str:
        prompt, answer = self.encode(context), list[int]()
        while len(answer) < MAX_TOKENS and self.tokenizer.eos_token_id not in answer:
            answer.append(int(self.logprobs(prompt + answer)[-1].argmax()))
        whole, before = (
            self.tokenizer.decode(ids, skip_special_tokens=True)
            for ids in (prompt + answer, prompt)
        )
        return whole.removeprefix(before).split(STOP)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, a GGUF file or a Hugging Face id")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    try:
        oracle = Oracle(locate(args.model))
    except InputError as error:
        parser.error(str(error))
    expected = {
        "transformers": transformers.__version__,
        "choice": [oracle.choices(document) for document in documents("choice")],
        "generation": [oracle.greedy(document["context"]) for document in documents("generation")],
        "perplexity": [oracle.whole(document["text"]) for document in documents("perplexity")],
    }
    write_compact_json(args.output, expected)
    print(json.dumps(expected["generation"]))


if __name__ == "__main__":
    main()
