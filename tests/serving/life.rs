//! Clients that leave or lag, and the two ways in which a server ends.

use std::io::Write;

use serde_json::json;

use crate::server::{Answer, COMPLETIONS, HEADERS, Server, endless, wait_until, with};

#[test]
fn a_client_that_leaves_frees_its_blocks_whether_it_streams_or_not() {
    let server = Server::start(&[]);
    for stream in [true, false] {
        let client = server.begin(COMPLETIONS, &with(&endless(), json!({"stream": stream, "n": 2})));
        server.wait_for("opsel_sequences_running", 2.0);
        assert!(server.metric("opsel_kv_blocks_used") > 0.0);
        drop(client);
        server.wait_for("opsel_kv_blocks_used", 0.0);
    }
    assert!(server.metric("opsel_forward_passes_total") < 30_000.0, "one of them ran to its end");
}

#[test]
fn clients_that_neither_read_nor_finish_their_requests_stall_nobody() {
    let server = Server::start(&[]);
    let head = format!("POST {COMPLETIONS} HTTP/1.0\r\n{HEADERS}");
    let _idle = [server.write(""), server.write(&head), server.write(&format!("{head}Content-Length: 99\r\n\r\n{{"))];
    // Its answer is far more than the sockets' buffers hold.
    let unread = server.begin(COMPLETIONS, &with(&endless(), json!({"n": 32, "max_tokens": 300, "logprobs": 20})));
    server.wait_for("opsel_generated_tokens_total", 32.0 * 300.0);
    server.post(COMPLETIONS, &json!({"prompt": "a"})).json();
    assert_eq!(Answer::read(unread).events().len(), 32 * 300);
}

#[test]
fn sigterm_finishes_what_is_running_and_nothing_is_logged() {
    let server = Server::start(&["--shutdown-timeout", "600"]);
    let body = json!({"prompt": "a private prompt", "max_tokens": 50, "ignore_eos": true}).to_string();
    // The body's last byte is held back, so that the request is sure to be under way.
    let head = format!("POST {COMPLETIONS} HTTP/1.0\r\n{HEADERS}Content-Length: {}\r\n\r\n", body.len() + 1);
    let (mut client, _idle) = (server.write(&(head + &body)), server.write(""));
    server.post(COMPLETIONS, &json!({"prompt": "a private prompt", "n": 0})).assert_error(400, "`n`");
    server.terminate();
    wait_until("it takes no new connection", || server.connect().is_err());
    client.write_all(b" ").unwrap();
    assert_eq!(Answer::read(client).json()["usage"]["completion_tokens"], 50);
    assert_eq!(server.exit(), (Some(0), String::new()));
}

#[test]
fn a_stream_that_outlasts_the_shutdown_timeout_ends_in_an_error() {
    let server = Server::start(&["--shutdown-timeout", "0"]);
    let client = server.begin(COMPLETIONS, &endless());
    client.peek(&mut [0]).unwrap();
    server.terminate();
    let Answer { status, body } = Answer::read(client);
    assert_eq!(status, 200);
    Answer { status, body: body.rsplit("data: ").next().unwrap().to_owned() }.assert_error(200, "stopping");
    assert_eq!(server.exit().0, Some(0));
}

#[test]
fn a_failed_device_fails_its_requests_then_health_then_the_process() {
    let server = Server::start(&["--strict", "--disable", "RmsNorm:*"]);
    server.get("/health").json();
    server.post(COMPLETIONS, &endless()).assert_error(500, "RmsNorm");
    server.get("/health").assert_error(503, "device failed");
    let (code, log) = server.exit();
    assert!(code == Some(1) && log.contains("RmsNorm"), "{code:?}: {log}");
}
