//! The planted faults. Each is a provider that outranks the honest one when the device's options name it.

use opsel_ops::*;

use crate::kernels::Kernels;

pub struct Fault {
    pub name: &'static str,
    pub op: &'static str,
    /// The tiny checkpoint that can show it.
    pub fixture: &'static str,
}

/// Tells [`Kernels`] which mistake to make.
pub trait Flaw: 'static {
    const NAME: &'static str;
    const PRIORITY: i32 = 1;
}

macro_rules! plant {
    ($list:ident: $($flaw:ident = $name:literal in $op:ident on $fixture:literal;)+) => {
        $(
            pub struct $flaw;
            impl Flaw for $flaw {
                const NAME: &'static str = $name;
            }
            register_provider!(Kernels<$flaw>: $op);
        )+
        pub const $list: &[Fault] = &[$(Fault { name: $name, op: $op::NAME, fixture: $fixture }),+];
    };
}

pub(crate) use plant;

plant! { FAULTS:
    WindowTooWide = "window-one-too-wide" in PagedAttention on "tiny-mistral";
    WindowTooNarrow = "window-one-too-narrow" in PagedAttention on "tiny-mistral";
    WrongKvHead = "wrong-kv-head" in PagedAttention on "tiny-mistral";
    TableIgnored = "block-table-ignored" in PagedAttention on "tiny-mistral";
    PaddingInSoftmax = "padding-in-softmax" in PagedAttention on "tiny-mistral";
    ScaleDropped = "attention-scale-dropped" in PagedAttention on "tiny-mistral";
    NotCausal = "sees-one-future-key" in PagedAttention on "tiny-mistral";
    NoMaximum = "softmax-subtracts-no-maximum" in PagedAttention on "tiny-mistral";
    FirstGroup = "always-kv-group-0" in PagedAttention on "tiny-mistral";
    CapBeforeScale = "caps-scores-before-scaling" in PagedAttention on "tiny-gemma2";
    SinkOfKvHead = "sink-by-kv-head" in PagedAttention on "tiny-gpt-oss";
    Interleaved = "interleaved-rope" in RopeFromCache on "tiny-mistral";
    Bf16Angles = "rope-angles-in-bf16" in RopeCosSinCache on "tiny-mistral";
    RowAsPosition = "rope-by-row-not-position" in RopeNeox on "tiny-mistral";
    WrongEpsilon = "wrong-epsilon" in RmsNorm on "tiny-mistral";
    WholeRowNorm = "head-norm-over-whole-row" in RmsNorm on "tiny-qwen3";
    LastKSkipped = "last-k-element-skipped" in Matmul on "tiny-mistral";
    SwappedNibbles = "swapped-nibbles" in Matmul on "tiny-mistral-4bit";
    OneNan = "one-nan" in SiluAndMul on "tiny-mistral";
    FirstRow = "gathers-first-rows" in GatherRows on "tiny-mistral";
    ClobbersPrevious = "kv-write-clobbers-previous-slot" in ReshapeAndCache on "tiny-mistral";
    ClobbersNext = "kv-write-clobbers-next-slot" in ReshapeAndCache on "tiny-mistral";
    SloppyArgmax = "argmax-with-a-tolerance" in GreedyArgmax on "tiny-mistral";
    LastOfTie = "argmax-takes-last-of-tie" in GreedyArgmax on "tiny-mistral";
    BlindArgmax = "argmax-overlooks-nan" in GreedyArgmax on "tiny-mistral";
}

// These give right numbers, so only the backend proof can object.
plant! { CHEATS:
    Downloads = "computes-on-the-host" in Add on "tiny-mistral";
    DeclinesOnce = "declines-one-call" in Add on "tiny-mistral";
}

pub struct Honest;

impl Flaw for Honest {
    const NAME: &'static str = "honest";
    const PRIORITY: i32 = 0;
}

register_provider!(Kernels<Honest>: Add, Embedding, GatherRows, GreedyArgmax, Matmul, PagedAttention, ReshapeAndCache);
register_provider!(Kernels<Honest>: RmsNorm, RopeCosSinCache, RopeFromCache, RopeNeox, SiluAndMul);
