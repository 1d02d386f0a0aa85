//! Who gets a call, and what the stats then say.

use std::cell::Cell;
use std::collections::BTreeMap;

use opsel_ops::conformance::Outcome;
use opsel_ops::*;

use crate::{floats, tensor};

/// Three devices that differ only in their providers.
pub struct Plain<const N: usize>;
pub const PLAIN: usize = 0;
pub const REVERSED: usize = 1;
const CLASHING: usize = 2;

impl<const N: usize> Device for Plain<N> {
    const NAME: &'static str = ["plain", "reversed", "clashing"][N];
    type Tensor = HostTensor;
    type Weight = ();
    type KvCache = ();

    fn open(_: &DeviceOptions) -> Result<Self> {
        Ok(Self)
    }
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new(Platform::StandIn, "a test")
    }
    fn precision(&self) -> Precision {
        Precision::Full
    }
    fn upload(&self, tensor: &HostTensor) -> Result<HostTensor> {
        Ok(tensor.clone())
    }
    fn download(&self, tensor: &HostTensor, _: Shape) -> Result<HostTensor> {
        Ok(tensor.clone())
    }
    fn prepare_weight(&self, _: &HostWeight, _: WeightRole) -> Result<()> {
        Ok(())
    }
    fn new_kv(&self, _: &KvLayout) -> Result<()> {
        Ok(())
    }
    fn read_kv(&self, (): &(), _: usize) -> Result<KvBlock> {
        Err(Error::device("no cache"))
    }
    fn write_kv(&self, (): &mut (), _: usize, _: &KvBlock) -> Result<()> {
        Err(Error::device("no cache"))
    }
}

/// Providers of `Add` that return their own index, so that a result tells who ran.
struct Marked<const N: usize, const P: usize>;
const ALPHA: usize = 0;
const BETA: usize = 1;
const PICKY: usize = 2;
const MISSING: usize = 3;

impl<const N: usize, const P: usize> Provider<Add> for Marked<N, P> {
    type Device = Plain<N>;
    const NAME: &'static str = ["alpha", "beta", "picky", "missing"][P];
    const PRIORITY: i32 = [0, 0, 5, 9][P];

    fn available(_: &Plain<N>) -> Result<(), Unavailable> {
        if P == MISSING { Err(Unavailable::new("no such chip")) } else { Ok(()) }
    }
    fn accepts(_: &Plain<N>, args: &AddArgs<'_>) -> Result<(), Decline> {
        Decline::unless(P != PICKY || args.a.rows() == 1, "one row only")
    }
    fn run(_: &Call<'_, Plain<N>>, args: &AddArgs<'_>) -> Result<HostTensor> {
        if P == PICKY && args.a.cols() == 13 {
            return Err(Error::device("kernel fault"));
        }
        HostTensor::from_f32(args.a.shape(), vec![P as f32; args.a.shape().elements()])
    }
}

thread_local!(static DERIVED: Cell<usize> = const { Cell::new(0) });

impl Provider<RopeNeox> for Marked<PLAIN, ALPHA> {
    type Device = Plain<PLAIN>;
    const NAME: &'static str = "alpha";

    fn run(call: &Call<'_, Self::Device>, args: &RopeNeoxArgs<'_>) -> Result<HostTensor> {
        call.per_step(args.step, 0, || {
            DERIVED.set(DERIVED.get() + 1);
            Ok(())
        })?;
        call.tensor(args.x).cloned()
    }
}

register_device!(Plain<PLAIN>);
register_provider!(Marked<PLAIN, ALPHA>: Add, RopeNeox);
register_provider!(Marked<PLAIN, BETA>: Add);
register_provider!(Marked<PLAIN, PICKY>: Add);
register_provider!(Marked<PLAIN, MISSING>: Add);

register_device!(Plain<REVERSED>);
register_provider!(Marked<REVERSED, MISSING>: Add);
register_provider!(Marked<REVERSED, PICKY>: Add);
register_provider!(Marked<REVERSED, BETA>: Add);
register_provider!(Marked<REVERSED, ALPHA>: Add);

register_device!(Plain<CLASHING>);
register_provider!(Marked<CLASHING, ALPHA>: Add, Add);

fn open(options: ContextOptions) -> Context {
    Context::open(&options).unwrap()
}

/// The first element of `20 + 20`, or a provider's mark.
fn add(context: &Context, site: &str, rows: usize, cols: usize) -> Result<usize> {
    let x = tensor(context, rows, &vec![20.0; rows * cols]);
    Ok(floats(context, &context.site::<Add>(site)?.call(AddArgs::new(&x, &x))?)[0] as usize)
}

fn counts<const N: usize>(entries: [(&str, u64); N]) -> BTreeMap<String, u64> {
    entries.map(|(key, count)| (key.to_owned(), count)).into()
}

