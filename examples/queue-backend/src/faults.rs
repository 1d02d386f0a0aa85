//! The mistakes that can be planted. A backend of your own needs nothing of this file.

use std::cell::{Cell, OnceCell, RefCell};
use std::str::FromStr;

use opsel::ops::kit::Table;
use opsel::ops::*;

use crate::device::Queue;
use crate::memory::{TILE, View};
use crate::providers::Queued;
use crate::traffic::Traffic;

/// A mistake, whose name in `--device-opt fault=MISTAKE:OP` is in lower case with hyphens. `OP` may be `all`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mistake {
    /// The last element of the output is not written. A right provider of the same op runs first.
    Unwritten,
    /// The kernel adds to its output.
    AssumesZeros,
    /// Positions and slots are kept from the first call of each shape.
    CachedByShape,
    /// A reduction runs over its rows' padding too.
    ReadsPadding,
    /// The kernel writes 64 bytes past its output.
    Overruns,
    /// The kernel's grid has one dimension, which holds 65,535 groups of 64 elements.
    FlatGrid,
    /// A table is bound as one buffer, of which a kernel sees 128 MiB.
    OneBinding,
    /// The kernel runs at once, ahead of the queue.
    NoWait,
    /// While the pool is new, an upload overtakes this queued kernel, and lands in the memory that it works in.
    EarlyUpload,
    /// The device merges the kernel with the one just queued, wrongly: a norm with a sum, an activation with a product.
    HiddenFusion,
    /// The rows of a batch are taken for one sequence.
    WrongInBatch,
    /// Each chunk of a prompt starts at position 0.
    WrongInSecondChunk,
    /// A segmentation fault, for an output of one shape.
    Segfaults,
    /// An exit with code 0, for that shape.
    Exits,
    /// An error for that shape, after which every call fails.
    Poisons,
    /// A kernel that never ends, for that shape.
    Hangs,
    /// The kernel's output is never freed: the call that would do it does not return.
    HangsInFree,
    /// Nor does the allocation of a KV cache.
    HangsInCache,
    /// Results are cut to `bf16`, and not rounded.
    Truncates,
    /// Results are a tenth too small. In a fused op, this leaves fusion on.
    Wrong,
    /// Positions are a kernel's constants, and so stale in a replay.
    StalePositions,
    /// So is the block table.
    StaleBlocks,
    /// One recording serves every length.
    OneBucket,
    /// A sequence that joins the batch is written from the start of its table, even where those blocks are shared.
    WritesSharedBlock,
    /// A block table is kept by its sequence's place in the batch, until the batch changes size or a prompt begins.
    KeyedByPlace,
    /// A position that the last step stored is not stored again, though its token was a wrong draft.
    NeverRollsBack,
    /// A state is read from the slot that it goes to, even when it comes from another.
    StateInPlace,
}

use Mistake::*;

const NAMES: [(&str, Mistake); 27] = [
    ("unwritten", Unwritten),
    ("assumes-zeros", AssumesZeros),
    ("cached-by-shape", CachedByShape),
    ("reads-padding", ReadsPadding),
    ("overruns", Overruns),
    ("flat-grid", FlatGrid),
    ("one-binding", OneBinding),
    ("no-wait", NoWait),
    ("early-upload", EarlyUpload),
    ("hidden-fusion", HiddenFusion),
    ("wrong-in-batch", WrongInBatch),
    ("wrong-in-second-chunk", WrongInSecondChunk),
    ("segfaults", Segfaults),
    ("exits", Exits),
    ("poisons", Poisons),
    ("hangs", Hangs),
    ("hangs-in-free", HangsInFree),
    ("hangs-in-cache", HangsInCache),
    ("truncates", Truncates),
    ("wrong", Wrong),
    ("stale-positions", StalePositions),
    ("stale-blocks", StaleBlocks),
    ("one-bucket", OneBucket),
    ("writes-shared-block", WritesSharedBlock),
    ("keyed-by-place", KeyedByPlace),
    ("never-rolls-back", NeverRollsBack),
    ("state-in-place", StateInPlace),
];

