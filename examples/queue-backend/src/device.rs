//! The device: transfers, launches, and the recording of steps.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use opsel::ops::kit::{self, Refill, Reserved};
use opsel::ops::replay::Recording;
use opsel::ops::*;

use crate::faults::{Fault, Mistake};
use crate::memory::{Buffer, Memory, Place, View};
use crate::queue::{Job, Stream};
use crate::state::Slots;

pub struct Queue {
    pub stream: Stream,
    pub fault: Fault,
    memory: Memory,
    capture: RefCell<Option<Vec<Job>>>,
    /// Whether a job has been queued since the last wait.
    is_busy: Cell<bool>,
    stalls: bool,
    is_f32: Cell<bool>,
}

/// The jobs of a step, and the buffers whose addresses they hold.
struct Graph {
    stream: Stream,
    jobs: Vec<Job>,
    _buffers: Reserved<Place>,
}

impl Recording for Graph {
    fn replay(&self) -> Result<()> {
        self.jobs.iter().try_for_each(|job| self.stream.push(job.clone()))
    }
}

impl Queue {
    pub fn allocate(&self, shape: Shape, dtype: DType) -> Result<Rc<Buffer>> {
        self.memory.allocate(shape, dtype).map(Rc::new)
    }

    /// Room for activations.
    pub fn floats(&self, shape: Shape) -> Result<Rc<Buffer>> {
        self.allocate(shape, self.activation_dtype())
    }

    /// Queues `kernel`, which makes the values of each output from the inputs.
    pub fn launch<const N: usize>(
        &self,
        op: &'static str,
        mut inputs: [View; N],
        outputs: &[Rc<Buffer>],
        kernel: impl Fn(&[View; N]) -> Vec<Vec<f32>> + Send + Sync + 'static,
    ) -> Result<()> {
        let mistake = self.fault.at_launch(op, &mut inputs, self.is_busy.get());
        outputs.iter().for_each(|buffer| buffer.is_stuck.set(mistake == Some(Mistake::HangsInFree)));
        let outputs: Vec<_> = outputs.iter().map(|buffer| buffer.view.clone()).collect();
        self.fault.expose(mistake, &outputs);
        let job = move || {
            let results = kernel(&inputs).into_iter().zip(&outputs);
            results.for_each(|(values, output)| match mistake {
                None => output.write(0, &values),
                Some(mistake) => mistake.write(output, values),
            });
        };
        if mistake == Some(Mistake::NoWait) {
            job();
            return Ok(());
        }
        self.issue(Arc::new(job))
    }

    /// Queues a copy from the host, which pads with zeros.
    pub fn copy(&self, to: &View, values: &HostTensor) -> Result<()> {
        self.start_upload()?;
        // Only a planted mistake sends rows of another length.
        let fitted = |row: &[f32]| row.iter().copied().chain(std::iter::repeat(0.0)).take(to.cols).collect::<Vec<_>>();
        let values: Vec<_> = values.floats().chunks(values.shape().cols()).flat_map(fitted).collect();
        let to = to.clone();
        self.issue(Arc::new(move || {
            to.write(0, &values);
            (0..to.rows).for_each(|row| (to.cols..to.padded_cols()).for_each(|col| to.set(row, col, 0.0)));
        }))
    }

    fn start_upload(&self) -> Result<()> {
        let spoil = |view: View| self.issue(Arc::new(move || view.write(0, &vec![1.0; view.rows * view.cols])));
        self.fault.overtaken(self.is_busy.get()).into_iter().try_for_each(spoil)
    }

    fn issue(&self, job: Job) -> Result<()> {
        self.is_busy.set(true);
        match &mut *self.capture.borrow_mut() {
            Some(jobs) => jobs.push(job),
            None => self.stream.push(job)?,
        }
        Ok(())
    }
}

