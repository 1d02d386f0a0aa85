#!/usr/bin/env python3
"""Writes the tiny GGUF file: a Llama with a SentencePiece vocabulary and every supported type."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from make_fixtures import EMBEDDING_RMS, INSTRUCTION_TEMPLATE, LOGIT_STD, ROOT

HIDDEN, HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = 256, 4, 2, 32, 448
QUERIES, KEYS = HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM
SHARPNESS, BRANCH = math.sqrt(3.0), 0.01
# Each matrix of a layer: its shape, its gain, and its type in each layer.
LAYER = {
    "attn_q": ((QUERIES, HIDDEN), SHARPNESS, ("Q4_K", "F16")),
    "attn_k": ((KEYS, HIDDEN), SHARPNESS, ("BF16", "Q5_0")),
    "attn_v": ((KEYS, HIDDEN), 1.0, ("Q6_K", "F32")),
    "attn_output": ((HIDDEN, QUERIES), BRANCH, ("Q8_0", "Q5_1")),
    "ffn_gate": ((HIDDEN, HIDDEN), 1.0, ("Q4_0", "Q5_K")),
    "ffn_up": ((HIDDEN, HIDDEN), 1.0, ("Q4_1", "Q4_K")),
    "ffn_down": ((HIDDEN, HIDDEN), BRANCH, ("Q5_K", "Q6_K")),
}
# The `gguf` package cannot quantise to these, so their blocks are random. This gives the place of
# a block's f16 scales, and the ratio between them that centres its values on zero.
K_SCALES = {"Q4_K": (0, [1.0, 7.5]), "Q5_K": (0, [1.0, 15.5]), "Q6_K": (208, [1.0])}


def add_matrix(
    writer: Any, rng: Any, name: str, shape: tuple[int, int], deviation: float, kind: str
) -> None:
    stored = gguf.GGMLQuantizationType[kind]
    if kind in K_SCALES:
        at, ratio = K_SCALES[kind]
        size = gguf.GGML_QUANT_SIZES[stored][1]
        data = rng.randint(0, 256, (math.prod(shape) // 256, size)).astype(np.uint8)
        scales = rng.uniform(0.5, 1.5, (len(data), 1)) * ratio
        place = slice(at, at + 2 * len(ratio))
        data[:, place] = scales.astype(np.float16).view(np.uint8)
        scales *= deviation / gguf.dequantize(data, stored).std()
        data[:, place] = scales.astype(np.float16).view(np.uint8)
    else:
        data = gguf.quantize(rng.normal(0, deviation, shape).astype(np.float32), stored)
    writer.add_tensor(f"{name}.weight", data.reshape(shape[0], -1), raw_dtype=stored)


def add_weights(writer: Any) -> None:
    rng = np.random.RandomState(5)

    def add_norm(name: str) -> None:
        writer.add_tensor(f"{name}.weight", rng.uniform(0.5, 1.5, HIDDEN).astype(np.float32))

    add_matrix(writer, rng, "token_embd", (VOCABULARY, HIDDEN), EMBEDDING_RMS, "Q4_K")
    for layer in range(2):
        add_norm(f"blk.{layer}.attn_norm")
        add_norm(f"blk.{layer}.ffn_norm")
        for name, (shape, gain, kinds) in LAYER.items():
            deviation = gain / math.sqrt(shape[1])
            add_matrix(writer, rng, f"blk.{layer}.{name}", shape, deviation, kinds[layer])
    add_norm("output_norm")
    add_matrix(writer, rng, "output", (VOCABULARY, HIDDEN), LOGIT_STD / math.sqrt(HIDDEN), "Q6_K")


def add_vocabulary(writer: Any) -> None:
    """Pieces learned from the gate's prompts. Rare characters are left to the byte tokens."""
    fixed = {"<unk>": gguf.TokenType.UNKNOWN}
    fixed |= dict.fromkeys(("<s>", "</s>"), gguf.TokenType.CONTROL)
    fixed |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    fixed |= {"[INST]": gguf.TokenType.CONTROL, "[/INST]": gguf.TokenType.USER_DEFINED}
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    texts = json.loads((ROOT / "proof" / "prompts.json").read_text(encoding="utf-8"))
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY - len(fixed), show_progress=False)
    learner.train_from_iterator(
        [text.encode("ascii", "ignore").decode() for text in texts], trainer
    )
    learned = learner.get_vocab()
    pieces = sorted(learned, key=learned.get)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*fixed, *pieces])
    writer.add_token_scores([0.0] * len(fixed) + [-float(rank) for rank in range(len(pieces))])
    writer.add_token_types([*fixed.values()] + [gguf.TokenType.NORMAL] * len(pieces))
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(INSTRUCTION_TEMPLATE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "fixtures", metavar="DIR")
    path = parser.parse_args().out / "tiny-llama.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(32768)
    writer.add_block_count(2)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_DIM)
    writer.add_value_length(HEAD_DIM)
    writer.add_rope_dimension_count(HEAD_DIM)
    writer.add_rope_freq_base(50000.0)
    writer.add_layer_norm_rms_eps(1e-5)
    add_vocabulary(writer)
    add_weights(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    print(f"wrote {path}")


if __name__ == "__main__":
    main()
