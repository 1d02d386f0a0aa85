//! Clients that hold a connection and do nothing with it.

use std::io::{Read, Write};
use std::time::Duration;

use serde_json::json;

use crate::server::{Answer, COMPLETIONS, HEADERS, Server, endless, wait_until, with};

#[test]
fn a_head_past_its_limit_is_refused() {
    let server = Server::start(&[]);
    let ask = |bytes| Answer::read(server.ask("GET /health", &format!("{HEADERS}X: {}\r\n", "a".repeat(bytes)), ""));
    assert_eq!([ask(60_000).status, ask(140_000).status], [200, 431]);
}

#[test]
#[ignore = "waits out the server's 30 seconds"]
fn a_client_that_stops_sending_or_reading_loses_its_connection() {
    let server = Server::start(&[]);
    let mut half_a_head = server.write("POST /v1/compl");
    let half_a_body = server.write(&format!("POST {COMPLETIONS} HTTP/1.0\r\n{HEADERS}Content-Length: 99\r\n\r\n{{"));
    // Its answer is far more than the sockets hold.
    let mut deaf = server.begin(COMPLETIONS, &with(&endless(), json!({"logprobs": 20, "n": 32, "max_tokens": 600})));

    assert_eq!(half_a_head.read(&mut [0]).unwrap(), 0);
    Answer::read(half_a_body).assert_error(408, "body");
    wait_until("the server has closed it", || deaf.write(b"\n").is_err());
    server.wait_for("opsel_kv_blocks_used", 0.0);
}

#[test]
#[ignore = "needs 5,000 file descriptors"]
fn a_connection_past_the_limit_waits_for_one_to_close() {
    assert!(rlimit::increase_nofile_limit(5000).unwrap() >= 5000);
    let server = Server::start(&[]);
    let answered = |_| {
        let mut client = server.write("GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n");
        client.read_exact(&mut [0; 12]).map(|()| client).unwrap()
    };
    let mut held = Vec::from_iter((0..4096).map(answered));
    let next = server.ask("GET /health", HEADERS, "");
    next.set_read_timeout(Some(Duration::from_millis(500))).unwrap();
    assert!(next.peek(&mut [0]).is_err());
    held.pop();
    next.set_read_timeout(None).unwrap();
    assert_eq!(Answer::read(next).status, 200);
}

#[test]
fn a_client_that_leaves_after_bytes_beyond_its_body_is_noticed() {
    let server = Server::start(&[]);
    let mut client = server.begin(COMPLETIONS, &with(&endless(), json!({"stream": false})));
    client.write_all(b"\r\n").unwrap();
    server.wait_for("opsel_sequences_running", 1.0);
    drop(client);
    server.wait_for("opsel_kv_blocks_used", 0.0);
    assert!(server.metric("opsel_generated_tokens_total") < 30_000.0);
}

#[test]
fn slow_uploads_hold_up_no_other_large_body() {
    let server = Server::start(&[]);
    let head = format!("POST {COMPLETIONS} HTTP/1.0\r\n{HEADERS}Content-Length: 999999\r\n\r\n");
    let slow = Vec::from_iter((0..9).map(|_| server.write(&(head.clone() + &" ".repeat(70_000)))));
    server.post(COMPLETIONS, &json!({"prompt": "a", "user": "a".repeat(200_000)})).json();
    // None of them has met its time limit.
    for client in slow {
        client.set_nonblocking(true).unwrap();
        assert!(client.peek(&mut [0]).is_err());
    }
}

#[test]
fn a_short_prompt_overtakes_a_long_one() {
    let server = Server::start(&["--prefill-chunk", "4"]);
    let _long = server.begin(COMPLETIONS, &json!({"prompt": vec![5; 30_000], "max_tokens": 1}));
    server.wait_for("opsel_sequences_running", 1.0);
    server.post(COMPLETIONS, &json!({"prompt": "a", "max_tokens": 1})).json();
    assert_eq!(server.metric("opsel_generated_tokens_total"), 1.0);
}
