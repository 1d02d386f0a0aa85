//! A matrix in each of its forms, and bf16 activations.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use half::bf16;

use super::*;
use crate::kernels::matmul::matmul;
use crate::matrix::Matrix;
use crate::pages::Arena;
use crate::panels::Panels;
use crate::simd::{self, Line, Portable, Simd};
use crate::{Cpu, compact};

fn matrix(host: &HostWeight, compact: bool, running: bool) -> Matrix {
    Matrix::new(Panels::new(host).unwrap(), compact, &Arena::new(0), Arc::new(AtomicBool::new(running))).unwrap()
}

/// Ordinary weights, among which some are far smaller than their row's largest.
fn with_small_weights(shape: Shape) -> HostWeight {
    let mut values = noise(5, shape.elements());
    values.iter_mut().step_by(331).zip([0.0, -1e-7, 3e-5].iter().cycle()).for_each(|(value, small)| *value = *small);
    HostWeight::Dense(misaligned(HostTensor::from_floats(shape, DType::BF16, values).unwrap()))
}

fn same_bits_in_each_form<S: Simd>(tier: Option<S>) {
    let Some(s) = tier else { return };
    let (cpu, shape) = (Cpu::open(&DeviceOptions::default()).unwrap(), Shape::new(150, 320));
    for host in [with_small_weights(shape), affine(shape, 4, 64, DType::F16, words(4))] {
        for (rows, compact) in [1, 2, 3, 7, 70].into_iter().flat_map(|rows| [(rows, false), (rows, true)]) {
            let matrix = matrix(&host, compact, true);
            // Interrupted after one panel, as when the model starts to run.
            matrix.repack_while_idle();
            let [in_place, repacked] = [f32::NAN, 0.0].map(|stale| {
                let mut out = vec![stale; rows * 150];
                matmul(s, &cpu, &noise(1, rows * 320), &matrix, &mut out).unwrap();
                out
            });
            assert!(matrix.view(cpu.pool()).stored.is_some());
            assert!(in_place == repacked, "{rows} rows of {host:?}, compact: {compact}");
        }
    }
}

#[test]
fn a_weight_gives_the_same_bits_before_and_after_its_repacking() {
    same_bits_in_each_form(Portable::detect());
    #[cfg(target_arch = "x86_64")]
    {
        same_bits_in_each_form(simd::Avx2::detect());
        same_bits_in_each_form(simd::Avx512::<false>::detect());
    }
    #[cfg(target_arch = "aarch64")]
    same_bits_in_each_form(simd::Neon::detect());
}

/// The lines that come back from the compact form, and how many were spilled.
fn through_compact(plain: &[Line]) -> (Vec<[u32; 16]>, usize) {
    let (mut stored, spilled) = (vec![Line([!0; 16]); compact::lines(plain.len())], Default::default());
    compact::compress(plain, &mut stored, &spilled);
    let (mut back, spilled) = (vec![Line([0; 16]); plain.len()], spilled.into_inner());
    compact::expand(Portable, &stored, &spilled, &mut back);
    (back.iter().map(|line| line.0).collect(), spilled.len())
}

#[test]
fn the_compact_form_keeps_every_bit_and_spills_only_what_it_must() {
    // Under each largest exponent, from subnormals' to infinity's: every pattern that fits, then one that does not.
    for top in (15..=255).step_by(16).chain([16, 127, 254]) {
        let fitting = |bits: u32| bits & 0x807f | (top - (bits >> 7 & 15)) << 7;
        let mut words = words(top).map(|word| fitting(word >> 16) << 16 | fitting(word >> 4));
        let mut plain: Vec<_> = (0..2400).map(|_| Line(std::array::from_fn(|_| words.next().unwrap()))).collect();
        let lines = |plain: &[Line]| plain.iter().map(|line| line.0).collect::<Vec<_>>();
        assert!(through_compact(&plain) == (lines(&plain), 0), "under exponent {top}");
        if top > 15 {
            for (line, half) in [(0, 0), (5, 16), (1202, 0), (2399, 16)] {
                plain[line].0[3] = plain[line].0[3] & !(0xff << 7 << half) | (top - 16) << 7 << half;
            }
            assert!(through_compact(&plain) == (lines(&plain), 4), "under exponent {top}");
        }
    }
    assert_eq!(compact::lines(1024), 2 + 768);
}

#[test]
fn bf16_activations_are_rounded_to_nearest_and_lose_nothing_more() {
    let (host, x) = (with_small_weights(Shape::new(37, 203)), noise(1, 29 * 203));
    let rounded: Vec<_> = x.iter().map(|&value| bf16::from_f32(value).to_f32()).collect();
    let on = |context: &Context, x| product(context, x, &context.weight(host.clone(), WeightRole::Matmul).unwrap());
    let reference = Context::open(&ContextOptions::new("reference")).unwrap();
    let near = |a: &[f32], b: &[f32]| a.iter().zip(b).all(|(a, b)| (a - b).abs() < 3e-5);
    let (of_exact, of_rounded) = (on(&reference, &x), on(&reference, &rounded));
    assert!(!near(&of_exact, &of_rounded));
    for context in each_tier_with(2, "bf16") {
        let tier = context.providers().into_iter().find(|status| status.available).unwrap().provider;
        let rounds = tier == "portable" || ["avx512-vnni", "neon"].contains(&tier) && simd::has_bf16_instruction();
        assert!(near(&on(&context, &x), if rounds { &of_rounded } else { &of_exact }), "{tier}");
        assert_eq!(context.precision(), Precision::Reduced);
    }
}

#[test]
fn an_unknown_type_of_activations_is_bad_input() {
    let error = Context::open(&ContextOptions::new("cpu").device_option("activations", "f8")).err().unwrap();
    assert_eq!((error.kind(), error.to_string().contains("f32 or bf16")), (ErrorKind::Input, true));
}

/// Counts the times that its pages were let go.
struct Watched(Vec<u8>, Arc<AtomicUsize>);

impl ByteSource for Watched {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn release(&self, _: Range<usize>) {
        self.1.fetch_add(1, Ordering::Relaxed);
    }
}

#[test]
fn lazy_bytes_release_their_source_only_once_it_is_made() {
    let releases = Arc::new(AtomicUsize::new(0));
    let source = Watched(vec![7; 4], Arc::clone(&releases));
    let bytes = Bytes::lazy(4, || Bytes::new(source));
    bytes.release();
    assert_eq!((releases.load(Ordering::Relaxed), bytes[3]), (0, 7));
    bytes.release();
    assert_eq!(releases.load(Ordering::Relaxed), 1);
}

#[test]
fn after_two_passes_every_matrix_has_let_its_checkpoint_pages_go() {
    for threads in [1, 2] {
        let context = Context::open(&ContextOptions::new("cpu").threads(threads)).unwrap();
        let watched = |_| {
            let releases = Arc::new(AtomicUsize::new(0));
            let bytes = Bytes::new(Watched(vec![0; 1 << 18], Arc::clone(&releases)));
            let host = HostWeight::Dense(HostTensor::new(Shape::new(512, 256), DType::BF16, bytes).unwrap());
            (context.weight(host, WeightRole::Matmul).unwrap(), releases)
        };
        let weights: Vec<_> = (0..20).map(watched).collect();
        weights.iter().chain(&weights).for_each(|(weight, _)| drop(product(&context, &[1.0; 256], weight)));
        // Closing waits for the thread that repacks.
        context.close().unwrap();
        drop(context);
        assert!(weights.iter().all(|(_, releases)| releases.load(Ordering::Relaxed) > 0));
    }
}
