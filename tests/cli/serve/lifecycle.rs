//! Keys, full queues, clients that leave or dawdle, signals and faults.

use super::*;

fn short() -> Value {
    json!({ "prompt": "light", "max_tokens": 4, "ignore_eos": true })
}

#[test]
fn a_key_guards_everything_but_health() {
    let server = Server::start("--api-key lamp");
    assert!(server.address.starts_with("127.0.0.1:"));
    assert_eq!([server.get("/v1/models").0, server.get("/metrics").0, server.post("/tokenize", "{}").0], [401; 3]);
    for (header, status) in [("Bearer lamp", 200), ("bearer lamp", 200), ("Bearer lam", 401), ("lamp", 401)] {
        let response = server.agent.get(server.url("/v1/models")).header("authorization", header).call().unwrap();
        assert_eq!(response.status(), status, "{header}");
    }
    let port = server.address.rsplit(':').next().unwrap();
    Sandbox::new().says(&format!("serve @qwen3/tied --port {port}"), 2, &["cannot listen", port]);
    Sandbox::new().says("serve @qwen3/tied --port 0 --api-key=", 2, &["not empty"]);
}

#[test]
fn a_full_queue_refuses_and_a_hang_up_frees_its_place() {
    let server = Server::start("--batch 1 --queue 1");
    for is_streamed in [true, false] {
        let running = server.open(&endless(is_streamed));
        server.wait_for_replies(1, 0);
        let waiting = server.open(&endless(is_streamed));
        server.wait_for_replies(1, 1);
        assert_eq!(server.post(COMPLETIONS, short()).0, 429);
        drop(waiting);
        server.wait_for_replies(1, 0);
        drop(running);
        server.wait_for_replies(0, 0);
        assert_eq!(server.metric(&["vllm:kv_cache_usage_perc"]), 0.0);
    }
    assert_eq!(server.metric(&["vllm:request_success_total", "abort"]), 4.0);
    server.json(COMPLETIONS, &short());
}

#[test]
fn a_client_that_does_not_read_holds_nobody_up_and_loses_nothing() {
    let server = Server::start("--batch 8");
    // Each chunk repeats the metadata, so these are far more than the sockets hold.
    let body = json!({ "prompt": "a", "max_tokens": 100, "ignore_eos": true, "n": 8, "stream": true, "metadata": "m".repeat(16_000) });
    let dawdler = server.open(&body);
    wait_until("its replies end", || server.metric(&["vllm:request_success_total", "length"]) == 8.0);
    server.json(COMPLETIONS, &short());
    assert_eq!(events(&rest_of(dawdler)).len(), 8 * 100);
}

#[test]
fn sigterm_finishes_what_is_in_flight_and_refuses_the_rest() {
    let mut server = Server::start("--batch 1");
    let blocker = server.open(&endless(true));
    server.wait_for_replies(1, 0);
    let queued = server.open(&json!({ "prompt": "a", "max_tokens": 20, "ignore_eos": true, "stream": true }));
    server.wait_for_replies(1, 1);
    server.signal(libc::SIGTERM);
    wait_until("it drains", || server.get("/health").0 == 503);
    assert_eq!(server.post(COMPLETIONS, short()).0, 503);
    drop(blocker);
    assert_eq!(events(&rest_of(queued)).len(), 20);
    assert_eq!(server.child.wait().unwrap().code(), Some(0), "{}", server.said());
}

/// Products enough for the warm-up, on any device.
const LATE: &str = "--batch 2 --prefill-chunk 32 --dtype bf16 --inject-fault dtype=bf16,site=lm_head,after=600";

#[test]
fn after_a_crash_it_comes_back_at_the_same_address() {
    let server = Server::start(&format!("{LATE},kind=crash"));
    let body = json!({ "prompt": "light", "max_tokens": 100, "ignore_eos": true });
    let send = || server.agent.post(server.url(COMPLETIONS)).content_type("application/json").send(body.to_string());
    wait_until("a reply gets past the fault", || send().is_ok_and(|response| response.status() == 200));
    assert!(server.metric(&["sconce:restarts_total"]) >= 2.0 && server.metric(&["sconce:fallbacks_total"]) >= 1.0);
}

#[test]
fn when_the_engine_fails_every_request_gets_the_error() {
    let mut server = Server::start(&format!("{LATE},kind=wrong --strict"));
    let [streamed, whole] = [true, false].map(|is_streamed| server.open(&endless(is_streamed)));
    let chunks = events(&rest_of(streamed));
    assert!(chunks.len() > 1 && chunks[chunks.len() - 1]["error"]["message"].as_str().unwrap().contains("lm_head"));
    assert!(rest_of(whole).starts_with("HTTP/1.0 50"));
    assert_eq!(server.child.wait().unwrap().code(), Some(3));
}

#[test]
#[ignore = "needs a GPU"]
fn a_lost_context_gives_a_clean_error_and_a_new_process() {
    if test_device() == "cpu" {
        return;
    }
    let server = Server::start(&format!("{LATE},kind=oob"));
    let chunks = server.stream(COMPLETIONS, &endless(true));
    let error = &chunks[chunks.len() - 1]["error"];
    assert!(error["code"] == 503 && error["message"].as_str().unwrap().contains("lost its device"), "{error}");
    wait_until("it is back", || server.is_ready());
    server.json(COMPLETIONS, &short());
    assert_eq!(server.metric(&["sconce:restarts_total"]), 1.0);
}

#[test]
fn bench_serve_counts_every_token() {
    let sandbox = Sandbox::new();
    sandbox.write("load.jsonl", "{\"prompt\": [1, 2], \"max_tokens\": 3}\n{\"prompt\": \"a\", \"max_tokens\": 2}\n");
    sandbox.says("bench serve --size 1B --requests load.jsonl", 2, &["1B"]);
    let result = sandbox.json("bench serve --size 0.6B --requests load.jsonl --batch 2 --prefill-chunk 2");
    assert_eq!([&result["output_tokens"], &result["prompt_tokens"]], [5, 3]);
    for times in [&result["first_token_ms"], &result["between_tokens_ms"]] {
        assert!(0.0 < number(&times["p99"]) && number(&times["p50"]) <= number(&times["p99"]));
    }
    assert_close(number(&result["output_tokens_per_s"]) * number(&result["seconds"]), 5.0, 1e-6);
}
