//! What all requests share.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::StatusCode;
use sconce_generate::{Client, Handle, RequestDefaults};
use sconce_runtime::Runtime;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::ServerOptions;
use crate::error::ApiError;
use crate::metrics::Metrics;

/// Requests that are parsed and tokenised at once. Each can take many times its size in memory.
const MAX_PREPARING: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Loading,
    Ready,
    Draining,
    /// The engine has stopped.
    Closed,
}

/// The engine runs for as long as one of these exists, or a request's handle.
pub(crate) struct Loaded {
    pub client: Client,
    pub runtime: Runtime,
    pub defaults: RequestDefaults,
}

impl Loaded {
    /// The most tokens in a prompt and its reply together.
    pub fn context(&self) -> usize {
        self.client.files().config().max_position_embeddings.min(self.client.stats().cache_tokens)
    }
}

pub(crate) struct State {
    pub options: ServerOptions,
    pub metrics: Metrics,
    pub preparing: Arc<Semaphore>,
    /// One permit for each reply that is running or waiting.
    places: Arc<Semaphore>,
    stage: watch::Sender<Stage>,
    loaded: Mutex<Option<Arc<Loaded>>>,
    /// Here and not with their connections, which a client that does not read can stall. `None` once they are cut off.
    handles: Mutex<Option<HashMap<u64, Handle>>>,
    next_reply: AtomicU64,
}

impl std::fmt::Debug for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("State").field("options", &self.options).field("stage", &self.stage()).finish_non_exhaustive()
    }
}

/// A reply in the engine. Dropping it aborts the reply.
pub(crate) struct InFlight {
    state: Arc<State>,
    number: u64,
}

impl Drop for InFlight {
    fn drop(&mut self) {
        lock(&self.state.handles).as_mut().map(|handles| handles.remove(&self.number));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl State {
    pub fn new(options: ServerOptions) -> Self {
        Self {
            metrics: Metrics::new(&options.model_name),
            preparing: Arc::new(Semaphore::new(MAX_PREPARING)),
            places: Arc::new(Semaphore::new(options.engine.batch + options.queue)),
            stage: watch::Sender::new(Stage::Loading),
            loaded: Mutex::default(),
            handles: Mutex::new(Some(HashMap::new())),
            next_reply: AtomicU64::new(0),
            options,
        }
    }

    pub fn stage(&self) -> Stage {
        *self.stage.borrow()
    }

    pub fn stages(&self) -> watch::Receiver<Stage> {
        self.stage.subscribe()
    }

    /// Returns whether it is ready now, which it is not if it has been stopped.
    pub fn load(&self, loaded: Loaded) -> bool {
        let mut slot = lock(&self.loaded);
        if self.stage() == Stage::Loading {
            *slot = Some(Arc::new(loaded));
            self.stage.send_replace(Stage::Ready);
        }
        slot.is_some()
    }

    /// Goes on to `stage`, which is past [`Stage::Ready`].
    pub fn advance(&self, stage: Stage) {
        let mut slot = lock(&self.loaded);
        *slot = None;
        self.stage.send_modify(|now| *now = stage.max(*now));
    }

    pub fn loaded(&self) -> Result<Arc<Loaded>, ApiError> {
        let loaded = lock(&self.loaded).clone();
        let doing = if self.stage() <= Stage::Ready { "loading its model" } else { "stopping" };
        loaded.ok_or_else(|| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, format!("the server is {doing}")))
    }

    /// Room for so many `replies`.
    pub fn take_places(&self, replies: usize) -> Result<OwnedSemaphorePermit, ApiError> {
        let most = self.options.engine.batch + self.options.queue;
        if replies > most {
            return Err(ApiError::bad_request(format!(
                "the request is for {replies} replies, and the limit is {most}"
            )));
        }
        self.places.clone().try_acquire_many_owned(replies as u32).map_err(|_| {
            let problem = format!("the queue is full: the server takes {most} replies at once. Try again shortly");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, problem)
        })
    }

    pub fn track(self: &Arc<Self>, handle: Handle) -> InFlight {
        let number = self.next_reply.fetch_add(1, Ordering::Relaxed);
        lock(&self.handles).as_mut().map(|handles| handles.insert(number, handle));
        InFlight { state: self.clone(), number }
    }

    /// Aborts every reply, and any that comes later.
    pub fn cut_off(&self) {
        *lock(&self.handles) = None;
    }
}
