//! RoPE's settings in `config.json`, and the frequencies that follow from them.

use std::f64::consts::TAU;

use opsel_ops::extended::RopePartial;
use opsel_ops::{Error, Result, RopeCosSinCache, RopeFrequencies, RopeFromCache, RopeNeox};
use serde_json::{Value, json};

use crate::{Config, OpCounts, RopePath};

const MAX_HEAD_DIM: usize = 1 << 16;
const SHARE: &str = "partial_rotary_factor";
/// The keys of a RoPE section that some type reads. `transformers` ignores those of the other types.
const READ: [&str; 16] = [
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "factor",
    "high_freq_factor",
    "long_factor",
    "low_freq_factor",
    "mscale",
    "mscale_all_dim",
    "original_max_position_embeddings",
    SHARE,
    "rope_theta",
    "rope_type",
    "short_factor",
    "truncate",
    "type",
];
/// Keys of published sections that have no effect on text in `transformers`. Those of `mrope` place images.
const IGNORED: [&str; 6] = [
    "attn_factor",
    "extrapolation_factor",
    "finetuned",
    "max_position_embeddings",
    "mrope_interleaved",
    "mrope_section",
];

/// The rotation that a config asks for: plain, `proportional`, or scaled as `linear`, `dynamic`, `llama3`, `yarn` or
/// `longrope`.
#[derive(Clone, Debug, PartialEq)]
pub struct RopeConfig {
    pub(super) head_dim: usize,
    inverse_frequencies: Vec<f32>,
    attention_factor: f32,
    /// With `longrope`: a length, and the frequencies of every sequence that is longer.
    long: Option<(usize, Vec<f32>)>,
    max_positions: usize,
}

impl RopeConfig {
    /// Reads `rope_theta` and `rope_scaling` or `rope_parameters`, in each spelling that `transformers` takes. `config`
    /// may also be such a section itself. The rotation must be of whole heads, and one for all layers.
    pub fn parse(config: &Config, head_dim: usize, max_positions: usize) -> Result<Self> {
        Self::read(config, None, false, head_dim, max_positions)
    }

    /// Like [`RopeConfig::parse`], for the layers of one of the config's `layer_types`, such as `full_attention`. With a
    /// `partial_rotary_factor`, only the start of each head turns.
    pub fn parse_for(config: &Config, layer_type: &str, head_dim: usize, max_positions: usize) -> Result<Self> {
        Self::read(config, Some(layer_type), true, head_dim, max_positions)
    }

    /// A rotation that no config spells. Pair `i` of a head turns by `inverse_frequencies[i]` radians for each position,
    /// and cosines and sines are multiplied by `attention_factor`. With too few pairs, only the start of a head turns.
    pub fn from_frequencies(
        head_dim: usize,
        inverse_frequencies: Vec<f32>,
        attention_factor: f32,
        max_positions: usize,
    ) -> Result<Self> {
        let pairs = inverse_frequencies.len();
        if 2 * pairs > head_dim {
            return Err(Error::input(format!("{pairs} frequencies are too many for a head of {head_dim} features")));
        }
        let rope = Self { head_dim, inverse_frequencies, attention_factor, long: None, max_positions };
        rope.frequencies().map(|_| rope)
    }

    /// The object of `config` that holds RoPE's settings for a type of layer, for a model that reads more from it. It is
    /// empty when there is none. The parsers refuse a key in it that they do not know, so take those that you implement
    /// out with [`Config::without`].
    pub fn section(config: &Config, layer_type: &str) -> Result<Config> {
        parameters(config, Some(layer_type))
    }

    /// The model's limit on positions, which `linear` and `yarn` scaling raise.
    pub fn max_positions(&self) -> usize {
        self.max_positions
    }

    /// The calls of a [`Rope`](crate::Rope) with this config that rotates `rotations` tensors in a pass.
    pub fn op_counts(&self, rotations: usize) -> OpCounts {
        let table = OpCounts::default().at_set_up::<RopeCosSinCache>(1);
        match self.is_partial() {
            true => table.per_pass::<RopePartial>(rotations),
            false => {
                let direct = OpCounts::default().per_pass::<RopeNeox>(rotations).only_on(RopePath::Direct);
                table.per_pass::<RopeFromCache>(rotations).only_on(RopePath::Cache).or(direct)
            }
        }
    }

