#!/usr/bin/env python3
"""Writes the tiny checkpoints, whose weights are scaled so that a bug shows."""

import argparse
import json
import math
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from architecture import FOUR_BIT, GROUP_SIZE, Config, make_config, tensor_shapes, write_json

ROOT = Path(__file__).resolve().parent.parent
VOCABULARY = 320
# Its square is close to `rms_norm_eps`, so a wrong epsilon changes the result.
EMBEDDING_RMS = 0.003
# Wide enough for a clear best token, and narrow enough for logits in bf16.
LOGIT_STD = 2.5

TINY: Config = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": VOCABULARY,
}
NARROW: Config = TINY | {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}

INSTRUCTION_TEMPLATE = """\
{{- bos_token }}
{%- for message in messages %}
    {%- if message['role'] == 'user' %}
        {{- '[INST] ' + message['content'].strip() + ' [/INST]' }}
    {%- elif message['role'] == 'assistant' %}
        {{- message['content'] + eos_token }}
    {%- else %}
        {{- raise_exception('The roles are user and assistant.') }}
    {%- endif %}
{%- endfor %}"""
TURN_TEMPLATE = """\
{% for message in messages %}
<s>{{ message.role }}
{{ message.content | trim }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}
<s>assistant
{% endif %}
"""


@dataclass(frozen=True)
class Fixture:
    config: Config
    seed: int
    # The spread of attention scores. At 3, a few keys take nearly all the weight.
    score_std: float = 3.0
    # What each attention or MLP block adds to the residual stream.
    branch_rms: float = 0.005
    has_tokenizer: bool = True


MISTRAL = make_config("mistral", **TINY, sliding_window=8)
FIXTURES = {
    "tiny-mistral": Fixture(MISTRAL, seed=1),
    "tiny-mistral-no-window": Fixture(MISTRAL | {"sliding_window": None, "rope_theta": 1e6}, 1),
    "tiny-mistral-4bit": Fixture(MISTRAL | FOUR_BIT, seed=1),
    "tiny-llama": Fixture(make_config("llama", **TINY, tie_word_embeddings=True), seed=2),
    "tiny-qwen3": Fixture(
        make_config("qwen3", **TINY, tie_word_embeddings=True, rope_theta=1e6, rms_norm_eps=1e-6),
        seed=3,
    ),
    # Rounding errors grow with each sharp layer, so the deep model is gentler.
    "tiny-mistral-32-layers": Fixture(
        make_config("mistral", **NARROW, sliding_window=None),
        seed=4,
        score_std=1.5,
        branch_rms=0.001,
        has_tokenizer=False,
    ),
}


def make_weights(fixture: Fixture) -> dict[str, mx.array]:
    # Unlike `default_rng`, this generator gives the same stream in every NumPy release.
    rng = np.random.RandomState(fixture.seed)
    sharpness = math.sqrt(fixture.score_std)
    gains = {
        "q_proj": sharpness,
        "k_proj": sharpness,
        "q_norm": sharpness,
        "k_norm": sharpness,
        # Attention's average and the MLP's gate each about halve what passes through them.
        "o_proj": 2 * fixture.branch_rms,
        "down_proj": 2 * fixture.branch_rms,
        "lm_head": LOGIT_STD,
    }
    if fixture.config["tie_word_embeddings"]:
        gains["norm"] = LOGIT_STD / (EMBEDDING_RMS * math.sqrt(fixture.config["hidden_size"]))

    weights: dict[str, mx.array] = {}
    for module, shape in tensor_shapes(fixture.config):
        kind = module.rpartition(".")[2]
        if kind == "embed_tokens":
            values = rng.normal(0, EMBEDDING_RMS, shape)
        elif len(shape) == 1:
            values = rng.uniform(0.5, 1.5, shape) * gains.get(kind, 1.0)
        else:
            values = rng.normal(0, gains.get(kind, 1.0) / math.sqrt(shape[1]), shape)
        if kind == "norm":
            # With a tied head, a final norm of one sign would make each token predict itself.
            values *= rng.choice([-1, 1], shape)
        weight = mx.array(values.astype(np.float32)).astype(mx.bfloat16)
        if "quantization" in fixture.config and len(shape) == 2:
            weight, scales, biases = mx.quantize(weight, group_size=GROUP_SIZE, bits=4)
            weights |= {f"{module}.scales": scales, f"{module}.biases": biases}
        weights[f"{module}.weight"] = weight
    return weights


def write_tokenizer(folder: Path, family: str) -> None:
    """A byte-level BPE. As in the real families, Qwen3's adds no BOS and the others do."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = json.loads((ROOT / "proof" / "prompts.json").read_text(encoding="utf-8"))
    tokenizer.train_from_iterator(texts, trainer)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "eos_token": "</s>",
        "unk_token": "<unk>",
    }
    if family == "qwen3":
        (folder / "chat_template.jinja").write_text(TURN_TEMPLATE, encoding="utf-8")
    else:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 1)]
        )
        settings |= {"bos_token": "<s>", "chat_template": INSTRUCTION_TEMPLATE}
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    write_json(folder / "tokenizer_config.json", settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "fixtures", metavar="DIR")
    out = parser.parse_args().out
    for name, fixture in FIXTURES.items():
        folder = out / name
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / "config.json", fixture.config)
        metadata = {"format": "mlx" if "quantization" in fixture.config else "pt"}
        mx.save_safetensors(str(folder / "model.safetensors"), make_weights(fixture), metadata)
        if fixture.has_tokenizer:
            write_tokenizer(folder, fixture.config["model_type"])
        print(f"wrote {folder}")


if __name__ == "__main__":
    main()
