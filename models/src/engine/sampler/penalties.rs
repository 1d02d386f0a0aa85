//! Lowers the logits of the tokens that a sequence already has.

use std::collections::HashMap;

use opsel_ops::{Error, Result};

/// Penalties for repeating a token. The default is none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalties {
    repetition: f32,
    presence: f32,
    frequency: f32,
}

impl Default for Penalties {
    fn default() -> Self {
        Self { repetition: 1.0, presence: 0.0, frequency: 0.0 }
    }
}

impl Penalties {
    /// Divides the logit of each token of the prompt and of the continuation by `repetition`, or multiplies it if it is
    /// negative, as `transformers` does.
    pub fn repetition(self, repetition: f32) -> Result<Self> {
        if !(repetition > 0.0 && repetition.is_finite()) {
            return Err(Error::input(format!("the repetition penalty is {repetition}; expected a number above 0")));
        }
        Ok(Self { repetition, ..self })
    }

    /// Subtracts `presence` from the logit of each token that has been generated.
    pub fn presence(self, presence: f32) -> Result<Self> {
        finite("presence", presence).map(|presence| Self { presence, ..self })
    }

    /// Subtracts `frequency` from a token's logit for each time that it has been generated.
    pub fn frequency(self, frequency: f32) -> Result<Self> {
        finite("frequency", frequency).map(|frequency| Self { frequency, ..self })
    }
}

fn finite(name: &str, value: f32) -> Result<f32> {
    value
        .is_finite()
        .then_some(value)
        .ok_or_else(|| Error::input(format!("the {name} penalty is {value}; expected a number")))
}

pub(super) struct History {
    penalties: Penalties,
    /// Each token of the sequence, and how often it was generated.
    seen: HashMap<u32, u32>,
}

impl History {
    /// `None` when there is no penalty.
    pub fn new(penalties: Penalties, prompt: &[u32]) -> Option<Self> {
        (penalties != Penalties::default())
            .then(|| Self { penalties, seen: prompt.iter().map(|&id| (id, 0)).collect() })
    }

    pub fn push(&mut self, id: u32) {
        *self.seen.entry(id).or_default() += 1;
    }

    pub fn apply(&self, logits: &mut [f32]) {
        let Penalties { repetition, presence, frequency } = self.penalties;
        for (&id, &times) in &self.seen {
            let logit = &mut logits[id as usize];
            *logit = if *logit < 0.0 { *logit * repetition } else { *logit / repetition };
            *logit -= frequency * times as f32 + if times > 0 { presence } else { 0.0 };
        }
    }
}
