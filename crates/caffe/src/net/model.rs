//! A net's prototxt, before it has a device.

use std::fmt;
use std::path::{Path, PathBuf};

use vaddr::Result;
use vaddr_tensor::Context;

use super::{Net, NetOptions, Phase, start_from};
use crate::data::ImageList;
use crate::files::proto::{self, NetParameter};
use crate::files::{FileUses, array_path, in_file, path_of, read_net};

/// The definition of a net, which can be built on several devices.
#[derive(Clone)]
pub struct Model {
    /// The file to name in errors.
    pub(crate) path: PathBuf,
    pub(crate) def: NetParameter,
}

impl Model {
    /// Reads a prototxt file.
    ///
    /// # Errors
    ///
    /// `Io` or `InvalidInput` with the file, and with the line and column of a syntax error.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(Self { path: path.to_owned(), def: read_net(path)? })
    }

    /// Makes a net with `weights`, and fills the parameters that they lack.
    ///
    /// # Errors
    ///
    /// Those of [`Net`].
    pub fn build(
        &self,
        phase: Phase,
        options: &NetOptions,
        context: &Context,
        weights: &[PathBuf],
    ) -> Result<Net> {
        let (Self { path, def }, mut state) = (self, options.state());
        state.set_phase(if phase == Phase::Train {
            proto::Phase::Train
        } else {
            proto::Phase::Test
        });
        let state = def.state.clone().unwrap_or_default().merged(Some(&state));
        let mut net = Net::new(def, &state, options.input.as_deref(), context, None)
            .map_err(in_file(path))?;
        net.pass.seed = options.seed.unwrap_or_else(|| fastrand::u64(..));
        if phase == Phase::Train {
            net.allocate_diffs().map_err(in_file(path))?;
        }
        start_from(&[(&net, path)], weights, false)?;
        Ok(net)
    }

    /// Adds the prototxt to `uses`, with every file that its layers read in any phase.
    pub fn add_inputs(&self, options: &NetOptions, uses: &mut FileUses<'_>) {
        uses.read([&self.path]);
        for layer in &self.def.layer {
            if let (Some(folder), "Input") = (&options.input, layer.r#type()) {
                uses.read(layer.top.iter().map(|name| array_path(folder, name)));
            }
            if let Some(transform) = &layer.transform_param {
                uses.read([path_of(transform.mean_file())]);
            }
            if let Some(data) = &layer.data_param {
                uses.read([path_of(data.source()).join("data.mdb"), path_of(data.mean_file())]);
            }
            if let Some(images) = &layer.image_data_param {
                let (list, root) = (path_of(images.source()), path_of(images.root_folder()));
                uses.read([list.clone(), path_of(images.mean_file())]);
                // A pipe can be read only once, and the layer needs it.
                if list.is_file() {
                    uses.read_lazily(move || ImageList::files_in(&list, &root));
                }
            }
        }
    }
}

impl Net {
    /// Reads a prototxt file, and fills the parameters as it says. In the `Test` phase, derivatives get their memory only at the
    /// first backward pass.
    pub fn open(
        path: impl AsRef<Path>,
        phase: Phase,
        options: &NetOptions,
        context: &Context,
    ) -> Result<Self> {
        Self::open_with_weights(path, phase, options, context, &[])
    }

    /// As [`Net::open`] and then [`Net::load_weights`] for each of `weights`, but skips filling the loaded parameters.
    pub fn open_with_weights(
        path: impl AsRef<Path>,
        phase: Phase,
        options: &NetOptions,
        context: &Context,
        weights: &[PathBuf],
    ) -> Result<Self> {
        Model::open(path)?.build(phase, options, context, weights)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("path", &self.path).finish_non_exhaustive()
    }
}
