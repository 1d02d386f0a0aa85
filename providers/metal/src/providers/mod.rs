//! One provider for each op, the same on both devices. Each adds to the step's graph and computes nothing.

mod attention;
mod collectives;
mod elementwise;
mod experts;
mod fused;
mod matrix;
mod recurrent;
mod rope;
mod rowwise;
mod visibility;

use opsel_ops::extended::{
    AllGather, AllReduce, CausalConv, ClampedSwiglu, ExpertMatmul, GatedDeltaRule, Gelu, HeadMatmul, LatentAttention,
    LayerNorm, MixExperts, Multiply, PositionEmbedding, RopePartial, RouteExperts, Scale, ScaleByPosition,
    SliceColumns, SoftCap,
};
use opsel_ops::fused::{AddNorm, GatedProjection, Projections, RotateAndCache};
use opsel_ops::{
    Add, Call, DType, Embedding, GatherRows, GreedyArgmax, Matmul, PagedAttention, ReshapeAndCache, Result, RmsNorm,
    RopeCosSinCache, RopeFromCache, RopeNeox, SiluAndMul, Tensor, Weight, register_provider,
};

use crate::device::Mlx;
use crate::mlx::{Array, Selection};

const NAME: &str = "mlx";

struct OnMlx<const GPU: bool>;

macro_rules! register_on_both {
    ($($op:ty),+) => {
        register_provider!(OnMlx<true>: $($op),+);
        register_provider!(OnMlx<false>: $($op),+);
    };
}

register_on_both!(Embedding, Matmul);
register_on_both!(Add, GatherRows, GreedyArgmax, RmsNorm, SiluAndMul);
register_on_both!(RopeCosSinCache, RopeFromCache, RopeNeox);
register_on_both!(PagedAttention, ReshapeAndCache);
register_on_both!(Gelu, LayerNorm, PositionEmbedding, RopePartial, Scale);
register_on_both!(ExpertMatmul, MixExperts, RouteExperts);
register_on_both!(ClampedSwiglu, Multiply, ScaleByPosition, SliceColumns, SoftCap);
register_on_both!(CausalConv, GatedDeltaRule, HeadMatmul, LatentAttention);
register_on_both!(AllGather, AllReduce);
register_on_both!(AddNorm, GatedProjection, Projections, RotateAndCache);

/// The array of `tensor`, for indexing. Another crate's provider may have made it, with any size, and MLX checks no index.
fn sized<const GPU: bool>(call: &Call<'_, Mlx<GPU>>, tensor: &Tensor) -> Result<Array> {
    call.device().stream.reshape(call.tensor(tensor)?, &[tensor.rows(), tensor.cols()])
}

fn upload_ids<const GPU: bool>(call: &Call<'_, Mlx<GPU>>, ids: &[u32]) -> Result<Array> {
    call.count_upload(size_of_val(ids));
    Array::new(bytemuck::cast_slice(ids), &[ids.len()], DType::U32)
}

/// A vector that stays `f32` whatever the type of the activations.
fn upload_floats<const GPU: bool>(call: &Call<'_, Mlx<GPU>>, values: &[f32]) -> Result<Array> {
    call.count_upload(size_of_val(values));
    Array::of_floats(values, &[values.len()])
}

/// The values of an optional vector, in `f32`.
fn exact<'w, const GPU: bool>(call: &Call<'_, Mlx<GPU>>, vector: Option<&'w Weight>) -> Result<Option<&'w Array>> {
    vector.map(|vector| call.weight(vector)?.exact()).transpose()
}

/// `indices` as a run when they are one, which needs no upload and no copy.
fn select<const GPU: bool>(call: &Call<'_, Mlx<GPU>>, indices: &[u32]) -> Result<Selection> {
    match indices.first() {
        Some(&first) if is_run(indices) => Ok(Selection::Run(first as usize..first as usize + indices.len())),
        _ => upload_ids(call, indices).map(Selection::Indices),
    }
}

fn is_run(indices: &[u32]) -> bool {
    indices.windows(2).all(|pair| pair[0].checked_add(1) == Some(pair[1]))
}
