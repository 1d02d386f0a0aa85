//! A provider for each op of the Llama, Mistral, Qwen3 and LFM2 families, and a specialist above one of them.

use std::rc::Rc;
use std::sync::Arc;

use opsel::ops::extended::Multiply;
use opsel::ops::kit::Table;
use opsel::ops::*;

use crate::device::Queue;
use crate::kernels;
use crate::memory::{Buffer, View};
use crate::tables::table;

pub struct Queued;

pub fn view(call: &Call<'_, Queue>, tensor: &Tensor) -> Result<View> {
    Ok(call.tensor(tensor)?.view.clone())
}

/// Queues a kernel of the op `O` that has one output, of activations.
pub fn launch<O: Op, const N: usize>(
    call: &Call<'_, Queue>,
    inputs: [View; N],
    shape: Shape,
    kernel: impl Fn(&[View; N]) -> Vec<f32> + Send + Sync + 'static,
) -> Result<Rc<Buffer>> {
    launch_into::<O, N>(call, inputs, call.device().floats(shape)?, kernel)
}

fn launch_into<O: Op, const N: usize>(
    call: &Call<'_, Queue>,
    inputs: [View; N],
    output: Rc<Buffer>,
    kernel: impl Fn(&[View; N]) -> Vec<f32> + Send + Sync + 'static,
) -> Result<Rc<Buffer>> {
    call.device().launch(O::NAME, inputs, std::slice::from_ref(&output), move |inputs| vec![kernel(inputs)])?;
    Ok(output)
}

macro_rules! provide {
    ($op:ident, |$call:ident, $args:ident| $body:block) => {
        impl Provider<$op> for Queued {
            type Device = Queue;
            const NAME: &'static str = "queue";

            fn run($call: &Call<'_, Queue>, $args: &<$op as Op>::Args<'_>) -> Result<<<$op as Op>::Output as Output>::On<Queue>> $body
        }

        register_provider!(Queued: $op);
    };
}

provide!(Add, |call, args| {
    launch::<Add, _>(call, [view(call, args.a)?, view(call, args.b)?], args.a.shape(), |[a, b]| kernels::add(a, b))
});

provide!(Embedding, |call, args| {
    let (rows, cols) = (call.weight(args.table)?.clone(), args.table.shape().cols());
    let tokens = table(call, Embedding::NAME, args.step, Table::Tokens)?;
    let reach = call.device().fault.reach(Embedding::NAME);
    launch::<Embedding, _>(call, [tokens], Shape::new(args.step.rows(), cols), move |[tokens]| {
        (0..tokens.rows).flat_map(|row| &rows[tokens.id(row, 0) * cols % reach..][..cols]).copied().collect()
    })
});

provide!(GatherRows, |call, args| {
    let (x, shape) = (view(call, args.x)?, Shape::new(args.rows.len(), args.x.cols()));
    let Some(step) = args.step else {
        let rows = args.rows.to_vec();
        return launch::<GatherRows, _>(call, [x], shape, move |[x]| {
            rows.iter().flat_map(|&row| x.row(row as usize)).collect()
        });
    };
    launch::<GatherRows, _>(call, [x, table(call, GatherRows::NAME, step, Table::LogitRows)?], shape, |[x, rows]| {
        (0..rows.rows).flat_map(|row| x.row(rows.id(row, 0))).collect()
    })
});

provide!(GreedyArgmax, |call, args| {
    let ids = call.device().allocate(Shape::new(args.logits.rows(), 1), DType::U32)?;
    launch_into::<GreedyArgmax, _>(call, [view(call, args.logits)?], ids, |[logits]| kernels::argmax(logits))
});

/// Room for a product. Logits are `f32`, since `bf16` steps by an eighth of a nat from 16 on.
fn product_output(queue: &Queue, args: &MatmulArgs<'_>) -> Result<Rc<Buffer>> {
    let dtype = if args.makes_logits { DType::F32 } else { queue.activation_dtype() };
    queue.allocate(Shape::new(args.x.rows(), args.weight.shape().rows()), dtype)
}

provide!(Matmul, |call, args| {
    let (weight, output) = (call.weight(args.weight)?.clone(), product_output(call.device(), args)?);
    launch_into::<Matmul, _>(call, [view(call, args.x)?], output, move |[x]| kernels::product(x, &weight))
});

struct OneRow;

impl Provider<Matmul> for OneRow {
    type Device = Queue;
    const NAME: &'static str = "one-row";
    const PRIORITY: i32 = 1;
    const SPECIALIST: bool = true;

