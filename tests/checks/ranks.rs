//! Models that are split over ranks, which are threads here. The tests in `mpi` run them as processes.

use std::path::Path;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread;

use opsel::models::{Checkpoint, Engine, EngineOptions, Follower, Request, Sampling};
use opsel::ops::{Communicator, Context, ContextOptions, Error, Ranks, Result, Topic};
use opsel::proof::{BackendProof, ConformOptions, GateReport, Goldens, Verdict, conform, follow, gate};

type Message = (Topic, Vec<u8>);

/// One rank's ends of the channels between every two. They close when its thread ends, so nothing waits for ever.
struct Channels {
    rank: usize,
    to: Vec<Sender<Message>>,
    from: Mutex<Vec<Receiver<Message>>>,
}

impl Communicator for Channels {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.to.len()
    }

    fn exchange(&self, topic: Topic, outgoing: &[(usize, &[u8])], from: &[usize]) -> Result<Vec<Vec<u8>>> {
        let gone = |rank| Error::device(format!("rank {rank} has left"));
        outgoing
            .iter()
            .try_for_each(|&(rank, bytes)| self.to[rank].send((topic, bytes.to_vec())).map_err(|_| gone(rank)))?;
        let receive = |&rank: &usize| {
            let (found, bytes) = self.from.lock().unwrap()[rank].recv().map_err(|_| gone(rank))?;
            assert_eq!(found, topic);
            Ok(bytes)
        };
        from.iter().map(receive).collect()
    }
}

fn connect(size: usize) -> Vec<Ranks> {
    let (mut to, mut from) = (vec![Vec::new(); size], Vec::from_iter((0..size).map(|_| Vec::new())));
    for (sender, receiver) in (0..size * size).map(|pair| (pair / size, pair % size)) {
        let ends = channel();
        to[sender].push(ends.0);
        from[receiver].push(ends.1);
    }
    let rank = |(rank, (to, from))| Ranks::new(Arc::new(Channels { rank, to, from: Mutex::new(from) }));
    to.into_iter().zip(from).enumerate().map(rank).collect()
}

fn fixture(name: &str) -> Result<Checkpoint> {
    Checkpoint::open(Path::new("fixtures").join(name))
}

fn cpu() -> ContextOptions {
    ContextOptions::new("cpu").threads(1)
}

/// Runs `lead` on rank 0, with a follower for each of `others`.
fn job<T>(model: &str, others: &[ContextOptions], lead: impl FnOnce(&Context, &Checkpoint) -> T) -> T {
    let mut all = connect(1 + others.len()).into_iter();
    thread::scope(|scope| {
        let leader = all.next().unwrap();
        for (ranks, options) in all.zip(others) {
            scope.spawn(move || follow(&ranks, options, |_| fixture(model)).unwrap());
        }
        let outcome = lead(&Context::open(&cpu().ranks(leader.clone())).unwrap(), &fixture(model).unwrap());
        Follower::dismiss(&leader).unwrap();
        outcome
    })
}

fn gate_on(model: &str, others: &[ContextOptions]) -> Result<GateReport> {
    let goldens = Goldens::open(&Path::new("goldens").join(model.replace(".gguf", "-gguf")))?;
    job(model, others, |context, checkpoint| gate(context, checkpoint, Some(&goldens), &EngineOptions::default()))
}

#[test]
fn a_model_passes_its_gate_when_ranks_outnumber_its_kv_heads_or_split_it_unevenly() {
    for (model, ranks) in [("tiny-mistral", 4), ("tiny-odd", 3), ("tiny-deepseek-v3", 3), ("tiny-olmo2", 2)] {
        let report = gate_on(model, &vec![cpu(); ranks - 1]).unwrap();
        assert_eq!((report.verdict, report.ranks), (Verdict::Pass, ranks), "{model}: {report}");
        assert!(report.stats.selections("AllReduce") > 0 && report.stats.bytes_to_peers > 0);
    }
}

