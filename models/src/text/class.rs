//! The tokenizer classes for which `transformers` keeps only the vocabulary, the merges and the post-processor of
//! `tokenizer.json`, and builds the rest anew.

use opsel_ops::Result;
use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::models::bpe::BPE;
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper};

use super::TOKENIZER;
use super::settings::Settings;
use crate::files::{Config, Files};

const END_OF_TEXT: &str = "<|endoftext|>";
const QWEN2_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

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

    /// The tokenizer, as yet with no added token, and the added tokens of `json`.
    pub fn build(
        self,
        json: &str,
        settings: &Settings,
    ) -> tokenizers::Result<(tokenizers::Tokenizer, Vec<(u32, AddedToken)>)> {
        #[derive(Deserialize)]
        struct Kept {
            model: BPE,
            post_processor: Option<PostProcessorWrapper>,
            #[serde(default)]
            added_tokens: Vec<Numbered>,
        }
        #[derive(Deserialize)]
        struct Numbered {
            id: u32,
            #[serde(flatten)]
            token: AddedToken,
        }
        let Kept { mut model, post_processor, added_tokens } = serde_json::from_str(json)?;
        let sentencepiece = matches!(self, Self::Gemma | Self::Llama);
        (model.byte_fallback, model.fuse_unk, model.ignore_merges) = (sentencepiece, sentencepiece, false);
        (model.dropout, model.unk_token) = (None, model.unk_token.take().filter(|_| self == Self::Gemma));

        let [normalizer, pre_tokenizer, decoder] = self.stages(&settings.config)?.map(|stage| stage.to_string());
        let mut tokenizer = tokenizers::Tokenizer::new(model);
        tokenizer
            .with_normalizer(serde_json::from_str::<Option<NormalizerWrapper>>(&normalizer)?)
            .with_pre_tokenizer(serde_json::from_str::<Option<PreTokenizerWrapper>>(&pre_tokenizer)?)
            .with_decoder(serde_json::from_str::<Option<DecoderWrapper>>(&decoder)?)
            .with_post_processor(post_processor);
        Ok((tokenizer, added_tokens.into_iter().map(|Numbered { id, token }| (id, token)).collect()))
    }

    /// The normaliser, the pre-tokenizer and the decoder, as `tokenizer.json` would spell them.
    fn stages(self, settings: &Config) -> Result<[Value; 3]> {
        let prefix_space = settings.get("add_prefix_space")?.unwrap_or(self == Self::Llama);
        let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let split =
            |pattern, behavior| json!({"type": "Split", "pattern": pattern, "behavior": behavior, "invert": false});
        let bytes = |use_regex| json!({"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": true, "use_regex": use_regex});
        let pieces = |stripped: bool| {
            let strip = json!({"type": "Strip", "content": " ", "start": u8::from(stripped), "stop": 0});
            json!({"type": "Sequence", "decoders": [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]})
        };
        Ok(match self {
            Self::Gemma => [replace(" ", "▁"), split(json!({"String": " "}), "MergedWithPrevious"), pieces(false)],
            Self::Gpt2 => [Value::Null, bytes(true), bytes(true)],
            Self::Llama => {
                let scheme = match (prefix_space, settings.get("legacy")?) {
                    (false, _) => "never",
                    (true, Some(true)) => "always",
                    (true, _) => "first",
                };
                let spaces = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
                [Value::Null, spaces, pieces(prefix_space)]
            }
            Self::Qwen2 => {
                let words = [split(json!({"Regex": QWEN2_WORDS}), "Isolated"), bytes(false)];
                [json!({"type": "NFC"}), json!({"type": "Sequence", "pretokenizers": words}), bytes(true)]
            }
        })
    }
}

fn is_byte_level(json: String) -> bool {
    json.contains("\"ByteLevel\"")
}
