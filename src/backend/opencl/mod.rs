//! The OpenCL backend, for version 1.2 and later. The driver is loaded at run time.

mod adopt;
mod backend;
mod build;
mod cl;
mod commands;
mod context;
mod discover;
mod event;
mod exit;
mod history;
mod icd;
mod launch;
mod layout;
mod loader;
mod memory;
mod program;
mod queue;
mod raw;
mod rectangle;
mod reflection;
mod relay;
mod saved;
mod signature;
mod svm;
mod svm_block;

pub(crate) use backend::{adopt, list, open};
