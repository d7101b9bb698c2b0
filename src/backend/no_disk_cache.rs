//! Takes the place of `disk_cache.rs` in a build without that feature. No cache can exist, so no entry is ever made.

use crate::spec::Options;

#[derive(Clone)]
pub(super) struct DiskCache(Never);

#[derive(Clone)]
enum Never {}

pub(super) struct Entry(Never);

impl DiskCache {
    pub fn new(_: &Options) -> Option<Self> {
        None
    }

    pub fn entry(&self, _: &[&str]) -> Entry {
        match self.0 {}
    }
}

impl Entry {
    pub fn load<T>(&self) -> Option<T> {
        match self.0 {}
    }

    pub fn store<T>(&self, _: &T) {
        match self.0 {}
    }
}
