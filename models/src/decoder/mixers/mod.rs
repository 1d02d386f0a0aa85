//! The built-in token mixers: the branches through which a token learns of those before it.

mod attention;
mod delta_net;
mod latent;
mod short_conv;

use opsel_ops::Result;

use crate::Config;
pub use attention::{Attention, QkNorm};
pub use delta_net::DeltaNet;
pub use latent::Latent;
pub use short_conv::ShortConv;

/// The taps of a convolution. One of a single tap would have no state.
fn convolution_width(config: &Config, key: &str) -> Result<usize> {
    match config.size(key)? {
        1 => Err(config.error(key, "is 1; expected at least 2")),
        width => Ok(width),
    }
}
