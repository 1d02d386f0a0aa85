"""Three small lm-eval tasks on local data: multiple choice, generation and perplexity."""

import json
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parent.parent / "tests/evaluations"
MAX_TOKENS = 12
STOP = "\n"
FORMS: dict[str, dict[str, Any]] = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_text": "context",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": [STOP], "max_gen_toks": MAX_TOKENS, "temperature": 0},
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
    },
}


def documents(task: str) -> list[Any]:
    lines = (FOLDER / f"{task}.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


def tasks(cache: str) -> list[dict[str, Any]]:
    """As lm-eval takes them. It keeps a copy of the data in the folder `cache`."""
    return [
        {
            "task": task,
            "dataset_path": "json",
            "dataset_kwargs": {
                "data_files": {"test": str(FOLDER / f"{task}.jsonl")},
                "cache_dir": cache,
            },
            "test_split": "test",
            **form,
        }
        for task, form in FORMS.items()
    ]
