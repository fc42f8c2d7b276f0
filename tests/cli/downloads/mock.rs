//! A Hub on the loopback interface that has the `tied` Qwen3 model as `owner/model`.
//!
//! Like the real one, it redirects small files to itself and the weights to another server.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::harness::fixture;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const WEIGHTS: &str = "model.safetensors";

pub fn etag(name: &str) -> String {
    let etags: BTreeMap<String, String> =
        serde_json::from_slice(&fs::read(fixture("hub/etags.json")).unwrap()).unwrap();
    etags[name].clone()
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub headers: BTreeMap<String, String>,
    pub to_storage: bool,
    pub time: Instant,
}

impl Request {
    pub fn file(&self) -> &str {
        self.path.rsplit('/').next().unwrap()
    }

    /// Whether the answer is the file's bytes.
    pub fn fetches(&self, name: &str) -> bool {
        self.method == "GET" && self.file() == name && !self.path.contains("/resolve/")
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: BTreeMap<&'static str, String>,
    pub body: Vec<u8>,
    /// The connection is closed after this much of the body.
    pub cut: Option<usize>,
}

impl Reply {
    pub fn new(status: u16) -> Self {
        Self { status, headers: BTreeMap::new(), body: Vec::new(), cut: None }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }
}

type Fault = dyn FnMut(&Request, &mut Reply) + Send;

#[derive(Clone)]
pub struct Mock {
    pub endpoint: String,
    storage: String,
    log: Arc<Mutex<Vec<Request>>>,
    fault: Arc<Mutex<Box<Fault>>>,
}

impl Mock {
    pub fn start() -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [endpoint, storage] =
            listeners.each_ref().map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        let mock = Self { endpoint, storage, log: Arc::default(), fault: Arc::new(Mutex::new(Box::new(|_, _| ()))) };
        for (listener, is_storage) in listeners.into_iter().zip([false, true]) {
            let mock = mock.clone();
            std::thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let mock = mock.clone();
                    std::thread::spawn(move || mock.serve(stream, is_storage));
                }
            });
        }
        mock
    }

    /// From now on, `fault` may change each reply.
    pub fn set_fault(&self, fault: impl FnMut(&Request, &mut Reply) + Send + 'static) {
        *self.fault.lock().unwrap() = Box::new(fault);
    }

    /// The requests since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.log.lock().unwrap())
    }

    /// Those of them that fetched the bytes of `name`.
    pub fn take_fetches(&self, name: &str) -> Vec<Request> {
        self.take_requests().into_iter().filter(|request| request.fetches(name)).collect()
    }

    fn serve(&self, mut stream: TcpStream, to_storage: bool) -> Option<()> {
        let mut lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let first = lines.next()?;
        let (method, path) = first.trim_end_matches(" HTTP/1.1").split_once(' ')?;
        let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
        let headers = lines.filter_map(header).collect();
        let request = Request { method: method.into(), path: path.into(), headers, to_storage, time: Instant::now() };
        self.log.lock().unwrap().push(request.clone());
        let mut reply = self.reply(&request);
        self.fault.lock().unwrap()(&request, &mut reply);

        let mut head = format!("HTTP/1.1 {} Mock\r\nconnection: close\r\n", reply.status);
        for (name, value) in &reply.headers {
            head += &format!("{name}: {value}\r\n");
        }
        head += &format!("content-length: {}\r\n\r\n", reply.body.len());
        let sent = if method == "HEAD" { 0 } else { reply.cut.unwrap_or(usize::MAX).min(reply.body.len()) };
        stream.write_all(&[head.as_bytes(), &reply.body[..sent]].concat()).ok()
    }

    fn reply(&self, request: &Request) -> Reply {
        let name = request.file();
        let Ok(body) = fs::read(fixture(&format!("qwen3/tied/{name}"))) else {
            return Reply::new(404).with("x-repo-commit", COMMIT).with("x-error-code", "EntryNotFound");
        };
        let quoted = format!("\"{}\"", etag(name));
        if request.path.contains("/owner/model/resolve/") {
            let reply = Reply::new(302).with("x-repo-commit", COMMIT).with("x-linked-etag", quoted);
            if name == WEIGHTS {
                return reply.with("x-linked-size", body.len()).with("location", format!("{}/{name}", self.storage));
            }
            return Reply { status: 307, ..reply }.with("location", format!("/api/resolve-cache/{name}"));
        }
        let reply = Reply::new(200).with("x-repo-commit", COMMIT).with("etag", quoted);
        let Some(range) = request.headers.get("range") else { return Reply { body, ..reply } };
        let start: usize = range.trim_start_matches("bytes=").trim_end_matches('-').parse().unwrap();
        if start >= body.len() {
            return Reply::new(416);
        }
        let range = format!("bytes {start}-{}/{}", body.len() - 1, body.len());
        Reply { status: 206, body: body[start..].to_vec(), ..reply }.with("content-range", range)
    }
}
