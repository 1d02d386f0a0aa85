//! What the last step asked of the chip, for the stats.

use std::cell::Cell;

use crate::ttnn::Traffic;

#[derive(Default)]
pub struct Tally {
    /// The chip's traffic when the last step began, and when all but its reads had been issued.
    last_step: Cell<[Traffic; 2]>,
    /// Where the next step begins.
    mark: Cell<Traffic>,
    /// The most programs from one layer's attention to the next one's, in the last pass that had two.
    pub layer_programs: Cell<u64>,
}

impl Tally {
    /// Leaves all until `now` out of the next step.
    pub fn skip_to(&self, now: Traffic) {
        self.mark.set(now);
    }

    pub fn finish_step(&self, now: Traffic) {
        self.last_step.set([self.mark.replace(now), now]);
    }

    pub fn counters(&self, now: Traffic) -> [(&'static str, u64); 6] {
        let [start, end] = self.last_step.get();
        [
            ("programs_in_a_layer", self.layer_programs.get()),
            ("last_step_launches", end.launches - start.launches),
            ("last_step_traces", end.traces - start.traces),
            ("last_step_writes", end.writes - start.writes),
            ("last_step_bytes_written", end.bytes_written - start.bytes_written),
            ("last_step_bytes_read", now.bytes_read - end.bytes_read),
        ]
    }
}
