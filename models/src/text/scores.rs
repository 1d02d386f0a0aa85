//! SentencePiece's way to join characters into pieces.
//!
//! A list of merges cannot stand in for it: among pieces of one score the leftmost is joined first, and a piece of n
//! characters can take n merges.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use tokenizers::{Model, Token};

/// The order of a vocabulary's pieces.
pub(crate) struct Scores {
    /// For each id, the number of pieces whose score is lower.
    ranks: Vec<u32>,
    /// What stands for a byte that has no token.
    unknown: Option<u32>,
}

/// The end of a piece that has been joined to the one before it.
const JOINED: usize = 0;

impl Scores {
    pub fn new(scores: &[f64], unknown: Option<u32>) -> Self {
        let mut sorted = scores.to_vec();
        sorted.sort_by(f64::total_cmp);
        let rank = |score: &f64| sorted.partition_point(|other| other < score) as u32;
        Self { ranks: scores.iter().map(rank).collect(), unknown }
    }

    /// Joins the two neighbours that make the piece of the highest score, until no two make one.
    pub(super) fn tokenize(&self, vocabulary: &impl Model, text: &str) -> tokenizers::Result<Vec<Token>> {
        // By the byte at which a piece starts: where it ends, and where the piece before it starts.
        let (mut ends, mut before) = (vec![JOINED; text.len() + 1], vec![None; text.len() + 1]);
        for (start, char) in text.char_indices() {
            ends[start] = start + char.len_utf8();
            before[ends[start]] = Some(start);
        }
        let pair = |ends: &[usize], start: usize| {
            let end = Some(ends[ends[start]]).filter(|&end| end != JOINED)?;
            let id = vocabulary.token_to_id(&text[start..end])?;
            Some((self.ranks[id as usize], Reverse(start), end))
        };
        let mut pairs: BinaryHeap<_> = text.char_indices().filter_map(|(start, _)| pair(&ends, start)).collect();
        while let Some((_, Reverse(start), end)) = pairs.pop() {
            let middle = ends[start];
            if middle != JOINED && ends[middle] == end {
                (ends[start], ends[middle], before[end]) = (end, JOINED, Some(start));
                pairs.extend(before[start].into_iter().chain([start]).filter_map(|start| pair(&ends, start)));
            }
        }

        let mut tokens = Vec::new();
        for (start, end) in ends.into_iter().enumerate().filter(|&(_, end)| end != JOINED) {
            let (piece, token) = (&text[start..end], |id| Token::new(id, String::new(), (start, end)));
            let of_byte = |byte: u8| vocabulary.token_to_id(&format!("<0x{byte:02X}>"));
            let whole = vocabulary.token_to_id(piece).map(|id| vec![id]);
            let ids = whole.or_else(|| piece.bytes().map(of_byte).collect()).or(self.unknown.map(|id| vec![id]));
            tokens.extend(ids.ok_or_else(|| format!("it has no token for {piece:?}"))?.into_iter().map(token));
        }
        Ok(tokens)
    }
}
