//! Bad calls are refused before any provider sees them.

use opsel_ops::*;

use crate::{reference, tensor, weight};

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    let error = result.err().expect("the call was taken");
    assert_eq!(error.kind(), ErrorKind::Input, "{error}");
    assert!(error.to_string().contains(cause), "{error}");
}

fn sequence(first_position: usize, first_block: usize, blocks: &[u32]) -> Sequence {
    Sequence::new(vec![7], first_position).with_block_tables(vec![BlockTable::new(first_block, blocks.to_vec())])
}

#[test]
fn a_wrong_shape_names_the_op_the_site_and_both_shapes_and_is_not_counted() {
    let context = reference();
    let (x, w) = (tensor(&context, 1, &[1.; 3]), weight(&context, 1, &[1.; 2], WeightRole::Matmul));
    let result = context.site::<Matmul>("lm_head").unwrap().call(MatmulArgs::new(&x, &w));
    assert_refused(result, "Matmul at lm_head: `x` is [1, 3], expected rows of 2 for the weight [1, 2]");
    assert_eq!(context.stats().ops, []);
}

#[test]
fn a_weight_in_another_role_and_a_token_past_the_table_are_refused() {
    let context = reference();
    let (x, table) = (tensor(&context, 1, &[1.]), weight(&context, 7, &[1.; 7], WeightRole::Embedding));
    assert_refused(context.site::<Matmul>("m").unwrap().call(MatmulArgs::new(&x, &table)), "role Embedding");
    let step = Step::new(vec![Sequence::new(vec![7], 0)], 16).unwrap();
    assert_refused(context.site::<Embedding>("e").unwrap().call(EmbeddingArgs::new(&table, &step)), "token id 7");
}

#[test]
fn a_step_must_hold_what_it_writes_and_write_no_slot_twice() {
    assert_refused(Step::new(vec![], 16), "at least one sequence");
    assert_refused(Step::new(vec![Sequence::new(vec![], 0)], 16), "no tokens");
    assert_refused(Step::new(vec![sequence(16, 0, &[0])], 16), "holds only blocks 0..1");
    assert_refused(Step::new(vec![sequence(15, 1, &[0])], 16), "holds only blocks 1..2");
    assert_refused(Step::new(vec![sequence(3, 0, &[1]), sequence(3, 0, &[1])], 16), "slot 19");
}

#[test]
fn attention_may_not_reach_a_block_that_is_gone_or_outside_the_cache() {
    let context = reference();
    let (cache, query) = (context.kv_cache(context.kv_dtype(), 2, 1, 1, 0).unwrap(), tensor(&context, 1, &[1.]));
    let attend = |sequence, window| {
        let step = Step::new(vec![sequence], 16).unwrap();
        let args = PagedAttentionArgs::new(&query, &cache, &step, 1.0).with_window(window);
        context.site::<PagedAttention>("attention").unwrap().call(args)
    };
    assert!(attend(sequence(19, 1, &[0]), Some(4)).is_ok());
    assert_refused(attend(sequence(19, 1, &[0]), Some(5)), "position 15");
    assert_refused(attend(sequence(0, 0, &[2]), None), "block 2");
    assert_refused(attend(Sequence::new(vec![0], 0), None), "no block tables");
}

#[test]
fn a_tensor_stays_with_its_context_and_a_closed_context_runs_nothing() {
    let (context, other) = (reference(), reference());
    let x = tensor(&context, 1, &[1.]);
    assert_refused(other.download(&x), "another context");
    let add = context.site::<Add>("add").unwrap();
    context.close().unwrap();
    assert_refused(add.call(AddArgs::new(&x, &x)), "closed");
}

#[test]
fn unknown_names_list_the_known_ones() {
    assert_refused(Context::open(&ContextOptions::new("gpu")), "reference");
    assert_refused(Context::open(&ContextOptions::new("reference").device_option("index", "1")), "no option `index`");
    assert_refused(Context::open(&ContextOptions::new("plain").disable("Add:typo")), "it has: alpha, beta");
    assert_refused(registry::op("Conv"), "Matmul");
    assert_eq!(registry::op("kMatmul").unwrap().name(), "Matmul");
}
