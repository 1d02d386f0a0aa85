//! Several weights as one matrix, so that one kernel reads them: a layer's projections, or a mixture's experts.
//!
//! They are joined at their first use together, and each then becomes a view of the whole, so none is held twice.

use std::rc::Rc;

use opsel_ops::{HostWeight, Result};

use crate::form::Form;
use crate::mlx::{self, Stream};
use crate::weight::Weight;

pub(crate) struct Joined {
    /// The rows of the parts, in order.
    pub form: Form,
    parts: usize,
}

impl Joined {
    /// Whether the rows of `weights` are stored alike.
    pub fn is_possible<'a>(mut weights: impl Iterator<Item = &'a HostWeight>) -> bool {
        let first = weights.next();
        weights.all(|other| match (first, other) {
            (Some(HostWeight::Dense(_)), HostWeight::Dense(_)) => true,
            (Some(HostWeight::Affine(a)), HostWeight::Affine(b)) => {
                (a.bits(), a.group_size()) == (b.bits(), b.group_size())
            }
            (Some(HostWeight::Ggml(a)), HostWeight::Ggml(b)) => a.kind() == b.kind(),
            _ => false,
        })
    }

    /// The matrix of just these weights in this order, if they have been joined.
    pub fn find(weights: &[&Weight]) -> Option<Rc<Self>> {
        let (joined, _) = weights.first()?.part_of.borrow().clone()?;
        let is_in_place = |(index, weight): (usize, &&Weight)| {
            weight.part_of.borrow().as_ref().is_some_and(|(whole, place)| Rc::ptr_eq(whole, &joined) && *place == index)
        };
        (joined.parts == weights.len() && weights.iter().enumerate().all(is_in_place)).then_some(joined)
    }

    /// Joins one or more weights for which that is possible.
    pub fn new(stream: &Stream, weights: &[&Weight]) -> Result<Rc<Self>> {
        let forms = weights.iter().map(|weight| weight.form()).collect::<Result<Vec<_>>>()?;
        let of_all = |index: usize| Vec::from_iter(forms.iter().map(|form| form.arrays()[index].clone()));
        let form = forms[0].map(|index, _| stream.concatenate(&of_all(index), 0))?;
        drop(forms);
        let (joined, mut start) = (Rc::new(Self { form, parts: weights.len() }), 0);
        for (place, weight) in weights.iter().enumerate() {
            let rows = start..start + weight.source.shape().rows();
            weight.form.replace(Some(joined.form.map(|_, array| stream.slice(array, 0, rows.clone()))?));
            weight.part_of.replace(Some((joined.clone(), place)));
            start = rows.end;
        }
        // Evaluated now and with the parts' buffers given back, only one group is ever in memory twice.
        stream.eval(joined.form.arrays())?;
        mlx::clear_cache().map(|()| joined)
    }
}
