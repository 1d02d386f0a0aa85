//! `--stats` and `--trace`: what a command can record of its calls.

use std::path::PathBuf;
use std::rc::Rc;

use clap::Args;
use opsel_ops::{Context, Stats};
use opsel_proof::Trace;

use super::{Failure, output, table};

#[derive(Args)]
pub(super) struct RecordFlags {
    /// Print each op's selections, declines and fallbacks on stderr
    #[arg(long)]
    stats: bool,
    /// Write every call's timing to FILE in Chrome's trace format, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

impl RecordFlags {
    /// Runs `work` with the recording that the flags ask for. A run that fails is recorded too.
    pub(super) fn around<T>(&self, context: &Context, work: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
        self.around_with(context, work, |_| None)
    }

    /// The same, for work whose result may have the `stats` to print.
    pub(super) fn around_with<T>(
        &self,
        context: &Context,
        work: impl FnOnce() -> Result<T, Failure>,
        stats: impl FnOnce(&T) -> Option<Stats>,
    ) -> Result<T, Failure> {
        let trace = self.trace.as_deref().map(Trace::create).transpose()?.map(Rc::new);
        if let Some(trace) = &trace {
            context.observe(vec![trace.clone()])?;
        }
        let result = work();
        if self.stats {
            output::to_stderr(&stats_table(&result.as_ref().ok().and_then(stats).unwrap_or_else(|| context.stats())));
        }
        let saved = trace.map_or(Ok(()), |trace| trace.finish());
        let value = result?;
        saved?;
        Ok(value)
    }
}

fn stats_table(stats: &Stats) -> String {
    let rows = stats.ops.iter().map(|row| {
        let reasons: Vec<_> = row.reasons.iter().map(|(reason, count)| format!("{count}× {reason}")).collect();
        let [selections, declines, fallbacks, fused, skips] =
            [row.selections, row.declines, row.fallbacks, row.fused, row.skips].map(|n| n.to_string());
        [
            row.op.into(),
            row.device.into(),
            row.provider.into(),
            selections,
            declines,
            fallbacks,
            fused,
            skips,
            reasons.join("; "),
        ]
    });
    let mut text = table::render(
        ["op", "device", "provider", "selections", "declines", "fallbacks", "fused", "skips", "reasons"],
        rows,
    );
    text += &format!("provider calls: {}; replayed steps: {}\n", stats.provider_calls, stats.replayed_steps);
    text += &format!("bytes to the device: {}; to the host: {}\n", stats.bytes_to_device, stats.bytes_to_host);
    text.extend(stats.device_counters.iter().map(|(name, count)| format!("{name}: {count}\n")));
    text
}