#[test]
fn priority_and_then_name_pick_the_winner_in_either_order_of_registration() {
    for device in ["plain", "reversed"] {
        let context = open(ContextOptions::new(device));
        assert_eq!(add(&context, "add", 1, 2).unwrap(), PICKY);
        assert_eq!(add(&context, "add", 2, 2).unwrap(), ALPHA);
        assert_eq!(add(&open(ContextOptions::new(device).disable("kAdd:alpha")), "add", 2, 2).unwrap(), BETA);
    }
}

#[test]
fn a_decline_is_counted_with_its_reason_and_site_but_being_unavailable_is_not() {
    let context = open(ContextOptions::new("plain"));
    for (site, rows) in [("first", 1), ("first", 2), ("second", 2)] {
        add(&context, site, rows, 2).unwrap();
    }
    let stats = context.stats();
    let [picky, alpha] = &stats.ops[..] else { panic!("{stats:?}") };
    assert_eq!((picky.provider, picky.selections, picky.declines), ("picky", 1, 2));
    assert_eq!((&picky.reasons, &picky.sites), (&counts([("one row only", 2)]), &counts([("first", 1)])));
    assert_eq!(picky.declined_sites, counts([("first", 1), ("second", 1)]));
    assert_eq!((alpha.provider, &alpha.sites), ("alpha", &counts([("first", 1), ("second", 1)])));
}

#[test]
fn with_no_taker_the_host_computes_and_its_transfers_are_counted() {
    let context = open(ContextOptions::new("plain").disable("alpha").disable("beta"));
    assert_eq!(add(&context, "add", 2, 2).unwrap(), 40);
    let stats = context.stats();
    let host = stats.ops.last().unwrap();
    assert_eq!((host.provider, host.selections, host.fallbacks, stats.declines()), ("host", 0, 1, 1));
    // Down: both arguments, and the test's look at the result. Up: the input, and the result.
    assert_eq!((stats.bytes_to_host, stats.bytes_to_device), (3 * 16, 2 * 16));
}

#[test]
fn strict_mode_lists_each_provider_and_its_reason() {
    let context = open(ContextOptions::new("plain").disable("alpha").disable("beta").strict(true));
    let error = add(&context, "residual", 2, 2).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Failed);
    for part in ["Add at residual", "picky declined (one row only)", "(no such chip)", "beta is unavailable (disabled)"]
    {
        assert!(error.to_string().contains(part), "{error}");
    }
}

#[test]
fn an_error_after_accepting_does_not_fall_through() {
    let context = open(ContextOptions::new("plain"));
    let error = add(&context, "add", 1, 13).unwrap_err();
    assert_eq!(error.to_string(), "Add at add (provider picky): kernel fault");
    assert_eq!((error.kind(), context.stats().ops.len()), (ErrorKind::Failed, 1));
}

#[test]
fn one_name_twice_for_an_op_and_device_is_an_error() {
    let error = Context::open(&ContextOptions::new("clashing")).err().unwrap();
    assert!(error.to_string().contains("two providers of Add named `alpha`"), "{error}");
}

/// Returns its input, which it has fetched from the device.
impl Provider<GatherRows> for Marked<PLAIN, ALPHA> {
    type Device = Plain<PLAIN>;
    const NAME: &'static str = "alpha";

    fn run(call: &Call<'_, Self::Device>, args: &GatherRowsArgs<'_>) -> Result<HostTensor> {
        call.download(args.x)
    }
}

register_provider!(Marked<PLAIN, ALPHA>: GatherRows);

#[test]
fn a_case_fails_a_provider_that_gets_the_right_values_by_a_download() {
    let cases = GatherRows::cases();
    let case = cases.iter().find(|case| case.id() == "16x576-all").unwrap();
    let outcomes = case.run("GatherRows", &open(ContextOptions::new("plain")));
    assert!(matches!(&outcomes[..], [(_, Outcome::Error(why))] if why.contains("downloaded")), "{outcomes:?}");
}

#[test]
fn a_device_derives_its_form_of_a_step_once_for_all_layers() {
    let context = open(ContextOptions::new("plain"));
    let (x, frequencies) = (tensor(&context, 1, &[1., 2.]), RopeFrequencies::new(vec![1.0], 1.0).unwrap());
    let layers = ["layers.0", "layers.1", "layers.2"].map(|name| context.site::<RopeNeox>(name).unwrap());
    for position in 0..2 {
        let step = Step::new(vec![Sequence::new(vec![0], position)], 16).unwrap();
        layers.iter().for_each(|site| drop(site.call(RopeNeoxArgs::new(&x, &frequencies, &step)).unwrap()));
    }
    assert_eq!(DERIVED.get(), 2);
}
