//! Text generation for Sconce: chat templates, sampling and batching.
