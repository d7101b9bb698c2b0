//! The batches of one layer, which a thread prepares ahead of time.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use vaddr::{Error, ErrorKind, Result};

use super::records::Records;
use super::transform::Transform;
use crate::files::proto::TransformationParameter;
use crate::pass::Pass;
use crate::shape::Shape;
use crate::{host_vec, require, seed_from};

/// A larger `prefetch` would only take memory.
const MAX_PREFETCH: u32 = 8;
const MAX_PREFETCHED_LEN: usize = 256 << 20;

/// A net's feeds, by the index of their layer. Feeds outlast a change of the net's shapes.
pub type Feeds = HashMap<u64, Arc<Mutex<Feed>>>;

/// Which records make up each batch.
#[derive(Clone, Copy)]
pub struct Schedule {
    pub batch_size: u32,
    pub prefetch: u32,
    /// The first record is a random one of this many.
    pub skip: u32,
    /// Whether each epoch has an order of its own.
    pub shuffles: bool,
}

struct Batch {
    shape: Shape,
    images: Vec<f32>,
    labels: Vec<f32>,
}

pub struct Feed {
    /// The prefetcher's thread holds the lock.
    source: Arc<Mutex<Source>>,
    prefetch: usize,
    running: Option<Prefetcher>,
    /// With no pass, the batch has only a shape: that of the last batch, or of the first record.
    current: (Option<Pass>, Batch),
}

struct Source {
    records: Box<dyn Records>,
    transform: Transform,
    schedule: Schedule,
    /// Tells this layer's random numbers from others'.
    index: u64,
    /// An epoch's order, and the seed that shuffled it.
    order: (Option<u64>, Vec<u64>),
}

struct Prefetcher {
    next: Pass,
    batches: Receiver<Result<Batch>>,
    thread: JoinHandle<()>,
}

impl Feed {
    pub fn new(
        mut records: Box<dyn Records>,
        settings: &TransformationParameter,
        schedule: Schedule,
        is_training: bool,
        index: u64,
    ) -> Result<Self> {
        let transform = Transform::new(settings, is_training)?;
        let first = records.read(0).and_then(|first| transform.shape_after(&first));
        let shape = batch_shape(schedule, first.map_err(|error| error.context(records.name(0)))?)?;
        Ok(Self {
            source: Arc::new(Mutex::new(Source {
                records,
                transform,
                schedule,
                index,
                order: Default::default(),
            })),
            prefetch: (schedule.prefetch.min(MAX_PREFETCH) as usize)
                .min(MAX_PREFETCHED_LEN / shape.count(..)),
            running: None,
            current: (None, Batch { shape, images: Vec::new(), labels: Vec::new() }),
        })
    }

    /// Of the current batch's images.
    pub fn shape(&self) -> &Shape {
        &self.current.1.shape
    }

    /// The images and the labels of the current batch.
    pub fn take(&mut self) -> [Vec<f32>; 2] {
        self.current.0 = None;
        [&mut self.current.1.images, &mut self.current.1.labels].map(std::mem::take)
    }

    /// Makes the current batch that of `pass`.
    pub fn advance(&mut self, pass: Pass) -> Result<()> {
        if self.current.0 == Some(pass) {
            return Ok(());
        }
        if self.running.as_ref().is_none_or(|running| running.next != pass) {
            self.stop();
            self.running = Some(self.start(pass)?);
        }
        let running = self.running.as_mut().expect("it has just been started");
        let stopped =
            |_| Error::new(ErrorKind::Execution, "the thread that reads the data has stopped");
        let batch = running.batches.recv().map_err(stopped).and_then(|batch| batch);
        running.next = pass.next();
        self.current = (Some(pass), batch.inspect_err(|_| self.stop())?);
        Ok(())
    }

    fn start(&self, next: Pass) -> Result<Prefetcher> {
        // The batch in the thread's hands, and the current one, count too.
        let ((sender, batches), source) =
            (sync_channel(self.prefetch.saturating_sub(2)), self.source.clone());
        let run = move || {
            let (mut source, mut pass) = (source.lock(), next);
            while sender.send(source.batch(pass)).is_ok() {
                pass = pass.next();
            }
        };
        let thread = thread::Builder::new().name("vaddr-prefetch".into()).spawn(run);
        let thread =
            thread.map_err(|error| Error::new(ErrorKind::OutOfMemory, error.to_string()))?;
        Ok(Prefetcher { next, batches, thread })
    }

    fn stop(&mut self) {
        if let Some(Prefetcher { batches, thread, .. }) = self.running.take() {
            drop(batches);
            let _ = thread.join();
        }
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.stop();
    }
}

fn batch_shape(schedule: Schedule, [channels, height, width]: [usize; 3]) -> Result<Shape> {
    Shape::new(&[schedule.batch_size as usize, channels, height, width])
}

impl Source {
    /// The record at a place in the endless sequence of all epochs.
    fn record_at(&mut self, number: u64, seed: u64) -> u64 {
        let (count, skipped) = (self.records.count(), seed % u64::from(self.schedule.skip.max(1)));
        let number = number.wrapping_add(skipped);
        if !self.schedule.shuffles {
            return number % count;
        }
        let seed = seed_from(!seed, number / count);
        if self.order.0 != Some(seed) {
            self.order = (Some(seed), (0..count).collect());
            fastrand::Rng::with_seed(seed).shuffle(&mut self.order.1);
        }
        self.order.1[(number % count) as usize]
    }

    fn batch(&mut self, pass: Pass) -> Result<Batch> {
        let (seed, size) = (seed_from(pass.seed, self.index), u64::from(self.schedule.batch_size));
        let mut batch =
            Batch { shape: Shape::SCALAR, images: Vec::new(), labels: host_vec(size as usize)? };
        for within in 0..size {
            let number = pass.batch.wrapping_mul(size).wrapping_add(within);
            let index = self.record_at(number, seed);
            let mut add = || {
                let datum = self.records.read(index)?;
                let shape = self.transform.shape_after(&datum)?;
                if within == 0 {
                    batch.shape = batch_shape(self.schedule, shape)?;
                    batch.images = host_vec(batch.shape.count(..))?;
                }
                let first = &batch.shape[1..];
                require!(
                    shape == first,
                    "its shape {shape:?} differs from {first:?}, earlier in its batch; resize or crop them, or use a batch_size of 1"
                );
                batch.labels.push(datum.label() as f32);
                self.transform.apply(&datum, seed_from(seed, number), &mut batch.images)
            };
            add().map_err(|error| error.context(self.records.name(index)))?;
        }
        Ok(batch)
    }
}
