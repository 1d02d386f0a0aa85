//! Finds MLX, compiles the shim against it, and binds the shim.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "mlx")]
    if let Err(problem) = mlx::build() {
        println!("cargo::error={problem}");
    }
}

#[cfg(feature = "mlx")]
mod mlx {
    use std::env;
    use std::error::Error;
    use std::fs;
    use std::path::{Path, PathBuf};
    use std::process::Command;

    /// MLX's C++ signatures change between patch releases.
    const VERSION: &str = "0.32.5";

    const FIND_PACKAGE: &str =
        "import importlib.util as u; print(*u.find_spec('mlx').submodule_search_locations, sep='\\n')";

    pub fn build() -> Result<(), Box<dyn Error>> {
        println!("cargo::rerun-if-changed=shim");
        for variable in ["MLX_DIR", "VIRTUAL_ENV", "CONDA_PREFIX"] {
            println!("cargo::rerun-if-env-changed={variable}");
        }
        let is_macos = env::var("CARGO_CFG_TARGET_OS")? == "macos";
        let (package, library) = if is_macos { ("mlx", "libmlx.dylib") } else { ("mlx[cpu]", "libmlx.so") };
        let root = find().and_then(|root| check(&root, library)).map_err(|problem| {
            format!(
                "{problem}. Run `python3 -m pip install '{package}=={VERSION}'`, or set MLX_DIR to a folder that holds \
                 include/mlx and lib/{library} of that version."
            )
        })?;

        cc::Build::new()
            .cpp(true)
            .std("c++20")
            // MLX's classes have other members without it, and its releases are built with it.
            .define("NDEBUG", None)
            .flag("-isystem")
            .flag(root.join("include"))
            .file("shim/shim.cpp")
            .try_compile("mlx_shim")?;
        bindgen::builder()
            .header("shim/shim.h")
            .allowlist_item("(mxs|MXS)_.*")
            .prepend_enum_name(false)
            .formatter(bindgen::Formatter::None)
            .generate()?
            .write_to_file(Path::new(&env::var("OUT_DIR")?).join("bindings.rs"))?;

        let lib = root.join("lib");
        println!("cargo::rustc-link-search=native={}", lib.display());
        println!("cargo::rustc-link-lib=dylib=mlx");
        println!("cargo::rustc-link-arg=-Wl,-rpath,{}", lib.display());
        println!("cargo::metadata=lib={}", lib.display());
        Ok(())
    }

    fn find() -> Result<PathBuf, String> {
        match env::var_os("MLX_DIR").filter(|folder| !folder.is_empty()).map(PathBuf::from) {
            // A build script does not run in the folder that the user is in.
            Some(folder) if folder.is_relative() => Err(format!("MLX_DIR is not absolute: {}", folder.display())),
            Some(folder) => Ok(folder),
            None => ["python3", "python"]
                .into_iter()
                .find_map(python_package)
                .ok_or_else(|| "MLX_DIR is not set, and Python has no package `mlx` with headers".to_owned()),
        }
    }

    fn python_package(python: &str) -> Option<PathBuf> {
        let output = Command::new(python).args(["-c", FIND_PACKAGE]).output().ok()?;
        String::from_utf8(output.stdout).ok()?.lines().map(PathBuf::from).find(|root| root.join("include").is_dir())
    }

    fn check(root: &Path, library: &str) -> Result<PathBuf, String> {
        let header = root.join("include/mlx/version.h");
        println!("cargo::rerun-if-changed={}", header.display());
        let text = fs::read_to_string(&header).map_err(|error| format!("{}: {error}", header.display()))?;
        let number = |part| {
            let define = format!("#define MLX_VERSION_{part} ");
            text.lines().find_map(|line| line.strip_prefix(&define)).map_or("?", str::trim)
        };
        let found = ["MAJOR", "MINOR", "PATCH"].map(number).join(".");
        if found != VERSION {
            return Err(format!("{} holds MLX {found}, expected {VERSION}", root.display()));
        }
        if !root.join("lib").join(library).is_file() {
            return Err(format!("{} has no lib/{library}", root.display()));
        }
        Ok(root.to_owned())
    }
}
