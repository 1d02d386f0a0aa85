//! What a diff of modules found.

use std::fmt;

use opsel_ops::{DeviceInfo, Precision};
use serde::Serialize;

use super::distance::UNBOUNDED;
use crate::blind_spots::not_reached;
use crate::{NearTie, Verdict};

/// Stands for a module's name where the model's own result is compared.
pub(super) const LOGITS: &str = "logits";

/// Which of a module's activations was compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    /// What it takes.
    Input,
    /// What it gives.
    Output,
}

/// One side of one of the oracle's modules, against the model's.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ComparedModule {
    /// The oracle's name for it, such as `model.layers.3.mlp.down_proj`, or `logits`.
    pub module: String,
    /// The layer that it is, or lies in.
    pub layer: Option<usize>,
    /// What was compared.
    pub side: Side,
    /// The op of the model's call that stands for it. This and the next are empty if no call does.
    pub op: &'static str,
    /// That call's provider.
    pub provider: &'static str,
    /// That call's site.
    pub site: String,
    /// The forward pass, of which a prompt has only one.
    pub step: u64,
    /// The length of that prompt.
    pub prompt_tokens: usize,
    /// That call's arguments, with their types and shapes.
    pub arguments: String,
    /// The root mean square of the worst row's errors, over that of the oracle's row. A NaN counts as `f32::MAX`.
    pub error: f32,
    /// The largest error that rounding explains.
    pub limit: f32,
    /// Whether it is beyond its limit and yet does not carry on, as where the model folds a scale into a weight.
    pub harmless: bool,
    /// Whether its limit is so wide that it would show almost no mistake.
    pub blind: bool,
    /// What the difference looks like, or where to look.
    pub hint: Option<String>,
}

impl ComparedModule {
    /// Whether it is beyond its limit, in a way that carries on.
    pub fn differs(&self) -> bool {
        self.error > self.limit && !self.harmless
    }

    pub(super) fn place(&self) -> String {
        match (self.module.as_str(), self.side) {
            (LOGITS, _) => "the logits".into(),
            (module, Side::Input) => format!("the input of {module}"),
            (module, Side::Output) => format!("the output of {module}"),
        }
    }

    fn shown_error(&self) -> String {
        if self.error == UNBOUNDED { "unbounded".into() } else { format!("{:.1e}", self.error) }
    }
}

/// The result of [`diff_modules`](crate::diff_modules). Its `Display` is what `opsel diff --goldens` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ModuleDiffReport {
    /// A pass needs no module that differs, and none that is blind.
    pub verdict: Verdict,
    /// The model's architecture.
    pub architecture: &'static str,
    /// The device's name.
    pub device: &'static str,
    /// What really ran the work.
    #[serde(flatten)]
    pub info: DeviceInfo,
    /// Who made the activations.
    pub oracle: String,
    /// The oracle's version.
    pub oracle_version: String,
    /// The class that set the limits.
    pub precision: Precision,
    /// The type of the keys and values, which narrows the limits of the full class if it is `f32`.
    pub kv_dtype: String,
    /// The lengths of the prompts that ran. None runs after one that differs.
    pub prompt_tokens: Vec<usize>,
    /// The lengths at which the model changes that no such prompt passes, such as `its window of 4096 tokens`.
    pub unreached: Vec<String>,
    /// The near-ties between experts whose effects were taken out of the device's values. They are looked for only when
    /// something differs.
    pub expert_near_ties: Vec<NearTie>,
    /// The first, in the oracle's order, that differs.
    pub first_wrong: Option<ComparedModule>,
    /// For each layer, and for what comes before and after them, the one that uses most of its limit.
    pub worst: Vec<ComparedModule>,
    /// All that were compared, in the oracle's order.
    pub modules: Vec<ComparedModule>,
}

pub(super) fn worst_by_layer(modules: &[ComparedModule]) -> Vec<ComparedModule> {
    let share = |module: &ComparedModule| f64::from(module.error) / f64::from(module.limit);
    let layers = modules.chunk_by(|a, b| (a.layer, a.prompt_tokens) == (b.layer, b.prompt_tokens));
    let counted = layers.map(|layer| layer.iter().filter(|module| !module.harmless));
    counted.filter_map(|layer| layer.max_by(|a, b| share(a).total_cmp(&share(b))).cloned()).collect()
}

