//! `perplexity --against`.

use std::fs;
use std::path::Path;

use opsel::models::{Checkpoint, Engine, EngineOptions, Request};
use opsel::ops::{Context, ContextOptions};
use tempfile::tempdir;

use crate::opsel_at;

const TEXT: &str = "The tide turned at noon.\nBy dusk the café was full, and \u{1b}[31mnobody spoke of the storm.\n";
const MODEL: &str = "fixtures/tiny-mistral-4bit";

/// The log-probs before each token but the first, from decoding one token at a time.
fn rows(device: &str, ids: &[u32]) -> Vec<Vec<f32>> {
    let (context, checkpoint) =
        (Context::open(&ContextOptions::new(device)).unwrap(), Checkpoint::open(MODEL).unwrap());
    let (work, mut rows) = ([Request::forced(vec![ids[0]], ids[1..].to_vec()).with_logprobs(true)], Vec::new());
    let mut engine = Engine::load(&context, &checkpoint, &EngineOptions::default(), &work[..]).unwrap();
    engine.generate(&work, |token| rows.push(token.logprobs.as_ref().unwrap().to_vec())).unwrap();
    rows
}

#[test]
fn the_divergence_is_that_of_the_two_devices_whole_distributions() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("text.txt");
    fs::write(&path, TEXT).unwrap();
    // The CPU rounds the activations of a quantised product, and the reference does not.
    let ids = Checkpoint::open(MODEL).unwrap().tokenizer().unwrap().unwrap().encode(TEXT).unwrap();
    let (wanted, found) = (rows("reference", &ids), rows("cpu", &ids));
    let term = |(&p, &q): (&f32, &f32)| f64::from(p).exp() * f64::from(p - q);
    let nats: Vec<f64> = wanted.iter().zip(&found).map(|(p, q)| p.iter().zip(q).map(term).sum()).collect();
    let best = |row: &Vec<f32>| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
    let agreeing = wanted.iter().zip(&found).filter(|(p, q)| best(p) == best(q)).count();
    let worst = (0..nats.len()).max_by(|&a, &b| nats[a].total_cmp(&nats[b])).unwrap();
    assert!(nats.len() < 100 && nats[worst] > 1e-4, "{nats:?}");

    let line = format!("perplexity {MODEL} --file {{}} --against reference --prefill-chunk 7");
    let report = opsel_at(&format!("{line} --json"), &path).exits(0).json();
    let against = &report["against"];
    for (pointer, expected) in [
        ("/kl_mean", nats.iter().sum::<f64>() / nats.len() as f64),
        // Of fewer than 100, it is the largest.
        ("/kl_p99", nats[worst]),
        ("/top1_agreement", agreeing as f64 / nats.len() as f64),
        ("/worst/0/kl", nats[worst]),
    ] {
        let found = against.pointer(pointer).unwrap().as_f64().unwrap();
        assert!((found / expected - 1.0).abs() < 0.01, "{pointer}: {found}, expected {expected}");
    }
    assert_eq!((&against["device"], &against["worst"][0]["position"]), (&"reference".into(), &(worst + 1).into()));
    assert_eq!(against["worst"][0]["id"], ids[worst + 1]);
    assert!(!opsel_at(&line, &path).exits(0).says("KL divergence from `reference`").stdout.contains('\u{1b}'));

    let same =
        opsel_at(&format!("perplexity {MODEL} --file {{}} --against cpu --context 9 --json"), &path).exits(0).json();
    assert_eq!((&same["against"]["kl_mean"], &same["against"]["top1_agreement"]), (&0.0.into(), &1.0.into()));
    assert_eq!((&same["against"]["perplexity"], &same["tokens"]), (&same["perplexity"], &report["tokens"]));
    opsel_at(&format!("perplexity {MODEL} --file {{}} --against cup"), Path::new("-")).exits(2).says("unknown device");
}
