//! The GGUF fixture, as it is and damaged.

use std::sync::LazyLock;

use opsel_models::{Checkpoint, GgufTranslation, Message, register_gguf};
use opsel_ops::Result;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::readers::runs_or_is_refused;
use crate::{fixture, json, read, seeded};

static FILE: LazyLock<Vec<u8>> = LazyLock::new(|| read("fixtures/tiny-llama.gguf"));

#[test]
fn its_sentencepiece_vocabulary_gives_the_ids_of_transformers_and_the_text_back() {
    let (checkpoint, goldens) = (fixture("tiny-llama.gguf"), json("goldens/tiny-llama-gguf/goldens.json"));
    let tokenizer = checkpoint.tokenizer().unwrap().unwrap();
    let texts: Vec<String> = serde_json::from_value(json("proof/prompts.json")).unwrap();
    for (index, text) in texts.iter().enumerate() {
        let ids = tokenizer.encode(text).unwrap();
        assert_eq!(tokenizer.decode(&ids).unwrap(), *text);
        // `transformers` adds no space to a text that starts with one.
        let ids = tokenizer.encode(text.strip_prefix(' ').unwrap_or(text)).unwrap();
        assert_eq!(serde_json::json!(ids[..ids.len().min(320)]), goldens["prompts"][index]["prompt_ids"], "{text}");
    }
}

/// Another crate's form: it runs only the first layer, and has a key of its own.
fn halved(gguf: &mut GgufTranslation) -> Result<()> {
    gguf.decoder("LlamaForCausalLM", "llama")?;
    gguf.set("num_hidden_layers", gguf.layers()? / 2);
    gguf.set("heads_seen", gguf.size("attention.head_count")?);
    gguf.separate_pairs()
}

register_gguf!("other", halved);

#[test]
fn another_crate_can_register_a_form() {
    let mut file = FILE.clone();
    let header = file.windows(20).position(|window| window == b"tokenizer.ggml.model").unwrap();
    for at in (0..header).filter(|&at| FILE[at..].starts_with(b"llama")) {
        file[at..at + 5].copy_from_slice(b"other");
    }
    let checkpoint = open_and_tokenise(&file).unwrap();
    assert_eq!((checkpoint.spec().kv_layers.len(), checkpoint.config().size("heads_seen").unwrap()), (1, 4));
}

#[test]
fn marked_tokens_stay_whole_and_only_control_tokens_leave_the_text() {
    let checkpoint = fixture("tiny-llama.gguf");
    let (tokenizer, template) = (checkpoint.tokenizer().unwrap().unwrap(), checkpoint.chat_template().unwrap());
    let ids = tokenizer.encode_chat(&template, &[Message::new("user", "Hi")]).unwrap();
    assert_eq!((&ids[..2], ids.last()), (&[1, 259][..], Some(&260)));
    // One space is the template's, and decoding drops the one that SentencePiece adds.
    assert_eq!(tokenizer.decode(&ids).unwrap(), " Hi [/INST]");
}

fn open_and_tokenise(bytes: &[u8]) -> Result<Checkpoint> {
    let file = tempfile::NamedTempFile::with_suffix(".gguf").unwrap();
    std::fs::write(&file, bytes).unwrap();
    let checkpoint = Checkpoint::open(&file)?;
    if let Some(tokenizer) = checkpoint.tokenizer()? {
        tokenizer.decode(&tokenizer.encode_chat(&checkpoint.chat_template()?, &[Message::new("user", "Héllo")])?)?;
    }
    Ok(checkpoint)
}

/// A place in the header. Most of that is the vocabulary, so two in three lie before it or after it.
fn place() -> impl Strategy<Value = usize> {
    let find = |text: &[u8]| FILE.windows(text.len()).position(|window| window == text).unwrap();
    let (start, end) = (find(b"</s>"), find(b"tokenizer.ggml.unknown_token_id"));
    prop_oneof![0..start, start..end, end..find(b"output_norm.weight") + 100]
}

fn patch() -> impl Strategy<Value = Vec<u8>> {
    let numbers = select(vec![0, 1, 9, 255, 1 << 16, 1 << 22, 1 << 31, u64::from(u32::MAX), 1 << 61, u64::MAX]);
    let number = (numbers, select(vec![4, 8])).prop_map(|(number, len)| number.to_le_bytes()[..len].to_vec());
    prop_oneof![number, (0..16u8).prop_map(|byte| vec![byte]), any::<u8>().prop_map(|byte| vec![byte])]
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn any_damage_to_the_header_runs_or_is_refused(patches in proptest::collection::vec((place(), patch()), 1..3)) {
        let mut file = FILE.clone();
        patches.iter().for_each(|(at, patch)| file[*at..][..patch.len()].copy_from_slice(patch));
        runs_or_is_refused(open_and_tokenise(&file))?;
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_file_that_is_cut_anywhere_is_refused(in_header in proptest::option::of(place()), anywhere: Index) {
        let error = open_and_tokenise(&FILE[..in_header.unwrap_or(anywhere.index(FILE.len())).max(4)]).unwrap_err();
        prop_assert!(error.to_string().contains("the file is cut off"), "{}", error);
    }
}
