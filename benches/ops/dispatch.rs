//! Validation, selection and stats: whole calls on a device whose provider does nothing.

use std::hint::black_box;

use criterion::Criterion;
use opsel_ops::*;

use crate::inputs;

struct Idle;

impl Device for Idle {
    const NAME: &'static str = "idle";
    type Tensor = ();
    type Weight = ();
    type KvCache = ();

    fn open(_: &DeviceOptions) -> Result<Self> {
        Ok(Self)
    }

    fn info(&self) -> DeviceInfo {
        DeviceInfo::new(Platform::Mock, "nothing")
    }

    fn precision(&self) -> Precision {
        Precision::Full
    }

    fn upload(&self, _: &HostTensor) -> Result<()> {
        Ok(())
    }

    fn download(&self, _: &(), _: Shape) -> Result<HostTensor> {
        Err(Error::device("the idle device holds no values"))
    }

    fn prepare_weight(&self, _: &HostWeight, _: WeightRole) -> Result<()> {
        Ok(())
    }

    fn new_kv(&self, _: &KvLayout) -> Result<()> {
        Ok(())
    }

    fn read_kv(&self, _: &(), _: usize) -> Result<KvBlock> {
        Err(Error::device("the idle device holds no values"))
    }

    fn write_kv(&self, _: &mut (), _: usize, _: &KvBlock) -> Result<()> {
        Ok(())
    }
}

impl<O: Op<Output = Tensor>> Provider<O> for Idle {
    type Device = Self;
    const NAME: &'static str = "idle";

    fn run(_: &Call<'_, Self>, _: &O::Args<'_>) -> Result<()> {
        Ok(())
    }
}

register_device!(Idle);
register_provider!(Idle: Add, Matmul, PagedAttention);

fn time<O: Op>(criterion: &mut Criterion, context: &Context, name: &str, args: O::Args<'_>) -> Result<()>
where
    for<'a> O::Args<'a>: Copy,
{
    let site = context.site::<O>("bench")?;
    site.call(args)?;
    let call = || black_box(&site.call(black_box(args))).is_ok();
    criterion.bench_function(&format!("dispatch/{name}"), |b| b.iter(call));
    Ok(())
}

pub fn bench(criterion: &mut Criterion) -> Result<()> {
    let context = Context::open(&ContextOptions::new("idle").strict(true))?;
    let x = inputs::activations(&context, 1, 64)?;
    let weight = HostWeight::Dense(inputs::floats(Shape::new(64, 64), DType::BF16)?);
    let weight = context.weight(weight, WeightRole::Matmul)?;
    let cache = context.kv_cache(context.kv_dtype(), 1, 1, 64, 0)?;
    let sequence = Sequence::new(vec![0], 0).with_block_tables(vec![BlockTable::new(0, vec![0])]);
    let step = Step::new(vec![sequence], context.kv_block_size())?;
    time::<Add>(criterion, &context, "Add", AddArgs::new(&x, &x))?;
    time::<Matmul>(criterion, &context, "Matmul", MatmulArgs::new(&x, &weight))?;
    time::<PagedAttention>(criterion, &context, "PagedAttention", PagedAttentionArgs::new(&x, &cache, &step, 1.0))?;

    // With the smallest real kernel: also the look-up of storage, and a recycled output.
    let cpu = Context::open(&ContextOptions::new("cpu").threads(1).strict(true))?;
    let x = inputs::activations(&cpu, 1, 16)?;
    time::<Add>(criterion, &cpu, "Add of 16 on cpu", AddArgs::new(&x, &x))
}