#[test]
fn a_fallback_on_another_rank_fails_the_proof_and_is_named() {
    let report = gate_on("tiny-llama", &[cpu(), cpu().disable("Embedding:*")]).unwrap();
    assert_eq!((report.verdict, report.passed), (Verdict::Fail, report.prompts));
    let problems = &report.proof.problems;
    assert!(!problems.is_empty() && problems.iter().all(|it| it.starts_with("rank 2: ")), "{problems:?}");
    assert!(problems[0].contains("Embedding fell back"), "{problems:?}");
}

#[test]
fn greedy_decoding_sends_no_logits_and_sampling_gives_the_tokens_of_one_rank() {
    let greedy = Request::new(vec![5, 6, 7], 6);
    let run = |context: &Context, checkpoint: &Checkpoint, request: &Request| {
        let work = std::slice::from_ref(request);
        let mut engine = Engine::load(context, checkpoint, &EngineOptions::default(), work).unwrap();
        let mut tokens = Vec::new();
        engine.generate(work, |token| tokens.push(token.id)).unwrap();
        assert!(BackendProof::of(&engine, context).holds);
        (tokens, context.stats())
    };
    let split = |request| job("tiny-llama", &[cpu()], |context, checkpoint| run(context, checkpoint, request));
    let whole = |request| run(&Context::open(&cpu()).unwrap(), &fixture("tiny-llama").unwrap(), request).0;

    let (tokens, stats) = split(&greedy);
    assert_eq!(tokens, whole(&greedy));
    // Each of the 8 rows is summed twice in a layer, and each of the 6 passes answers with a token and its logit.
    let config = crate::read_json("fixtures/tiny-llama/config.json");
    let [layers, hidden] = ["num_hidden_layers", "hidden_size"].map(|key| config[key].as_u64().unwrap());
    assert_eq!(stats.bytes_to_peers, 4 * (8 * 2 * layers * hidden + 6 * 2));

    let sampled = greedy.clone().with_sampling(Sampling::new(5.0, 1.0, 42).unwrap());
    assert_ne!(whole(&sampled), tokens);
    assert_eq!(split(&sampled).0, whole(&sampled));
}

#[test]
fn conformance_checks_the_collectives_across_ranks() {
    let report = job("tiny-llama", &[cpu(), cpu()], |context, _| conform(context, &ConformOptions::default()).unwrap());
    assert_eq!(report.verdict, Verdict::Pass, "{report}");
    let mut ops = Vec::from_iter(report.results.iter().map(|result| result.op));
    ops.dedup();
    assert_eq!(ops, ["AllGather", "AllReduce"]);
}

#[test]
fn what_cannot_be_split_is_refused_by_name_before_a_weight_loads() {
    for (model, ranks, cause) in [
        ("tiny-lfm2", 2, "layer 0 has a ShortConv"),
        ("tiny-qwen3.5", 2, "layer 0 has a DeltaNet"),
        ("tiny-olmo2", 3, "one norm over all its KV heads"),
        ("tiny-mistral", 16, "heads"),
    ] {
        let (error, stats) = job(model, &vec![cpu(); ranks - 1], |context, checkpoint| {
            let engine = Engine::load(context, checkpoint, &EngineOptions::default(), &[Request::new(vec![1], 1)]);
            (engine.err().unwrap().to_string(), context.stats())
        });
        assert!(error.contains(&format!("cannot be split over {ranks} ranks")) && error.contains(cause), "{error}");
        assert_eq!(stats.bytes_to_device, 0);
    }
}

#[test]
fn a_long_sum_has_the_bits_of_its_short_parts_on_every_rank() {
    let term = |rank: usize| Vec::from_iter((0..40_001).map(|at| ((at * (rank + 3)) as f32).sin()));
    let sums = move |ranks: Ranks| {
        let (mut long, mut parts) = (term(ranks.rank()), term(ranks.rank()));
        ranks.sum(&mut long).unwrap();
        parts.chunks_mut(1000).for_each(|part| ranks.sum(part).unwrap());
        [long, parts]
    };
    let threads = Vec::from_iter(connect(3).into_iter().map(|ranks| thread::spawn(move || sums(ranks))));
    let expected = Vec::from_iter(term(0).iter().zip(term(1)).zip(term(2)).map(|((a, b), c)| a + b + c));
    assert!(threads.into_iter().flat_map(|thread| thread.join().unwrap()).all(|sum| sum == expected));
}
