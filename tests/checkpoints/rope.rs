//! RoPE's base and scalings, in each spelling and on both paths.

use serde_json::{Value, json};

use crate::expected::{FULL, case};
use crate::form::{CONFIG, Form};

fn llama() -> Form {
    Form::of("llama").set(json!({"max_position_embeddings": 512}))
}

/// Checks `scaling` under either key of the config, with either key for its type.
#[track_caller]
fn assert_each_spelling_gives(name: &str, form: fn() -> Form, scaling: &Value) {
    for type_key in ["rope_type", "type"] {
        let mut fields = scaling.as_object().unwrap().clone();
        let kind = fields.remove("rope_type").unwrap();
        fields.insert(type_key.to_owned(), kind);
        form().set(json!({"rope_scaling": fields})).assert_gives(name);

        fields.insert("rope_theta".to_owned(), form().json(CONFIG)["rope_theta"].clone());
        form().unset("rope_theta").set(json!({"rope_parameters": fields})).assert_gives(name);
    }
}

#[test]
fn theta_reads_the_same_as_an_integer_or_with_an_exponent() {
    for spelling in ["1000000", "1e6", "1.0E+06"] {
        let form = Form::of("mistral-no-window").edit_text(CONFIG, |text| text.replace("1000000.0", spelling));
        form.assert_gives("mistral-no-window");
    }
}

#[test]
fn theta_is_read_from_rope_parameters() {
    let form = Form::of("mistral-no-window").unset("rope_theta");
    form.set(json!({"rope_parameters": {"rope_theta": 1e6}})).assert_gives("mistral-no-window");
}

#[test]
fn an_absent_theta_is_ten_thousand() {
    Form::of("llama").unset("rope_theta").assert_gives("llama");
}

#[test]
fn the_default_type_scales_nothing() {
    let form = || Form::of("mistral-no-window");
    assert_each_spelling_gives("mistral-no-window", form, &json!({"rope_type": "default"}));
}

#[test]
fn each_scaling_matches_transformers_in_each_spelling() {
    for name in ["rope-linear", "rope-llama3", "rope-yarn"] {
        assert_each_spelling_gives(name, llama, &case(name).rope_scaling);
    }
}

#[test]
fn each_scaling_matches_transformers_on_the_direct_path() {
    for expected in ["rope-linear", "rope-llama3", "rope-yarn"].map(case) {
        let form = llama().set(json!({"rope_scaling": expected.rope_scaling}));
        expected.check(form.run().args(&["--rope", "direct"]), FULL);
    }
}

#[test]
fn the_options_of_yarn_match_transformers() {
    for name in ["rope-yarn-attention-factor", "rope-yarn-betas", "rope-yarn-mscale", "rope-yarn-untruncated"] {
        llama().set(json!({"rope_scaling": case(name).rope_scaling})).assert_gives(name);
    }
}

#[test]
fn a_key_beside_the_sections_for_types_of_layer_is_refused() {
    let section = json!({"rope_type": "default", "rope_theta": 10000.0});
    let parameters = json!({"full_attention": section, "sliding_attention": section, "factor": 8.0});
    let form = Form::of("gemma3").set(json!({"rope_parameters": parameters, "rope_scaling": null}));
    form.run().prompt_ids(&[5]).assert_refused(&["rope_parameters.factor", "beside"]);
}
