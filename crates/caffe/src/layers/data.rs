//! Data: batches from a database, which a thread prepares ahead of time.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use vaddr::{Error, ErrorKind, Result};

use super::interface::{Io, Layer, Pass, Setup};
use crate::data::{Records, Transform};
use crate::files::proto::data_parameter::Db;
use crate::kernels::Kernels;
use crate::shape::Shape;
use crate::{host_vec, not_implemented, require, seed_from};

/// The images, and the labels.
type Batch = [Vec<f32>; 2];

/// A larger `prefetch` would only take memory.
const MAX_PREFETCH: u32 = 8;
const MAX_PREFETCHED_LEN: usize = 256 << 20;

struct Source {
    records: Records,
    transform: Transform,
    batch_size: u64,
    index: u64,
}

struct Data {
    source: Arc<Source>,
    prefetch: usize,
    running: Option<Prefetcher>,
}

struct Prefetcher {
    next: Pass,
    batches: Receiver<Result<Batch>>,
    thread: JoinHandle<()>,
}

pub fn make(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    setup.expect(0..=0, 1..=2)?;
    let given = setup.def.data_param.clone().unwrap_or_default();
    for (is_set, what) in [
        (given.backend == Some(Db::Leveldb.into()), "backend: LEVELDB"),
        (given.rand_skip() > 0, "rand_skip"),
        (given.force_encoded_color(), "force_encoded_color"),
    ] {
        if is_set {
            return Err(not_implemented(what));
        }
    }
    require!(
        given.source.is_some() && given.batch_size() > 0,
        "it needs a source, and a batch_size of at least 1"
    );
    // These four once belonged to data_param.
    let mut settings = setup.def.transform_param.clone().unwrap_or_default();
    settings.scale = given.scale.or(settings.scale);
    settings.mean_file = given.mean_file.clone().or(settings.mean_file);
    settings.crop_size = given.crop_size.or(settings.crop_size);
    settings.mirror = given.mirror.or(settings.mirror);

    let records = Records::open(Path::new(given.source()))?;
    let transform = records.with_cursor(|record| {
        Transform::new(&settings, &record(0)?, setup.is_training)
            .map_err(|error| error.context("record 0"))
    })?;
    let batch_size = given.batch_size() as usize;
    setup.tops = vec![
        Shape::new(&[&[batch_size][..], &transform.shape].concat())?,
        Shape::new(&[batch_size])?,
    ];
    setup.tops.truncate(setup.def.top.len());
    let source =
        Arc::new(Source { records, transform, batch_size: batch_size as u64, index: setup.index });
    Ok(Box::new(Data {
        source,
        prefetch: (given.prefetch().min(MAX_PREFETCH) as usize)
            .min(MAX_PREFETCHED_LEN / setup.tops[0].count(..)),
        running: None,
    }))
}

impl Source {
    /// Returns once no one listens.
    fn send_batches(&self, mut pass: Pass, batches: &SyncSender<Result<Batch>>) -> Result<()> {
        let (seed, size) = (seed_from(pass.seed, self.index), self.batch_size as usize);
        self.records.with_cursor(|record| {
            loop {
                let image_len: usize = self.transform.shape.iter().product();
                let (mut images, mut labels) = (host_vec(size * image_len)?, host_vec(size)?);
                for within in 0..self.batch_size {
                    let number = pass.batch.wrapping_mul(self.batch_size).wrapping_add(within);
                    let datum = record(number)?;
                    self.transform.apply(&datum, seed_from(seed, number), &mut images).map_err(
                        |error| {
                            error.context(format_args!("record {}", number % self.records.len()))
                        },
                    )?;
                    labels.push(datum.label() as f32);
                }
                if batches.send(Ok([images, labels])).is_err() {
                    return Ok(());
                }
                pass = pass.next();
            }
        })
    }
}

impl Data {
    fn start(&self, next: Pass) -> Result<Prefetcher> {
        let ((sender, batches), source) = (sync_channel(self.prefetch), self.source.clone());
        let run = move || {
            if let Err(error) = source.send_batches(next, &sender) {
                let _ = sender.send(Err(error));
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

impl Layer for Data {
    fn forward(&mut self, on: &Kernels, io: &Io, pass: Pass) -> Result<()> {
        if self.running.as_ref().is_none_or(|running| running.next != pass) {
            self.stop();
            self.running = Some(self.start(pass)?);
        }
        let running = self.running.as_mut().expect("it has just been started");
        let stopped =
            |_| Error::new(ErrorKind::Execution, "the thread that reads the data has stopped");
        let batch = running.batches.recv().map_err(stopped).and_then(|batch| batch);
        running.next = pass.next();
        let batch = batch.inspect_err(|_| self.stop())?;
        io.tops.iter().zip(&batch).try_for_each(|(top, values)| on.stream().write(top.data, values))
    }
}

impl Drop for Data {
    fn drop(&mut self) {
        self.stop();
    }
}