    pub(crate) fn read(
        config: &Config,
        layer_type: Option<&str>,
        may_be_partial: bool,
        head_dim: usize,
        max_positions: usize,
    ) -> Result<Self> {
        let parameters = parameters(config, layer_type)?;
        let source = |key| if parameters.value(key).is_some() { &parameters } else { config };
        let type_key = if parameters.value("rope_type").is_some() { "rope_type" } else { "type" };
        let kind = parameters.get::<String>(type_key)?;
        // With neither a section nor a type, `parameters` may be all the settings of a model.
        if kind.is_some() || ["rope_scaling", "rope_parameters"].iter().any(|key| is_set(config, key)) {
            let is_known = |key: &&str| READ.contains(key) || IGNORED.contains(key);
            parameters.refuse(&Vec::from_iter(parameters.keys().filter(|key| !is_known(key))))?;
        }
        // `proportional` keeps the pairs and the frequencies of a whole head, and stops all but its share of them.
        let (share, moving) = match source(SHARE).positive(SHARE)?.unwrap_or(1.0) {
            share if kind.as_deref() == Some("proportional") && share <= 1.0 => (1.0, share),
            share => (share, 1.0),
        };
        let turned = (head_dim as f64 * share) as usize;
        let fits = turned.is_multiple_of(2) && (2..=head_dim.min(MAX_HEAD_DIM)).contains(&turned);
        if share == 1.0 && !fits {
            return Err(config.error("head_dim", format!("is {head_dim}; RoPE needs it even, up to {MAX_HEAD_DIM}")));
        } else if share != 1.0 && !may_be_partial {
            return Err(source(SHARE).error(SHARE, format!("is {share}, but this architecture turns whole heads")));
        } else if !fits {
            let problem =
                format!("is {share}, so {turned} of a head's {head_dim} features turn; RoPE needs pairs of them");
            return Err(source(SHARE).error(SHARE, problem));
        }
        let theta = source("rope_theta").positive("rope_theta")?.unwrap_or(10_000.0);

        let inverse_frequencies = periods(theta, turned / 2).map(f32::recip).collect();
        let mut rope = Self { head_dim, inverse_frequencies, attention_factor: 1.0, long: None, max_positions };
        rope.scale(config, &parameters, type_key, theta)?;
        rope.inverse_frequencies[(turned as f64 * moving) as usize / 2..].fill(0.0);
        let wrong = |error| config.error("rope_theta", format!("or its scaling is wrong: {error}"));
        rope.frequencies().and(rope.long_frequencies()).map_err(wrong)?;
        Ok(rope)
    }

    pub(crate) fn is_partial(&self) -> bool {
        2 * self.inverse_frequencies.len() < self.head_dim
    }

    /// The frequencies as the RoPE ops take them.
    pub(super) fn frequencies(&self) -> Result<RopeFrequencies> {
        RopeFrequencies::new(self.inverse_frequencies.clone(), self.attention_factor)
    }

    pub(super) fn long_frequencies(&self) -> Result<Option<(usize, RopeFrequencies)>> {
        let scaled = |(past, long)| Ok((past, RopeFrequencies::new(long, self.attention_factor)?));
        self.long.clone().map(scaled).transpose()
    }

    fn scale(&mut self, config: &Config, parameters: &Config, type_key: &str, theta: f64) -> Result<()> {
        let max_positions = self.max_positions;
        let trained_positions = || -> Result<f64> {
            const KEY: &str = "original_max_position_embeddings";
            Ok(config.length(KEY)?.or(parameters.length(KEY)?).unwrap_or(max_positions) as f64)
        };
        match parameters.get::<String>(type_key)?.as_deref() {
            None | Some("default") => {}
            // It changes nothing up to `max_position_embeddings`, which stays the limit.
            Some("dynamic") => required(parameters, "factor").map(drop)?,
            Some("linear") => {
                let factor = required(parameters, "factor")?;
                self.interpolate(factor, |_, _| 1.0);
                self.reach(max_positions as f64 * factor);
            }
            Some("proportional") => self.interpolate(parameters.positive("factor")?.unwrap_or(1.0), |_, _| 1.0),
            Some("llama3") => self.llama3(parameters, trained_positions()?)?,
            Some("yarn") if !parameters.has("long_factor") => self.yarn(parameters, theta, trained_positions()?)?,
            // Early Phi-3 configs have the other two names.
            Some("longrope" | "su" | "yarn") => self.longrope(parameters, theta, trained_positions()?)?,
            Some(other) => {
                let supported = "default, linear, dynamic, llama3, yarn, longrope and proportional";
                return Err(
                    parameters.error(type_key, format!("is {other:?}; the supported RoPE types are {supported}"))
                );
            }
        }
        Ok(())
    }

    fn reach(&mut self, positions: f64) {
        self.max_positions = self.max_positions.max(positions as usize);
    }

