//! Hashes the ops' contracts, cases and tolerances as this build has them, for the evidence of conformance.

#[path = "src/matrix/digest.rs"]
mod digest;

use std::path::{Path, PathBuf};
use std::{env, io};

fn main() -> io::Result<()> {
    // The build script of `opsel-ops` says where a package of it is. A checkout goes by its own neighbour, since cargo
    // keeps that answer when the checkout is moved or copied.
    let packaged = || env::var("DEP_OPSEL_OPS_ROOT").map(PathBuf::from).map_err(io::Error::other);
    let is_packaged = Path::new("Cargo.toml.orig").exists() || !Path::new("../ops").exists();
    let (ops, folder) = (if is_packaged { packaged()? } else { "../ops".into() }, "src");
    println!("cargo::rerun-if-changed={}", ops.join(folder).display());
    println!("cargo::rustc-env=OPSEL_OPS_SHA256={}", digest::sha256(&ops, &digest::list(&ops, folder)?)?);
    Ok(())
}
