//! Long traffic, a third of it bad.

use std::ops::Range;
use std::thread;

use serde_json::json;

use crate::server::{Answer, CHAT, COMPLETIONS, HEADERS, Server, endless, with};

const CLIENTS: usize = 8;

fn request(server: &Server, index: usize) {
    // The words repeat, since the tokenizer keeps the first 10,000 that it meets.
    let text = format!("{} tide {}", index % 7, index % 101);
    let good = json!({"prompt": text, "max_tokens": 2, "seed": index});
    let head = format!("POST {COMPLETIONS} HTTP/1.0\r\n{HEADERS}");
    match index % 24 {
        0 => Answer::read(server.ask("POST /v1/completions", HEADERS, "{\"prompt\": ")).assert_error(400, "JSON"),
        3 => server.post(COMPLETIONS, &with(&good, json!({text: 1}))).assert_error(400, "not supported"),
        6 => Answer::read(server.write(&format!("{head}Content-Length: 9999999\r\n\r\n"))).assert_error(413, "body"),
        9 => server.post(COMPLETIONS, &json!({"prompt": vec![5; 300]})).assert_error(400, "positions"),
        12 => drop(server.write(&format!("{head}Content-Length: 99\r\n\r\n{{"))),
        15 => drop(server.write(&head[..index % head.len()])),
        18 => drop(server.begin(COMPLETIONS, &with(&endless(), json!({"stream": false})))),
        21 => drop(server.begin(COMPLETIONS, &endless()).peek(&mut [0])),
        1 => drop(server.post(CHAT, &json!({"messages": [{"role": "user", "content": text}], "max_tokens": 2})).json()),
        2 => drop(server.post(COMPLETIONS, &with(&good, json!({"response_format": {"type": "json_object"}}))).json()),
        4 => drop(server.post(COMPLETIONS, &with(&good, json!({"echo": true, "logprobs": 1}))).json()),
        5 => drop(
            server
                .post(COMPLETIONS, &with(&good, json!({"prompt": vec![5; 33], "cache_salt": index.to_string()})))
                .json(),
        ),
        7 | 8 => drop(server.post(COMPLETIONS, &with(&good, json!({"stream": true, "n": 2}))).events()),
        _ => drop(server.post(COMPLETIONS, &good).json()),
    }
}

#[test]
#[ignore = "takes a minute"]
fn twenty_thousand_requests_leave_memory_flat_no_block_held_and_the_proof_whole() {
    let server = &Server::start(&["--max-positions", "256", "--kv-tokens", "1024"]);
    let resident_after = |requests: Range<usize>| {
        let share = requests.len() / CLIENTS;
        thread::scope(|scope| {
            for start in requests.step_by(share) {
                scope.spawn(move || (start..start + share).for_each(|index| request(server, index)));
            }
        });
        server.wait_for("opsel_kv_blocks_used", 0.0);
        server.resident_kib()
    };
    let (early, late) = (resident_after(0..4000), resident_after(4000..20_000));
    println!("{early} KiB after 4,000 requests, and {late} KiB after 20,000");
    // That is 256 bytes for each request.
    assert!(late < early + 4000, "{early} KiB grew to {late}");
    assert_eq!([server.metric("opsel_sequences_running"), server.metric("opsel_sequences_waiting")], [0.0; 2]);
    assert_eq!(server.get("/proof").json()["problems"], json!([]));
    // Every place in the queue is free again.
    let all =
        Vec::from_iter((0..4).map(|_| server.begin(COMPLETIONS, &json!({"prompt": "a", "n": 128, "max_tokens": 2}))));
    all.into_iter().for_each(|client| drop(Answer::read(client).json()));
}
