//! The device's one queue: dispatches and copies in the order that they are issued, recordings, and what goes wrong.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::{Rc, Weak};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use opsel_ops::{Error, Result};
use parking_lot::Mutex;
use wgpu::util::StagingBelt;
use wgpu::{Buffer, BufferUsages, CommandBuffer, CommandEncoder};

use crate::receipts::Receipts;
use crate::validation;

/// An eager pass is submitted in parts of this many dispatches, so that the GPU starts early.
const DISPATCHES_IN_SUBMISSION: usize = 64;
/// Writes up to this size share staging buffers that are used again.
const SMALL_WRITE: usize = 1 << 20;
/// The most that is staged before the host waits for the copies, and the most that is read back at once.
const MOST_STAGED: usize = 64 << 20;

/// A kernel with all of its arguments. It can be encoded any number of times.
#[derive(Clone)]
pub struct Dispatch {
    pub pipeline: wgpu::ComputePipeline,
    pub bind_group: wgpu::BindGroup,
    pub immediates: Vec<u32>,
    pub grid: [u32; 2],
}

/// The dispatches of a recorded step.
pub struct Graph {
    dispatches: Vec<Dispatch>,
    /// A command buffer serves once, so the next is encoded while the GPU runs this one.
    next: RefCell<Option<CommandBuffer>>,
}

/// What the stream has done, for the stats.
#[derive(Default)]
pub struct Counts {
    pub dispatches: Cell<u64>,
    pub submissions: Cell<u64>,
    pub buffers: Cell<u64>,
    pub bind_groups: Cell<u64>,
    /// The host's time in encoding and submitting.
    pub issuing: Cell<Duration>,
    /// Its time in waiting for the GPU.
    pub waiting: Cell<Duration>,
}

pub struct Stream {
    pub device: wgpu::Device,
    pub counts: Counts,
    /// The multiply-adds after which an eager pass is submitted. A system resets a GPU that is busy for two seconds.
    pub most_work: usize,
    receipts: Option<Receipts>,
    queue: wgpu::Queue,
    open: RefCell<Open>,
    capture: RefCell<Option<Vec<Dispatch>>>,
    readback: RefCell<Option<Buffer>>,
    /// The first error that has not been reported.
    error: Arc<Mutex<Option<String>>>,
    /// Why the device is gone.
    lost: Arc<OnceLock<String>>,
}

/// The work that has not been submitted, from the earliest to the latest.
struct Open {
    finished: Vec<CommandBuffer>,
    encoder: Option<CommandEncoder>,
    dispatches: Vec<Dispatch>,
    work: usize,
    belt: StagingBelt,
    staged_bytes: usize,
    last_replayed: Weak<Graph>,
    /// While work is timed: the two timestamps, and whether the first has been written.
    clock: Option<(wgpu::QuerySet, bool)>,
}

impl Stream {
    pub fn new(device: wgpu::Device, queue: wgpu::Queue, most_work: usize, with_receipts: bool) -> Self {
        let (error, lost) = (Arc::new(Mutex::new(None)), Arc::new(OnceLock::new()));
        let (first_error, why_lost) = (error.clone(), lost.clone());
        device.on_uncaptured_error(Arc::new(move |error| {
            first_error.lock().get_or_insert_with(|| match error {
                wgpu::Error::OutOfMemory { .. } => "the GPU is out of memory".to_owned(),
                other => other.to_string(),
            });
        }));
        device.set_device_lost_callback(move |reason, message| drop(why_lost.set(format!("{reason:?} {message}"))));
        let (finished, encoder, dispatches, work, staged_bytes, last_replayed, clock) = Default::default();
        let belt = StagingBelt::new(device.clone(), SMALL_WRITE as u64);
        let open = RefCell::new(Open { finished, encoder, dispatches, work, belt, staged_bytes, last_replayed, clock });
        let (counts, capture, readback) = Default::default();
        let receipts = with_receipts.then(|| Receipts::new(&device));
        Self { device, counts, most_work, receipts, queue, open, capture, readback, error, lost }
    }

