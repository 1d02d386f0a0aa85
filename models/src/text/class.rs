//! The tokenizer classes of `transformers` that name special tokens where the files do not.

use opsel_ops::Result;
use serde_json::Value;

use super::TOKENIZER;
use crate::files::{Config, Files};

const END_OF_TEXT: &str = "<|endoftext|>";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Class {
    Gemma,
    Gpt2,
    Llama,
    Qwen2,
}

impl Class {
    /// Some model types overrule the class that the files declare, and some supply one where they declare none.
    pub fn choose(files: &Files, settings: &Config, model: &Config) -> Result<Option<Self>> {
        let declared: Option<String> = settings.get("tokenizer_class")?.or(model.get("tokenizer_class")?);
        let model_type = model.value("model_type").and_then(Value::as_str).unwrap_or_default();
        Ok(match (model_type, declared.as_deref().map(|name| name.trim_end_matches("Fast"))) {
            ("mistral" | "ministral" | "mixtral" | "phi3" | "granite" | "olmo2" | "olmo3" | "stablelm", _) => None,
            ("qwen2", _) | ("qwen3" | "qwen2_moe" | "qwen3_moe", None) | (_, Some("Qwen2Tokenizer")) => {
                Some(Self::Qwen2)
            }
            ("gemma" | "gemma2" | "gemma3" | "gemma3_text", None) | (_, Some("GemmaTokenizer")) => Some(Self::Gemma),
            ("gpt2" | "phi" | "starcoder2", None) | (_, Some("GPT2Tokenizer")) => Some(Self::Gpt2),
            // Byte-level tokenizers are often saved under this name, which does not fit them.
            (_, Some("LlamaTokenizer")) => {
                Some(Self::Llama).filter(|_| !files.text(TOKENIZER).is_ok_and(|json| json.is_some_and(is_byte_level)))
            }
            _ => None,
        })
    }

    pub fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("unk_token", "<unk>"),
                ("pad_token", "<pad>"),
                ("mask_token", "<mask>"),
            ],
            Self::Gpt2 => &[("bos_token", END_OF_TEXT), ("eos_token", END_OF_TEXT), ("unk_token", END_OF_TEXT)],
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Qwen2 => &[("eos_token", END_OF_TEXT), ("unk_token", END_OF_TEXT), ("pad_token", END_OF_TEXT)],
        }
    }
}

fn is_byte_level(json: String) -> bool {
    json.contains("\"ByteLevel\"")
}
