//! A server's life: listening, getting ready, serving and draining.

use std::sync::Arc;
use std::time::Duration;

use axum::serve::ListenerExt;
use sconce_generate::{EngineOptions, LanguageModel, RequestDefaults, Stats};
use sconce_runtime::{Error, Result};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::routes::router;
use crate::state::{Loaded, Stage, State};

/// How long clients have to read what has been written for them, once nothing more will be.
const FLUSH_TIME: Duration = Duration::from_secs(10);
const HTTP_THREADS: usize = 4;

/// How a [`Server`] behaves.
#[derive(Clone)]
#[non_exhaustive]
pub struct ServerOptions {
    /// What it calls its model. A request may name any.
    pub model_name: String,
    /// What every request but `/health` must send as its bearer token.
    pub api_key: Option<String>,
    /// The batch and the cache.
    pub engine: EngineOptions,
    /// The most replies that may wait beside a full batch. Past that, a request gets a 429.
    pub queue: usize,
    /// How long requests in flight may take after [`Stopper::stop`].
    pub drain_timeout: Duration,
}

impl ServerOptions {
    /// No key, a queue of 1,024 and 100 s to drain.
    pub fn new(model_name: impl Into<String>) -> Self {
        Self {
            model_name: model_name.into(),
            api_key: None,
            engine: EngineOptions::default(),
            queue: 1024,
            drain_timeout: Duration::from_secs(100),
        }
    }

    /// Refuses a setting that is out of range, by name.
    pub fn validate(&self) -> Result<()> {
        const MAX_QUEUE: usize = 1 << 20;
        if self.queue > MAX_QUEUE {
            return Err(Error::input(format!("queue is {}, and must be at most {MAX_QUEUE}", self.queue)));
        }
        if self.api_key.as_ref().is_some_and(|key| key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Error::input("the API key must be printable ASCII without spaces, and not empty"));
        }
        self.engine.validate()
    }
}

impl std::fmt::Debug for ServerOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { model_name, engine, queue, .. } = self;
        let mut options = f.debug_struct("ServerOptions");
        options.field("model_name", model_name).field("engine", engine).field("queue", queue).finish_non_exhaustive()
    }
}

/// Answers HTTP on threads of its own. Call its methods outside any async runtime.
#[derive(Debug)]
pub struct Server {
    threads: tokio::runtime::Runtime,
    http: JoinHandle<()>,
    state: Arc<State>,
}

/// Asks a [`Server`] to drain, from any thread.
#[derive(Clone, Debug)]
pub struct Stopper(Arc<State>);

impl Stopper {
    /// New requests get a 503 from now on, and [`Server::serve`] returns when those in flight have ended.
    pub fn stop(&self) {
        self.0.advance(Stage::Draining);
    }
}

impl Server {
    /// Begins to answer on `listener`, with a 503 until it has a model.
    pub fn start(listener: std::net::TcpListener, options: ServerOptions) -> Result<Self> {
        options.validate()?;
        let failed = |cause| Error::failed(format!("cannot start the server: {cause}"));
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let threads = builder.worker_threads(HTTP_THREADS).enable_all().build().map_err(failed)?;
        listener.set_nonblocking(true).map_err(failed)?;
        let listener = threads.block_on(async { tokio::net::TcpListener::from_std(listener) }).map_err(failed)?;
        // A token must not wait for the last one's acknowledgement.
        let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
        let state = Arc::new(State::new(options));
        let closed = reached(state.stages(), Stage::Closed);
        let serving = axum::serve(listener, router(state.clone())).with_graceful_shutdown(closed);
        let http = threads.spawn(async { drop(serving.await) });
        threads.spawn(limit_draining(state.clone()));
        Ok(Self { threads, http, state })
    }

    /// What ends [`Self::serve`].
    pub fn stopper(&self) -> Stopper {
        Stopper(self.state.clone())
    }

    /// Warms `model` up, calls `on_ready`, and runs its engine on this thread until the server has drained.
    ///
    /// If the engine fails, every request in flight gets that error, and it is returned.
    pub fn serve(self, model: &LanguageModel, defaults: RequestDefaults, on_ready: impl FnOnce(Stats)) -> Result<()> {
        let (mut engine, client) = model.engine(&self.state.options.engine)?;
        engine.warm_up()?;
        let stats = client.stats();
        let runtime = model.network().runtime().clone();
        if self.state.load(Loaded { client, runtime, defaults }) {
            on_ready(stats);
        }
        let outcome = engine.run();
        self.state.advance(Stage::Closed);
        self.threads.block_on(async { drop(tokio::time::timeout(FLUSH_TIME, self.http).await) });
        self.threads.shutdown_background();
        outcome
    }
}

async fn reached(mut stages: watch::Receiver<Stage>, stage: Stage) {
    stages.wait_for(|now| *now >= stage).await.ok();
}

async fn limit_draining(state: Arc<State>) {
    reached(state.stages(), Stage::Draining).await;
    tokio::time::sleep(state.options.drain_timeout).await;
    state.cut_off();
}
