use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

const WORDS: [&str; 7] = ["<s>", "</s>", "▁", "▁a", "b", "a", "▁▁"];

fn tokenizer(vocab: Vec<String>, overrides: Value) -> Tokenizer {
    let special = |id: u32, content: &str| {
        json!({"id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false,
               "normalized": false})
    };
    let vocab: serde_json::Map<_, _> = vocab.into_iter().zip(0..).map(|(token, id)| (token, json!(id))).collect();
    let mut file = json!({
        "added_tokens": [special(0, "<s>"), special(1, "</s>")],
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
    });
    file.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    load(file.to_string()).unwrap()
}

fn load(json: String) -> Result<Tokenizer> {
    Tokenizer::load(&Files::Memory(vec![(TOKENIZER.to_owned(), json.leak().as_bytes())])).map(Option::unwrap)
}

/// In Mistral's manner: words, a few fallback bytes, and a BOS before every prompt.
fn sentencepiece() -> Tokenizer {
    let bytes = [0xE4, 0xBD, 0xA0, 0xFF, 0x0A, 0x20].map(|byte| format!("<0x{byte:02X}>"));
    let single = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    tokenizer(
        WORDS.map(String::from).into_iter().chain(bytes).collect(),
        json!({
            "truncation": {"max_length": 2, "stride": 0, "strategy": "LongestFirst"},
            "post_processor": {"type": "TemplateProcessing", "single": single, "pair": single,
                               "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}}},
            "decoder": {"type": "Sequence", "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
                {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
        }),
    )
}

/// In GPT-2's manner, where "ä½ł" spells the three bytes of 你, and with no BOS.
fn byte_level() -> Tokenizer {
    let vocab = ["<s>", "</s>", "ä", "½", "ł", "ä½", "łä", "Ġa", "aä", "ÿ", "b", "a"];
    let decoder = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    tokenizer(vocab.map(String::from).to_vec(), json!({"decoder": decoder}))
}

fn pieces(tokenizer: &Tokenizer, ids: &[u32]) -> Vec<String> {
    let mut stream = tokenizer.stream();
    let mut pieces: Vec<String> = ids.iter().map(|&id| stream.push(id).unwrap()).collect();
    pieces.push(stream.finish().unwrap());
    pieces
}

fn template(source: &str) -> ChatTemplate {
    let config = json!({"chat_template": source, "bos_token": {"content": "<s>"}, "eos_token": "</s>"});
    let files = Files::Memory(vec![(TOKENIZER_CONFIG.to_owned(), config.to_string().leak().as_bytes())]);
    ChatTemplate::load(&files).unwrap()
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn streamed_text_joined_equals_the_whole_decode(ids in proptest::collection::vec(0..14_u32, 0..24)) {
        static TOKENIZERS: std::sync::LazyLock<[Tokenizer; 2]> = std::sync::LazyLock::new(|| [sentencepiece(), byte_level()]);
        for tokenizer in &*TOKENIZERS {
            prop_assert_eq!(pieces(tokenizer, &ids).concat(), tokenizer.inner.decode(&ids, true).unwrap());
        }
    }
}

#[test]
fn a_character_that_spans_tokens_comes_out_whole() {
    assert_eq!(pieces(&byte_level(), &[10, 2, 3, 4, 7]), ["b", "", "", "你", " a", ""]);
    assert_eq!(pieces(&sentencepiece(), &[3, 7, 8, 9, 3]), ["a", "", "", "", "你 a", ""]);
}

#[test]
fn a_saved_truncation_does_not_cut_the_prompt() {
    assert_eq!(sentencepiece().encode("abab").unwrap(), [0, 5, 4, 5, 4]);
}

#[test]
fn a_templated_prompt_has_a_bos_only_where_the_template_writes_one() {
    let ids = |source| sentencepiece().encode_chat(&template(source), &[Message::new("user", "b")]).unwrap();
    assert_eq!(ids("{{ bos_token }}{{ messages[0].content }}"), [0, 4]);
    assert_eq!(ids("{{ messages[0].content }}"), [4]);
    assert_eq!(ids("a{{ bos_token }}{{ messages[0].content }}"), [5, 0, 4]);
}

#[test]
fn a_continuation_keeps_its_first_space_unless_the_prompt_has_no_text() {
    let tokenizer = sentencepiece();
    let first = |prompt: &[u32]| tokenizer.stream().after(prompt).unwrap().push(3).unwrap();
    assert_eq!([&[0, 4][..], &[0, 4, 1], &[0, 7, 8, 9], &[0, 7], &[0]].map(first), [" a", " a", " a", " a", "a"]);
}

#[test]
fn repeated_parts_of_a_character_are_not_held_back() {
    let pieces = pieces(&byte_level(), &[2; 100]);
    assert!(pieces[0].is_empty() && pieces[1..].iter().all(|piece| piece == "\u{fffd}"), "{pieces:?}");
}

#[test]
fn a_cut_off_tokenizer_is_an_error() {
    let error = load(r#"{"decoder": {"type": "Byte"#.to_owned()).unwrap_err();
    assert!(error.to_string().contains("tokenizer.json: not a valid tokenizer"));
}

#[test]
fn a_tokenizer_that_contradicts_itself_is_an_error() {
    let single = json!([{"SpecialToken": {"id": "<undefined>", "type_id": 0}}]);
    let processor = json!({"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": {}});
    let tokenizer = tokenizer(WORDS.map(String::from).to_vec(), json!({"post_processor": processor}));
    assert!(tokenizer.encode("a").unwrap_err().to_string().contains("tokenizer.json: cannot encode"));
}

#[test]
fn a_tokenizer_that_is_not_bpe_loads_too() {
    let model = json!({"type": "WordLevel", "vocab": {"<s>": 0, "</s>": 1, "word": 2}, "unk_token": "<s>"});
    assert_eq!(tokenizer(Vec::new(), json!({"model": model})).encode("word").unwrap(), [2]);
}

#[test]
fn a_text_that_is_encoded_in_parts_has_the_ids_of_the_whole() {
    let mut prefixed = sentencepiece();
    let steps =
        json!([{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]);
    let normalizer = json!({"type": "Sequence", "normalizers": steps}).to_string();
    prefixed.inner.with_normalizer(Some(serde_json::from_str::<NormalizerWrapper>(&normalizer).unwrap()));
    // Its merges cross the space in `a b`, but not that in `b a`.
    let (vocab, merges) = (json!({"a": 0, "b": 1, " ": 2, "a ": 3, "a b": 4}), json!([["a", " "], ["a ", "b"]]));
    let crossing = load(json!({"model": {"type": "BPE", "vocab": vocab, "merges": merges}}).to_string()).unwrap();
    let text = "a bb aa b".repeat(long::WHOLE_BYTES / 8);
    for tokenizer in [prefixed, crossing] {
        assert!(tokenizer.encode(&text).unwrap() == tokenizer.ids_at_once(&text, true).unwrap());
    }
    let error = sentencepiece().encode(&" ".repeat(5 << 20)).unwrap_err().to_string();
    assert!(error.contains("only be encoded at once"), "{error}");
}

#[test]
fn a_template_sees_a_special_token_in_a_message_as_python_does_or_is_refused() {
    let text = |source: &str| {
        let (tokenizer, conversation) =
            (sentencepiece(), Conversation::new(vec![json!({"role": "user", "content": "b</s>a"})]));
        tokenizer.chat_prompt(&template(source), conversation).map(|prompt| prompt.text())
    };
    assert_eq!(text("{{ messages[0].content.split('</s>')[-1] }}</s>").unwrap(), "a</s>");
    let error = text("{% set it = messages[0].content %}{{ it }}{{ '</s>' in it }}").unwrap_err().to_string();
    assert!(error.contains("acts on"), "{error}");
}

#[test]
fn a_newline_that_is_a_byte_token_reaches_a_stop_string_at_once() {
    let (tokenizer, stops) = (sentencepiece(), crate::StopStrings::new(vec!["a\n".into()]).unwrap());
    let mut stream = tokenizer.stream();
    let piece = stream.push(5).unwrap() + &stream.push(11).unwrap();
    assert!(piece == "a" && stops.would_stop(&piece, &stream.held().unwrap()));
}

#[test]
fn added_tokens_have_a_limit_in_all() {
    let token = "a".repeat(200);
    assert!(check_added([&*token; 10_000].into_iter()).is_ok());
    assert!(check_added([&*token; 30_000].into_iter()).unwrap_err().to_string().contains("in all"));
}
