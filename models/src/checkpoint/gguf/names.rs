//! GGUF's names for tensors, and Hugging Face's.

use std::collections::HashMap;

use crate::checkpoint::tensors::StoredTensor;

/// Real models have a few hundred experts in a layer at most.
const MAX_EXPERTS: usize = 1024;

/// Hugging Face's name for each of GGUF's, with a `*` for each number.
#[derive(Default)]
pub(super) struct Renames(HashMap<String, String>);

impl Renames {
    pub fn add(&mut self, ours: &str, theirs: &str) {
        self.0.insert(ours.to_owned(), theirs.to_owned());
    }

    pub fn apply(&self, name: &str) -> Option<String> {
        let is_number = |part: &&str| part.parse::<u32>().is_ok();
        let pattern = Vec::from_iter(name.split('.').map(|part| if is_number(&part) { "*" } else { part })).join(".");
        let of_module = || {
            let (module, part) = pattern.rsplit_once('.').filter(|(_, part)| ["weight", "bias"].contains(part))?;
            Some(format!("{}.{part}", self.0.get(module)?))
        };
        let theirs = self.0.get(&pattern).cloned().or_else(of_module)?;
        Some(name.split('.').filter(is_number).fold(theirs, |theirs, number| theirs.replacen('*', number, 1)))
    }
}

/// A stack of experts, `blk.0.ffn_up_exps.weight`, as the matrices `blk.0.ffn_up.N.weight` that older files hold. Any
/// other tensor stays as it is.
pub(super) fn unstack(name: String, tensor: StoredTensor) -> Vec<(String, StoredTensor)> {
    let (Some(module), &[count @ 1..=MAX_EXPERTS, rows, cols]) = (name.strip_suffix("_exps.weight"), &tensor.shape[..])
    else {
        return vec![(name, tensor)];
    };
    let len = tensor.bytes.len() / count;
    let expert = |index: usize| {
        let bytes = tensor.bytes.slice(index * len..(index + 1) * len).ok()?;
        Some((format!("{module}.{index}.weight"), StoredTensor { shape: vec![rows, cols], bytes, ..tensor }))
    };
    (0..count).filter_map(expert).collect()
}
