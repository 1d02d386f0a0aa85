//! Tensors, devices, ops, the provider selector and its stats.
//!
//! A model opens a [`Context`] on a device, interns a [`Site`] for each place that calls an [`Op`], and calls through
//! it. A backend implements [`Device`], and [`Provider`] for as many ops as it likes: the rest run on the host.
//!
//! ```
//! use opsel_ops::{Add, AddArgs, Context, ContextOptions, HostTensor, Shape};
//!
//! let context = Context::open(&ContextOptions::new("reference"))?;
//! let x = context.upload(&HostTensor::from_f32(Shape::new(1, 2), vec![1.0, 2.0])?)?;
//! let sum = context.site::<Add>("twice")?.call(AddArgs::new(&x, &x))?;
//! assert_eq!(*context.download(&sum)?.floats(), [2.0, 4.0]);
//! assert_eq!(context.stats().selections("Add"), 1);
//! # Ok::<(), opsel_ops::Error>(())
//! ```
#![forbid(unsafe_code)]

mod bytes;
pub mod conformance;
mod context;
mod cost;
mod device;
mod erased;
mod error;
mod footprint;
pub mod fused;
mod ggml;
mod host;
pub mod kit;
mod kv;
mod monitor;
mod observer;
mod op;
mod ops;
mod options;
mod output;
mod peers;
mod provider;
mod ranks;
mod reference;
pub mod registry;
pub mod replay;
mod selector;
mod state;
mod stats;
mod step;
mod tensor;
mod transfer;
pub mod unstable;
mod weight;

pub use bytes::{ByteSource, Bytes};
pub use context::{Context, ProviderStatus};
pub use cost::Cost;
pub use device::{Device, DeviceInfo, DeviceOptions, Platform, Precision};
pub use error::{Error, ErrorKind, Result};
pub use footprint::PlannedWeight;
pub use ggml::{GgmlRun, GgmlType, GgmlWeight};
pub use host::Host;
pub use kv::{KvBlock, KvCache, KvLayout};
pub use observer::{CallEvent, Observer};
pub use op::{Feature, Op};
pub use ops::*;
pub use options::ContextOptions;
pub use output::{Output, TensorSpec};
pub use provider::{Call, Decline, Provider, Unavailable};
pub use ranks::{Communicator, Ranks, Topic};
pub use reference::REFERENCE_DEVICE;
pub use selector::{HOST_PROVIDER, Site};
pub use state::{HostState, StateCache, StateLayout, StateSlots, StateStore};
pub use stats::{OpStats, Stats};
pub use step::{BlockTable, Sequence, Step};
pub use tensor::{DType, HostTensor, Shape, Tensor};
pub use weight::{AffineWeight, HostWeight, Weight, WeightRole};

#[doc(hidden)]
pub use inventory as __inventory;
