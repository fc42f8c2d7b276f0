//! Downloads, from a mock of the Hub.
