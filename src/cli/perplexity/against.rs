//! How far one device's predictions are from another's, at each position of a text.

use std::fmt;

use opsel_models::Tokenizer;
use serde::Serialize;

use crate::cli::Failure;

/// The positions that a report lists.
const WORST: usize = 10;
/// The tokens that are shown before each of them.
const LEAD_IN: usize = 8;

/// Two rows of log-probs for one position, compared.
pub(super) struct Comparison {
    /// The Kullback-Leibler divergence, weighted by the probabilities of the device that is trusted.
    pub kl: f64,
    /// The most likely token on the device under test, and on the trusted one.
    best: [u32; 2],
}

impl Comparison {
    pub fn of(found: &[f32], trusted: &[f32]) -> Self {
        // Each row sums to 1 only within rounding, which can be more than the divergence. The last two parts of a term
        // cancel that to first order, and keep every term from being negative.
        let term = |(&p, &q): (&f32, &f32)| {
            let (p, q) = (f64::from(p), f64::from(q));
            if p == f64::NEG_INFINITY { q.exp() } else { p.exp() * (p - q) + (q.exp() - p.exp()) }
        };
        let best = |row: &[f32]| (0..row.len()).fold(0, |best, id| if row[id] > row[best] { id } else { best }) as u32;
        Self { kl: trusted.iter().zip(found).map(term).sum::<f64>().abs(), best: [found, trusted].map(best) }
    }
}

#[derive(Serialize)]
pub(super) struct Against {
    device: &'static str,
    /// Of the same text on that device.
    perplexity: f64,
    kl_mean: f64,
    kl_p99: f64,
    /// The share of positions at which both devices have the same most likely token.
    top1_agreement: f64,
    worst: Vec<Position>,
}

#[derive(Serialize)]
struct Position {
    /// In the text's tokens, from 0.
    position: usize,
    kl: f64,
    /// The text just before it.
    before: String,
    /// The text's own token there.
    #[serde(flatten)]
    token: Token,
    top1: Token,
    against_top1: Token,
}

#[derive(Serialize)]
struct Token {
    id: u32,
    text: String,
}

impl Against {
    /// There is a comparison for each of the `ids` but the first.
    pub fn new(
        device: &'static str,
        perplexity: f64,
        comparisons: &[Comparison],
        ids: &[u32],
        tokenizer: &Tokenizer,
    ) -> Result<Self, Failure> {
        let (count, mut order) = (comparisons.len(), Vec::from_iter(0..comparisons.len()));
        order.sort_by(|&a, &b| comparisons[b].kl.total_cmp(&comparisons[a].kl));
        let describe = |&index: &usize| -> Result<_, Failure> {
            let (position, &Comparison { kl, best }) = (index + 1, &comparisons[index]);
            let lead_in = &ids[position.saturating_sub(LEAD_IN)..position];
            let before = tokenizer.decode(lead_in)?;
            // Decoded alone, a token may lose the space that it starts with.
            let token = |id: u32| -> Result<_, Failure> {
                let whole = tokenizer.decode(&[lead_in, &[id]].concat())?;
                let text =
                    whole.strip_prefix(&before).map_or_else(|| tokenizer.decode(&[id]), |it| Ok(it.to_owned()))?;
                Ok(Token { id, text })
            };
            let (token, top1, against_top1) = (token(ids[position])?, token(best[0])?, token(best[1])?);
            Ok(Position { position, kl, before, token, top1, against_top1 })
        };
        let differing = order.iter().take(WORST).filter(|&&index| comparisons[index].kl > 0.0);
        Ok(Self {
            device,
            perplexity,
            kl_mean: comparisons.iter().map(|it| it.kl).sum::<f64>() / count as f64,
            kl_p99: comparisons[order[count / 100]].kl,
            top1_agreement: comparisons.iter().filter(|it| it.best[0] == it.best[1]).count() as f64 / count as f64,
            worst: differing.map(describe).collect::<Result<_, _>>()?,
        })
    }
}

impl fmt::Display for Against {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, perplexity, kl_mean, kl_p99, top1_agreement, worst } = self;
        writeln!(f, "perplexity {perplexity:.4} on `{device}`")?;
        writeln!(f, "KL divergence from `{device}`, in nats: mean {kl_mean:.2e}, 99th percentile {kl_p99:.2e}")?;
        writeln!(f, "the most likely token is the same at {:.2}% of positions", 100.0 * top1_agreement)?;
        for Position { position, kl, before, token, top1, against_top1 } in worst {
            write!(f, "  {kl:.2e} at token {position}: {before:?} then {:?}", token.text)?;
            match top1.id == against_top1.id {
                true => writeln!(f)?,
                false => writeln!(f, "; it predicts {:?}, and `{device}` {:?}", top1.text, against_top1.text)?,
            }
        }
        Ok(())
    }
}
