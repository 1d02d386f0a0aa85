//! Passes the SDK's folder on to the crate that links a binary, which makes it the run path.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if let Ok(folder) = std::env::var("DEP_TT_METAL_LIB") {
        println!("cargo::metadata=rpath={folder}");
        println!("cargo::rustc-link-arg=-Wl,-rpath,{folder}");
    }
}
