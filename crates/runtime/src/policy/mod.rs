//! What has been decided so far: the routes that may be tried, each module's pin and bans, and the fallbacks taken.

mod ladder;
mod log;
mod site;
mod tf32;

pub(crate) use ladder::{Ladder, Varying};
pub(crate) use log::Log;
pub(crate) use site::{Kernel, Pin, SitePolicy};
pub(crate) use tf32::{TF32, tf32_works};
