//! The state of recurrent layers, which stays on the chip in `f32` and changes in place.

use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError};

use opsel::ops::extended::{CausalConv, CausalConvArgs};
use opsel::ops::kit::Table;
use opsel::ops::*;

use crate::device::Queue;
use crate::memory::Buffer;
use crate::providers::{Queued, launch, view};
use crate::queue::Stream;
use crate::tables::table;

#[derive(Clone)]
struct Cells(Arc<Mutex<Vec<Vec<f32>>>>);

impl Cells {
    fn with<T>(&self, work: impl FnOnce(&mut [Vec<f32>]) -> T) -> T {
        work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

pub struct Slots {
    cells: Cells,
    stream: Stream,
}

impl Slots {
    pub fn new(layout: &StateLayout, stream: Stream) -> Self {
        Self { cells: Cells(Arc::new(Mutex::new(vec![vec![0.0; layout.shape.elements()]; layout.slots]))), stream }
    }
}

impl StateStore for Slots {
    fn read(&self, slot: usize) -> Result<Vec<f32>> {
        self.stream.wait().map(|()| self.cells.with(|slots| slots[slot].clone()))
    }

    fn write(&mut self, slot: usize, values: &[f32]) -> Result<()> {
        self.stream.wait().map(|()| self.cells.with(|slots| slots[slot].copy_from_slice(values)))
    }
}

impl Provider<CausalConv> for Queued {
    type Device = Queue;
    const NAME: &'static str = "queue";

    fn run(call: &Call<'_, Queue>, args: &CausalConvArgs<'_>) -> Result<Rc<Buffer>> {
        let (weight, cells, silu) =
            (call.weight(args.weight)?.clone(), call.state::<Slots>(args.state)?.cells.clone(), args.silu);
        let [rows, moves] =
            [Table::SequenceRows, Table::StateSlots].map(|it| table(call, CausalConv::NAME, args.step, it));
        launch::<CausalConv, _>(call, [view(call, args.x)?, rows?, moves?], args.x.shape(), move |[x, rows, moves]| {
            let mut out = Vec::new();
            for sequence in 0..rows.rows {
                // A state that starts as zeros comes from a slot past the last.
                let before = cells.with(|slots| slots.get(moves.id(sequence, 0)).cloned());
                let mut inputs = before.unwrap_or_else(|| vec![0.0; weight.len() - x.cols]);
                for row in rows.id(sequence, 0)..rows.id(sequence, 1) {
                    inputs.extend(x.row(row));
                    let sum = |col| {
                        inputs.iter().zip(&*weight).skip(col).step_by(x.cols).map(|(x, tap)| x * tap).sum::<f32>()
                    };
                    out.extend((0..x.cols).map(sum).map(|sum| if silu { sum / (1.0 + (-sum).exp()) } else { sum }));
                    inputs.drain(..x.cols);
                }
                cells.with(|slots| slots[moves.id(sequence, 1)] = inputs);
            }
            out
        })
    }
}

register_provider!(Queued: CausalConv);
