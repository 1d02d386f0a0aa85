//! Rotary position embedding, by either of its two paths.

use std::cell::OnceCell;
use std::rc::Rc;

use opsel_ops::fused::{Angles, Part};
use opsel_ops::{
    Context, Error, Result, RopeCosSinCache, RopeCosSinCacheArgs, RopeFrequencies, RopeFromCache, RopeFromCacheArgs,
    RopeNeox, RopeNeoxArgs, Site, Step, Tensor,
};

use crate::OpCounts;

/// Where RoPE's angles come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RopePath {
    /// From a table that [`RopeCosSinCache`] builds once, applied by [`RopeFromCache`].
    #[default]
    Cache,
    /// Computed in each call of [`RopeNeox`].
    Direct,
}

/// A model's rotary embedding, on the path that the user chose. A clone shares its table.
#[derive(Clone)]
pub struct Rope(Rc<Shared>);

struct Shared {
    context: Context,
    frequencies: RopeFrequencies,
    path: RopePath,
    table: OnceCell<Tensor>,
}

impl Rope {
    pub(crate) fn new(context: &Context, frequencies: RopeFrequencies, path: RopePath) -> Self {
        Self(Rc::new(Shared { context: context.clone(), frequencies, path, table: OnceCell::new() }))
    }

    /// The calls, on either path, of a `Rope` that rotates `rotations` tensors in a pass.
    pub fn op_counts(rotations: usize) -> OpCounts {
        let cached = OpCounts::default().at_set_up::<RopeCosSinCache>(1).per_pass::<RopeFromCache>(rotations);
        cached.or(OpCounts::default().per_pass::<RopeNeox>(rotations))
    }

    /// Interns a place that rotates a tensor.
    pub fn site(&self, site: &str) -> Result<Rotary> {
        let site = match self.0.path {
            RopePath::Cache => RotarySite::Cache(self.0.context.site(site)?),
            RopePath::Direct => RotarySite::Direct(self.0.context.site(site)?),
        };
        Ok(Rotary { rope: self.clone(), site })
    }

    pub(crate) fn build_table(&self, positions: usize) -> Result<()> {
        if self.0.path == RopePath::Cache {
            let site = self.0.context.site::<RopeCosSinCache>("rope")?;
            let table = site.call(RopeCosSinCacheArgs::new(&self.0.frequencies, positions))?;
            self.0.table.get_or_init(|| table);
        }
        Ok(())
    }
}

/// One call of a [`Rope`].
pub struct Rotary {
    rope: Rope,
    site: RotarySite,
}

enum RotarySite {
    Cache(Site<RopeFromCache>),
    Direct(Site<RopeNeox>),
}

impl Rotary {
    /// Turns each head of `x` by its row's position.
    pub fn forward(&self, x: &Tensor, step: &Step) -> Result<Tensor> {
        match &self.site {
            RotarySite::Direct(site) => site.call(RopeNeoxArgs::new(x, &self.rope.0.frequencies, step)),
            RotarySite::Cache(site) => site.call(RopeFromCacheArgs::new(x, self.table()?, step)),
        }
    }

    pub(crate) fn part(&self) -> &dyn Part {
        match &self.site {
            RotarySite::Direct(site) => site,
            RotarySite::Cache(site) => site,
        }
    }

    pub(crate) fn angles(&self) -> Result<Angles<'_>> {
        match self.site {
            RotarySite::Direct(_) => Ok(Angles::Direct(&self.rope.0.frequencies)),
            RotarySite::Cache(_) => self.table().map(Angles::Table),
        }
    }

    fn table(&self) -> Result<&Tensor> {
        self.rope.0.table.get().ok_or_else(|| Error::input("RoPE has no table until the engine has loaded"))
    }
}