impl ModuleDiffReport {
    /// What one prompt's comparisons leave out.
    fn write_exceptions(&self, f: &mut fmt::Formatter<'_>, tokens: usize) -> fmt::Result {
        let modules = || self.modules.iter().filter(|module| module.prompt_tokens == tokens);
        let harmless: Vec<_> =
            modules().take_while(|module| !module.differs()).filter(|module| module.harmless).collect();
        if let [first, ..] = harmless[..] {
            let (count, first) = (harmless.len(), first.place());
            writeln!(
                f,
                "{count} of the oracle's values, such as {first}, take another form here, so what follows decides"
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for ModuleDiffReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { architecture, device, info, oracle, oracle_version, precision, kv_dtype, .. } = self;
        writeln!(f, "diff of {architecture}'s modules on `{device}`, on {} ({})", info.runs_on, info.platform)?;
        writeln!(f, "oracle: {oracle} {oracle_version} in f32; limits of the {precision} class, with {kv_dtype} keys")?;
        for &tokens in &self.prompt_tokens {
            writeln!(f, "a prompt of {tokens} tokens:\nlayer  worst error    limit           where")?;
            for worst in self.worst.iter().filter(|worst| worst.prompt_tokens == tokens) {
                let layer = worst.layer.map(|layer| layer.to_string()).unwrap_or_default();
                let (error, limit) = (worst.shown_error(), worst.limit);
                let mark = if worst.differs() { "differs" } else { "" };
                writeln!(f, "{layer:>5}  {error:>11}  {limit:7.1e}  {mark:7}  {}", worst.place())?;
            }
            self.write_exceptions(f, tokens)?;
        }
        if let [NearTie { site, row }, ..] = &self.expert_near_ties[..] {
            let count = self.expert_near_ties.len();
            writeln!(
                f,
                "excused: what follows from {count} near-ties between experts, such as token {row}'s at {site}"
            )?;
        }
        let agrees = |module: &&ComparedModule| !module.harmless && !module.blind;
        let before = self.modules.iter().take_while(|module| !module.differs());
        let (blind, before): (Vec<_>, _) =
            (before.clone().filter(|it| it.blind).collect(), before.filter(agrees).count());
        if let [first, ..] = blind[..] {
            let (count, first) = (blind.len(), first.place());
            writeln!(f, "in this class, rounding could hide any mistake in {count} places, from {first} on")?;
        }
        let banner = self.verdict.banner();
        let Some(wrong) = &self.first_wrong else {
            return match blind.len() {
                0 => writeln!(
                    f,
                    "{banner}: {before} inputs and outputs agree with the oracle's{}",
                    not_reached(&self.unreached)
                ),
                count => {
                    writeln!(f, "{banner}: {count} limits can catch nothing; `--device reference` has the narrowest")
                }
            };
        };
        writeln!(f, "first difference, after {before} inputs and outputs that agree:")?;
        writeln!(f, "  where  {}\n  error  {}, limit {:.1e}", wrong.place(), wrong.shown_error(), wrong.limit)?;
        if !wrong.op.is_empty() {
            writeln!(f, "  call   {} at {} (provider {})", wrong.op, wrong.site, wrong.provider)?;
        }
        wrong.hint.iter().try_for_each(|hint| writeln!(f, "  hint   {hint}"))?;
        writeln!(f, "if `diff` without --goldens passes, the device is right and the model is miswired here")?;
        if *precision != Precision::Full && wrong.error < 2.0 * wrong.limit {
            writeln!(f, "so small a difference may yet be rounding, which `--device reference` does not have")?;
        }
        let layer = wrong.layer.map(|layer| format!("layer {layer}, at ")).unwrap_or_default();
        let prompt = match self.prompt_tokens.len() {
            1 => String::new(),
            _ => format!(", only in the prompt of {} tokens", wrong.prompt_tokens),
        };
        writeln!(f, "{banner}: {layer}{}{prompt}", wrong.place())
    }
}
