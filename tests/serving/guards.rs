//! What the server refuses.

use serde_json::{Value, json};

use crate::server::{Answer, CHAT, COMPLETIONS, HEADERS, MODEL, Server, endless, model_with, opsel, with};

const BODY: &str = r#"{"prompt": "a", "max_tokens": 1}"#;

#[test]
fn without_a_key_no_page_in_a_browser_can_drive_it() {
    let server = Server::start(&[]);
    let post = |headers: &str| Answer::read(server.ask("POST /v1/completions", headers, BODY));
    for host in ["localhost:8000", "127.0.0.1", "[::1]:1"] {
        post(&format!("Host: {host}\r\nContent-Type: Application/JSON; charset=utf-8\r\n")).json();
    }
    for host in ["page.example", "localhost.page.example", "127.0.0.1.page.example:80", ""] {
        post(&HEADERS.replace("localhost", host)).assert_error(403, "Host");
    }
    Answer::read(server.ask("GET /proof", "Host: page.example\r\n", "")).assert_error(403, "Host");
    post(&format!("{HEADERS}Origin: null\r\n")).assert_error(403, "Origin");
    for kind in ["text/plain", "text/plain; application/json", "application/x-www-form-urlencoded", ""] {
        post(&HEADERS.replace("application/json", kind)).assert_error(415, "Content-Type");
    }
}

#[test]
fn with_a_key_only_health_answers_without_it() {
    let server = Server::spawn(opsel("serve", MODEL, &[]).env("OPSEL_API_KEY", "secret"));
    let post = |key: &str| {
        Answer::read(server.ask("POST /v1/completions", &format!("{HEADERS}Authorization: {key}\r\n"), BODY))
    };
    post("Bearer secret").json();
    ["Bearer secre", "Bearer secrets", "secret", ""].into_iter().for_each(|key| post(key).assert_error(401, "key"));
    ["/proof", "/metrics", "/v1/models"].into_iter().for_each(|path| server.get(path).assert_error(401, "key"));
    server.get("/health").json();
}

#[test]
fn an_address_that_others_can_reach_needs_a_key() {
    // The model is missing, so that nothing is served should the guard fail.
    let serve = || opsel("serve", "./no-such-model", &["--host", "0.0.0.0", "--port", "0"]);
    for output in [serve().output().unwrap(), serve().env("OPSEL_API_KEY", "").output().unwrap()] {
        assert!(output.status.code() == Some(2) && String::from_utf8_lossy(&output.stderr).contains("OPSEL_API_KEY"));
    }
}

