//! Both RoPE paths, over one step of SmolLM2-135M: the direct path computes its angles once a step.

use criterion::Criterion;
use opsel_ops::*;

use crate::inputs;

const LAYERS: usize = 30;
const HEAD_DIM: usize = 64;
/// Of the queries and of the keys.
const HEADS: [usize; 2] = [9, 3];
const FIRST_POSITION: usize = 1024;

pub fn bench(criterion: &mut Criterion, context: &Context) -> Result<()> {
    let inverse = (0..HEAD_DIM / 2).map(|pair| 1e5f32.powf(-2.0 * pair as f32 / HEAD_DIM as f32));
    let frequencies = RopeFrequencies::new(inverse.collect(), 1.0)?;
    let (build, table_args) = (context.site::<RopeCosSinCache>("bench")?, RopeCosSinCacheArgs::new(&frequencies, 2048));
    let (cached, direct) = (context.site::<RopeFromCache>("bench")?, context.site::<RopeNeox>("bench")?);
    let table = build.call(table_args)?;

    let mut group = criterion.benchmark_group("rope");
    group.bench_function("table/positions=2048", |b| b.iter(|| build.call(table_args).unwrap()));
    for rows in [1, 512] {
        let [queries, keys] = HEADS.map(|heads| inputs::activations(context, rows, heads * HEAD_DIM));
        let tensors = [queries?, keys?];
        let one_step = |rotate: &dyn Fn(&Tensor, &Step) -> Result<Tensor>| {
            let step = Step::new(vec![Sequence::new(vec![0; rows], FIRST_POSITION)], context.kv_block_size())?;
            tensors.iter().cycle().take(2 * LAYERS).try_for_each(|x| rotate(x, &step).map(drop))
        };
        group.bench_function(format!("cache/rows={rows}"), |b| {
            b.iter(|| one_step(&|x, step| cached.call(RopeFromCacheArgs::new(x, &table, step))).unwrap());
        });
        group.bench_function(format!("direct/rows={rows}"), |b| {
            b.iter(|| one_step(&|x, step| direct.call(RopeNeoxArgs::new(x, &frequencies, step))).unwrap());
        });
    }
    Ok(())
}
