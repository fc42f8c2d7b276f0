//! Many mixed requests, on a cache too small for them, while faults set in.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use sconce::generate::{LanguageModel, ModelFiles};
use sconce::models::source::Hub;
use sconce::runtime::{Precision, Rng};

use super::*;

const CLIENTS: usize = 24;
/// f16 moves this model's log-probabilities by up to 0.02, and a wrong product or page by whole units.
const TOLERANCE: f64 = 0.05;

/// The ids and log-probabilities of finished replies, by their prompts' ids.
type Replies = Vec<(Vec<u32>, Vec<u32>, Vec<f64>)>;

fn request(rng: &mut Rng) -> Value {
    // Few enough prompts that they share pages, and that greedy replies repeat.
    let len = [1, 9, 17, 40, 70, 130][rng.below(6)];
    let prompt: Vec<usize> = (0..len).chain([100 + rng.below(8)]).collect();
    let max_tokens = [1, 4, 4, 9, 70][rng.below(5)].min(200 - len);
    let mut body = json!({ "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "logprobs": 1, "return_token_ids": true });
    match rng.below(10) {
        0 => body["n"] = 2.into(),
        1 => body["temperature"] = 1.into(),
        2 => body["response_format"] = json!({ "type": "json_object", "schema": { "enum": ["lamp", [1, 2]] } }),
        _ => {}
    }
    body
}

fn send_one(server: &Server, rng: &mut Rng, replies: &mut Replies) {
    let mut body = request(rng);
    let choices: Vec<Value> = match rng.below(10) {
        0 => {
            let text = body.to_string();
            let bad =
                [&text[..rng.below(text.len())], &text.replace("logprobs", "logprob"), &text.replace('[', "[999,")];
            return assert_eq!(server.post(COMPLETIONS, bad[rng.below(3)]).0, 400);
        }
        1 => {
            body["stream"] = (rng.below(2) == 0).into();
            body["max_tokens"] = 200.into();
            let mut socket = server.open(&body);
            if body["stream"] == true {
                socket.read_exact(&mut vec![0; rng.below(300)]).unwrap();
            }
            return;
        }
        2..=5 => server.stream(COMPLETIONS, &body).iter().map(|chunk| chunk["choices"][0].clone()).collect(),
        _ => server.json(COMPLETIONS, &body)["choices"].as_array().unwrap().clone(),
    };
    for index in 0..body["n"].as_u64().unwrap_or(1) {
        let pieces: Vec<&Value> = choices.iter().filter(|choice| choice["index"] == index).collect();
        let all = |pointer: &str| -> Vec<Value> {
            pieces.iter().flat_map(|piece| piece.pointer(pointer).unwrap().as_array().unwrap().clone()).collect()
        };
        let tokens: Vec<u32> = all("/token_ids").iter().map(|id| number(id) as u32).collect();
        let has_stopped = pieces[pieces.len() - 1]["finish_reason"] == "stop";
        assert!(has_stopped || body["max_tokens"] == tokens.len(), "{body}: {choices:?}");
        if body.get("response_format").is_some() && has_stopped {
            let text: String = pieces.iter().map(|piece| piece["text"].as_str().unwrap()).collect();
            assert!([json!("lamp"), json!([1, 2])].contains(&serde_json::from_str(&text).unwrap()), "{text}");
        } else if body.get("response_format").is_none() && body["temperature"] == 0 {
            // Only an id that has no token can be likelier than the chosen one.
            let is_token = |name: &&String| !name.starts_with("token_id:");
            let tokens_in = |top: &Value| top.as_object().unwrap().keys().filter(is_token).count();
            assert!(all("/logprobs/top_logprobs").iter().all(|top| tokens_in(top) == 1));
        }
        let logprobs = all("/logprobs/token_logprobs").iter().map(number).collect();
        replies.push((serde_json::from_value(body["prompt"].clone()).unwrap(), tokens, logprobs));
    }
}

fn send_many(server: &Server, numbers: std::ops::Range<usize>) -> Replies {
    let next = AtomicUsize::new(numbers.start);
    let client = || {
        let mut replies = Vec::new();
        while let Some(number) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|number| numbers.contains(number)) {
            send_one(server, &mut Rng::new(number as u64), &mut replies);
        }
        replies
    };
    std::thread::scope(|scope| {
        let clients: Vec<_> = (0..CLIENTS).map(|_| scope.spawn(client)).collect();
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    })
}

/// Holds each reply to one pass over its whole text, in f32 on the CPU. Returns the largest error.
fn check(replies: &Replies, reference: &LanguageModel) -> f64 {
    let mut known = HashMap::new();
    let mut worst = 0.0;
    for (prompt, tokens, logprobs) in replies {
        let exact =
            known.entry([&prompt[..], tokens].concat()).or_insert_with_key(|all| reference.logprobs(all).unwrap());
        assert_eq!(logprobs.len(), tokens.len());
        for (got, exact) in logprobs.iter().zip(&exact[prompt.len() - 1..]) {
            assert_close(*got, *exact, TOLERANCE);
            worst = f64::max(worst, (got - exact).abs());
        }
    }
    worst
}

fn resident_mib(server: &Server) -> f64 {
    let read = |path: String| std::fs::read_to_string(path).unwrap();
    let job = read(format!("/proc/{0}/task/{0}/children", server.child.id()));
    let status = read(format!("/proc/{}/status", job.trim()));
    let line = status.lines().find(|line| line.starts_with("VmRSS")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

fn soak(requests: usize) -> [f64; 2] {
    // A request takes over ten products, and the warm-up under a thousand.
    let after = |share: usize| 1000 + requests * share;
    let faults = [
        format!("kind=flip,after={}", after(1)),
        format!("kind=wrong,site=*.0.mlp.down_proj,after={}", after(2)),
        format!("kind=nan,site=*.1.self_attn.attn,after={}", after(3)),
        format!("kind=error,site=lm_head,after={}", after(4)),
    ];
    let faults: String = faults.iter().map(|fault| format!(" --inject-fault dtype=f16,{fault}")).collect();
    let server = Server::start(&format!("--dtype f16 --batch 16 --cache-tokens 320 --prefill-chunk 48{faults}"));
    assert_eq!(server.metric(&["sconce:fallbacks_total"]), 0.0);
    let mut replies = send_many(&server, 0..requests / 2);
    let halfway = resident_mib(&server);
    replies.extend(send_many(&server, requests / 2..requests));
    server.wait_for_replies(0, 0);

    assert_eq!(server.metric(&["vllm:kv_cache_usage_perc"]) + server.metric(&["success_total", "error"]), 0.0);
    assert_eq!([server.metric(&["sconce:pinned_modules"]), server.metric(&["sconce:restarts_total"])], [3.0, 0.0]);
    assert!(server.said().contains("a wrong product"), "{}", server.said());
    let counts = ["preemptions_total", "prefix_cache_hits_total", "abort"].map(|name| server.metric(&[name]));
    assert!(counts.iter().all(|count| *count > 0.0), "{counts:?}");
    let files = ModelFiles::open(&fixture("qwen3/tied"), &Hub::from_env()).unwrap();
    let runtime = options(Precision::F32).device("cpu".parse().unwrap()).open().unwrap();
    let worst = check(&replies, &files.load(&runtime, None).unwrap());
    let memory = [halfway, resident_mib(&server)];
    println!("{} replies within {worst:.4}; pre-emptions, hits and aborts {counts:?}; {memory:?} MiB", replies.len());
    memory
}

#[test]
fn five_hundred_requests_end_right() {
    soak(500);
}

#[test]
#[ignore = "takes minutes"]
fn ten_thousand_requests_end_right_in_flat_memory() {
    let [halfway, last] = soak(10_000);
    assert!(last <= halfway + 4.0, "{halfway} MiB became {last}");
}