#[test]
fn a_field_that_is_wrong_or_not_implemented_is_named() {
    let server = Server::start(&["--max-positions", "64"]);
    let schema = |schema: Value| json!({"type": "json_schema", "json_schema": {"schema": schema}});
    let both = [
        ("best_of", json!(2)),
        ("mirostat", json!(1)),
        ("min_tokens", json!(3)),
        ("n", json!(0)),
        ("n", json!(129)),
        ("max_tokens", json!(-1)),
        ("temperature", json!(-1)),
        ("temperature", json!("hot")),
        ("top_p", json!(1.5)),
        ("top_k", json!(-2)),
        ("min_p", json!(2)),
        ("repetition_penalty", json!(0)),
        ("seed", json!(0.5)),
        ("stop", json!([1])),
        ("stop", json!("a".repeat(2000))),
        ("stop_token_ids", json!([320])),
        ("logit_bias", json!({"320": 1})),
        ("logit_bias", json!({"a": 1})),
        ("stream_options", json!({"other": true})),
        ("response_format", json!({"type": "yaml"})),
        ("response_format", schema(json!({"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}}))),
        ("response_format", schema(json!({"$ref": "other.json"}))),
        ("response_format", schema(json!({"type": "string", "minLength": 3, "maxLength": 2}))),
    ];
    let completions = [
        ("prompt", Value::Null),
        ("prompt", json!("")),
        ("prompt", json!([])),
        ("prompt", json!([320])),
        ("prompt", json!([1, "a"])),
        ("prompt", json!(vec![1; 65])),
        ("prompt", json!("a ".repeat(100_000))),
        ("prompt", json!(vec!["a"; 129])),
        ("logprobs", json!(21)),
        ("suffix", json!("a")),
    ];
    let user = |content: Value| json!([{"role": "user", "content": content}]);
    let chats = [
        ("messages", json!([])),
        ("messages", json!([{"role": "end", "content": "a"}])),
        ("messages", user(json!([{"type": "image_url"}]))),
        ("messages", user(json!("a ".repeat(100_000)))),
        ("tools", json!([{"type": "function", "function": {"name": "f"}}])),
        ("tool_choice", json!("required")),
        ("reasoning_effort", json!("low")),
        ("top_logprobs", json!(2)),
    ];
    for (path, base, own) in
        [(COMPLETIONS, json!({"prompt": "a"}), &completions[..]), (CHAT, json!({"messages": user("a".into())}), &chats)]
    {
        for (field, value) in both.iter().chain(own) {
            server.post(path, &with(&base, json!({*field: value}))).assert_error(400, &format!("`{field}"));
        }
        let harmless =
            json!({"best_of": 1, "length_penalty": 1.0, "user": "a", "stop": null, "other": null, "max_tokens": 1});
        server.post(path, &with(&base, harmless)).json();
    }
    let too_long = server.post(CHAT, &json!({"messages": user("a ".repeat(64).into())}));
    assert!(too_long.body.contains("context_length_exceeded"), "{too_long:?}");
}

#[test]
fn a_bad_body_or_path_gets_an_error_in_openais_form() {
    let server = Server::start(&[]);
    let post = |body: &str| Answer::read(server.ask("POST /v1/completions", HEADERS, body));
    post(&format!("\u{feff}{BODY}")).json();
    post(&BODY[..9]).assert_error(400, "not valid JSON");
    post(&"[".repeat(9999)).assert_error(400, "not valid JSON");
    post("[]").assert_error(400, "not a JSON object");
    post(&" ".repeat(5 << 20)).assert_error(413, "at most");
    let head = format!("POST /v1/completions HTTP/1.1\r\n{HEADERS}");
    Answer::read(server.write(&format!("{head}Content-Length: 99999999999\r\n\r\n"))).assert_error(413, "at most");
    let chunks = format!("100000\r\n{}\r\n", " ".repeat(1 << 20)).repeat(5);
    Answer::read(server.write(&format!("{head}Transfer-Encoding: chunked\r\n\r\n{chunks}")))
        .assert_error(413, "at most");
    server.get("/v1/embeddings").assert_error(404, "/v1/embeddings");
    server.get(COMPLETIONS).assert_error(405, COMPLETIONS);
}

#[test]
fn a_full_queue_is_a_429_until_a_place_is_free() {
    let server = Server::start(&["--max-queue", "3"]);
    let running = server.begin(COMPLETIONS, &with(&endless(), json!({"n": 2})));
    server.wait_for("opsel_sequences_running", 2.0);
    let ask = |n: usize| server.post(COMPLETIONS, &json!({"prompt": "a", "n": n}));
    ask(2).assert_error(429, "queue");
    ask(4).assert_error(400, "queue");
    ask(1).json();
    drop(running);
    crate::server::wait_until("the places are free", || ask(3).status == 200);
}

#[test]
fn a_costly_template_or_schema_ends_only_its_own_request() {
    let model = model_with(&[("chat_template.jinja", "{{ 'x' * 9999999999 }}")]);
    let server = Server::of(&model, &[]);
    server.post(CHAT, &json!({"messages": [{"role": "user", "content": "a"}]})).assert_error(400, "template");
    let chain = |links: usize| {
        let link = |index: usize| (index.to_string(), json!({"$ref": format!("#/$defs/{}", (index + 1).min(links))}));
        let links = (0..links).map(link).chain([(links.to_string(), json!({"type": "integer"}))]);
        json!({"$ref": "#/$defs/0", "$defs": Value::from_iter(links)})
    };
    let ask = |schema: Value| {
        let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
        server.post(COMPLETIONS, &json!({"prompt": "a", "max_tokens": 2, "response_format": format}))
    };
    let many = json!({"anyOf": Vec::from_iter((0..200).map(|least| json!({"minLength": least})))});
    ask(json!({"allOf": [{"const": "a".repeat(200_000)}, many, many]})).assert_error(400, "written out");
    ask(chain(5000)).assert_error(400, "subschemas");
    ask(json!({"$ref": "#"})).assert_error(400, "no token can come next");
    let nested = format!("{}a{}", "(".repeat(50_000), ")".repeat(50_000));
    ask(json!({"type": "string", "pattern": nested})).assert_error(400, "regex");
    ask(chain(2990)).json();
    ask(json!({"type": "array", "minItems": 1_000_000_000_u32})).json();
    server.post(COMPLETIONS, &json!({"prompt": "a"})).json();
}

#[test]
fn a_number_in_a_schema_is_written_exactly_or_refused() {
    let server = Server::start(&[]);
    let ask = |schema: Value| {
        let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
        server.post(COMPLETIONS, &json!({"prompt": "a", "max_tokens": 99, "response_format": format}))
    };
    let odd = (1_i64 << 53) + 1;
    for schema in [json!({"enum": [1, odd]}), json!({"const": {"id": -odd}}), json!({"minimum": odd})] {
        ask(schema).assert_error(400, "2^53");
    }
    ask(json!({"type": "integer", "minimum": 0, "maximum": i64::MAX})).json();
    for number in [json!(odd - 2), json!(449.491_064_788_738_13)] {
        assert_eq!(ask(json!({"const": number})).choice()["text"], number.to_string());
    }
}

#[test]
fn what_would_be_lost_or_take_too_much_memory_is_refused() {
    let server = Server::start(&[]);
    let many = json!({"prompt": "a", "n": 128, "logprobs": 20, "max_tokens": 200});
    server.post(COMPLETIONS, &many).assert_error(400, "at most 97");
    // With serde_json's feature `raw_value`, this object would be read as the JSON in its string.
    let disguised = json!({"prompt": {"$serde_json::private::RawValue": "\"a\""}});
    server.post(COMPLETIONS, &disguised).assert_error(400, "prompt");
    server.post(COMPLETIONS, &json!({"prompt": "a", "frequency_penalty": -3e38})).assert_error(400, "frequency");
    let format = json!({"type": "json_schema", "json_schema": {"schema": {}, "extra": 1}});
    server.post(COMPLETIONS, &json!({"prompt": "a", "response_format": format})).assert_error(400, "extra");
    for (field, value) in [("tool_calls", json!([{"function": {"name": "f"}}])), ("prefix", json!(true))] {
        server.post(CHAT, &json!({"messages": [{"role": "assistant", field: value}]})).assert_error(400, field);
    }
}

#[test]
fn a_stop_string_may_spell_a_special_token() {
    let server = Server::start(&[]);
    let request = json!({"prompt": "a", "logit_bias": {"1": 100}, "ignore_eos": true, "stop": "<s>"});
    assert_eq!(server.post(COMPLETIONS, &request).json()["usage"]["completion_tokens"], 1);
}
