//! Hashes the ops' contracts, cases and tolerances as this build has them, for the evidence of conformance.

#[path = "src/matrix/digest.rs"]
mod digest;

use std::path::PathBuf;
use std::{env, io};

fn main() -> io::Result<()> {
    // The build script of `opsel-ops` says where that crate is, in a checkout or in cargo's own folders.
    let (ops, folder) = (PathBuf::from(env::var("DEP_OPSEL_OPS_ROOT").map_err(io::Error::other)?), "src");
    println!("cargo::rerun-if-changed={}", ops.join(folder).display());
    println!("cargo::rustc-env=OPSEL_OPS_SHA256={}", digest::sha256(&ops, &digest::list(&ops, folder)?)?);
    Ok(())
}
