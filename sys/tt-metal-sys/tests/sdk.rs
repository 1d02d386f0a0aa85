//! What an SDK that has more headers than an installed one, or simpler ones, would hide.
#![cfg(feature = "ttnn")]

use std::collections::BTreeSet;
use std::hint::black_box;
use std::path::Path;

use tt_metal_sys as _;

/// The compiler's list of every file that the shim includes, however indirectly.
const REACHED: &str = include_str!(concat!(env!("OUT_DIR"), "/shim.d"));
/// Headers that tt-metal names in a file set `api`, in its `sources.cmake` files. Only those are installed.
const INSTALLED: &str = include_str!("installed_headers.txt");

#[test]
fn the_shim_reaches_only_headers_that_tt_metal_installs() {
    let folders = ["ttnn", "tt-metalium", "tt_metal", "tracy", "tools", "internal"];
    let own = |file: &'static str| {
        let roots = env!("TT_METAL_SYS_INCLUDES").split(':');
        // An installed header has its name under the innermost include folder.
        let name =
            roots.filter_map(|root| Path::new(file).strip_prefix(root).ok()).min_by_key(|it| it.as_os_str().len())?;
        folders.iter().any(|folder| name.starts_with(folder)).then_some(name)
    };
    let reached: BTreeSet<_> = REACHED.split_whitespace().filter_map(own).collect();
    assert!(reached.contains(Path::new("ttnn/tensor/tensor.hpp")), "{reached:?}");
    let unknown: Vec<_> =
        reached.iter().filter(|name| !INSTALLED.lines().any(|line| Path::new(line) == **name)).collect();
    assert!(unknown.is_empty(), "find these in tt-metal's install lists before you add them: {unknown:?}");
}

unsafe extern "C" {
    /// `SmallVectorBase<unsigned>::grow_pod`, which every `Shape` calls.
    #[link_name = "_ZN4ttsl6detail4llvm15SmallVectorBaseIjE8grow_podEPvmm"]
    fn in_tt_stl();
    /// `tt::xy_pair::str`, of the type of a core's coordinates.
    #[link_name = "_ZNK2tt7xy_pair3strB5cxx11Ev"]
    fn in_umd();
}

/// It fails when it is linked.
#[test]
fn the_libraries_that_the_real_headers_call_are_linked() {
    assert_ne!(black_box(in_tt_stl as *const ()), black_box(in_umd as *const ()));
}
