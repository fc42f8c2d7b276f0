//! Weight files as other tools write them.
