//! Tells `opsel-proof` where this crate's sources are, since it hashes them for the evidence of conformance.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::metadata=root={}", std::env::var("CARGO_MANIFEST_DIR").unwrap_or_default());
}
