//! Hashes the ops' contracts, cases and tolerances as this build has them, for the evidence of conformance.

#[path = "src/matrix/digest.rs"]
mod digest;

fn main() -> std::io::Result<()> {
    let (crate_root, folder) = (std::path::Path::new("../ops"), "src");
    println!("cargo::rerun-if-changed={}", crate_root.join(folder).display());
    println!("cargo::rustc-env=OPSEL_OPS_SHA256={}", digest::sha256(crate_root, &digest::list(crate_root, folder)?)?);
    Ok(())
}
