//! Guesses a sequence's next tokens from its own earlier text.

/// A run of repeated tokens is looked at this far back.
const LONGEST_MATCH: usize = 32;
/// A sequence drafts when it has repeated at least so many tokens: the first while its drafts succeed, and more, up to
/// the second, after each that fails.
const SHORTEST_MATCH: [usize; 2] = [3, 10];

pub(super) struct Drafter {
    shortest: usize,
}

impl Default for Drafter {
    fn default() -> Self {
        Self { shortest: SHORTEST_MATCH[0] }
    }
}

impl Drafter {
    /// What followed the latest of the longest earlier copies of the text's end. A wrong draft costs time, so a short
    /// copy drafts one token, and each further token that it has repeated drafts one more.
    pub fn draft(&self, tokens: &[u32], most: usize) -> Vec<u32> {
        let Some((last, earlier)) = tokens.split_last().filter(|_| most > 0) else { return Vec::new() };
        let repeated = |end: usize| {
            let pairs = tokens[..=end].iter().rev().zip(tokens.iter().rev());
            pairs.take(LONGEST_MATCH).take_while(|(earlier, later)| earlier == later).count()
        };
        let ends = earlier.iter().enumerate().filter(|(_, token)| *token == last);
        let Some((len, end)) = ends.map(|(end, _)| (repeated(end), end)).max() else { return Vec::new() };
        // A copy that runs into the end of the text is a loop.
        tokens[end + 1..].iter().cycle().take(most.min((len + 1).saturating_sub(self.shortest))).copied().collect()
    }

    /// Learns from a draft of which `accepted` tokens were right.
    pub fn judge(&mut self, drafted: usize, accepted: usize) {
        let [least, most] = SHORTEST_MATCH;
        let change = if accepted == drafted { -1 } else { 1 + isize::from(accepted == 0) };
        self.shortest = self.shortest.saturating_add_signed(change).clamp(least, most);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_longer_copy_drafts_more() {
        let draft =
            |end: &[u32], most| Drafter::default().draft(&[&[1, 2, 3, 4, 5, 6, 7, 8, 9, 0], end].concat(), most);
        assert_eq!(draft(&[1, 2], 8), [0; 0]);
        assert_eq!(draft(&[1, 2, 3], 8), [4]);
        assert_eq!(draft(&[1, 2, 3, 4, 5], 8), [6, 7, 8]);
        assert_eq!(draft(&[1, 2, 3, 4, 5], 2), [6, 7]);
    }

    #[test]
    fn failed_drafts_make_it_wait_for_a_longer_copy() {
        let (mut drafter, text) = (Drafter::default(), [1, 2, 3, 4, 5, 6, 0, 1, 2, 3, 4]);
        drafter.judge(1, 0);
        assert_eq!(drafter.draft(&text, 8), [0; 0]);
        drafter.judge(2, 2);
        assert_eq!(drafter.draft(&text, 8), [5]);
    }
}
