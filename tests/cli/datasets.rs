//! Data sets as people keep them.
