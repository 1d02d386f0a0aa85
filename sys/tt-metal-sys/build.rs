//! Finds the SDK, compiles the shim against it, and binds the shim's header.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "ttnn")]
    if let Err(error) = sdk::Sdk::find().and_then(|sdk| sdk.build_shim()) {
        println!("cargo::error={}", error.replace('\n', " "));
    }
}

#[cfg(feature = "ttnn")]
mod sdk {
    use std::path::{Path, PathBuf};
    use std::{env, fs};

    const LIBRARY: &str = "_ttnncpp.so";
    /// The SDK's other libraries, which inline code in its headers calls. A linker does not look in them unless told.
    const CALLED_BY_HEADERS: [&str; 3] = ["tt_metal", "tt_stl", "tt-umd"];
    /// The only release that the shim and the kernels have run on.
    const TRIED: &str = "0.76.0";
    const HEADER: &str = "ttnn/device.hpp";

    pub struct Sdk {
        includes: Vec<PathBuf>,
        libraries: PathBuf,
        /// The folder that holds `tt_metal/`, where TT-Metal looks for the sources of its kernels.
        runtime_root: Option<PathBuf>,
    }

    fn variable(name: &str) -> Option<PathBuf> {
        println!("cargo::rerun-if-env-changed={name}");
        env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
    }

