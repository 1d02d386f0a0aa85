//! The provider `ttnn`.

mod attention;
mod elementwise;
mod lookup;
mod matmul;
mod rope;
mod rotate_and_cache;
mod rowwise;

pub use self::rope::RopeMatrices;

struct Ttnn;

const NAME: &str = "ttnn";
