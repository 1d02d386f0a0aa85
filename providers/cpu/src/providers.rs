//! A provider for every op in every tier.

use std::marker::PhantomData;
use std::rc::Rc;

use opsel_ops::extended::*;
use opsel_ops::fused::*;
use opsel_ops::*;

use crate::kernels::rowwise::{self, for_each_row};
use crate::kernels::{attention, lookup, matmul};
use crate::panels::Format;
use crate::simd::{self, Simd};
use crate::{Cpu, CpuTensor};

/// How a tier appears to the selector.
trait Tier: Simd {
    const NAME: &'static str;
    const PRIORITY: i32;
    /// The instructions that it needs.
    const NEEDS: &'static str;
}

/// An op on the CPU, in any tier.
pub(crate) trait CpuOp: Op {
    /// Whether it multiplies by a matrix. Otherwise tiers with the same float instructions share its code.
    const MULTIPLIES: bool = false;
    const FEATURES: &'static [Feature] = &[];

    fn accepts(_args: &Self::Args<'_>) -> Result<(), Decline> {
        Ok(())
    }

    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &Self::Args<'_>) -> Result<<Self::Output as Output>::On<Cpu>>;
}

struct Tiered<S>(PhantomData<S>);

impl<S: Tier, O: CpuOp> Provider<O> for Tiered<S> {
    type Device = Cpu;
    const NAME: &'static str = S::NAME;
    const PRIORITY: i32 = S::PRIORITY;
    const FEATURES: &'static [Feature] = O::FEATURES;

    fn available(_: &Cpu) -> Result<(), Unavailable> {
        S::detect().map(drop).ok_or_else(|| Unavailable::new(format!("this CPU lacks {}", S::NEEDS)))
    }

    #[inline]
    fn accepts(_: &Cpu, args: &O::Args<'_>) -> Result<(), Decline> {
        O::accepts(args)
    }

    fn run(call: &Call<'_, Cpu>, args: &O::Args<'_>) -> Result<<O::Output as Output>::On<Cpu>> {
        let s = S::detect().ok_or_else(|| Error::device(format!("this CPU lacks {}", S::NEEDS)))?;
        if O::MULTIPLIES { O::run(s, call, args) } else { O::run(s.floats(), call, args) }
    }
}

macro_rules! tier {
    ($tier:ty, $name:literal, $priority:literal, $needs:literal) => {
        impl Tier for $tier {
            const NAME: &'static str = $name;
            const PRIORITY: i32 = $priority;
            const NEEDS: &'static str = $needs;
        }
        register_provider!(
            Tiered<$tier>: Add, Embedding, GatherRows, GreedyArgmax, Matmul, PagedAttention, ReshapeAndCache, RmsNorm,
            RopeCosSinCache, RopeFromCache, RopeNeox, SiluAndMul,
            CausalConv, ExpertMatmul, Gelu, LayerNorm, MixExperts, PositionEmbedding, RopePartial, RouteExperts, Scale,
            ClampedSwiglu, GatedDeltaRule, HeadMatmul, LatentAttention, Multiply, ScaleByPosition, SliceColumns,
            SoftCap,
            AddNorm, GatedProjection, Projections, RotateAndCache,
        );
    };
}

#[cfg(target_arch = "x86_64")]
tier!(simd::Avx512<true>, "avx512-vnni", 30, "AVX-512 F, BW, DQ, VL or VNNI");
#[cfg(target_arch = "x86_64")]
tier!(simd::Avx512<false>, "avx512", 20, "AVX-512 F, BW, DQ or VL");
#[cfg(target_arch = "x86_64")]
tier!(simd::Avx2, "avx2", 10, "AVX2, FMA or F16C");
#[cfg(target_arch = "aarch64")]
tier!(simd::Neon, "neon", 10, "NEON's dot-product extension");
tier!(simd::Portable, "portable", 0, "nothing");

