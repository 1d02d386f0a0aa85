//! How long a device may stay silent before it has hung.

use opsel_ops::Platform;
use opsel_ops::unstable::Span;
use opsel_proof::Extent;

/// Time is counted in these, so a process that was stopped or a machine that slept has not hung.
pub(super) const TICKS_A_SECOND: u64 = 10;
/// Seconds for one call. A first call may compile its kernel.
const ON_HARDWARE: u64 = 60;
/// Seconds for one call on a simulator, and for any device to open or close.
const SLOW: u64 = 900;
/// A large case's call, or a model's, may take this many times as long.
const LARGE: u64 = 10;
/// A wait gets the time of one more call for this many that may be queued.
const QUEUED: u64 = 6;

#[derive(Debug, PartialEq)]
pub(super) enum Silence {
    Long { seconds: u64, until: u64 },
    Hung { seconds: u64 },
}

pub(super) struct Patience {
    /// The user's limit.
    asked: Option<u64>,
    pub(super) platform: Platform,
    pub(super) is_opening_or_closing: bool,
    /// Work outside any attempt is timed as a gate is.
    extent: Extent,
    /// Spans in which the device has control.
    depth: usize,
    /// Since a span last began or ended.
    ticks: u64,
    /// The calls since the last wait, and the most that there have been. A replayed step has as many, unseen.
    queued: u64,
    most_queued: u64,
}

impl Patience {
    pub(super) fn new(asked: Option<u64>) -> Self {
        let (is_opening_or_closing, depth, ticks, queued, most_queued) = Default::default();
        let (platform, extent) = (Platform::Hardware, Extent::Gate);
        Self { asked, platform, is_opening_or_closing, extent, depth, ticks, queued, most_queued }
    }

    pub(super) fn begin(&mut self, extent: Extent) {
        (self.extent, self.ticks, self.queued, self.most_queued) = (extent, 0, 0, 0);
    }

    pub(super) fn enter(&mut self, span: Span<'_>) {
        if self.depth == 0 {
            self.queued = match span {
                Span::Work(_) => self.queued + 1,
                Span::Wait => 0,
                Span::Upkeep => self.queued,
            };
            self.most_queued = self.most_queued.max(self.queued);
        }
        (self.depth, self.ticks) = (self.depth + 1, 0);
    }

    pub(super) fn leave(&mut self) {
        (self.depth, self.ticks) = (self.depth - 1, 0);
        self.is_opening_or_closing &= self.depth > 0;
    }

    /// Lets a tick pass, and says so if the silence has just become long or too long.
    pub(super) fn tick(&mut self) -> Option<Silence> {
        self.ticks += 1;
        let usual = if self.platform == Platform::Simulator { SLOW } else { ON_HARDWARE };
        let limit = match (self.depth, self.extent, self.asked) {
            // The reference may take any time over a model.
            (0, Extent::Gate, _) => return None,
            // A case also computes references, which take long.
            (0, _, asked) => asked.unwrap_or(usual).max(ON_HARDWARE).saturating_mul(LARGE),
            (_, _, asked) if self.is_opening_or_closing => asked.unwrap_or(0).max(SLOW),
            (_, _, Some(asked)) => asked,
            (_, Extent::Case, None) => usual,
            (_, Extent::LargeCase, None) => usual * LARGE,
            (_, Extent::Gate, None) => usual * (LARGE + self.most_queued / QUEUED),
        };
        let has_lasted = |seconds: u64| self.ticks == seconds.saturating_mul(TICKS_A_SECOND);
        if has_lasted(limit) {
            return Some(Silence::Hung { seconds: limit });
        }
        (self.extent == Extent::Gate && has_lasted(usual)).then_some(Silence::Long { seconds: usual, until: limit })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a day of silence gives, in a wait after so many calls of a model.
    fn silence_after(calls: usize, mut patience: Patience) -> Vec<Silence> {
        for _ in 0..calls {
            for span in [Span::Work(format_args!("a call")), Span::Upkeep] {
                patience.enter(span);
                patience.leave();
            }
        }
        patience.enter(Span::Wait);
        (0..86_400 * TICKS_A_SECOND).filter_map(|_| patience.tick()).collect()
    }

    #[test]
    fn a_model_that_hangs_gets_a_warning_and_then_a_verdict_that_allows_for_its_queue() {
        for (calls, until) in [(1, 600), (30, 900), (450, 5100)] {
            let expected = [Silence::Long { seconds: 60, until }, Silence::Hung { seconds: until }];
            assert_eq!(silence_after(calls, Patience::new(None)), expected);
        }
        let simulator = Patience { platform: Platform::Simulator, ..Patience::new(None) };
        assert_eq!(silence_after(30, simulator)[1], Silence::Hung { seconds: 13_500 });
        assert_eq!(silence_after(450, Patience::new(Some(5)))[0], Silence::Hung { seconds: 5 });
    }

    #[test]
    fn the_hosts_own_work_on_a_model_is_never_a_hang() {
        let mut patience = Patience::new(Some(1));
        assert!((0..86_400 * TICKS_A_SECOND).all(|_| patience.tick().is_none()));
    }
}
