//! The facts that a kernel's source gives about the memory that it touches, with a cache of its launches' footprints.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use vaddr_clc::{Argument, Dialect, Obstacle, Report, Unit};

use super::grid::Grid;
use super::param::{Access, Param, ParamKind};

/// Beyond this many, a kernel's cache starts afresh, so that a changing argument cannot fill memory.
const CACHED_LAUNCHES: usize = 1024;

/// The work-items of one piece of a launch in each dimension, counted from the grid's first.
pub(crate) type Items = [Range<u64>; 3];

/// The analysis of a kernel in OpenCL C. A backend that returns one from
/// [`Function::analysis`](crate::backend::Function::analysis) gets pointers that may lie outside their windows, and large
/// launches in pieces.
pub struct Analysis {
    /// The reason why nothing is known, if the kernel could not be read.
    pub(crate) read: Result<vaddr_clc::Analysis, Obstacle>,
    /// One for each parameter.
    pub(crate) uses: Vec<ParamUse>,
    /// The text that was read, and its build options.
    pub(crate) source: Arc<str>,
    pub(crate) options: String,
    pub(crate) required_group: Option<[usize; 3]>,
    /// Whether some launch may store one of its pointers, or follow a stored one.
    pub(crate) handles_pointers: bool,
    launches: Cache<Arc<Report>>,
    overruns: Cache<Option<[u64; 3]>>,
}

/// How a kernel may use one pointer parameter in any launch.
#[derive(Clone, Copy)]
pub(crate) struct ParamUse {
    pub access: Access,
    /// Whether the source shows a write, which then counts even against a stated access.
    pub shows_write: bool,
    /// The alignment of the widest access, if that is above the declared type's, and else 1.
    pub cast_alignment: u64,
    /// Whether the kernel could not be read, and this parameter leads to pointers.
    pub may_hold_pointers: bool,
}

/// The facts about a parameter that only a compiler has.
#[derive(Clone, Copy, Default)]
pub(crate) struct Declared {
    pub is_constant: bool,
    pub may_hold_pointers: bool,
}

impl Analysis {
    /// Reads the kernel `name`, for a backend with 64-bit addresses that compiles OpenCL C. Only a compiler knows which
    /// branches of an `#if` it takes, so nothing is known about a source that has one.
    pub fn new(source: &str, options: &str, name: &str, params: &[Param]) -> Self {
        let read = match vaddr_clc::directives_with_probes(source) {
            Some(_) => {
                Err("the source has an `#if`, whose branches the backend does not report".into())
            }
            None => Unit::new(source, options, &[]).and_then(|unit| {
                vaddr_clc::Analysis::new(
                    unit.into(),
                    name,
                    Dialect { address_bits: 64, is_cuda: false },
                )
            }),
        };
        Self::of(read, (source.into(), options), params, |_| Declared::default())
    }

    /// `declared` is asked only if the kernel could not be read.
    pub(crate) fn of(
        mut read: Result<vaddr_clc::Analysis, Obstacle>,
        (source, options): (Arc<str>, &str),
        params: &[Param],
        declared: impl Fn(usize) -> Declared,
    ) -> Self {
        if read.as_ref().is_ok_and(|it| it.any_launch().footprints.len() != params.len()) {
            read = Err("its parameters are not those that the driver reports".into());
        }
        let any_launch = read.as_ref().ok().map(vaddr_clc::Analysis::any_launch);
        let use_of = |(index, param): (usize, &Param)| {
            let unused = ParamUse {
                access: Access::Read,
                shows_write: false,
                cast_alignment: 1,
                may_hold_pointers: false,
            };
            match (param.kind, any_launch.map(|report| &report.footprints[index])) {
                (ParamKind::Pointer { alignment, access }, Some(footprint)) => ParamUse {
                    access: match (footprint.writes, footprint.reads) {
                        (true, _) => Access::ReadWrite,
                        (false, true) => Access::Read,
                        // A pointer that is passed for nothing may be meant to order the launch.
                        (false, false) => access,
                    },
                    shows_write: footprint.writes,
                    cast_alignment: if footprint.alignment() > alignment {
                        footprint.alignment()
                    } else {
                        1
                    },
                    may_hold_pointers: false,
                },
                (_, Some(_)) => unused,
                (_, None) => {
                    let Declared { is_constant, may_hold_pointers } = declared(index);
                    let access = if is_constant { Access::Read } else { Access::ReadWrite };
                    ParamUse { access, may_hold_pointers, ..unused }
                }
            }
        };
        let uses = Vec::from_iter(params.iter().enumerate().map(use_of));
        let handles_pointers = match any_launch {
            Some(report) => {
                !report.follows.is_empty() || report.footprints.iter().any(|it| it.escapes)
            }
            None => uses.iter().any(|it| it.may_hold_pointers),
        };
        let (options, launches, overruns) = (options.to_owned(), Cache::new(), Cache::new());
        Self {
            read,
            uses,
            source,
            options,
            required_group: None,
            handles_pointers,
            launches,
            overruns,
        }
    }

