//! Matmul at the shapes of real models. Bytes are those of the weight and an "elem" is a FLOP, so throughput reads as
//! GB/s and GFLOP/s.

use criterion::{Criterion, SamplingMode, Throughput};
use opsel_ops::*;

use crate::inputs::{self, WORKING_SET};

/// Name, outputs and inputs.
const SHAPES: [(&str, usize, usize); 7] = [
    ("smollm2-135m/q_proj", 576, 576),
    ("smollm2-135m/up_proj", 1536, 576),
    ("smollm2-135m/down_proj", 576, 1536),
    ("smollm2-135m/lm_head", 49152, 576),
    ("mistral-7b/q_proj", 4096, 4096),
    ("mistral-7b/up_proj", 14336, 4096),
    ("mistral-7b/down_proj", 4096, 14336),
];

const GROUP_SIZE: usize = 64;

#[derive(Clone, Copy)]
enum Format {
    Bf16,
    Affine { bits: usize },
    Blocks(GgmlType),
}

impl Format {
    /// Each that rows of this length can have, with its name.
    fn all(cols: usize) -> impl Iterator<Item = (String, Self)> {
        let affine = [8, 4].map(|bits| (format!("{bits}bit"), Self::Affine { bits }));
        let kinds = GgmlType::ALL.iter().filter(move |kind| cols.is_multiple_of(kind.block_len()));
        let blocks = kinds.map(|&kind| (kind.to_string(), Self::Blocks(kind)));
        [("bf16".to_owned(), Self::Bf16)].into_iter().chain(affine).chain(blocks)
    }

    fn bytes(self, shape: Shape) -> usize {
        match self {
            Self::Bf16 => 2 * shape.elements(),
            Self::Affine { bits } => shape.elements() * bits / 8 + shape.elements() / GROUP_SIZE * 4,
            Self::Blocks(kind) => shape.elements() / kind.block_len() * kind.block_bytes(),
        }
    }

    fn weight(self, shape: Shape) -> Result<HostWeight> {
        match self {
            Self::Bf16 => inputs::floats(shape, DType::BF16).map(HostWeight::Dense),
            Self::Affine { bits } => affine(shape, bits),
            Self::Blocks(kind) => {
                // Wherever a type has its scales, these bytes make them ordinary numbers.
                let bytes = inputs::words().map(|word| (word >> 24) as u8 & 0x83 | 0x3c).take(self.bytes(shape));
                GgmlWeight::new(kind, shape, Bytes::new(Vec::from_iter(bytes))).map(HostWeight::Ggml)
            }
        }
    }
}

fn affine(shape: Shape, bits: usize) -> Result<HostWeight> {
    let words = Shape::new(shape.rows(), shape.cols() * bits / 32);
    let codes = HostTensor::from_u32(words, inputs::words().take(words.elements()).collect())?;
    let scales = inputs::floats(Shape::new(shape.rows(), shape.cols() / GROUP_SIZE), DType::BF16)?;
    AffineWeight::new(codes, scales.clone(), scales, bits, GROUP_SIZE).map(HostWeight::Affine)
}

fn copies(context: &Context, shape: Shape, format: Format) -> Result<Vec<Weight>> {
    let host = format.weight(shape)?;
    let count = WORKING_SET.div_ceil(host.size_in_bytes() as usize);
    let (site, x) = (context.site::<Matmul>("warm-up")?, inputs::activations(context, 1, shape.cols())?);
    let repacked = |_| {
        let weight = context.weight(host.clone(), WeightRole::Matmul)?;
        // The second call at the latest completes its panels.
        (0..2).try_for_each(|_| site.call(MatmulArgs::new(&x, &weight)).map(drop))?;
        Ok(weight)
    };
    (0..count).map(repacked).collect()
}

pub fn bench(criterion: &mut Criterion, context: &Context) -> Result<()> {
    let site = context.site::<Matmul>("bench")?;
    for (name, outputs, cols) in SHAPES {
        for (format_name, format) in Format::all(cols) {
            let mut group = criterion.benchmark_group(format!("matmul/{name}/{format_name}"));
            group.sampling_mode(SamplingMode::Flat).sample_size(10);
            // Made on first use, so that a filter skips the set-up too.
            let (mut weights, mut turn) = (None, 0);
            let bytes = format.bytes(Shape::new(outputs, cols)) as u64;
            for rows in [1, 16, 512] {
                let (x, flops) = (inputs::activations(context, rows, cols)?, (2 * rows * outputs * cols) as u64);
                group.throughput(if rows == 1 { Throughput::BytesDecimal(bytes) } else { Throughput::Elements(flops) });
                group.bench_function(format!("rows={rows}"), |b| {
                    let weights =
                        weights.get_or_insert_with(|| copies(context, Shape::new(outputs, cols), format).unwrap());
                    b.iter(|| {
                        turn = (turn + 1) % weights.len();
                        site.call(MatmulArgs::new(&x, &weights[turn])).unwrap()
                    });
                });
            }
        }
    }
    Ok(())
}
