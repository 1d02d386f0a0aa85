//! Kernels for three of the fused ops. The fourth runs as its parts.

use std::rc::Rc;

use opsel::ops::fused::{AddNorm, AddNormArgs, GatedProjection, GatedProjectionArgs, Projections, ProjectionsArgs};
use opsel::ops::*;

use crate::device::Queue;
use crate::kernels;
use crate::memory::Buffer;
use crate::providers::{launch, view};

struct Fused;

impl Provider<AddNorm> for Fused {
    type Device = Queue;
    const NAME: &'static str = "fused";

    fn available(queue: &Queue) -> Result<(), Unavailable> {
        queue.fault.allows_fusion()
    }

    fn run(call: &Call<'_, Queue>, args: &AddNormArgs<'_>) -> Result<(Rc<Buffer>, Rc<Buffer>)> {
        let (weight, epsilon) = (call.weight(args.weight)?.clone(), args.epsilon);
        let outputs = [call.device().floats(args.a.shape())?, call.device().floats(args.a.shape())?];
        call.device().launch("AddNorm", [view(call, args.a)?, view(call, args.b)?], &outputs, move |[a, b]| {
            let sum = kernels::add(a, b);
            let normed = kernels::norm(&sum, a, &weight, epsilon);
            vec![sum, normed]
        })?;
        Ok(outputs.into())
    }
}

impl Provider<Projections> for Fused {
    type Device = Queue;
    const NAME: &'static str = "fused";
    /// A fused provider is used only when no provider of an op that it covers outranks it, as the specialist would.
    const PRIORITY: i32 = 1;

    fn available(queue: &Queue) -> Result<(), Unavailable> {
        queue.fault.allows_fusion()
    }

    fn run(call: &Call<'_, Queue>, args: &ProjectionsArgs<'_>) -> Result<Vec<Rc<Buffer>>> {
        let weights = args.weights.iter().map(|weight| call.weight(weight).cloned()).collect::<Result<Vec<_>>>()?;
        let shapes = args.weights.iter().map(|weight| Shape::new(args.x.rows(), weight.shape().rows()));
        let outputs = shapes.map(|shape| call.device().floats(shape)).collect::<Result<Vec<_>>>()?;
        call.device().launch("Projections", [view(call, args.x)?], &outputs, move |[x]| {
            weights.iter().map(|weight| kernels::product(x, weight)).collect()
        })?;
        Ok(outputs)
    }
}

impl Provider<GatedProjection> for Fused {
    type Device = Queue;
    const NAME: &'static str = "fused";
    const PRIORITY: i32 = 1;

    fn available(queue: &Queue) -> Result<(), Unavailable> {
        queue.fault.allows_fusion()
    }

    fn run(call: &Call<'_, Queue>, args: &GatedProjectionArgs<'_>) -> Result<Rc<Buffer>> {
        let (gate, up) = (call.weight(args.gate)?.clone(), call.weight(args.up)?.clone());
        let shape = Shape::new(args.x.rows(), args.gate.shape().rows());
        launch::<GatedProjection, _>(call, [view(call, args.x)?], shape, move |[x]| {
            kernels::gated(&kernels::product(x, &gate), &kernels::product(x, &up))
        })
    }
}

register_provider!(Fused: AddNorm, Projections, GatedProjection);