impl Mistake {
    /// Stores a kernel's results.
    pub(crate) fn write(self, output: &View, mut values: Vec<f32>) {
        // The first pass of `diff` has 66 rows, the gate's long prompt 320, and each op has a case of 33.
        let is_fatal = [33, 66, 320].contains(&output.rows);
        match self {
            Unwritten => drop(values.pop()),
            AssumesZeros => values.iter_mut().zip(output.read()).for_each(|(value, old)| *value += old),
            FlatGrid => values.truncate(65_535 * 64),
            Overruns => output.neighbour().write(0, &[1.0; TILE]),
            Truncates if output.dtype.is_float() => {
                values.iter_mut().for_each(|it| *it = f32::from_bits(it.to_bits() & !0xffff))
            }
            HiddenFusion => values.iter_mut().step_by(2).for_each(|value| *value *= 0.5),
            Wrong => values.iter_mut().for_each(|value| *value *= 0.9),
            // SAFETY: there is none. No process maps its first page, so this is the crash that was asked for.
            Segfaults if is_fatal => unsafe { std::ptr::dangling_mut::<u8>().write_volatile(0) },
            Exits if is_fatal => std::process::exit(0),
            Poisons if is_fatal => panic!("illegal address"),
            Hangs if is_fatal => hang(),
            _ => {}
        }
        output.write(0, &values);
    }
}

pub fn hang() -> ! {
    loop {
        std::thread::park();
    }
}

/// What is planted, and where. With a mistake that needs neither, the device does not fuse or replay.
#[derive(Default)]
pub struct Fault {
    planted: Cell<Option<Mistake>>,
    op: String,
    last_op: Cell<&'static str>,
    kept: RefCell<Vec<(Table, View)>>,
    /// The outputs of the first launch that an upload may overtake, until the next upload.
    exposed: OnceCell<Cell<Vec<View>>>,
    traffic: RefCell<Traffic>,
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, op) = text.split_once(':').ok_or("expected MISTAKE:OP")?;
        let (_, mistake) = NAMES.iter().find(|(known, _)| *known == name).ok_or("no such mistake")?;
        if op != "all" && registry::op(op).is_err() {
            return Err("no such op".to_owned());
        }
        Ok(Self { planted: Cell::new(Some(*mistake)), op: op.to_owned(), ..Self::default() })
    }
}

impl Fault {
    fn in_op(&self, op: &str) -> Option<Mistake> {
        self.planted.get().filter(|_| self.op == op || self.op == "all")
    }

    pub fn allows_fusion(&self) -> Result<(), Unavailable> {
        let allows =
            matches!(self.planted.get(), None | Some(Wrong | EarlyUpload | StalePositions | StaleBlocks | OneBucket));
        if allows { Ok(()) } else { Err(Unavailable::new("a mistake is planted in its parts")) }
    }

    /// The elements of a weight that a kernel of `op` can reach.
    pub fn reach(&self, op: &str) -> usize {
        if self.in_op(op) == Some(OneBinding) { (128 << 20) / DType::BF16.size() } else { usize::MAX }
    }

    pub fn at_new_cache(&self) {
        if self.planted.get() == Some(HangsInCache) {
            hang();
        }
        self.traffic.take();
    }

    pub fn bucket(&self, right: Option<u64>) -> Option<u64> {
        right
            .filter(|_| self.allows_fusion().is_ok())
            .map(|it| if self.planted.get() == Some(OneBucket) { 0 } else { it })
    }

    /// The mistake of this launch. `is_busy` says that the launch before it has not been waited for.
    pub fn at_launch(&self, op: &'static str, inputs: &mut [View], is_busy: bool) -> Option<Mistake> {
        let pair = (self.last_op.replace(op), op);
        let is_merged = is_busy && matches!(pair, ("Add", "RmsNorm") | ("Matmul", "SiluAndMul"));
        let mistake = self.in_op(op).filter(|&mistake| mistake != HiddenFusion || is_merged)?;
        if mistake == ReadsPadding {
            inputs.iter_mut().for_each(|input| input.overread = input.padded_cols() - input.cols);
        }
        Some(mistake)
    }

