//! Programs made of this crate's own kernels.

use std::ffi::CString;
use std::ptr::{self, NonNull};

use opsel_ops::{Error, Result};
use tt_metal_sys as sys;

use super::{Chip, Format, check, last_error, narrow};

/// A circular buffer in each core's L1.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Ring {
    /// What the kernels call it.
    pub name: &'static str,
    pub format: Format,
    pub tiles: usize,
    /// Whether it reaches the destination register with all its bits. It can then only be copied there.
    pub keeps_f32: bool,
}

/// All that tells one program from another.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Program {
    pub name: &'static str,
    pub macros: Vec<(&'static str, &'static str)>,
    pub rings: Vec<Ring>,
    pub cores: usize,
}

impl Chip {
    /// Runs `program` with the arguments of its reader, its writer and its compute kernel, which may have no source.
    pub fn launch(
        &self,
        program: Program,
        sources: impl FnOnce(&Program) -> [Option<String>; 3],
        arguments: &[Vec<u32>; 3],
    ) -> Result<()> {
        let known = self.0.programs.borrow().get(&program).copied();
        let built = known.map_or_else(|| self.build(&program, sources(&program)), Ok)?;
        self.0.programs.borrow_mut().insert(program, built);
        let arguments =
            arguments.each_ref().map(|words| sys::tt_arguments { words: words.as_ptr(), count: words.len() });
        // SAFETY: the program lives as long as this chip, and the shim has copied the arguments when it returns.
        check(unsafe { sys::tt_launch(built.as_ptr(), arguments.as_ptr()) })
    }

    fn build(&self, program: &Program, sources: [Option<String>; 3]) -> Result<NonNull<sys::tt_program>> {
        let terminated = |source: Option<String>| source.map(CString::new).transpose();
        let sources = sources.into_iter().map(terminated).collect::<Result<Vec<_>, _>>();
        let sources = sources.map_err(|error| Error::device(format!("the source of {}: {error}", program.name)))?;
        let sources: Vec<_> =
            sources.iter().map(|source| source.as_ref().map_or(ptr::null(), |it| it.as_ptr())).collect();
        let raw_ring = |ring: &Ring| {
            Ok(sys::tt_circular_buffer {
                format: ring.format.raw(),
                tiles: narrow(ring.tiles)?,
                keeps_f32: ring.keeps_f32,
            })
        };
        let (rings, cores) = (program.rings.iter().map(raw_ring).collect::<Result<Vec<_>>>()?, narrow(program.cores)?);
        // SAFETY: the handle is live, and the three sources and the rings outlive the call.
        let built = unsafe { sys::tt_build(self.raw(), sources.as_ptr(), rings.as_ptr(), rings.len(), cores) };
        NonNull::new(built).ok_or_else(last_error)
    }
}