/// A new tensor of `shape`, each row of which `kernel` fills.
#[inline(always)]
pub(crate) fn by_rows<S: Simd>(
    s: S,
    cpu: &Cpu,
    shape: Shape,
    kernel: impl Fn(usize, &mut [f32]) + Sync,
) -> Result<CpuTensor> {
    let mut out = cpu.floats(shape.elements())?;
    for_each_row(s, cpu.pool(), out.values_mut(), shape.cols(), kernel);
    Ok(out)
}

/// The elements of an optional weight in the role [`WeightRole::Vector`].
#[inline]
pub(crate) fn vector<'w>(call: &Call<'_, Cpu>, weight: Option<&'w Weight>) -> Result<Option<&'w [f32]>> {
    weight.map(|weight| call.weight(weight)?.vector()).transpose()
}

#[inline]
pub(crate) fn has_kernels<'a>(weights: impl IntoIterator<Item = &'a Weight>) -> Result<(), Decline> {
    let known = weights.into_iter().all(|weight| Format::of(weight.host()).is_some());
    Decline::unless(known, "no kernel for this weight format")
}

impl CpuOp for Matmul {
    const MULTIPLIES: bool = true;

    #[inline]
    fn accepts(args: &MatmulArgs<'_>) -> Result<(), Decline> {
        has_kernels([args.weight])
    }

    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &MatmulArgs<'_>) -> Result<CpuTensor> {
        let (x, weight) = (call.tensor(args.x)?.values(), call.weight(args.weight)?.matrix()?);
        let mut out = call.device().floats(args.x.rows() * args.weight.shape().rows())?;
        matmul::matmul(s, call.device(), x, weight, out.values_mut())?;
        Ok(out)
    }
}

impl CpuOp for PagedAttention {
    const FEATURES: &'static [Feature] = &[Self::SOFT_CAP, Self::SINKS];

    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &PagedAttentionArgs<'_>) -> Result<CpuTensor> {
        let (queries, cache) = (call.tensor(args.queries)?.values(), call.kv(args.cache)?);
        let mut out = call.device().floats(queries.len())?;
        attention::attend(s, call.device(), args, queries, vector(call, args.sinks)?, &cache, out.values_mut())?;
        Ok(out)
    }
}

impl CpuOp for ReshapeAndCache {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &ReshapeAndCacheArgs<'_>) -> Result<()> {
        let (keys, values) = (call.tensor(args.keys)?.values(), call.tensor(args.values)?.values());
        call.kv_mut(args.cache)?.store(s, call.device(), args.slot_mapping(), keys, values)
    }
}

impl CpuOp for Embedding {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &EmbeddingArgs<'_>) -> Result<CpuTensor> {
        look_up(s, call.device(), args.table.host(), args.step.tokens())
    }
}

/// The `rows` of a table.
pub(crate) fn look_up<S: Simd>(s: S, cpu: &Cpu, table: &HostWeight, rows: &[u32]) -> Result<CpuTensor> {
    by_rows(
        s,
        cpu,
        Shape::new(rows.len(), table.shape().cols()),
        #[inline(always)]
        |row, out| lookup::read_row(s, table, rows[row] as usize, out),
    )
}

impl CpuOp for GatherRows {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &GatherRowsArgs<'_>) -> Result<CpuTensor> {
        let (x, rows, cols) = (call.tensor(args.x)?.values(), args.rows, args.x.cols());
        let copy = |row: usize, out: &mut [f32]| out.copy_from_slice(&x[rows[row] as usize * cols..][..cols]);
        by_rows(s, call.device(), Shape::new(rows.len(), cols), copy)
    }
}

impl CpuOp for Add {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &AddArgs<'_>) -> Result<CpuTensor> {
        let (a, b, cols) = (call.tensor(args.a)?.values(), call.tensor(args.b)?.values(), args.a.cols());
        let b_stride = if args.b.rows() == 1 { 0 } else { cols };
        by_rows(
            s,
            call.device(),
            args.a.shape(),
            #[inline(always)]
            |row, out| rowwise::add(s, &a[row * cols..], &b[row * b_stride..], out),
        )
    }
}