    /// Runs calls of wgpu, which tells of an error through a callback, and in a few calls by a panic.
    pub fn guarded<T>(&self, calls: impl FnOnce() -> T) -> Result<T> {
        self.check_not_lost()?;
        let result = catch_unwind(AssertUnwindSafe(calls));
        let error = match (result, self.error.lock().take().or_else(validation::complaint)) {
            (Ok(value), None) => return self.check_not_lost().map(|()| value),
            (_, Some(error)) => error,
            (Err(panic), None) => panic.downcast().map_or("wgpu panicked".to_owned(), |message| *message),
        };
        // A loss may be told only to one who waits, and it explains any other error.
        drop(catch_unwind(AssertUnwindSafe(|| self.device.poll(wgpu::PollType::wait_indefinitely()))));
        self.check_not_lost().and(Err(Error::device(error)))
    }

    fn check_not_lost(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |why| {
            Err(Error::device(format!(
                "the GPU was lost ({}): its driver reset it or it was removed, so the model must be loaded again. If a \
                 long prompt does this, try a smaller `--device-opt work`",
                why.trim()
            )))
        })
    }

    fn issuing<T>(&self, calls: impl FnOnce(&mut Open) -> T) -> Result<T> {
        let start = Instant::now();
        let result = self.guarded(|| calls(&mut self.open.borrow_mut()));
        self.counts.issuing.update(|time| time + start.elapsed());
        result
    }

    pub fn new_buffer(&self, bytes: usize, usage: BufferUsages) -> Result<Buffer> {
        self.counts.buffers.update(|count| count + 1);
        let descriptor = wgpu::BufferDescriptor { label: None, size: bytes as u64, usage, mapped_at_creation: false };
        self.guarded(|| self.device.create_buffer(&descriptor))
    }

    /// Issues a dispatch of about `work` multiply-adds.
    pub fn dispatch(&self, dispatch: Dispatch, work: usize) -> Result<()> {
        if let Some(captured) = &mut *self.capture.borrow_mut() {
            captured.push(dispatch);
            return Ok(());
        }
        self.counts.dispatches.update(|count| count + 1);
        let mut open = self.open.borrow_mut();
        open.dispatches.push(dispatch);
        open.work = open.work.saturating_add(work);
        let is_long = open.dispatches.len() >= DISPATCHES_IN_SUBMISSION && open.clock.is_none();
        let is_full = is_long || open.work >= self.most_work;
        drop(open);
        if is_full { self.submit() } else { Ok(()) }
    }

    /// Collects the dispatches of `pass` without running them.
    pub fn capture(&self, pass: impl FnOnce() -> Result<()>) -> Result<Rc<Graph>> {
        self.capture.replace(Some(Vec::new()));
        let (ran, dispatches) = (pass(), self.capture.take().unwrap_or_default());
        ran.map(|()| Rc::new(Graph { dispatches, next: RefCell::default() }))
    }

    pub fn replay(&self, graph: &Rc<Graph>) -> Result<()> {
        self.counts.dispatches.update(|count| count + graph.dispatches.len() as u64);
        self.issuing(|open| {
            if open.clock.is_some() {
                return open.dispatches.extend_from_slice(&graph.dispatches);
            }
            self.finish_encoder(open);
            open.finished.push(graph.next.take().unwrap_or_else(|| self.encoded(graph)));
            open.last_replayed = Rc::downgrade(graph);
            self.receipts.iter().for_each(Receipts::expect_one);
        })
    }

    fn encoded(&self, graph: &Graph) -> CommandBuffer {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        encode(&mut encoder, graph.dispatches.iter().chain(self.receipts.as_ref().map(|it| &it.dispatch)), None);
        encoder.finish()
    }

    /// The encoder, with everything in it that has been issued.
    fn encoder<'a>(&self, open: &'a mut Open) -> (&'a mut CommandEncoder, &'a mut StagingBelt) {
        let encoder = open.encoder.get_or_insert_with(|| self.device.create_command_encoder(&Default::default()));
        if !open.dispatches.is_empty() {
            let timestamps = open.clock.as_mut().map(|(query_set, has_begun)| wgpu::ComputePassTimestampWrites {
                beginning_of_pass_write_index: (!std::mem::replace(has_begun, true)).then_some(0),
                end_of_pass_write_index: Some(1),
                query_set,
            });
            let receipts = self.receipts.as_ref().filter(|_| timestamps.is_none()).inspect(|it| it.expect_one());
            encode(
                encoder,
                std::mem::take(&mut open.dispatches).iter().chain(receipts.map(|it| &it.dispatch)),
                timestamps,
            );
        }
        (encoder, &mut open.belt)
    }

    fn finish_encoder(&self, open: &mut Open) {
        if !open.dispatches.is_empty() {
            self.encoder(open);
        }
        open.finished.extend(open.encoder.take().map(CommandEncoder::finish));
    }

    /// Copies `bytes` into `buffer`, after all that has been issued.
    pub fn write(&self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let small = wgpu::BufferSize::new(bytes.len() as u64).filter(|_| bytes.len() <= SMALL_WRITE);
        if small.is_none() {
            // The queue's own write comes before the next submission, so it would overtake what is still open.
            self.submit()?;
        }
        let staged = self.issuing(|open| {
            match small {
                Some(size) => {
                    let (encoder, belt) = self.encoder(open);
                    belt.write_buffer(encoder, buffer, offset as u64, size).copy_from_slice(bytes);
                }
                None => {
                    self.queue.write_buffer(buffer, offset as u64, bytes);
                    // The write needs a submission, even if nothing follows it.
                    self.encoder(open);
                }
            }
            open.staged_bytes += bytes.len();
            open.staged_bytes
        })?;
        if staged > MOST_STAGED { self.wait() } else { Ok(()) }
    }

    fn copy(&self, from: (&Buffer, usize), to: (&Buffer, usize), bytes: usize) -> Result<()> {
        let [source, target, bytes] = [from.1, to.1, bytes].map(|bytes| bytes as u64);
        self.issuing(|open| self.encoder(open).0.copy_buffer_to_buffer(from.0, source, to.0, target, bytes))
    }

    /// Appends a part of `buffer` to `out`, once all that has been issued is done.
    pub fn read(&self, buffer: &Buffer, range: std::ops::Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        for start in range.clone().step_by(MOST_STAGED) {
            let wanted = MOST_STAGED.min(range.end - start);
            let bytes = wanted + self.receipts.as_ref().map_or(0, |_| Receipts::BYTES);
            let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
            let kept = self.readback.take().filter(|readback| readback.size() >= bytes as u64);
            let readback = kept
                .map_or_else(|| self.new_buffer(wanted.next_power_of_two().max(4096) + Receipts::BYTES, usage), Ok)?;
            self.copy((buffer, start), (&readback, 0), wanted)?;
            self.receipts.iter().try_for_each(|it| self.copy((&it.count, 0), (&readback, wanted), Receipts::BYTES))?;
            self.submit()?;
            self.guarded(|| readback.map_async(wgpu::MapMode::Read, ..bytes as u64, drop))?;
            self.wait()?;
            let copied = self.guarded(|| readback.get_mapped_range(..bytes as u64).map(|view| out.extend(&*view)))?;
            copied.map_err(|error| Error::device(format!("a result could not be read from the GPU: {error}")))?;
            readback.unmap();
            self.readback.replace(Some(readback));
            self.receipts.iter().try_for_each(|receipts| receipts.check(out))?;
        }
        Ok(())
    }

    pub fn submit(&self) -> Result<()> {
        self.issuing(|open| {
            self.finish_encoder(open);
            if open.finished.is_empty() {
                return;
            }
            self.counts.submissions.update(|count| count + 1);
            open.work = 0;
            open.belt.finish();
            self.queue.submit(open.finished.drain(..));
            open.belt.recall();
            if let Some(graph) = std::mem::take(&mut open.last_replayed).upgrade() {
                graph.next.replace(Some(self.encoded(&graph)));
            }
        })
    }

    pub fn wait(&self) -> Result<()> {
        self.submit()?;
        self.open.borrow_mut().staged_bytes = 0;
        let start = Instant::now();
        let polled = self.guarded(|| self.device.poll(wgpu::PollType::wait_indefinitely()))?;
        self.counts.waiting.update(|time| time + start.elapsed());
        polled.map(drop).map_err(|error| Error::device(format!("the GPU did not finish its work: {error}")))
    }

    /// The seconds from the start of the first dispatch of `work` to the end of its last, by the GPU's timestamps.
    pub fn timed(&self, work: impl FnOnce() -> Result<()>) -> Result<Option<f64>> {
        if !self.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            return work().map(|()| None);
        }
        self.submit()?;
        let descriptor = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: 2 };
        self.issuing(|open| open.clock = Some((self.device.create_query_set(&descriptor), false)))?;
        let ran = work().and_then(|()| self.wait());
        let clock = self.open.borrow_mut().clock.take();
        let Some((timestamps, true)) = ran.map(|()| clock)? else { return Ok(None) };

        let (resolved, mut bytes) =
            (self.new_buffer(16, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?, vec![]);
        self.issuing(|open| self.encoder(open).0.resolve_query_set(&timestamps, 0..2, &resolved, 0))?;
        self.read(&resolved, 0..16, &mut bytes)?;
        let [start, end]: [u64; 2] = bytemuck::pod_read_unaligned(&bytes);
        Ok((end > start).then(|| (end - start) as f64 * f64::from(self.queue.get_timestamp_period()) * 1e-9))
    }
}

