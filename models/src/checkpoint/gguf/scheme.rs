//! What a kind of tokenizer does around its merges, which GGUF only names.

use opsel_ops::Result;
use serde_json::{Value, json};

use crate::files::Config;
use crate::text::words;

const PRE: &str = "tokenizer.ggml.pre";
const PREPEND: &str = "tokenizer.ggml.metaspace.prepend_scheme";

/// The JSON parts are as `tokenizer.json` writes them.
pub(super) struct Scheme {
    pub normalizer: Value,
    pub pre_tokenizer: Value,
    pub decoder: Value,
    pub prefers_whole_words: bool,
    /// Whether a character without a token becomes the tokens of its bytes.
    pub has_byte_tokens: bool,
    pub adds_bos: bool,
}

impl Scheme {
    /// Each stretch of text between added tokens gets a space before it, even one that starts with a space.
    pub fn sentence_piece(meta: &Config) -> Result<Self> {
        let prefixed = meta.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
        Ok(Self { adds_bos: states_bos(meta)?.unwrap_or(true), ..Self::pieces(prefixed) })
    }

    fn pieces(prefixed: bool) -> Self {
        let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let prefix = prefixed.then(|| json!({"type": "Prepend", "prepend": "▁"}));
        let steps = Vec::from_iter(prefix.into_iter().chain([replace(" ", "▁")]));
        Self {
            normalizer: json!({"type": "Sequence", "normalizers": steps}),
            pre_tokenizer: Value::Null,
            decoder: json!({"type": "Sequence", "decoders": [
                replace("▁", " "),
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": u8::from(prefixed), "stop": 0},
            ]}),
            prefers_whole_words: false,
            has_byte_tokens: true,
            adds_bos: true,
        }
    }

    /// For a vocabulary with merges. The file gives only a name for the way that text is cut into words.
    pub fn merged(file: &str, meta: &Config, model: &str) -> Result<Self> {
        if let Some(scheme) = meta.get::<String>(PREPEND)?.filter(|scheme| scheme != "never") {
            return Err(meta.error(PREPEND, format!("is {scheme:?}, but only \"never\" is supported with merges")));
        }
        let name = meta.get::<String>(PRE)?.unwrap_or_default();
        // Its first files deny the BOS that it needs.
        if model == "gemma4" || name == "gemma4" {
            return Ok(Self { pre_tokenizer: split(r"[^\n]+|\n+"), ..Self::pieces(false) });
        }
        // The vocabularies of the first three arms are tiktoken's, in which a word that is a token is never merged.
        let (patterns, prefers_whole_words, adds_bos) = match name.as_str() {
            "llama-bpe" | "llama3" | "llama-v3" | "falcon3" | "falcon-h1" | "midm-2.0" | "lfm2" => {
                (vec![words::llama3()], true, true)
            }
            "tekken" | "pixtral" => (vec![words::tekken()], true, true),
            "glm4" | "glm5" => (vec![words::llama3()], true, false),
            other => (patterns(file, meta, other)?, false, false),
        };
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false});
        let steps = Vec::from_iter(patterns.iter().map(|pattern| split(pattern)).chain([bytes.clone()]));
        Ok(Self {
            normalizer: Value::Null,
            pre_tokenizer: json!({"type": "Sequence", "pretokenizers": steps}),
            decoder: bytes,
            prefers_whole_words,
            has_byte_tokens: false,
            adds_bos: states_bos(meta)?.unwrap_or(adds_bos),
        })
    }
}

fn patterns(file: &str, meta: &Config, name: &str) -> Result<Vec<String>> {
    Ok(match name {
        "smaug-bpe" | "dbrx" | "chatglm-bpe" => vec![words::llama3()],
        "gpt-4o" | "llama4" | "kanana2" | "minimax-m2" => vec![words::gpt4o()],
        "qwen2" | "deepseek-r1-qwen" | "kormo" | "f2llmv2" | "megrez" | "stablelm2" | "hunyuan" | "solar-open" => {
            vec![words::qwen2()]
        }
        "kimi-k2" => vec![words::kimi()],
        "qwen35" => vec![words::qwen35()],
        "deepseek-coder" => words::deepseek_coder(),
        "deepseek-llm" => words::deepseek_llm(),
        "deepseek-v3" | "hunyuan-dense" | "joyai-llm" => words::deepseek_v3(),
        "gpt-2" | "phi-2" | "olmo" | "mpt" | "mellum" | "gigachat" | "a.x-4.0" | "trillion" | "granite-docling" => {
            vec![words::GPT2.to_owned()]
        }
        "smollm" | "starcoder" | "refact" | "command-r" | "codeshell" | "exaone" | "minerva-7b" | "mellum2" => {
            vec![words::DIGIT.to_owned(), words::GPT2.to_owned()]
        }
        "falcon" => words::signs_first("`", &[]),
        "" | "default" => {
            tracing::warn!("{file}: `{PRE}` does not say how to cut text into words; llama.cpp's guess is used");
            words::signs_first("", &[r"\p{N}+"])
        }
        _ => return Err(meta.error(PRE, format!("is {name:?}, a way to cut text into words that is not supported"))),
    })
}

fn states_bos(meta: &Config) -> Result<Option<bool>> {
    meta.get("tokenizer.ggml.add_bos_token")
}

fn split(pattern: &str) -> Value {
    json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
}
