//! The state that all of a server's threads share.

use std::sync::atomic::AtomicBool;

use super::config::Config;
use super::devices::Devices;

#[derive(Debug)]
pub struct Shared {
    pub config: Config,
    pub devices: Devices,
    pub is_stopping: AtomicBool,
}
