//! The places where the ranks of a split model meet.

use std::ops::Range;

use opsel_ops::extended::{AllGather, AllGatherArgs, AllReduce, AllReduceArgs, SliceColumns, SliceColumnsArgs};
use opsel_ops::{Result, Site, Tensor};

use crate::OpCounts;

/// One [`AllReduce`] call in a split model, and nothing in a whole one, which is the default.
#[derive(Default)]
pub struct Reduction(pub(crate) Option<Site<AllReduce>>);

impl Reduction {
    /// Its call in a split model.
    pub fn op_counts() -> OpCounts {
        OpCounts::default().per_pass::<AllReduce>(1)
    }

    /// The sum of every rank's `x`.
    pub fn forward(&self, x: Tensor) -> Result<Tensor> {
        let Some(site) = &self.0 else { return Ok(x) };
        site.call(AllReduceArgs::new(&x))
    }
}

/// Lets a layer see whole rows of which each rank has some columns.
pub(crate) struct WholeRows {
    pub gather: Site<AllGather>,
    pub widths: Vec<u32>,
    pub slice: Site<SliceColumns>,
    pub own: Range<usize>,
}

impl WholeRows {
    pub fn op_counts() -> OpCounts {
        OpCounts::default().per_pass::<AllGather>(1).per_pass::<SliceColumns>(1)
    }

    /// This rank's columns of what `layer` makes of the whole rows.
    pub fn around(&self, x: &Tensor, layer: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let whole = layer(&self.gather.call(AllGatherArgs::new(x, &self.widths))?)?;
        self.slice.call(SliceColumnsArgs::new(&whole, self.own.clone()))
    }
}