    /// Notes the `outputs` of a launch that has this `mistake`.
    pub fn expose(&self, mistake: Option<Mistake>, outputs: &[View]) {
        if mistake == Some(EarlyUpload) {
            self.exposed.get_or_init(|| Cell::new(outputs.to_vec()));
        }
    }

    /// The outputs that an upload spoils. `is_busy` says that their kernel has not been waited for.
    pub fn overtaken(&self, is_busy: bool) -> Vec<View> {
        self.exposed.get().map(Cell::take).filter(|_| is_busy).unwrap_or_default()
    }

    /// What a kernel of `op` reads in place of the step's own table.
    pub fn table(&self, op: &str, table: &Table, step: &Step) -> Result<Option<View>> {
        let Some(mistake) = self.in_op(op) else { return Ok(None) };
        let (shape, values) = (table.shape(step), table.values(step)?);
        let constant = |values: Vec<f32>| {
            let view = View::apart(shape, DType::U32);
            view.write(0, &values);
            view
        };
        let right = || values.floats().into_owned();
        Ok(match (mistake, table.clone()) {
            (StalePositions, Table::Positions) | (StaleBlocks, Table::Blocks(_)) => Some(constant(right())),
            (CachedByShape, Table::Positions | Table::Slots(_)) => {
                let mut kept = self.kept.borrow_mut();
                kept.push((table.clone(), constant(right())));
                kept.iter().find(|(kind, view)| kind == table && view.shape() == shape).map(|(_, view)| view.clone())
            }
            (WrongInBatch, Table::Positions) => {
                Some(constant((step.positions()[0]..).take(step.rows()).map(|position| position as f32).collect()))
            }
            (WrongInSecondChunk, Table::Positions) => {
                let spans = step.sequences().iter().map(Sequence::positions);
                let spans = spans.map(|span| if span.len() > 1 { 0..span.len() } else { span });
                Some(constant(spans.flatten().map(|position| position as f32).collect()))
            }
            (WritesSharedBlock, Table::Slots(group)) => {
                Some(constant(self.traffic.borrow_mut().restarted(step, group)))
            }
            (NeverRollsBack, Table::Slots(group)) => Some(constant(self.traffic.borrow_mut().appended(step, group))),
            (KeyedByPlace, Table::Blocks(group)) => {
                Some(constant(self.traffic.borrow_mut().by_place(step, group, right())))
            }
            (StateInPlace, Table::StateSlots) => {
                let in_place = |StateSlots { from, to }| [from.map_or(u32::MAX, |_| to) as f32, to as f32];
                Some(constant(step.sequences().iter().flat_map(|sequence| in_place(sequence.state())).collect()))
            }
            _ => None,
        })
    }
}

/// A right provider, whose answer stays in the pool for one that leaves its output unwritten. A model calls only this one.
struct Spare;

impl<O: Op> Provider<O> for Spare
where
    Queued: Provider<O, Device = Queue>,
{
    type Device = Queue;
    const NAME: &'static str = "spare";
    const PRIORITY: i32 = 1;

    fn available(queue: &Queue) -> Result<(), Unavailable> {
        if queue.fault.in_op(O::NAME) == Some(Unwritten) { Ok(()) } else { Err(Unavailable::new("not planted")) }
    }

    fn run(call: &Call<'_, Queue>, args: &O::Args<'_>) -> Result<<O::Output as Output>::On<Queue>> {
        let planted = call.device().fault.planted.take();
        let output = <Queued as Provider<O>>::run(call, args);
        call.device().fault.planted.set(planted);
        output
    }
}

register_provider!(Spare: RmsNorm, SiluAndMul);
