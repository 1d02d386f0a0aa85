//! Ends a text at the first of some strings, which may span tokens.

use opsel_ops::{Error, Result};

/// Passes a text on piece by piece, up to its first stop string. How the text is cut into pieces makes no difference.
#[derive(Clone, Debug, Default)]
pub struct StopStrings {
    stops: Vec<String>,
    /// The end of the text, which may be the start of a stop string.
    held: String,
    has_stopped: bool,
}

impl StopStrings {
    /// Watches for any of `stops`.
    pub fn new(stops: Vec<String>) -> Result<Self> {
        if stops.iter().any(String::is_empty) {
            return Err(Error::input("a stop string is empty; it needs at least one character"));
        }
        Ok(Self { stops, ..Self::default() })
    }

    /// Takes the next piece, and returns the text that is now sure to come before any stop string.
    pub fn push(&mut self, piece: &str) -> String {
        if self.has_stopped {
            return String::new();
        }
        let mut text = std::mem::take(&mut self.held) + piece;
        let matches = self.stops.iter().filter_map(|stop| text.find(stop).map(|start| (start + stop.len(), start)));
        if let Some((_, start)) = matches.min() {
            self.has_stopped = true;
            text.truncate(start);
        } else if let Some(start) = text.char_indices().map(|(at, _)| at).find(|&at| self.may_start(&text[at..])) {
            self.held = text.split_off(start);
        }
        text
    }

    /// Whether `piece` and then `held`, from [`TextStream::held`](crate::TextStream::held), would reach a stop string.
    /// The stream should then be finished.
    pub fn would_stop(&self, piece: &str, held: &str) -> bool {
        !held.is_empty() && self.stops.iter().any(|stop| [&self.held, piece, held].concat().contains(stop))
    }

    /// Whether the text has reached a stop string. The caller then cancels its request.
    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// The text that was held back, once no more will come.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }

    fn may_start(&self, text: &str) -> bool {
        self.stops.iter().any(|stop| stop.starts_with(text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_ends_at_the_same_place_however_it_is_cut() {
        for (text, expected, stops) in [("añabcd!", "aña", true), ("é\n\né", "é", true), ("xéab", "xéab", false)]
        {
            for size in 1..8 {
                let mut watcher = StopStrings::new(["abcd", "bc", "\n\n"].map(str::to_owned).into()).unwrap();
                let pieces = Vec::from_iter(text.chars());
                let shown: String = pieces.chunks(size).map(|piece| watcher.push(&String::from_iter(piece))).collect();
                assert_eq!((&*(shown + &watcher.finish()), watcher.has_stopped()), (expected, stops));
            }
        }
    }
}