    fn accepts(_: &Queue, args: &MatmulArgs<'_>) -> Result<(), Decline> {
        Decline::unless(args.x.rows() == 1, "it takes one row")
    }

    fn run(call: &Call<'_, Queue>, args: &MatmulArgs<'_>) -> Result<Rc<Buffer>> {
        let (weight, output) = (call.weight(args.weight)?.clone(), product_output(call.device(), args)?);
        launch_into::<Matmul, _>(call, [view(call, args.x)?], output, move |[x]| {
            let x = x.row(0);
            weight.chunks(x.len()).map(|row| kernels::dot(&x, row)).collect()
        })
    }
}

register_provider!(OneRow: Matmul);

provide!(RmsNorm, |call, args| {
    let (weight, epsilon) = (call.weight(args.weight)?.clone(), args.epsilon);
    launch::<RmsNorm, _>(call, [view(call, args.x)?], args.x.shape(), move |[x]| {
        kernels::norm(&x.read(), x, &weight, epsilon)
    })
});

provide!(SiluAndMul, |call, args| {
    let inputs = [view(call, args.gate)?, view(call, args.up)?];
    launch::<SiluAndMul, _>(call, inputs, args.gate.shape(), |[gate, up]| kernels::gated(&gate.read(), &up.read()))
});

provide!(Multiply, |call, args| {
    let sigmoid = args.sigmoid;
    launch::<Multiply, _>(call, [view(call, args.x)?, view(call, args.by)?], args.x.shape(), move |[x, by]| {
        let factor = |at: usize| by.get(at / x.cols, at % by.cols);
        let gate = |factor: f32| if sigmoid { 1.0 / (1.0 + (-factor).exp()) } else { factor };
        x.read().iter().enumerate().map(|(at, x)| x * gate(factor(at))).collect()
    })
});

provide!(RopeCosSinCache, |call, args| {
    let (inverse, factor) = (args.frequencies.inverse_frequencies().to_vec(), args.frequencies.attention_factor());
    let shape = Shape::new(args.positions, args.frequencies.head_dim());
    launch::<RopeCosSinCache, _>(call, [], shape, move |[]| {
        (0..shape.rows()).flat_map(|position| kernels::cos_sin(&inverse, factor, position)).collect()
    })
});

provide!(RopeFromCache, |call, args| {
    let inputs =
        [view(call, args.x)?, view(call, args.table)?, table(call, RopeFromCache::NAME, args.step, Table::Positions)?];
    launch::<RopeFromCache, _>(call, inputs, args.x.shape(), |[x, table, positions]| {
        kernels::rotate(x, |row| table.row(positions.id(row, 0) % table.rows))
    })
});

provide!(RopeNeox, |call, args| {
    let inverse = call.constant(args.frequencies.clone(), || Ok(Arc::from(args.frequencies.inverse_frequencies())))?;
    let (inverse, factor): (Arc<[f32]>, _) = (Arc::clone(&inverse), args.frequencies.attention_factor());
    let inputs = [view(call, args.x)?, table(call, RopeNeox::NAME, args.step, Table::Positions)?];
    launch::<RopeNeox, _>(call, inputs, args.x.shape(), move |[x, positions]| {
        kernels::rotate(x, |row| kernels::cos_sin(&inverse, factor, positions.id(row, 0)))
    })
});

provide!(ReshapeAndCache, |call, args| {
    let slots = table(call, ReshapeAndCache::NAME, args.step, Table::Slots(args.cache.group()))?;
    let (inputs, cache) = ([view(call, args.keys)?, view(call, args.values)?, slots], call.kv(args.cache)?.0.clone());
    call.device().launch(ReshapeAndCache::NAME, inputs, &[], move |[keys, values, slots]| {
        for (from, to) in [keys, values].into_iter().zip(&cache) {
            (0..from.rows).for_each(|row| to.write(slots.id(row, 0) % to.rows, &from.row(row)));
        }
        Vec::new()
    })
});

provide!(PagedAttention, |call, args| {
    let [keys, values] = call.kv(args.cache)?.0.clone();
    let [positions, sequences, blocks] = [Table::Positions, Table::Sequences, Table::Blocks(args.cache.group())]
        .map(|it| table(call, PagedAttention::NAME, args.step, it));
    let KvLayout { head_dim, block_size, .. } = *args.cache.layout();
    let attention =
        kernels::Attention { head_dim, block_size, window: args.window.unwrap_or(usize::MAX), scale: args.scale };
    let inputs = [view(call, args.queries)?, keys, values, positions?, sequences?, blocks?];
    launch::<PagedAttention, _>(call, inputs, args.queries.shape(), move |inputs| attention.run(inputs))
});
