//! Ranks that differ would hang each other, or compute nonsense together. So they compare what they have first.

use std::collections::BTreeMap;

use opsel_ops::extended::is_collective;
use opsel_ops::{Context, Error, ErrorKind, HOST_PROVIDER, Ranks, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use super::order::{decode, encode};
use crate::Checkpoint;

fn gather<T: Serialize + DeserializeOwned>(ranks: &Ranks, own: &T) -> Result<Vec<T>> {
    ranks.gather(&encode(own)?)?.iter().map(|bytes| decode(bytes)).collect()
}

/// Has all ranks compare these facts, each under its name. Every rank gets the error if one differs from rank 0.
pub fn agree(ranks: &Ranks, facts: &BTreeMap<String, String>) -> Result<()> {
    let all = gather(ranks, facts)?;
    for (rank, theirs) in all.iter().enumerate() {
        if let Some(name) = theirs.keys().chain(all[0].keys()).find(|name| theirs.get(*name) != all[0].get(*name)) {
            let [found, expected] = [theirs, &all[0]].map(|facts| facts.get(name).map_or("none", String::as_str));
            return Err(Error::input(format!(
                "the ranks differ in {name}: rank {rank} has {found}, and rank 0 has {expected}"
            )));
        }
    }
    Ok(())
}

/// `own` if every rank has succeeded, and else the first one's error.
pub(super) fn all_succeed<T>(ranks: &Ranks, own: Result<T>) -> Result<T> {
    let failure = own.as_ref().err().map(|error| (error.kind() == ErrorKind::Input, error.to_string()));
    match gather(ranks, &failure)?.into_iter().enumerate().find_map(|(rank, failure)| Some((rank, failure?))) {
        Some((rank, (true, cause))) => Err(Error::input(format!("rank {rank}: {cause}"))),
        Some((rank, (false, cause))) => Err(Error::device(format!("rank {rank}: {cause}"))),
        None => own,
    }
}

pub(super) fn facts(context: &Context, checkpoint: &Checkpoint) -> BTreeMap<String, String> {
    let types = format!("{} activations in blocks of {}", context.activation_dtype(), context.kv_block_size());
    let own = [
        ("their version of opsel", env!("CARGO_PKG_VERSION").to_owned()),
        ("their device", context.device_name().to_owned()),
        ("their device's types", types),
        ("their checkpoint's config", format!("{:.16x}", Sha256::digest(checkpoint.config().to_value().to_string()))),
        ("their checkpoint's weights", checkpoint.weights().tensors().fingerprint()),
    ];
    let mut facts = BTreeMap::from(own.map(|(name, fact)| (name.to_owned(), fact)));
    // The last to be inserted is the first that the selector asks.
    for status in context.providers().iter().rev().filter(|status| is_collective(status.op)) {
        let provider = facts.entry(format!("their provider of {}", status.op)).or_insert(HOST_PROVIDER.to_owned());
        if status.available {
            status.provider.clone_into(provider);
        }
    }
    facts
}
