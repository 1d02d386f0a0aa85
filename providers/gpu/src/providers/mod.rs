//! A provider for every op. Each binds its arguments to a kernel.

/// Provides an op under the name `gpu`, with these features and, if it does not take every call, its `accepts`.
macro_rules! provide {
    ($op:ident $([$($feature:ident),+])? $(, accepts: $accepts:expr)?, |$call:ident, $args:ident| $body:expr) => {
        impl opsel_ops::Provider<$op> for super::General {
            type Device = $crate::Gpu;
            const NAME: &'static str = "gpu";
            $(const FEATURES: &'static [opsel_ops::Feature] = &[$($op::$feature),+];)?

            $(fn accepts(_: &$crate::Gpu, args: &<$op as opsel_ops::Op>::Args<'_>) -> Result<(), opsel_ops::Decline> {
                let accepts: fn(&<$op as opsel_ops::Op>::Args<'_>) -> _ = $accepts;
                accepts(args)
            })?

            fn run(
                $call: &super::Call<'_>,
                $args: &<$op as opsel_ops::Op>::Args<'_>,
            ) -> opsel_ops::Result<<<$op as opsel_ops::Op>::Output as opsel_ops::Output>::On<$crate::Gpu>> {
                $body
            }
        }

        opsel_ops::register_provider!(super::General: $op);
    };
}

mod attention;
mod elementwise;
mod experts;
mod lookup;
mod products;
mod recurrent;
mod rope;
mod rowwise;

type Call<'a> = opsel_ops::Call<'a, crate::Gpu>;

struct General;
