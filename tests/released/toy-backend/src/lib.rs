//! A backend in a crate of its own: the device `toy`, with providers for two ops. The other ten run on the host.
#![forbid(unsafe_code)]

mod add;
mod chip;
mod device;
mod matmul;