impl Device for Queue {
    const NAME: &'static str = "queue";
    const OPTIONS: &'static [&'static str] = &["f32", "fault", "stall"];
    type Tensor = Rc<Buffer>;
    type Weight = Arc<[f32]>;
    /// Keys and values, with a row for each slot, and the slots in a block.
    type KvCache = ([View; 2], usize);

    fn open(options: &DeviceOptions) -> Result<Self> {
        let (fault, stalls) = (options.get("fault")?.unwrap_or_default(), options.get("stall")?.unwrap_or(false));
        let (memory, capture, is_busy) = Default::default();
        let is_f32 = Cell::new(options.get("f32")?.unwrap_or(false));
        Ok(Self { stream: Stream::start(), fault, memory, capture, is_busy, stalls, is_f32 })
    }

    fn info(&self) -> DeviceInfo {
        DeviceInfo::new(Platform::StandIn, "a queue on a worker thread")
    }

    fn precision(&self) -> Precision {
        if self.is_f32.get() { Precision::Full } else { Precision::Reduced }
    }

    fn activation_dtype(&self) -> DType {
        if self.is_f32.get() { DType::F32 } else { DType::BF16 }
    }

    fn holds_f32(buffer: &Rc<Buffer>) -> bool {
        buffer.view.dtype == DType::F32
    }

    fn switch_to_f32(&self) -> bool {
        self.is_f32.set(true);
        true
    }

    fn upload(&self, tensor: &HostTensor) -> Result<Rc<Buffer>> {
        let buffer = self.new_tensor(tensor.shape(), tensor.dtype().is_float())?;
        self.refill(&buffer, tensor)?;
        self.sync().map(|()| buffer)
    }

    fn download(&self, buffer: &Rc<Buffer>, shape: Shape) -> Result<HostTensor> {
        self.sync()?;
        HostTensor::from_floats(shape, buffer.view.dtype, buffer.view.read())
    }

    fn prepare_weight(&self, weight: &HostWeight, _: WeightRole) -> Result<Arc<[f32]>> {
        self.start_upload()?;
        Ok(weight.floats().into_iter().map(|value| self.activation_dtype().round(value)).collect())
    }

    fn new_kv(&self, layout: &KvLayout) -> Result<Self::KvCache> {
        self.fault.at_new_cache();
        let shape = Shape::new(layout.blocks * layout.block_size, layout.width());
        Ok(([(); 2].map(|()| View::apart(shape, self.kv_dtype())), layout.block_size))
    }

    fn read_kv(&self, (parts, slots): &Self::KvCache, block: usize) -> Result<KvBlock> {
        self.sync()?;
        let [keys, values] =
            parts.each_ref().map(|part| (0..*slots).flat_map(|slot| part.row(block * slots + slot)).collect());
        Ok(KvBlock::new(keys, values))
    }

    fn write_kv(&self, ([keys, values], slots): &mut Self::KvCache, block: usize, data: &KvBlock) -> Result<()> {
        self.sync()?;
        keys.write(block * *slots, &data.keys);
        values.write(block * *slots, &data.values);
        Ok(())
    }

    fn new_state(&self, layout: &StateLayout) -> Result<Box<dyn StateStore>> {
        Ok(Box::new(Slots::new(layout, self.stream.clone())))
    }

    fn sync(&self) -> Result<()> {
        if self.is_busy.replace(false) { self.stream.wait() } else { Ok(()) }
    }

    fn finish_step(&self, _: &[&Rc<Buffer>]) -> Result<()> {
        // A replay queues its jobs without passing `issue`.
        self.is_busy.set(true);
        Ok(())
    }

    fn stall(&self) -> Result<()> {
        if self.stalls { self.issue(Arc::new(|| std::thread::sleep(Duration::from_millis(3)))) } else { Ok(()) }
    }

    fn bucket(&self, step: &Step) -> Option<u64> {
        self.fault.bucket(kit::decode_bucket(step))
    }

    fn record(&self, pass: &mut dyn FnMut() -> Result<()>) -> Result<Box<dyn Recording>> {
        self.capture.replace(Some(Vec::new()));
        let (ran, buffers) = self.memory.pool.capture(pass);
        let jobs = self.capture.take().unwrap_or_default();
        ran.map(|()| Box::new(Graph { stream: self.stream.clone(), jobs, _buffers: buffers }) as _)
    }

    fn close(&self) -> Result<()> {
        self.sync()
    }
}

register_device!(Queue);
