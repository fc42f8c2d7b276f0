use std::net::TcpListener;
use std::os::fd::{AsRawFd, FromRawFd};

use sconce::generate::{EngineOptions, RequestDefaults};
use sconce::serve::{Server, ServerOptions};
use sconce::{Error, Result};
use serde_json::json;

use super::generate::{Framing, Model, Sampling};
use crate::common::Common;
use crate::console::{Console, with_runtime};
use crate::interrupt;

/// Tells the job which of its descriptors is the listening socket.
pub const LISTENER: &str = "SCONCE_LISTENER";
const API_KEY: &str = "SCONCE_API_KEY";
/// Connections that may wait to be accepted. The standard library's 128 would drop part of one batch.
const BACKLOG: i32 = 4096;

#[derive(clap::Args)]
#[command(
    after_help = "A request's own settings win over the flags. Without --max-tokens, a chat reply may fill the context.

Example:
  sconce serve Qwen/Qwen3-4B
  curl localhost:8000/v1/chat/completions --json '{\"messages\": [{\"role\": \"user\", \"content\": \"Hello\"}]}'"
)]
pub struct Args {
    #[command(flatten)]
    model: Model,
    /// The address to listen on. 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// Require this bearer token. $SCONCE_API_KEY does the same, and other users cannot see that
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// The most replies that may wait beside a full batch. Past that, a request gets a 429
    #[arg(long, default_value_t = 1024, value_name = "N")]
    queue: usize,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    framing: Framing,
    #[command(flatten)]
    sampling: Sampling,
}

#[derive(clap::Args)]
pub struct EngineFlags {
    /// The most replies in progress at once
    #[arg(long, default_value_t = 256, value_name = "N")]
    batch: usize,
    /// The tokens that the KV cache holds [default: 80% of a GPU's free memory, or a quarter of the host's]
    #[arg(long, value_name = "N")]
    cache_tokens: Option<usize>,
    /// The most prompt tokens in one pass. Fewer keep other replies flowing more evenly [default: 4096 on a GPU, 256 on the CPU]
    #[arg(long, value_name = "N")]
    prefill_chunk: Option<usize>,
}

impl EngineFlags {
    pub fn options(&self) -> EngineOptions {
        let mut options = EngineOptions::default();
        options.batch = self.batch;
        options.cache_tokens = self.cache_tokens;
        options.prefill_chunk = self.prefill_chunk;
        options
    }
}

impl Args {
    /// The supervisor opens it, so that the address stays ours while the job starts again.
    pub fn listen_for_job(&self) -> Result<TcpListener> {
        let listener = listen(&self.host, self.port)?;
        // SAFETY: this only lets the job inherit a descriptor that we own.
        unsafe { libc::fcntl(listener.as_raw_fd(), libc::F_SETFD, 0) };
        Ok(listener)
    }

    fn options(&self) -> Result<ServerOptions> {
        let mut options = ServerOptions::new(self.model.name());
        let from_environment = std::env::var_os(API_KEY).map(|key| key.to_string_lossy().into_owned());
        options.api_key = self.api_key.clone().or(from_environment);
        options.queue = self.queue;
        options.engine = self.engine.options();
        options.validate().map(|()| options)
    }
}

/// Also raises the limit on open files as far as it goes: the usual 1,024 is less than a full queue.
pub fn listen(host: &str, port: u16) -> Result<TcpListener> {
    let listener = TcpListener::bind((host.trim_matches(['[', ']']), port)).map_err(|cause| {
        Error::input(format!("cannot listen on {host}, port {port}: {cause}")).advise("Choose another --host or --port")
    })?;
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the socket is ours, and the pointers are to a live `rlimit`.
    unsafe {
        libc::listen(listener.as_raw_fd(), BACKLOG);
        if libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit);
        }
    }
    Ok(listener)
}

fn inherited_listener() -> Result<TcpListener> {
    let number = std::env::var(LISTENER).ok().and_then(|number| number.parse().ok());
    let number = number.ok_or_else(|| Error::failed("the supervisor left the server no socket"))?;
    // SAFETY: the supervisor left this socket open for us alone. A probing child must not inherit it.
    unsafe {
        libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC);
        Ok(TcpListener::from_raw_fd(number))
    }
}

pub fn run(args: &Args, common: &Common, console: &Console) -> Result<u8> {
    let listener = inherited_listener()?;
    let address = listener.local_addr().map_err(Error::failed)?;
    let options = args.options()?;
    if options.api_key.is_none() && !address.ip().is_loopback() {
        console.notice(&format!("anyone who can reach {address} can use the model. --api-key prevents that"));
    }
    let server = Server::start(listener, options)?;
    console.status(format_args!("listening on http://{address}"));
    let (files, runtime) = args.model.open_beside_runtime(common, console)?;
    let mut defaults = RequestDefaults::new(args.sampling.settings(&files, common, console)?);
    defaults.opening = args.framing.opening(&files, console)?;
    if !args.sampling.limits_length() {
        defaults.settings.max_tokens = usize::MAX;
    }
    let model = args.model.load_on(&files, &runtime)?;

    let stopper = server.stopper();
    let announcer = console.clone();
    interrupt::catch(move || {
        announcer.status("finishing the requests in flight. Ctrl-C again ends them");
        stopper.stop();
    })?;
    server.serve(&model, defaults, |stats| {
        let (tokens, context) = (stats.cache_tokens, files.config().max_position_embeddings);
        if tokens < context {
            console.notice(&format!("the cache is smaller than the model's context of {context}, so it is the limit"));
        }
        console.status(format_args!("ready at http://{address}/v1, with a cache of {tokens} tokens"));
    })?;
    if common.json {
        console.result(with_runtime(json!({}), &runtime), "");
    }
    Ok(0)
}
