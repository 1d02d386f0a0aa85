//! The tokens that stay whole and those that end generation. Converters often leave these untyped or unnamed, so
//! llama.cpp knows the usual ones by their text, and so does this.

use std::collections::{BTreeMap, HashMap};

use opsel_ops::Result;
use tokenizers::AddedToken;

use super::Gguf;
use super::header::Array;
use super::vocabulary::TOKENS;
use crate::text::turns;

const TYPES: &str = "tokenizer.ggml.token_type";
/// Ollama's converter keeps the list that `generation_config.json` has.
const EOS_LIST: &str = "tokenizer.ggml.eos_token_ids";

/// Of the types of token: two that decoding leaves out, and one that is only kept whole.
const UNKNOWN: f64 = 2.0;
const CONTROL: f64 = 3.0;
const USER_DEFINED: f64 = 4.0;

/// The markers for filling in code: the names of their keys, their usual texts, and whether they end generation.
const FILLING: [(&[&str], &str, bool); 6] = [
    (
        &["fim_pre", "prefix"],
        "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
        false,
    ),
    (
        &["fim_suf", "suffix"],
        "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
        false,
    ),
    (
        &["fim_mid", "middle"],
        "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>",
        false,
    ),
    (&["fim_pad"], "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]", true),
    (&["fim_rep"], "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>", true),
    (&["fim_sep"], "<|file_sep|>", true),
];
/// The parts of GPT-OSS's messages, without which a reader cannot tell its reasoning from its answer.
const CHANNELS: [&str; 4] = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"];

/// The id of each token that could be a marker.
type Ids<'a> = HashMap<&'a str, u32>;

fn ids<'a>(tokens: &[&'a str]) -> Ids<'a> {
    tokens.iter().copied().zip(0..).filter(|(token, _)| token.ends_with(['>', ']', '['])).collect()
}

impl Gguf {
    pub(super) fn stop_tokens(&self) -> Result<Vec<u32>> {
        let tokens = self.array(TOKENS, Array::strings)?.unwrap_or_default();
        let ids = ids(&tokens);
        let has = |token: &str| ids.contains_key(token);
        let mut stops: Vec<u32> = turns::ends(has).into_iter().map(|token| ids[token]).collect();
        for name in ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"] {
            stops.extend(self.token_id(name)?);
        }
        stops.extend(self.filling(&ids)?.into_iter().filter(|&(_, ends)| ends).map(|(token, _)| ids[token]));
        stops.extend(self.listed_ids(EOS_LIST)?);
        let within_turn = ids.get("<|end|>").filter(|_| turns::has_channels(has));
        stops.retain(|id| Some(id) != within_turn);
        Ok(stops)
    }

    pub(super) fn listed_ids(&self, key: &str) -> Result<Vec<u32>> {
        let listed = self.array(key, Array::numbers)?.unwrap_or_default();
        Ok(listed.into_iter().filter(|&id| id >= 0.0).map(|id| id as u32).collect())
    }

    /// The tokens that stay whole. `bounds` are BOS and EOS, which a template writes as text.
    pub(super) fn added_tokens(&self, tokens: &[&str], bounds: &[&str]) -> Result<Vec<AddedToken>> {
        let ids = ids(tokens);
        let has = |token: &str| ids.contains_key(token);
        let types = self.numbers(TYPES, tokens.len())?.unwrap_or_default();
        let typed = tokens.iter().zip(types).filter(|(_, kind)| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
        // For each, whether decoding leaves it out.
        let mut added: BTreeMap<&str, bool> = typed.map(|(&token, kind)| (token, kind != USER_DEFINED)).collect();
        if turns::has_html(has) {
            added.remove("</s>");
        }
        let known = turns::ends(has).into_iter().chain(self.filling(&ids)?.into_iter().map(|(token, _)| token));
        added.extend(known.map(|token| (token, true)));
        added.extend(bounds.iter().map(|&token| (token, true)));
        let shown = CHANNELS.into_iter().chain(turns::has_channels(has).then_some("<|end|>"));
        added.extend(shown.filter(|token| has(token)).map(|token| (token, false)));

        // Phi-3's markers swallow the blanks that follow them, for which GGUF has no field.
        let name = self.scalars.get::<String>("general.name")?.unwrap_or_default().to_lowercase();
        let is_phi3 = name.contains("phi-3") || name.contains("phi3");
        let strips = |token| is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&token);
        let token = |(token, special)| AddedToken::from(token, special).normalized(false).rstrip(strips(token));
        Ok(added.into_iter().map(token).collect())
    }

    /// The markers for filling in code that no key names, and whether each ends generation.
    fn filling(&self, ids: &Ids) -> Result<Vec<(&'static str, bool)>> {
        let mut found = Vec::new();
        for (names, texts, ends) in FILLING {
            let named = names.iter().map(|name| self.token_id(name)).collect::<Result<Vec<_>>>()?;
            if named.iter().all(Option::is_none) {
                found.extend(texts.split(' ').filter(|text| ids.contains_key(text)).map(|text| (text, ends)));
            }
        }
        Ok(found)
    }
}
