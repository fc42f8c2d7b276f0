//! Qwen3 folders as other tools write them.