fn encode<'a>(
    encoder: &mut CommandEncoder,
    dispatches: impl Iterator<Item = &'a Dispatch>,
    timestamp_writes: Option<wgpu::ComputePassTimestampWrites<'_>>,
) {
    let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
    for Dispatch { pipeline, bind_group, immediates, grid: [width, height] } in dispatches {
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, bind_group, &[]);
        if !immediates.is_empty() {
            pass.set_immediates(0, bytemuck::cast_slice(immediates));
        }
        pass.dispatch_workgroups(*width, *height, 1);
    }
}

#[cfg(test)]
mod tests {
    use opsel_ops::{Device, DeviceOptions, HostTensor, Shape};

    use super::*;
    use crate::Gpu;
    use crate::matrix::Element;

    #[test]
    fn work_that_the_gpu_drops_in_silence_is_an_error() {
        let mut gpu = Gpu::open(&DeviceOptions::default()).unwrap();
        let stream = Rc::get_mut(&mut gpu.memory.stream).unwrap();
        stream.receipts = Some(Receipts::new(&stream.device));
        let logits = gpu.upload(&HostTensor::from_f32(Shape::new(1, 2), vec![1.0, 2.0]).unwrap()).unwrap();
        let (stream, out) = (&gpu.memory.stream, gpu.floats(Shape::new(1, 1)).unwrap());
        let argmax = || {
            let launch = gpu.kernel("argmax", 256).input("logits", &logits).seen_as(Element::FloatQuad);
            launch.output("out", &out).seen_as(Element::Word).count("cols", 2).over(|_| 1).unwrap();
        };
        argmax();
        assert_eq!(out.read(stream, 0..1).unwrap()[..4], 1u32.to_le_bytes());

        argmax();
        stream.finish_encoder(&mut stream.open.borrow_mut());
        stream.open.borrow_mut().finished.clear();
        assert!(out.read(stream, 0..1).unwrap_err().to_string().contains("dropped some of its work"));
    }
}
