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

const FORMATS: [(&str, usize); 3] = [("bf16", 16), ("8bit", 8), ("4bit", 4)];
const GROUP_SIZE: usize = 64;

fn host_weight(shape: Shape, bits: usize) -> Result<HostWeight> {
    if bits == 16 {
        return inputs::floats(shape, DType::BF16).map(HostWeight::Dense);
    }
    let words = Shape::new(shape.rows(), shape.cols() * bits / 32);
    let codes = HostTensor::from_u32(words, inputs::words().take(words.elements()).collect())?;
    let scales = inputs::floats(Shape::new(shape.rows(), shape.cols() / GROUP_SIZE), DType::BF16)?;
    AffineWeight::new(codes, scales.clone(), scales, bits, GROUP_SIZE).map(HostWeight::Affine)
}

fn copies(context: &Context, shape: Shape, bits: usize) -> Result<Vec<Weight>> {
    let host = host_weight(shape, bits)?;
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
        for (format, bits) in FORMATS {
            let mut group = criterion.benchmark_group(format!("matmul/{name}/{format}"));
            group.sampling_mode(SamplingMode::Flat).sample_size(10);
            // Made on first use, so that a filter skips the set-up too.
            let (mut weights, mut turn) = (None, 0);
            let headers = if bits == 16 { 0 } else { outputs * cols / GROUP_SIZE * 4 };
            let bytes = (outputs * cols * bits / 8 + headers) as u64;
            for rows in [1, 16, 512] {
                let (x, flops) = (inputs::activations(context, rows, cols)?, (2 * rows * outputs * cols) as u64);
                group.throughput(if rows == 1 { Throughput::BytesDecimal(bytes) } else { Throughput::Elements(flops) });
                group.bench_function(format!("rows={rows}"), |b| {
                    let weights =
                        weights.get_or_insert_with(|| copies(context, Shape::new(outputs, cols), bits).unwrap());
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