    /// Slows each pair by a factor of its own, from one list within the trained length and from another beyond it.
    fn longrope(&mut self, parameters: &Config, theta: f64, trained_positions: f64) -> Result<()> {
        let pairs = self.inverse_frequencies.len();
        let slowed = |key| match parameters.get::<Vec<f32>>(key)?.ok_or_else(|| parameters.missing(key))? {
            factors if factors.len() == pairs => {
                Ok(periods(theta, pairs).zip(factors).map(|(period, factor)| (period * factor).recip()).collect())
            }
            factors => Err(parameters.error(key, format!("has {} numbers; expected {pairs}", factors.len()))),
        };
        self.inverse_frequencies = slowed("short_factor")?;
        self.long = Some((trained_positions as usize, slowed("long_factor")?));
        let factor = parameters.positive("factor")?.unwrap_or(self.max_positions as f64 / trained_positions);
        let derived_factor = (1.0 + factor.max(1.0).ln() / trained_positions.ln()).sqrt();
        self.attention_factor = parameters.positive("attention_factor")?.unwrap_or(derived_factor) as f32;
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
    fn yarn(&mut self, parameters: &Config, theta: f64, trained_positions: f64) -> Result<()> {
        let factor = match parameters.positive("factor")? {
            Some(factor) => factor,
            None if parameters.has("factor") => self.max_positions as f64 / trained_positions,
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
        self.reach(trained_positions * factor);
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

/// The object that holds the scaling of this type of layer. It is empty when there is none.
fn parameters(config: &Config, layer_type: Option<&str>) -> Result<Config> {
    let by_type =
        |section: &Config| section.entries().find(|(_, value)| value.is_object()).map(|(key, _)| key.to_owned());
    let scaling = config.section("rope_scaling")?.filter(|scaling| scaling.entries().next().is_some());
    let parameters = match (scaling, config.section("rope_parameters")?) {
        (Some(_), Some(parameters)) if by_type(&parameters).is_some() => {
            return Err(
                config.error("rope_scaling", "is set, but `rope_parameters` has a section for each type of layer")
            );
        }
        (Some(parameters), _) | (None, Some(parameters)) => parameters,
        // At the top of a `config.json` a `type` or a `factor` is no setting of RoPE.
        (None, None) if config.has("model_type") || config.has("architectures") => {
            return Config::from_value("", json!({}));
        }
        (None, None) => return Ok(config.clone()),
    };
    match (by_type(&parameters), layer_type) {
        (None, _) => Ok(parameters),
        (Some(_), Some(layer_type)) => match parameters.entries().find(|(_, it)| !it.is_object() && !it.is_null()) {
            Some((key, _)) => {
                Err(parameters.error(key, "stands beside the sections for types of layer, where it is not read"))
            }
            None => parameters.section(layer_type)?.ok_or_else(|| parameters.missing(layer_type)),
        },
        (Some(key), None) => {
            Err(parameters.error(&key, "sets RoPE for one type of layer, which this architecture cannot"))
        }
    }
}

fn is_set(config: &Config, section: &str) -> bool {
    config.value(section).and_then(Value::as_object).is_some_and(|fields| !fields.is_empty())
}

/// The positions in which each pair turns by one radian. They are rounded where `transformers` rounds: at position
/// 100,000 the last bit of a frequency turns the angle by 0.01.
fn periods(theta: f64, pairs: usize) -> impl Iterator<Item = f32> {
    (0..pairs).map(move |pair| theta.powf(f64::from(pair as f32 / pairs as f32)) as f32)
}

fn required(parameters: &Config, key: &str) -> Result<f64> {
    parameters.positive(key)?.ok_or_else(|| parameters.missing(key))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(section: Value) -> Result<RopeConfig> {
        RopeConfig::parse(&Config::from_value("config.json", json!({"rope_scaling": section})).unwrap(), 8, 10)
    }

    #[test]
    fn a_key_that_nothing_reads_is_refused_unless_transformers_ignores_it() {
        for key in ["llama_4_scaling_beta", "alpha", "short_mscale"] {
            for section in [json!({"type": "linear", "factor": 2, key: 0.1}), json!({key: 0.1})] {
                assert!(parse(section).unwrap_err().to_string().contains(&format!("`rope_scaling.{key}`")));
            }
        }
        let ignored = json!({"type": "default", "mrope_section": [1, 1, 2], "finetuned": true, "beta_fast": 32});
        assert_eq!(parse(ignored).unwrap(), parse(json!({})).unwrap());
    }

    #[test]
    fn proportional_stops_the_slow_pairs_of_a_whole_head() {
        let section = json!({"rope_type": "proportional", "rope_theta": 16, "partial_rotary_factor": 0.5, "factor": 2});
        assert_eq!(
            parse(section).unwrap(),
            RopeConfig::from_frequencies(8, vec![0.5, 0.25, 0.0, 0.0], 1.0, 10).unwrap()
        );
        assert!(RopeConfig::from_frequencies(4, vec![1.0; 3], 1.0, 10).is_err());
        assert!(RopeConfig::from_frequencies(4, vec![f32::NAN], 1.0, 10).is_err());
    }

    #[test]
    fn a_section_keeps_its_scaling_and_each_type_of_layer_has_its_own() {
        let full = json!({"rope_type": "linear", "factor": 8, "rope_theta": 16});
        let sections = json!({"full_attention": full, "sliding_attention": {"rope_theta": 4}});
        let config = Config::from_value("", json!({"rope_parameters": sections})).unwrap();

        let section = RopeConfig::parse(&Config::from_value("", full).unwrap(), 4, 10).unwrap();
        assert_eq!((&section.inverse_frequencies[..], section.max_positions()), (&[0.125, 0.03125][..], 80));
        assert_eq!(RopeConfig::parse_for(&config, "full_attention", 4, 10).unwrap(), section);
        assert_eq!(RopeConfig::parse_for(&config, "sliding_attention", 4, 10).unwrap().inverse_frequencies, [1.0, 0.5]);
        assert!(RopeConfig::parse(&config, 4, 10).unwrap_err().to_string().contains("one type of layer"));
    }
}
