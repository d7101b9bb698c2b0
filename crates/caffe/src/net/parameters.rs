//! A net's parameters. They lie in one reserved range and their derivatives in another, so that a step can
//! clear or send them all at once, and yet each is paged by itself.

use std::collections::HashMap;
use std::ops::Range;

use vaddr::{Allocation, ErrorKind, Result, Stream};

use super::filler::Filler;
use crate::files::proto::param_spec::DimCheckMode;
use crate::layers::Setup;
use crate::require;
use crate::shape::{MAX_LEN, Shape};

pub struct Parameter {
    /// As `<layer>.<i>`, after the first layer that uses it.
    pub name: String,
    pub offset: usize,
    pub shape: Shape,
    pub filler: Filler,
    pub lr_mult: Option<f32>,
    pub decay_mult: Option<f32>,
    /// The first node that uses it, which is the last to add to its derivatives.
    pub node: usize,
    /// Whether its layer keeps it up to date, and no solver.
    pub is_statistic: bool,
}

impl Parameter {
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.shape.count(..)
    }
}

/// One layer's use of a parameter, which others may share.
pub struct Use {
    pub index: usize,
    /// The shape may differ from the owner's, with `share_mode: PERMISSIVE`.
    pub shape: Shape,
    /// Whether this layer adds to its derivatives.
    pub learns: bool,
}

#[derive(Default)]
pub struct ParameterPlan {
    pub all: Vec<Parameter>,
    pub len: usize,
    /// The elements that a solver updates. They come before the statistics.
    pub learnt_len: usize,
    shared: HashMap<String, usize>,
}

/// `len` zeros that are laid out as `parameters` are, with a region for each that they cover. `what` describes them.
pub fn reserve_flat(
    stream: &Stream,
    parameters: &[Parameter],
    len: usize,
    what: &str,
) -> Result<Allocation<f32>> {
    let flat = match stream.device().reserve(len) {
        // A backend of the user's own may have no sparse buffers.
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            let flat = stream.allocate(len).map_err(|error| error.context(what))?.labelled(what);
            return stream.fill(&flat, 0.0, len).map(|()| flat);
        }
        reserved => reserved.map_err(|error| error.context(what))?.labelled(what),
    };
    for Parameter { name, offset, shape, .. } in parameters.iter().filter(|it| it.offset < len) {
        stream.device().set_region(
            &flat + *offset,
            shape.count(..),
            Some(&format!("{what} of {name}")),
        )?;
    }
    Ok(flat)
}

impl ParameterPlan {
    /// Gives each parameter its offset, once all are known.
    pub fn lay_out(&mut self) {
        self.len = 0;
        for is_statistic in [false, true] {
            self.learnt_len = self.len;
            for parameter in
                self.all.iter_mut().filter(|parameter| parameter.is_statistic == is_statistic)
            {
                parameter.offset = self.len;
                self.len = parameter.range().end;
            }
        }
    }

    pub fn add(&mut self, setup: &Setup<'_>, node: usize, is_forced: bool) -> Result<Vec<Use>> {
        let (def, wanted, is_statistic) = (setup.def, &setup.params, setup.keeps_statistics);
        let (given, most) = (def.param.len(), wanted.len());
        require!(given <= most, "it has {given} param blocks, and only {most} parameters");
        let mut uses = Vec::new();
        for (i, (shape, filler)) in wanted.iter().enumerate() {
            let (spec, filler) =
                (def.param.get(i).cloned().unwrap_or_default(), Filler::new(filler, shape)?);
            let (name, mut index) = (spec.name(), self.all.len());
            if !name.is_empty() {
                index = *self.shared.entry(name.to_owned()).or_insert(index);
            }
            if index == self.all.len() {
                let shape = shape.clone();
                self.len += shape.count(..);
                require!(
                    self.len <= MAX_LEN,
                    "the net is too large: it has over {MAX_LEN} parameters"
                );
                let name = format!("{}.{i}", def.name());
                self.all.push(Parameter {
                    name,
                    offset: 0,
                    shape,
                    filler,
                    lr_mult: None,
                    decay_mult: None,
                    node,
                    is_statistic,
                });
            }
            let owner = &mut self.all[index];
            let is_permitted = spec.share_mode() == DimCheckMode::Permissive
                && shape.count(..) == owner.shape.count(..);
            require!(
                *shape == owner.shape || is_permitted,
                "it shares the parameter {name:?} of the shape {}, and needs {shape}",
                owner.shape
            );
            require!(
                is_statistic == owner.is_statistic,
                "it shares the parameter {name:?}, which only one of its users learns"
            );
            for (setting, ours, theirs) in [
                ("lr_mult", spec.lr_mult, &mut owner.lr_mult),
                ("decay_mult", spec.decay_mult, &mut owner.decay_mult),
            ] {
                require!(
                    ours.is_none() || theirs.is_none() || ours == *theirs,
                    "it shares the parameter {name:?}, and gives it another {setting}"
                );
                *theirs = theirs.or(ours);
            }
            uses.push(Use {
                index,
                shape: shape.clone(),
                learns: !is_statistic && (is_forced || spec.lr_mult() != 0.0),
            });
        }
        Ok(uses)
    }
}
