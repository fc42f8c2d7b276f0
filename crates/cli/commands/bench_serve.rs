use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::Instant;

use sconce::generate::{ModelFiles, Request, RequestDefaults, request_lines};
use sconce::models::qwen3::{Quantisation, Qwen3Config};
use sconce::serve::{Server, ServerOptions};
use sconce::{Error, Result};
use sconce_formats::text::{expand_home, read_text};
use serde::Deserialize;
use serde_json::{Value, json};

use super::serve::{EngineFlags, listen};
use crate::common::Common;
use crate::console::{Console, with_runtime};

/// Each has a thread and a connection.
const MAX_AT_ONCE: usize = 4096;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  python benchmarks/serving_workload.py > load.jsonl\n  sconce bench serve --size 4B --requests load.jsonl"
)]
pub struct Args {
    /// A size of Qwen3, such as 0.6B or 4B [default: 4B on a GPU, 0.6B on the CPU]
    #[arg(long)]
    size: Option<String>,
    /// A body for /v1/completions on each line
    #[arg(long, value_name = "FILE.jsonl")]
    requests: PathBuf,
    /// The most requests in flight [default: all]
    #[arg(long, value_name = "N")]
    concurrency: Option<std::num::NonZeroUsize>,
    /// Quantise the weights first: nf4 or int8
    #[arg(long, value_name = "TO")]
    quant: Option<Quantisation>,
    #[command(flatten)]
    engine: EngineFlags,
}

/// What a client saw of one request. Times are in milliseconds from when it was sent.
#[derive(Default)]
struct Seen {
    chunks: Vec<f64>,
    usage: Usage,
}

#[derive(Default, Deserialize)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
}

pub fn run(args: &Args, common: &Common, console: &Console) -> Result<u8> {
    let bodies = read_bodies(args)?;
    let at_once = args.concurrency.map_or(bodies.len(), |most| bodies.len().min(most.get()));
    if at_once > MAX_AT_ONCE {
        return Err(
            Error::input(format!("at most {MAX_AT_ONCE} requests can be in flight")).advise("Give --concurrency")
        );
    }
    let runtime = common.runtime_options(console)?.open()?;
    let size = args.size.as_deref().unwrap_or(if runtime.device().is_cpu() { "0.6B" } else { "4B" });
    let files = ModelFiles::random(Qwen3Config::preset(size)?, common.seed.unwrap_or_default())?;
    let listener = listen("127.0.0.1", 0)?;
    let url = format!("http://{}/v1/completions", listener.local_addr().map_err(Error::failed)?);
    let mut options = ServerOptions::new(size);
    options.engine = args.engine.options();
    options.queue = options.queue.max(at_once);
    let server = Server::start(listener, options)?;
    let model = files.load(&runtime, args.quant)?;

    let stopper = server.stopper();
    let (ready, is_ready) = mpsc::channel();
    let (seen, seconds) = std::thread::scope(|scope| {
        let clients = scope.spawn(move || {
            is_ready.recv().map_err(Error::failed)?;
            let start = Instant::now();
            let seen = send_all(&url, &bodies, at_once);
            let seconds = start.elapsed().as_secs_f64();
            stopper.stop();
            Ok::<_, Error>((seen?, seconds))
        });
        server.serve(&model, RequestDefaults::new(files.settings()), move |_| _ = ready.send(()))?;
        clients.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;

    let output_tokens: usize = seen.iter().map(|seen| seen.usage.completion_tokens).sum();
    let first = percentiles(seen.iter().flat_map(|seen| seen.chunks.first().copied()).collect());
    let gaps = seen.iter().flat_map(|seen| seen.chunks.windows(2)).map(|pair| pair[1] - pair[0]);
    let between = percentiles(gaps.collect());
    let rate = output_tokens as f64 / seconds;
    let figures = json!({
        "job": "serve",
        "size": size,
        "device": runtime.device_name(),
        "quant": args.quant.map(|quant| quant.to_string()),
        "requests": seen.len(),
        "prompt_tokens": seen.iter().map(|seen| seen.usage.prompt_tokens).sum::<usize>(),
        "output_tokens": output_tokens,
        "seconds": seconds,
        "output_tokens_per_s": rate,
        "first_token_ms": first,
        "between_tokens_ms": between,
    });
    let shown = |times: &Value| {
        let [p50, p99] = ["p50", "p99"].map(|key| times[key].as_f64().unwrap_or_default());
        format!("{p50:.1} ms, and {p99:.1} at the 99th percentile")
    };
    let setting =
        format!("serve {size}, {} requests, {} on {}", seen.len(), runtime.precision(), runtime.device_name());
    let times = format!("first token: {}\nbetween tokens: {}", shown(&first), shown(&between));
    console.result(with_runtime(figures, &runtime), format_args!("{setting}: {rate:.1} tokens/s\n{times}"));
    Ok(0)
}

/// Each line's number, and its body as a request for a stream.
fn read_bodies(args: &Args) -> Result<Vec<(usize, String)>> {
    let path = expand_home(&args.requests);
    let text = read_text(&path)?;
    let streamed = |(line, text)| {
        let mut body =
            Request::fields_of(text).map_err(|error| error.within(format!("{}, line {line}", path.display())))?;
        body.insert("stream".into(), true.into());
        body.insert("stream_options".into(), json!({ "include_usage": true }));
        Ok((line, Value::Object(body).to_string()))
    };
    request_lines(&path, &text)?.into_iter().map(streamed).collect()
}

fn send_all(url: &str, bodies: &[(usize, String)], at_once: usize) -> Result<Vec<Seen>> {
    let next = AtomicUsize::new(0);
    let client = || {
        let agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent();
        let mine = std::iter::from_fn(|| bodies.get(next.fetch_add(1, Ordering::Relaxed)));
        let send = |(line, body): &(usize, String)| {
            send(&agent, url, body).map_err(|error| error.within(format!("line {line}")))
        };
        mine.map(send).collect::<Result<Vec<_>>>()
    };
    std::thread::scope(|scope| {
        let clients: Vec<_> = (0..at_once).map(|_| scope.spawn(client)).collect();
        let seen =
            clients.into_iter().map(|client| client.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        Ok(seen.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    })
}

fn send(agent: &ureq::Agent, url: &str, body: &str) -> Result<Seen> {
    #[derive(Deserialize)]
    struct Chunk {
        usage: Option<Usage>,
        error: Option<Value>,
    }
    let start = Instant::now();
    let response = agent.post(url).content_type("application/json").send(body).map_err(Error::failed)?;
    let refusal = if response.status().is_client_error() { Error::input } else { Error::failed };
    let mut seen = Seen::default();
    for line in BufReader::new(response.into_body().into_reader()).lines() {
        let line = line.map_err(Error::failed)?;
        let data = line.strip_prefix("data: ").unwrap_or(&line);
        if !data.starts_with('{') {
            continue;
        }
        match serde_json::from_str(data).map_err(Error::failed)? {
            Chunk { error: Some(error), .. } => {
                return Err(refusal(error["message"].as_str().unwrap_or_default().to_owned()));
            }
            Chunk { usage: Some(usage), .. } => seen.usage = usage,
            _ => seen.chunks.push(1e3 * start.elapsed().as_secs_f64()),
        }
    }
    Ok(seen)
}

/// By nearest rank. They are null if there are no `times`.
fn percentiles(mut times: Vec<f64>) -> Value {
    times.sort_by(f64::total_cmp);
    let at = |percent: usize| times.get((times.len() * percent).div_ceil(100).saturating_sub(1));
    json!({ "p50": at(50), "p99": at(99) })
}
