//! A device of this test program alone, whose one provider, of `Add`, has the bugs that a test plants.

use std::cell::RefCell;

use opsel::ops::*;

/// Cases of `Add`, each with the number of columns that only it has.
pub const ONE: (&str, usize) = ("31x33", 33);
pub const OTHER: (&str, usize) = ("1x1", 1);
/// No number of columns, but a bug that panics in every sum.
pub const PANIC: usize = 0;

thread_local! {
    static WRONG_AT: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

/// Makes this thread's sums wrong at these numbers of columns, and right at all others.
pub fn plant(cols: &[usize]) {
    WRONG_AT.set(cols.to_vec());
}

struct Npu;

impl Device for Npu {
    const NAME: &'static str = "npu";
    const OPTIONS: &'static [&'static str] = &["mode"];
    type Tensor = HostTensor;
    type Weight = ();
    type KvCache = Vec<KvBlock>;

    fn open(_: &DeviceOptions) -> Result<Self> {
        Ok(Self)
    }

    fn info(&self) -> DeviceInfo {
        DeviceInfo::new(Platform::Hardware, "a test chip")
    }

    fn precision(&self) -> Precision {
        Precision::Full
    }

    fn upload(&self, tensor: &HostTensor) -> Result<HostTensor> {
        Ok(tensor.clone())
    }

    fn download(&self, tensor: &HostTensor, _: Shape) -> Result<HostTensor> {
        Ok(tensor.clone())
    }

    fn prepare_weight(&self, _: &HostWeight, _: WeightRole) -> Result<()> {
        Ok(())
    }

    fn new_kv(&self, layout: &KvLayout) -> Result<Vec<KvBlock>> {
        Ok(vec![KvBlock::filled(layout, 0.0); layout.blocks])
    }

    fn read_kv(&self, cache: &Vec<KvBlock>, block: usize) -> Result<KvBlock> {
        Ok(cache[block].clone())
    }

    fn write_kv(&self, cache: &mut Vec<KvBlock>, block: usize, data: &KvBlock) -> Result<()> {
        cache[block] = data.clone();
        Ok(())
    }
}

impl Provider<Add> for Npu {
    type Device = Self;
    const NAME: &'static str = "adder";

    fn run(call: &Call<'_, Self>, args: &AddArgs<'_>) -> Result<HostTensor> {
        assert!(!WRONG_AT.with_borrow(|cols| cols.contains(&PANIC)), "the planted panic");
        let (a, b) = (call.tensor(args.a)?.floats(), call.tensor(args.b)?.floats());
        let is_wrong = a.len() == b.len() && WRONG_AT.with_borrow(|cols| cols.contains(&args.a.cols()));
        let sums = a.iter().zip(b.iter().cycle()).map(|(a, b)| a + b + f32::from(u8::from(is_wrong)));
        HostTensor::from_f32(args.a.shape(), sums.collect())
    }
}

register_device!(Npu);
register_provider!(Npu: Add);