    /// A launch's grid as the analysis takes it, with all its work-items.
    pub(crate) fn grid_of(&self, grid: &Grid) -> vaddr_clc::Grid {
        let padded = |sizes: &[usize], rest| {
            std::array::from_fn(|at| sizes.get(at).map_or(rest, |it| *it as u64))
        };
        let global: [u64; 3] = padded(grid.global(), 1);
        vaddr_clc::Grid {
            dimensions: grid.global().len(),
            global,
            offset: padded(grid.offset(), 0),
            local: grid
                .local()
                .or(self.required_group.as_ref().map(|it| &it[..]))
                .map(|it| padded(it, 1)),
            part: global.map(|len| 0..len),
        }
    }

    /// The effects of a whole launch. `None` if the kernel could not be read.
    #[inline]
    pub(crate) fn report(&self, grid: &Grid, args: &[Argument<'_>]) -> Option<Arc<Report>> {
        let read = self.read.as_ref().ok()?;
        let mut key = Key::new();
        describe(grid, args, &mut key);
        Some(self.launches.get_or_insert(&key, || Arc::new(read.launch(&self.grid_of(grid), args))))
    }

    /// A work-item that reaches outside `len_bytes` at the pointer `param`, if one can be found.
    pub(crate) fn find_overrun(
        &self,
        grid: &Grid,
        args: &[Argument<'_>],
        param: usize,
        len_bytes: u64,
    ) -> Option<[u64; 3]> {
        let read = self.read.as_ref().ok()?;
        let mut key = Key::from_slice(&[param as u64, len_bytes]);
        describe(grid, args, &mut key);
        self.overruns
            .get_or_insert(&key, || read.find_overrun(&self.grid_of(grid), args, param, len_bytes))
    }
}

type Key = SmallVec<[u64; 48]>;

/// Adds all that the analysis of a launch depends on to `key`.
#[inline]
fn describe(grid: &Grid, args: &[Argument<'_>], key: &mut Key) {
    for sizes in [grid.global(), grid.offset(), grid.local().unwrap_or_default()] {
        key.push(sizes.len() as u64);
        key.extend(sizes.iter().map(|&size| size as u64));
    }
    for arg in args {
        match arg {
            Argument::Value(bytes) => {
                let word =
                    |bytes: &[u8]| bytes.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
                key.push(2 + bytes.len() as u64);
                key.extend(bytes.chunks(8).map(word));
            }
            other => key.push(matches!(other, Argument::Null).into()),
        }
    }
}

/// Results by launch. No lock is held while one is worked out.
struct Cache<T>(Mutex<FxHashMap<Box<[u64]>, T>>);

impl<T: Clone> Cache<T> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    #[inline]
    fn get_or_insert(&self, key: &[u64], work_out: impl FnOnce() -> T) -> T {
        if let Some(known) = self.0.lock().get(key) {
            return known.clone();
        }
        let result = work_out();
        let mut all = self.0.lock();
        if all.len() >= CACHED_LAUNCHES {
            all.clear();
        }
        all.insert(key.into(), result.clone());
        result
    }
}

impl fmt::Debug for Analysis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Analysis")
            .field("obstacle", &self.read.as_ref().err())
            .finish_non_exhaustive()
    }
}
