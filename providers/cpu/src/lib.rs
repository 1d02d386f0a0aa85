//! The device `cpu`, with a provider for every op in each tier: `avx512-vnni`, `avx512`, `avx2`, `neon` and `portable`.
//!
//! Linking the crate registers them, and the selector takes the best tier that the machine has. Another crate adds a
//! provider without `unsafe`, through [`Cpu::floats`], [`CpuTensor::values`] and the [`ThreadPool`]:
//!
//! ```
//! use opsel_cpu::{Cpu, CpuTensor};
//! use opsel_ops::{Add, AddArgs, Call, Context, ContextOptions, HostTensor, Provider, Result, Shape};
//!
//! struct RowByRow;
//!
//! impl Provider<Add> for RowByRow {
//!     type Device = Cpu;
//!     const NAME: &'static str = "row-by-row";
//!     const PRIORITY: i32 = 100;
//!
//!     fn run(call: &Call<'_, Cpu>, args: &AddArgs<'_>) -> Result<CpuTensor> {
//!         let (a, b, cols) = (call.tensor(args.a)?.values(), call.tensor(args.b)?.values(), args.a.cols());
//!         let mut out = call.device().floats(a.len())?;
//!         call.device().pool().for_each_chunk(out.values_mut(), cols, |row, out| {
//!             for (at, out) in (row * cols..).zip(out) {
//!                 *out = a[at] + b[at % b.len()];
//!             }
//!         });
//!         Ok(out)
//!     }
//! }
//!
//! opsel_ops::register_provider!(RowByRow: Add);
//!
//! let context = Context::open(&ContextOptions::new("cpu"))?;
//! let x = context.upload(&HostTensor::from_f32(Shape::new(2, 1), vec![1.0, 2.0])?)?;
//! let sum = context.site::<Add>("twice")?.call(AddArgs::new(&x, &x))?;
//! assert_eq!(*context.download(&sum)?.floats(), [2.0, 4.0]);
//! # Ok::<(), opsel_ops::Error>(())
//! ```

#[cfg(target_endian = "big")]
compile_error!("the packed layouts assume a little-endian CPU");

mod activations;
mod buffer;
mod collectives;
mod compact;
mod device;
mod experts;
mod extended;
mod fused;
mod ggml_panels;
mod kernels;
mod kv;
mod kv_f32;
mod kv_view;
mod matrix;
mod pages;
mod panels;
mod pool;
mod providers;
mod recurrent;
mod repacker;
mod scratch;
mod simd;
mod threads;

pub use buffer::CpuTensor;
pub use device::{Cpu, CpuWeight};
pub use kv::CpuKvCache;
pub use kv_view::{KvElements, KvView};
pub use pool::ThreadPool;

#[cfg(test)]
mod tests;
