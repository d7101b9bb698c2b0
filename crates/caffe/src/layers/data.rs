//! Data and ImageData: batches from a database, or from a list of image files.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use parking_lot::Mutex;
use vaddr::Result;

use super::interface::{Io, Layer, Pass, Setup};
use crate::data::{Colours, Database, Decoding, Feed, ImageList, Records, Schedule};
use crate::files::path_of;
use crate::files::proto::TransformationParameter;
use crate::kernels::Kernels;
use crate::require;
use crate::shape::Shape;
use crate::staging::Staging;

struct Data {
    feed: Arc<Mutex<Feed>>,
    shape: Shape,
    staging: [Staging; 2],
}

/// Both layers once had four of the settings of `transform_param` among their own.
macro_rules! transform_of {
    ($setup:ident, $given:ident) => {{
        let newer = $setup.def.transform_param.clone().unwrap_or_default();
        TransformationParameter {
            scale: $given.scale.or(newer.scale),
            mean_file: $given.mean_file.clone().or(newer.mean_file),
            crop_size: $given.crop_size.or(newer.crop_size),
            mirror: $given.mirror.or(newer.mirror),
            ..newer
        }
    }};
}

pub fn database(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    let given = setup.def.data_param.clone().unwrap_or_default();
    require!(
        given.source.is_some() && given.batch_size() > 0,
        "it needs a source, and a batch_size of at least 1"
    );
    let transform = transform_of!(setup, given);
    let colours =
        match (transform.force_color() || given.force_encoded_color(), transform.force_gray()) {
            (false, false) => Colours::AsStored,
            (colour, gray) => {
                require!(colour != gray, "give force_color or force_gray, not both");
                if gray { Colours::Gray } else { Colours::Bgr }
            }
        };
    let schedule = Schedule {
        batch_size: given.batch_size(),
        prefetch: given.prefetch(),
        skip: given.rand_skip(),
        shuffles: false,
    };
    make(setup, &transform, schedule, || {
        Ok(Box::new(Database::open(&path_of(given.source()), colours)?))
    })
}

pub fn images(setup: &mut Setup<'_>) -> Result<Box<dyn Layer>> {
    let given = setup.def.image_data_param.clone().unwrap_or_default();
    require!(
        given.source.is_some() && given.batch_size() > 0,
        "it needs a source, and a batch_size of at least 1"
    );
    let colours = if given.is_color() { Colours::Bgr } else { Colours::Gray };
    let decoding = Decoding::new(colours, given.new_height(), given.new_width())?;
    let schedule = Schedule {
        batch_size: given.batch_size(),
        prefetch: 4,
        skip: given.rand_skip(),
        shuffles: given.shuffle(),
    };
    make(setup, &transform_of!(setup, given), schedule, || {
        Ok(Box::new(ImageList::read(
            &path_of(given.source()),
            &path_of(given.root_folder()),
            decoding,
        )?))
    })
}

fn make(
    setup: &mut Setup<'_>,
    transform: &TransformationParameter,
    schedule: Schedule,
    open: impl FnOnce() -> Result<Box<dyn Records>>,
) -> Result<Box<dyn Layer>> {
    setup.expect(0..=0, 1..=2)?;
    let feed = match setup.feeds.entry(setup.index) {
        Entry::Occupied(known) => known.get().clone(),
        Entry::Vacant(place) => {
            let feed = Feed::new(open()?, transform, schedule, setup.is_training, setup.index)?;
            place.insert(Arc::new(Mutex::new(feed))).clone()
        }
    };
    let shape = feed.lock().shape().clone();
    setup.tops = vec![shape.clone(), Shape::new(&shape[..1])?];
    setup.tops.truncate(setup.def.top.len());
    Ok(Box::new(Data { feed, shape, staging: Default::default() }))
}

impl Layer for Data {
    fn fetch(&mut self, pass: Pass) -> Result<bool> {
        let mut feed = self.feed.lock();
        feed.advance(pass).map(|()| *feed.shape() != self.shape)
    }

    fn forward(&mut self, on: &Kernels, io: &Io, _: Pass) -> Result<()> {
        let batch = self.feed.lock().take();
        let mut all = io.tops.iter().zip(&batch).zip(&mut self.staging);
        all.try_for_each(|((top, values), staging)| staging.write(on.stream(), top.data, values))
    }
}
