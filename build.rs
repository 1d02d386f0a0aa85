//! Lets the binary find vendor libraries with no library path set.
//!
//! Cargo does not pass a dependency's linker arguments on, so each provider that needs a run path has a `links` key
//! and prints `cargo::metadata=rpath=DIR`, which arrives here.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    for (key, folder) in std::env::vars_os() {
        if key.to_str().is_some_and(|key| key.starts_with("DEP_") && key.ends_with("_RPATH")) {
            println!("cargo::rustc-link-arg=-Wl,-rpath,{}", folder.display());
        }
    }
}
