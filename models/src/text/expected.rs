//! Holds tokenizers and templates to what `scripts/expected_text.py` got from `transformers`.

use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value;

use super::*;

#[derive(Deserialize)]
struct Expected {
    tokenizers: BTreeMap<String, Value>,
    prompts: Vec<String>,
    cases: Vec<Case>,
    messages: Vec<(String, String)>,
    templates: Vec<(String, String)>,
}

#[derive(Deserialize)]
struct Case {
    base: String,
    files: BTreeMap<String, Value>,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Debug, Deserialize, PartialEq)]
struct Outcome {
    ids: Vec<Vec<u32>>,
    texts: Vec<String>,
    chat: Vec<u32>,
    eos: Option<u32>,
}

static EXPECTED: LazyLock<Expected> = LazyLock::new(|| serde_json::from_str(include_str!("expected.json")).unwrap());

fn outcome(case: &Case) -> Result<Outcome> {
    let file = |(name, json): (&String, &Value)| (name.clone(), json.to_string().leak().as_bytes());
    let own = file((&TOKENIZER.to_owned(), &EXPECTED.tokenizers[&case.base]));
    let files = Files::Memory(case.files.iter().map(file).chain([own]).collect());
    let tokenizer = Tokenizer::load(&files)?.unwrap();
    let ids: Vec<_> = EXPECTED.prompts.iter().map(|prompt| tokenizer.encode(prompt)).collect::<Result<_>>()?;
    Ok(Outcome {
        texts: ids.iter().map(|ids| tokenizer.decode(ids)).collect::<Result<_>>()?,
        ids,
        chat: tokenizer.encode_chat(&ChatTemplate::load(&files)?, &[Message::new("user", "b")])?,
        eos: tokenizer.eos(),
    })
}

#[track_caller]
fn assert_no_difference(differences: Vec<String>) {
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
}

#[test]
fn each_class_and_each_file_beside_the_tokenizer_gives_the_ids_of_the_oracle() {
    let difference = |case: &Case| {
        let (found, files) = (outcome(case), serde_json::to_string(&case.files).unwrap());
        (found.as_ref().ok() != Some(&case.outcome)).then(|| format!("{files}\n{found:?}\nis not {:?}", case.outcome))
    };
    assert_no_difference(EXPECTED.cases.iter().filter_map(difference).collect());
}

#[test]
fn templates_give_the_text_of_transformers() {
    let messages: Vec<_> = EXPECTED.messages.iter().map(|(role, content)| Message::new(role, content)).collect();
    let difference = |(source, text): &(String, String)| {
        let found = ChatTemplate::new(CHAT_TEMPLATE.to_owned(), source, BTreeMap::new()).render(&messages);
        (found.as_ref().ok() != Some(text)).then(|| format!("{source}\n{found:?}\nis not {text:?}"))
    };
    assert_no_difference(EXPECTED.templates.iter().filter_map(difference).collect());
}
