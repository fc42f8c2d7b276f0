//! An OpenAI-compatible HTTP server over Sconce's generation engine.
//!
//! ```no_run
//! use sconce_generate::{ModelFiles, RequestDefaults};
//! use sconce_serve::{Server, ServerOptions};
//! # fn serve(files: ModelFiles) -> sconce_runtime::Result<()> {
//!
//! let listener = std::net::TcpListener::bind("127.0.0.1:8000").map_err(sconce_runtime::Error::input)?;
//! let server = Server::start(listener, ServerOptions::new("my-model"))?; // answers 503 for now
//! let model = files.load(&sconce_runtime::Runtime::options().open()?, None)?;
//! server.serve(&model, RequestDefaults::new(files.settings()), |_| println!("ready"))
//! # }
//! ```

mod chat;
mod completions;
mod error;
mod intake;
mod metrics;
mod replies;
mod routes;
mod server;
mod state;
mod tokens;

pub use server::{Server, ServerOptions, Stopper};
