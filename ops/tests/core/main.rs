//! The core, through its public API.

mod contracts;
mod extended;
mod fused;
mod ggml;
mod selector;
mod validation;

use opsel_ops::{Context, ContextOptions, HostTensor, HostWeight, Shape, Tensor, Weight, WeightRole};

fn reference() -> Context {
    Context::open(&ContextOptions::new("reference")).unwrap()
}

fn host(rows: usize, values: &[f32]) -> HostTensor {
    HostTensor::from_f32(Shape::new(rows, values.len() / rows), values.to_vec()).unwrap()
}

fn tensor(context: &Context, rows: usize, values: &[f32]) -> Tensor {
    context.upload(&host(rows, values)).unwrap()
}

fn weight(context: &Context, rows: usize, values: &[f32], role: WeightRole) -> Weight {
    context.weight(HostWeight::Dense(host(rows, values)), role).unwrap()
}

fn floats(context: &Context, tensor: &Tensor) -> Vec<f32> {
    context.download(tensor).unwrap().floats().into_owned()
}
