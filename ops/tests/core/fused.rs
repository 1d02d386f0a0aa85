//! A fused op of another crate.

use opsel_ops::conformance::{Case, Outcome};
use opsel_ops::fused::{FusedOp, FusedSite, Parts};
use opsel_ops::*;

use crate::selector::{PLAIN, Plain, REVERSED};
use crate::{floats, reference, tensor};

/// `x + x + x`.
struct Triple;

#[derive(Debug)]
struct TripleArgs<'a> {
    x: &'a Tensor,
}

impl FusedOp for Triple {
    const NAME: &'static str = "Triple";
    type Args<'a> = TripleArgs<'a>;
    type Output = Tensor;

    fn decompose(args: &TripleArgs<'_>, parts: &mut Parts<'_, '_>) -> Result<Tensor> {
        let double = parts.call::<Add>(AddArgs::new(args.x, args.x))?;
        parts.call::<Add>(AddArgs::new(&double, args.x))
    }

    fn cases() -> Vec<Case> {
        let case = |rows| {
            Case::new(format!("{rows}x8"), move |trial| {
                let x = trial.tensor(rows, 8, 1.0)?;
                trial.check::<Self>(TripleArgs { x: &x })
            })
        };
        vec![case(2).real_shape(), case(3)]
    }
}

register_op!(Triple);

/// It takes two rows. On the plain device it is right, and outranks `Add`'s providers; on the other it does neither.
struct Kernel<const N: usize>;

impl<const N: usize> Provider<Triple> for Kernel<N> {
    type Device = Plain<N>;
    const NAME: &'static str = "kernel";
    const PRIORITY: i32 = if N == PLAIN { 5 } else { 4 };

    fn accepts(_: &Plain<N>, args: &TripleArgs<'_>) -> Result<(), Decline> {
        Decline::unless(args.x.rows() == 2, "two rows only")
    }

    fn run(call: &Call<'_, Plain<N>>, args: &TripleArgs<'_>) -> Result<HostTensor> {
        let factor = if N == PLAIN { 3.0 } else { 2.0 };
        HostTensor::from_f32(args.x.shape(), call.tensor(args.x)?.floats().iter().map(|x| factor * x).collect())
    }
}

register_provider!(Kernel<PLAIN>: Triple);
register_provider!(Kernel<REVERSED>: Triple);

/// The first element of `20 + 20 + 20`, or the mark of a provider of `Add`, with the counts.
fn triple(context: &Context, rows: usize) -> (f32, Stats) {
    let [first, second] = ["first", "second"].map(|name| context.site::<Add>(name).unwrap());
    let (site, x) = (FusedSite::<Triple>::new(&[&first, &second]).unwrap(), tensor(context, rows, &vec![20.0; rows]));
    (floats(context, &site.call(TripleArgs { x: &x }).unwrap())[0], context.stats())
}

#[test]
fn a_fused_call_counts_as_its_parts_and_runs_as_them_when_it_cannot_be_one() {
    let plain = ContextOptions::new("plain");
    let (picky, alpha) = (2.0, 0.0);
    for (options, rows, value, calls) in [
        (plain.clone(), 2, 60.0, 1),
        (plain.clone(), 1, picky, 2),
        (plain.clone().fuse(false), 2, alpha, 2),
        (ContextOptions::new("reversed"), 2, alpha, 2),
        (ContextOptions::new("reference"), 2, 60.0, 2),
    ] {
        let (found, stats) = triple(&Context::open(&options).unwrap(), rows);
        assert_eq!((found, stats.provider_calls, stats.selections("Add")), (value, calls, 2), "{options:?}");
        assert!(stats.ops.iter().all(|row| row.op == "Add"));
    }
    let (found, stats) = triple(&Context::open(&plain.disable("Add:*")).unwrap(), 2);
    assert_eq!((found, stats.fallbacks()), (60.0, 2));
    assert!(reference().site::<Triple>("alone").is_err());
}

#[test]
fn a_fused_provider_is_held_to_its_parts_references() {
    let outcomes = |device: &str| {
        let context = Context::open(&ContextOptions::new(device)).unwrap();
        Vec::from_iter(<Triple as Op>::cases().iter().map(|case| case.run("Triple", &context).remove(0).1))
    };
    assert!(matches!(outcomes("plain")[..], [Outcome::Passed(_), Outcome::Skipped]));
    assert!(matches!(outcomes("reversed")[..], [Outcome::Wrong { .. }, Outcome::Skipped]));
}
