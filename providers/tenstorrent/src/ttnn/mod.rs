//! Safe handles over the shim. Each keeps its chip's handle alive, and none leaves its thread.

mod buffer;
mod program;
mod trace;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::CStr;
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};

use opsel_ops::{Error, Result};
use tt_metal_sys as sys;

pub use self::buffer::{Buffer, Format};
pub use self::program::{Program, Ring};

/// The DRAM that holds traces: about 8 KB for each program of each recording, in a model of 80 layers.
const TRACE_BYTES: usize = 128 << 20;

/// TT-Metal's state belongs to the process, and so does the descriptor that the shim diverts.
static IS_OPEN: AtomicBool = AtomicBool::new(false);

/// TT-NN's last message on this thread, on one line and without its backtrace.
fn last_message() -> String {
    // SAFETY: the shim returns a terminated string that lives until this thread's next call to it.
    let message = unsafe { CStr::from_ptr(sys::tt_last_error()) }.to_string_lossy();
    message.split("backtrace:").next().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
}

fn last_error() -> Error {
    Error::device(format!("TT-NN: {}", last_message()))
}

fn check(succeeded: bool) -> Result<()> {
    if succeeded { Ok(()) } else { Err(last_error()) }
}

pub fn narrow(size: usize) -> Result<u32> {
    u32::try_from(size).map_err(|_| Error::device(format!("TT-NN cannot hold a dimension of {size}")))
}

pub struct ChipInfo {
    pub architecture: String,
    pub grid: (usize, usize),
    pub dram_bytes: u64,
}

/// What the host has asked of the chip.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub launches: u64,
    pub traces: u64,
    pub writes: u64,
    pub bytes_written: u64,
    pub bytes_read: u64,
}

struct ChipHandle {
    raw: NonNull<sys::tt_device>,
    is_open: Cell<bool>,
    cores: Cell<usize>,
    programs: RefCell<HashMap<Program, NonNull<sys::tt_program>>>,
    /// While a trace is captured, every buffer that has been made for it.
    captured: RefCell<Option<Vec<Buffer>>>,
    traffic: Cell<Traffic>,
}

impl ChipHandle {
    fn close(&self) -> Result<()> {
        if !self.is_open.replace(false) {
            return Ok(());
        }
        // SAFETY: the handle is live, and the shim makes later calls on its tensors fail.
        let closed = check(unsafe { sys::tt_close(self.raw.as_ptr()) });
        IS_OPEN.store(false, Ordering::Release);
        closed
    }
}

impl Drop for ChipHandle {
    fn drop(&mut self) {
        // A context closes its device first, and reports the error there.
        let _ = self.close();
        // SAFETY: each buffer holds this handle, so none is left.
        unsafe { sys::tt_free_device(self.raw.as_ptr()) }
    }
}

/// An open chip.
#[derive(Clone)]
pub struct Chip(Rc<ChipHandle>);

impl Chip {
    pub fn open(index: u16) -> Result<Self> {
        if IS_OPEN.swap(true, Ordering::Acquire) {
            return Err(Error::unavailable("this process has it open already: close that context first"));
        }
        let raw = Self::open_raw(index).inspect_err(|_| IS_OPEN.store(false, Ordering::Release))?;
        let (cores, programs, captured, traffic) = Default::default();
        let chip = Self(Rc::new(ChipHandle { raw, is_open: true.into(), cores, programs, captured, traffic }));
        let (x, y) = chip.describe()?.grid;
        chip.0.cores.set(x * y);
        Ok(chip)
    }

    fn open_raw(index: u16) -> Result<NonNull<sys::tt_device>> {
        let unavailable = |why: String| {
            Error::unavailable(format!("{why}; it needs a card, or TT_METAL_SIMULATOR set to Tenstorrent's simulator"))
        };
        let mut count = 0;
        // SAFETY: `count` is writable, and `IS_OPEN` keeps other threads out of TT-Metal.
        if !unsafe { sys::tt_count_devices(&mut count) } {
            return Err(unavailable(last_message()));
        }
        if count == 0 {
            return Err(unavailable("TT-Metal found no chip".into()));
        }
        if usize::from(index) >= count {
            return Err(Error::input(format!("device option index={index}: expected 0 to {}", count - 1)));
        }
        // SAFETY: `IS_OPEN` says that no other device is open.
        NonNull::new(unsafe { sys::tt_open(index.into(), TRACE_BYTES) })
            .ok_or_else(|| Error::unavailable(last_message()))
    }

    fn raw(&self) -> *mut sys::tt_device {
        self.0.raw.as_ptr()
    }

    pub fn close(&self) -> Result<()> {
        self.0.close()
    }

    pub fn cores(&self) -> usize {
        self.0.cores.get()
    }

    pub fn describe(&self) -> Result<ChipInfo> {
        let mut info = sys::tt_chip_info { architecture: ptr::null(), grid_x: 0, grid_y: 0, dram_bytes: 0 };
        // SAFETY: the handle is live, and `info` is writable.
        check(unsafe { sys::tt_describe(self.raw(), &mut info) })?;
        // SAFETY: on success the name is a static, terminated string.
        let architecture = unsafe { CStr::from_ptr(info.architecture) }.to_string_lossy().into_owned();
        Ok(ChipInfo { architecture, grid: (info.grid_x, info.grid_y), dram_bytes: info.dram_bytes as u64 })
    }

    /// The programs that have been built. A kernel is compiled only for a new one.
    pub fn programs(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: the handle is live, and `count` is writable.
        check(unsafe { sys::tt_count_programs(self.raw(), &mut count) }).map(|()| count)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is live.
        check(unsafe { sys::tt_synchronize(self.raw()) })
    }

    /// Only differences between two of these mean anything.
    pub fn traffic(&self) -> Traffic {
        // SAFETY: it reads an atomic counter.
        Traffic { launches: unsafe { sys::tt_count_launches() } as u64, ..self.0.traffic.get() }
    }

    fn count(&self, add: impl FnOnce(&mut Traffic)) {
        let mut traffic = self.0.traffic.get();
        add(&mut traffic);
        self.0.traffic.set(traffic);
    }
}