    fn children(folder: &Path) -> Vec<PathBuf> {
        let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|file| file.path()).collect();
        paths.sort();
        paths
    }

    /// The headers of a source tree lie with each of its parts, and with each dependency that CMake fetched.
    fn includes_of_tree(root: &Path) -> Vec<PathBuf> {
        let parts = [
            "ttnn/api",
            "ttnn/cpp",
            "ttnn",
            "tt_metal/api",
            "tt_metal/hostdevcommon/api",
            "tt_metal/third_party/umd/device/api",
            "tt_metal/third_party/tracy/public",
            "tt_metal",
            "tt_stl",
            "build/include",
            ".",
        ];
        let packages = ["enchantum", "fmt", "nlohmann_json", "reflect", "spdlog", "tt-logger"];
        let fetched = packages.iter().flat_map(|name| children(&root.join(".cpmcache").join(name)));
        let fetched = fetched.flat_map(|package| [package.join("include"), package.join("enchantum/include"), package]);
        parts.iter().map(|part| root.join(part)).chain(fetched).collect()
    }

    impl Sdk {
        pub fn find() -> Result<Self, String> {
            let (name, root, includes, base, runtime_root) =
                match (variable("TT_METAL_PREFIX"), variable("TT_METAL_HOME")) {
                    (Some(root), _) => {
                        let includes = ["include", "include/metalium-thirdparty", "include/tracy"];
                        let includes = includes.map(|part| root.join(part)).into();
                        ("TT_METAL_PREFIX", root.clone(), includes, root.clone(), root.join("libexec/tt-metalium"))
                    }
                    (None, Some(root)) => {
                        ("TT_METAL_HOME", root.clone(), includes_of_tree(&root), root.join("build"), root)
                    }
                    (None, None) => {
                        return Err("the feature `tenstorrent` needs TT-NN: set TT_METAL_PREFIX to its install \
                                    prefix, or TT_METAL_HOME to a built tt-metal tree (see docs/tenstorrent.md)"
                            .into());
                    }
                };
            let refuse = |why: String| format!("{name} is {}, which {why} (see docs/tenstorrent.md)", root.display());
            if !root.is_absolute() {
                return Err(refuse("is not an absolute path".into()));
            }
            let multiarch = format!("lib/{}-linux-gnu", env::var("CARGO_CFG_TARGET_ARCH").unwrap_or_default());
            let folders = ["lib", "lib64", &multiarch].map(|folder| base.join(folder));
            let libraries = folders.into_iter().find(|folder| folder.join(LIBRARY).exists());
            let libraries = libraries.ok_or_else(|| refuse(format!("has no {LIBRARY} in {}/lib", base.display())))?;
            let files = CALLED_BY_HEADERS.map(|name| format!("lib{name}.so"));
            if let Some(file) = files.iter().find(|file| !libraries.join(file).exists()) {
                return Err(refuse(format!("has no {file} in {}", libraries.display())));
            }
            let includes: Vec<_> = includes.into_iter().filter(|folder| folder.is_dir()).collect();
            if !includes.iter().any(|folder| folder.join(HEADER).exists()) {
                return Err(refuse(format!("has no header {HEADER}")));
            }
            Ok(Self { includes, libraries, runtime_root: Some(runtime_root).filter(|it| it.join("tt_metal").is_dir()) })
        }

        /// TT-NN's headers and functions give no version, but the file name of its user-mode driver does.
        fn version(&self) -> Option<String> {
            let version = |path: &PathBuf| Some(path.file_name()?.to_str()?.strip_prefix("libtt-umd.so.")?.to_owned());
            children(&self.libraries).iter().filter_map(version).max_by_key(String::len)
        }

        pub fn build_shim(&self) -> Result<(), String> {
            println!("cargo::rerun-if-changed=shim");
            println!("cargo::rerun-if-changed={}", self.libraries.join(LIBRARY).display());
            let version = self.version();
            let sdk = version.as_ref().map_or("TT-NN".into(), |version| format!("TT-NN with UMD {version}"));
            if version.as_deref() != Some(TRIED) {
                println!(
                    "cargo::warning=this SDK ({sdk}) has not been tried, only {TRIED} has: it may not compile, and \
                     run `opsel conform` before you trust it"
                );
            }
            let out = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
            let mut build = cc::Build::new();
            build.cpp(true).std("c++20").file("shim/shim.cpp").warnings(false).debug(false);
            // For the test of which headers it reaches.
            build.flag("-MD").flag("-MF").flag(out.join("shim.d"));
            for folder in &self.includes {
                // `-isystem /usr/include` would hide the C library from the C++ library's own headers.
                if folder != Path::new("/usr/include") {
                    build.flag("-isystem").flag(folder);
                }
            }
            // As TT-NN's own release build has them: they change the layout of types in its headers.
            build.define("FMT_HEADER_ONLY", "1").define("SPDLOG_FMT_EXTERNAL", None).define("NDEBUG", None);
            // TT-NN's CMake target gives this to everything that GCC builds against it.
            build.define("DISABLE_NAMESPACE_STATIC_ASSERT", None);
            if let Some(root) = &self.runtime_root {
                build.define("TT_SHIM_RUNTIME_ROOT", format!("R\"path({})path\"", root.display()).as_str());
            }
            build
                .try_compile("tt_shim")
                .map_err(|error| format!("the shim does not compile with this SDK: {error}"))?;

            let header = bindgen::builder().header("shim/shim.h").clang_arg("-nostdinc");
            let bindings = header.allowlist_item("(tt|TT)_.*").prepend_enum_name(false).generate();
            let bindings = bindings.map_err(|error| error.to_string())?;
            bindings.write_to_file(out.join("shim.rs")).map_err(|error| error.to_string())?;

            let libraries = self.libraries.display();
            println!("cargo::rustc-link-search=native={libraries}");
            println!("cargo::rustc-link-lib=dylib:+verbatim={LIBRARY}");
            CALLED_BY_HEADERS.iter().for_each(|name| println!("cargo::rustc-link-lib=dylib={name}"));
            println!("cargo::rustc-link-arg=-Wl,-rpath,{libraries}");
            println!("cargo::metadata=lib={libraries}");
            let includes = env::join_paths(&self.includes).map_err(|error| error.to_string())?;
            println!("cargo::rustc-env=TT_METAL_SYS_INCLUDES={}", includes.display());
            println!("cargo::rustc-env=TT_METAL_SYS_SDK={sdk}");
            Ok(())
        }
    }
}
