//! `sconce serve`, over loopback.

mod lifecycle;
mod replies;
mod soak;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::*;

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const PATIENCE: Duration = Duration::from_secs(120);

struct Server {
    child: Child,
    address: String,
    stderr: Arc<Mutex<String>>,
    agent: ureq::Agent,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

#[track_caller]
fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A request that goes on for thousands of tokens.
fn endless(is_streamed: bool) -> Value {
    json!({ "prompt": "light", "max_tokens": 8000, "ignore_eos": true, "stream": is_streamed })
}

/// The JSON of each event of a stream, which must end as one does.
#[track_caller]
fn events(text: &str) -> Vec<Value> {
    let data: Vec<&str> = text.lines().filter_map(|line| line.strip_prefix("data: ")).collect();
    assert_eq!(data.last(), Some(&"[DONE]"), "{text}");
    data[..data.len() - 1].iter().map(|data| serde_json::from_str(data).unwrap()).collect()
}

impl Server {
    /// Serves the small Qwen3, and waits until it is ready.
    fn start(flags: &str) -> Self {
        let mut command = Sandbox::new().command(&format!("serve @qwen3/tied --port 0 {flags}"));
        let mut child = command.current_dir("/").stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        let first = lines.next().unwrap();
        let address = first.strip_prefix("listening on http://").unwrap_or_else(|| panic!("{first}")).to_owned();
        let stderr = Arc::<Mutex<String>>::default();
        let heard = stderr.clone();
        std::thread::spawn(move || lines.for_each(|line| *heard.lock().unwrap() += &(line + "\n")));
        let config =
            ureq::Agent::config_builder().proxy(None).http_status_as_error(false).timeout_global(Some(PATIENCE));
        let mut server = Self { child, address, stderr, agent: config.build().new_agent() };
        wait_until("it is ready", || {
            assert!(server.child.try_wait().unwrap().is_none(), "{}", server.said());
            server.is_ready()
        });
        server
    }

    fn said(&self) -> String {
        self.stderr.lock().unwrap().clone()
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    fn is_ready(&self) -> bool {
        self.agent.get(self.url("/health")).call().is_ok_and(|response| response.status() == 200)
    }

    fn get(&self, path: &str) -> (u16, String) {
        let mut response = self.agent.get(self.url(path)).call().unwrap();
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }

    fn post(&self, path: &str, body: impl ToString) -> (u16, String) {
        let mut response =
            self.agent.post(self.url(path)).content_type("application/json").send(body.to_string()).unwrap();
        (response.status().as_u16(), response.body_mut().with_config().read_to_string().unwrap())
    }

    #[track_caller]
    fn json(&self, path: &str, body: &Value) -> Value {
        let (status, text) = self.post(path, body);
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    #[track_caller]
    fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let mut body = body.clone();
        body["stream"] = true.into();
        let (status, text) = self.post(path, body);
        assert_eq!(status, 200, "{text}");
        events(&text)
    }

    /// Sends a request, and reads nothing. It is HTTP/1.0, so that the response is not in chunks.
    fn open(&self, body: &Value) -> TcpStream {
        let body = body.to_string();
        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let head =
            format!("POST {COMPLETIONS} HTTP/1.0\r\ncontent-type: application/json\r\ncontent-length: {}", body.len());
        socket.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
        socket
    }

    /// The sum of the series whose name and labels have each of `parts`.
    #[track_caller]
    fn metric(&self, parts: &[&str]) -> f64 {
        let (_, text) = self.get("/metrics");
        let lines = text.lines().filter(|line| !line.starts_with('#') && parts.iter().all(|part| line.contains(part)));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    fn wait_for_replies(&self, running: usize, waiting: usize) {
        let counts = || ["running", "waiting"].map(|state| self.metric(&["vllm:num_requests_", state]) as usize);
        wait_until(&format!("{running} run and {waiting} wait"), || counts() == [running, waiting]);
    }

    fn signal(&self, signal: i32) {
        // SAFETY: this only sends a signal, to a process that this test started.
        assert_eq!(unsafe { libc::kill(self.child.id().cast_signed(), signal) }, 0);
    }
}

fn rest_of(mut socket: TcpStream) -> String {
    let mut text = String::new();
    socket.read_to_string(&mut text).unwrap();
    text
}