impl CpuOp for SiluAndMul {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &SiluAndMulArgs<'_>) -> Result<CpuTensor> {
        let (gate, up, cols) = (call.tensor(args.gate)?.values(), call.tensor(args.up)?.values(), args.gate.cols());
        by_rows(
            s,
            call.device(),
            args.gate.shape(),
            #[inline(always)]
            |row, out| rowwise::silu_and_mul(s, &gate[row * cols..], &up[row * cols..], out),
        )
    }
}

impl CpuOp for RmsNorm {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &RmsNormArgs<'_>) -> Result<CpuTensor> {
        let (x, weight, epsilon) = (call.tensor(args.x)?.values(), call.weight(args.weight)?.vector()?, args.epsilon);
        by_rows(
            s,
            call.device(),
            Shape::new(x.len() / weight.len(), weight.len()),
            #[inline(always)]
            |group, out| rowwise::rms_norm(s, &x[group * weight.len()..], weight, epsilon, out),
        )
    }
}

impl CpuOp for GreedyArgmax {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &GreedyArgmaxArgs<'_>) -> Result<CpuTensor> {
        let (logits, cols) = (call.tensor(args.logits)?.values(), args.logits.cols());
        let mut out = call.device().ids(args.logits.rows())?;
        call.device().pool().for_each_chunk(out.ids_mut(), 1, |row, id| {
            id[0] = s.enter(
                #[inline(always)]
                || rowwise::argmax(s, &logits[row * cols..][..cols]).map_or(Self::NO_TOKEN, |col| col as u32),
            );
        });
        Ok(out)
    }
}

/// The cosines and then the sines of one position.
fn cos_sin(frequencies: &RopeFrequencies, position: usize, out: &mut [f32]) {
    let (cos, sin) = out.split_at_mut(out.len() / 2);
    for ((cos, sin), frequency) in cos.iter_mut().zip(sin).zip(frequencies.inverse_frequencies()) {
        let angle = position as f32 * frequency;
        (*cos, *sin) = (angle.cos() * frequencies.attention_factor(), angle.sin() * frequencies.attention_factor());
    }
}

impl CpuOp for RopeCosSinCache {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &RopeCosSinCacheArgs<'_>) -> Result<CpuTensor> {
        let shape = Shape::new(args.positions, args.frequencies.head_dim());
        by_rows(s, call.device(), shape, |position, out| cos_sin(args.frequencies, position, out))
    }
}

impl CpuOp for RopeFromCache {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &RopeFromCacheArgs<'_>) -> Result<CpuTensor> {
        let (x, table) = (call.tensor(args.x)?.values(), call.tensor(args.table)?.values());
        let (positions, cols, head_dim) = (args.step.positions(), args.x.cols(), args.table.cols());
        by_rows(
            s,
            call.device(),
            args.x.shape(),
            #[inline(always)]
            |row, out| {
                rowwise::rotate(s, &x[row * cols..], &table[positions[row] as usize * head_dim..][..head_dim], out)
            },
        )
    }
}

/// The cosines and sines of a step's positions, which all of its layers with these frequencies share.
pub(crate) fn step_angles<S: Simd>(
    s: S,
    call: &Call<'_, Cpu>,
    step: &Step,
    frequencies: &RopeFrequencies,
) -> Result<Rc<CpuTensor>> {
    let (positions, shape) = (step.positions(), Shape::new(step.rows(), frequencies.head_dim()));
    call.per_step(step, frequencies.clone(), || {
        by_rows(s, call.device(), shape, |row, out| cos_sin(frequencies, positions[row] as usize, out))
    })
}

impl CpuOp for RopeNeox {
    fn run<S: Simd>(s: S, call: &Call<'_, Cpu>, args: &RopeNeoxArgs<'_>) -> Result<CpuTensor> {
        let (x, angles) = (call.tensor(args.x)?.values(), step_angles(s, call, args.step, args.frequencies)?);
        let (table, cols, head_dim) = (angles.values(), args.x.cols(), args.frequencies.head_dim());
        by_rows(
            s,
            call.device(),
            args.x.shape(),
            #[inline(always)]
            |row, out| rowwise::rotate(s, &x[row * cols..], &table[row * head_dim..][..head_dim], out),
        )
    }
}
