//! RoPE's settings in `config.json`, and the frequencies that follow from them.

use std::f64::consts::TAU;

use opsel_ops::{Result, RopeFrequencies};

use crate::Config;

const MAX_HEAD_DIM: usize = 1 << 16;

/// The rotation that a config asks for: plain, or scaled as `linear`, `llama3` or `yarn`.
#[derive(Clone, Debug, PartialEq)]
pub struct RopeConfig {
    inverse_frequencies: Vec<f32>,
    attention_factor: f32,
}

impl RopeConfig {
    /// Reads `rope_theta` and `rope_scaling` or `rope_parameters`, in each spelling that `transformers` takes.
    pub fn parse(config: &Config, head_dim: usize, max_positions: usize) -> Result<Self> {
        if !head_dim.is_multiple_of(2) || !(2..=MAX_HEAD_DIM).contains(&head_dim) {
            return Err(config.error("head_dim", format!("is {head_dim}; RoPE needs it even, up to {MAX_HEAD_DIM}")));
        }
        let parameters = match config.section("rope_scaling")? {
            Some(scaling) if scaling.entries().next().is_some() => Some(scaling),
            _ => config.section("rope_parameters")?,
        };
        for source in parameters.iter().chain([config]) {
            if let Some(share) = source.positive("partial_rotary_factor")?.filter(|&share| share != 1.0) {
                let problem = format!("is {share}, but partial rotary embeddings are not supported");
                return Err(source.error("partial_rotary_factor", problem));
            }
        }
        let inner_theta = parameters.as_ref().map(|parameters| parameters.positive("rope_theta")).transpose()?;
        let theta = inner_theta.flatten().or(config.positive("rope_theta")?).unwrap_or(10_000.0);

        // Rounded where `transformers` rounds: at position 100,000 the last bit of a frequency turns the angle by 0.01.
        let frequency = |pair: usize| 1.0 / (theta.powf(f64::from((2 * pair) as f32 / head_dim as f32)) as f32);
        let mut rope = Self { inverse_frequencies: (0..head_dim / 2).map(frequency).collect(), attention_factor: 1.0 };
        if let Some(parameters) = &parameters {
            rope.scale(config, parameters, theta, max_positions)?;
        }
        rope.frequencies().map_err(|error| config.error("rope_theta", format!("or its scaling is wrong: {error}")))?;
        Ok(rope)
    }

    /// The frequencies as the RoPE ops take them.
    pub(crate) fn frequencies(&self) -> Result<RopeFrequencies> {
        RopeFrequencies::new(self.inverse_frequencies.clone(), self.attention_factor)
    }

    fn scale(&mut self, config: &Config, parameters: &Config, theta: f64, max_positions: usize) -> Result<()> {
        if let Some((key, _)) = parameters.entries().find(|(_, value)| value.is_object()) {
            return Err(parameters.error(key, "sets RoPE for one type of layer, which is not supported"));
        }
        let trained_positions = || -> Result<f64> {
            const KEY: &str = "original_max_position_embeddings";
            Ok(config.length(KEY)?.or(parameters.length(KEY)?).unwrap_or(max_positions) as f64)
        };
        let type_key = if parameters.value("rope_type").is_some() { "rope_type" } else { "type" };
        match parameters.get::<String>(type_key)?.as_deref() {
            None | Some("default") => {}
            Some("linear") => self.interpolate(required(parameters, "factor")?, |_, _| 1.0),
            Some("llama3") => self.llama3(parameters, trained_positions()?)?,
            Some("yarn") => self.yarn(parameters, theta, trained_positions()?, max_positions as f64)?,
            Some(other) => {
                let problem = format!("is {other:?}; the supported RoPE types are default, linear, llama3 and yarn");
                return Err(parameters.error(type_key, problem));
            }
        }
        Ok(())
    }

    /// Slows the pairs that turn only a few times within the trained length.
    fn llama3(&mut self, parameters: &Config, trained_positions: f64) -> Result<()> {
        let (low, high) = (required(parameters, "low_freq_factor")?, required(parameters, "high_freq_factor")?);
        if high < low {
            return Err(parameters.error("high_freq_factor", format!("is {high}, below `low_freq_factor` {low}")));
        }
        self.interpolate(required(parameters, "factor")?, |_, frequency| {
            let turns = trained_positions * frequency / TAU;
            (high - turns) / (high - low)
        });
        Ok(())
    }

    /// Like llama3, but the ramp is linear in the pair's index, and cos and sin are scaled up.
    fn yarn(&mut self, parameters: &Config, theta: f64, trained_positions: f64, max_positions: f64) -> Result<()> {
        let factor = match parameters.positive("factor")? {
            Some(factor) => factor,
            None if parameters.has("factor") => max_positions / trained_positions,
            None => return Err(parameters.missing("factor")),
        };
        let nonzero = |key| -> Result<Option<f64>> { Ok(parameters.get(key)?.filter(|&value: &f64| value != 0.0)) };
        let magnitude = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let derived_factor = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
            (Some(mscale), Some(all_dim)) => magnitude(mscale) / magnitude(all_dim),
            _ => magnitude(1.0),
        };
        self.attention_factor = parameters.positive("attention_factor")?.unwrap_or(derived_factor) as f32;

        let pairs = self.inverse_frequencies.len() as f64;
        let pair_that_turns = |turns: f64| pairs * (trained_positions / (turns * TAU)).ln() / theta.ln();
        let mut first = pair_that_turns(nonzero("beta_fast")?.unwrap_or(32.0));
        let mut last = pair_that_turns(nonzero("beta_slow")?.unwrap_or(1.0));
        if parameters.get("truncate")?.unwrap_or(true) {
            (first, last) = (first.floor(), last.ceil());
        }
        (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
        let width = if first == last { 0.001 } else { last - first };
        self.interpolate(factor, |pair, _| (pair as f64 - first) / width);
        Ok(())
    }

    /// Moves each frequency towards itself ÷ `factor`, by a share from 0 to 1 that depends on its index and value.
    fn interpolate(&mut self, factor: f64, share: impl Fn(usize, f64) -> f64) {
        for (pair, frequency) in self.inverse_frequencies.iter_mut().enumerate() {
            let plain = f64::from(*frequency);
            let share = share(pair, plain).clamp(0.0, 1.0);
            *frequency = (plain * (1.0 - share) + plain / factor * share) as f32;
        }
    }
}

fn required(parameters: &Config, key: &str) -> Result<f64> {
    parameters.positive(key)?.ok_or_else(|| parameters.missing(key))
}
