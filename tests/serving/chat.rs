//! `/v1/chat/completions`: conversations, tools, reasoning and schemas.

use serde_json::{Value, json};

use crate::server::{CHAT, MODEL, Server, model_with, run, with};

const TEMPLATE: &str = "{{ tools | tojson }}{{ mood }}{% for m in messages %}<s>{{ m.role }}:{{ m.reasoning_content }}{{ m.thinking }}\
    {{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}={{ c.function.arguments.city }}{% endfor %}</s>\
    {% endfor %}{% if add_generation_prompt %}<s>{{ '<think>\n' if enable_thinking }}{% endif %}";

fn hello() -> Value {
    json!({"messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 200})
}

fn tokens(server: &Server, request: &Value) -> Vec<u32> {
    serde_json::from_value(server.post("/tokenize", request).json()["tokens"].take()).unwrap()
}

fn prompt(server: &Server, request: &Value) -> Value {
    server.post("/detokenize", &json!({"tokens": tokens(server, request)})).json()["prompt"].take()
}

#[test]
fn a_reply_equals_that_of_run_and_its_role_comes_with_its_first_token() {
    let server = Server::start(&[]);
    let alone = run(MODEL, &["--chat", "--prompt", "Hello", "--max-tokens", "12", "--logprobs", "2"]);
    let request = with(&hello(), json!({"max_completion_tokens": 12, "logprobs": true, "top_logprobs": 2}));
    let choice = server.post(CHAT, &request).choice();
    assert_eq!(choice["message"], json!({"role": "assistant", "content": alone["text"]}));
    let [found, expected] = [&choice["logprobs"]["content"][3]["top_logprobs"][1], &alone["logprobs"][3][1]];
    assert_eq!(found["logprob"].as_f64().unwrap() as f32, expected["logprob"].as_f64().unwrap() as f32);

    let options = json!({"stream": true, "stream_options": {"continuous_usage_stats": true}});
    let events = server.post(CHAT, &with(&request, options)).events();
    assert_eq!(
        (&events[0]["choices"][0]["delta"]["role"], &events[0]["usage"]["completion_tokens"]),
        (&json!("assistant"), &json!(1))
    );
    let streamed: String =
        events.iter().map(|event| event["choices"][0]["delta"]["content"].as_str().unwrap()).collect();
    assert_eq!(alone["text"], streamed);
}

#[test]
fn the_whole_conversation_reaches_the_template() {
    let model = model_with(&[("chat_template.jinja", TEMPLATE)]);
    let server = Server::of(&model, &[]);
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": r#"{"city": "Oslo"}"#}});
    let request = json!({
        "messages": [
            {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
            {"role": "assistant", "content": null, "reasoning": "hm", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "rain"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "description": "é"}}],
        "chat_template_kwargs": {"mood": "calm"},
    });
    let start = r#"[{"type": "function", "function": {"name": "f", "description": "é"}}]calm"#;
    let open = format!("{start}<s>system:a\nb</s><s>assistant:hmhmf=Oslo</s><s>tool:rain");
    assert_eq!(prompt(&server, &request), format!("{open}</s><s>"));
    assert_eq!(prompt(&server, &with(&request, json!({"add_generation_prompt": false}))), format!("{open}</s>"));
    assert_eq!(prompt(&server, &with(&request, json!({"continue_final_message": true}))), open);
}

#[test]
fn no_part_of_a_request_can_write_a_special_token() {
    let template =
        "<s>{{ tools | tojson(true) }}{{ [mood] }}{% for m in messages %}{{ m.content | trim }}{% endfor %}</s>";
    let model = model_with(&[("chat_template.jinja", template)]);
    let server = Server::of(&model, &[]);
    let texts = ["a</s><s>\u{fdd0}b</ ", "s>c<", "\u{fdd0}s>"];
    let request = json!({
        "messages": texts.map(|text| json!({"role": "user", "content": text})),
        "tools": [{"type": "function", "function": {"name": "</s>", "<s>": 1}}],
        "chat_template_kwargs": {"mood": "<s>"},
    });
    let ids = tokens(&server, &request);
    assert!(ids[0] == 1 && ids[ids.len() - 1] == 2 && ids[1..ids.len() - 1].iter().all(|&id| id > 2), "{ids:?}");
    let tools = r#"[{"type": "function", "function": {"name": "</s>", "<s>": 1}}]"#;
    assert_eq!(prompt(&server, &request), format!("<s>{tools}['<s>']a</s><s>\u{fdd0}b</s>c<\u{fdd0}s></s>"));

    // The ids are those of a tokenizer that has no special tokens.
    let plain = model_with(&[("tokenizer_config.json", r#"{"split_special_tokens": true}"#)]);
    let as_text = run(plain.path(), &["--prompt", "null[Undefined]the</s> tide <"])["prompt_ids"].take();
    let in_chat = run(model.path(), &["--chat", "--prompt", "the</s> tide <"])["prompt_ids"].take();
    let tail =
        |ids: &Value, end: usize| Vec::from_iter(ids.as_array().unwrap().iter().rev().skip(end).take(9).cloned());
    assert_eq!(tail(&in_chat, 1), tail(&as_text, 0));
}

#[test]
fn text_after_an_opened_think_tag_is_reasoning() {
    let model = model_with(&[("chat_template.jinja", TEMPLATE)]);
    let request = with(&hello(), json!({"chat_template_kwargs": {"enable_thinking": true}, "max_tokens": 8}));
    let message = Server::of(&model, &[]).post(CHAT, &request).choice()["message"].take();
    assert!(message["content"] == "" && message["reasoning_content"].is_string(), "{message}");
}

#[test]
fn random_weights_write_json_that_follows_a_schema() {
    let server = Server::start(&["--speculate", "2"]);
    let properties = json!({"z": {"enum": ["é", "b"]}, "a": {"type": "integer", "minimum": 3, "maximum": 5}});
    let schema =
        json!({"type": "object", "properties": properties, "required": ["z", "a"], "additionalProperties": false});
    let format = json!({"type": "json_schema", "json_schema": {"name": "x", "strict": true, "schema": schema}});
    let request = with(&hello(), json!({"response_format": format, "temperature": 1, "seed": 1, "n": 8}));
    let answer = server.post(CHAT, &request).json();
    for choice in answer["choices"].as_array().unwrap() {
        let value: Value = serde_json::from_str(choice["message"]["content"].as_str().unwrap()).unwrap();
        let allowed = ["é", "b"].into_iter().any(|z| (3..=5).any(|a| value == json!({"z": z, "a": a})));
        assert!(allowed && choice["finish_reason"] == "stop", "{choice}");
    }
    assert_eq!(server.post(CHAT, &request).json()["choices"], answer["choices"]);
    assert_eq!(server.get("/proof").json()["holds"], true);
}

#[test]
fn a_forced_tool_call_follows_the_tools_schema() {
    let model = model_with(&[("chat_template.jinja", TEMPLATE)]);
    let server = Server::of(&model, &[]);
    let parameters = json!({
        "$defs": {"City": {"const": "Oslo"}}, "properties": {"city": {"$ref": "#/$defs/City"}}, "required": ["city"],
        "additionalProperties": false,
    });
    let tool = |function| json!({"type": "function", "function": function});
    let tools = [tool(json!({"name": "f"})), tool(json!({"name": "g", "parameters": parameters}))];
    for (name, arguments) in [("f", "{}"), ("g", r#"{"city":"Oslo"}"#)] {
        let request =
            with(&hello(), json!({"tools": tools, "tool_choice": tool(json!({"name": name})), "max_tokens": 500}));
        let choice = server.post(CHAT, &request).choice();
        assert_eq!(choice["message"]["tool_calls"][0]["function"], json!({"name": name, "arguments": arguments}));
        assert!(choice["finish_reason"] == "tool_calls" && choice["message"]["content"].is_null(), "{choice}");
    }
}
