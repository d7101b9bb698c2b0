//! A solver file, checked.

use std::path::{Path, PathBuf};

use vaddr::Result;
use vaddr_tensor::Context;

use super::method::Method;
use super::run::TrainOptions;
use crate::files::proto::solver_parameter::SnapshotFormat;
use crate::files::proto::{NetParameter, NetState, Phase, SolverParameter};
use crate::files::{FileUses, Refusals, in_file, path_of, read_text, upgraded};
use crate::net::{Model, Net, NetOptions};
use crate::{invalid, require};

/// A net that the solver names or holds.
#[derive(Clone)]
pub struct NetSource {
    pub model: Model,
    pub state: NetState,
}

impl NetSource {
    /// A test net borrows from the one that is trained. As in Caffe, the caller's level and stages are only for that one.
    pub fn build(
        &self,
        options: &NetOptions,
        context: &Context,
        lender: Option<&Net>,
    ) -> Result<Net> {
        let state = self.state.clone().merged(lender.is_none().then(|| options.state()).as_ref());
        let mut net = Net::new(&self.model.def, &state, options.input.as_deref(), context, lender)
            .map_err(in_file(&self.model.path))?;
        net.allocate_diffs().map(|()| net).map_err(in_file(&self.model.path))
    }
}

pub struct Settings {
    path: PathBuf,
    pub given: SolverParameter,
    pub method: Method,
    pub train: NetSource,
    /// Each with its number of batches.
    pub tests: Vec<(NetSource, u64)>,
    pub snapshot_prefix: PathBuf,
}

impl Settings {
    pub fn read(path: &Path) -> Result<Self> {
        let given: SolverParameter = read_text(path, "SolverParameter")?;
        let method = check(&given).map_err(in_file(path))?;
        if given.snapshot_format() == SnapshotFormat::Hdf5 {
            log::warn!(
                "{}: snapshots are written as BINARYPROTO, which Caffe reads too, and not as HDF5",
                path.display()
            );
        }
        let named = |file: &Vec<u8>| {
            let file = path_of(file);
            require!(
                file.exists(),
                "{}: its net {} does not exist; paths count from the working directory",
                path.display(),
                file.display()
            );
            Model::open(file)
        };
        let held = |net: &NetParameter| {
            Ok(Model { path: path.to_owned(), def: upgraded(net.clone()).map_err(in_file(path))? })
        };
        let source = |model: Model, phase: Phase, later| {
            let state = NetState { phase: Some(phase.into()), ..NetState::default() };
            NetSource { state: state.merged(model.def.state.as_ref()).merged(later), model }
        };

        let both: Option<_> = given
            .net
            .iter()
            .map(named)
            .chain(given.net_param.iter().map(held))
            .next()
            .transpose()?;
        let only_train =
            given.train_net.iter().map(named).chain(given.train_net_param.iter().map(held));
        let train = only_train.chain(both.clone().map(Ok)).next().expect("`check` found one")?;
        let only_test =
            given.test_net_param.iter().map(held).chain(given.test_net.iter().map(named));
        let tests =
            only_test.chain(both.into_iter().cycle().map(Ok)).zip(&given.test_iter).enumerate();
        let tests = tests.map(|(i, (net, &batches))| {
            Ok((source(net?, Phase::Test, given.test_state.get(i)), batches as u64))
        });
        Ok(Self {
            train: source(train, Phase::Train, given.train_state.as_ref()),
            tests: tests.collect::<Result<_>>()?,
            snapshot_prefix: match path_of(given.snapshot_prefix()) {
                empty if empty.as_os_str().is_empty() => path.with_extension(""),
                folder if folder.is_dir() => folder.join(path.file_stem().unwrap_or_default()),
                prefix => prefix,
            },
            path: path.to_owned(),
            given,
            method,
        })
    }

    /// The weights that a run starts from, unless it resumes.
    pub fn first_weights(&self, options: &TrainOptions<'_>) -> Vec<PathBuf> {
        if !options.weights.is_empty() {
            return options.weights.clone();
        }
        let files = self.given.weights.iter().flat_map(|list| list.split(|&byte| byte == b','));
        files.map(path_of).collect()
    }

    /// Every input of a run, except the snapshot that it resumes from.
    pub fn inputs(&self, options: &TrainOptions<'_>) -> FileUses<'static> {
        let mut uses = FileUses::default();
        uses.read([&self.path]);
        if options.resume.is_none() {
            uses.read(self.first_weights(options));
        }
        self.train.model.add_inputs(&options.net, &mut uses);
        self.tests.iter().for_each(|(source, _)| source.model.add_inputs(&options.net, &mut uses));
        uses
    }

    /// Names all that is not implemented, of the net that is trained and of those that are tested.
    pub fn check_nets(&self, options: &NetOptions) -> Result<()> {
        let (training, mut refusals) =
            (self.train.state.clone().merged(Some(&options.state())), Refusals::default());
        let tests = self.tests.iter().map(|(source, _)| (source, &source.state));
        let mut uses: Vec<_> = [(&self.train, &training)].into_iter().chain(tests).collect();
        while let Some(&(source, _)) = uses.first() {
            let states: Vec<_> = uses
                .extract_if(.., |(other, _)| {
                    other.model.def == source.model.def || std::ptr::eq(*other, source)
                })
                .map(|it| it.1)
                .collect();
            refusals.add_net(
                &format!("{}: ", source.model.path.display()),
                &source.model.def,
                &states,
            );
        }
        refusals.into_result()
    }

    /// The learning rate, as Caffe's policies give it.
    pub fn rate(&self, iteration: u64) -> f32 {
        let given = &self.given;
        let (gamma, power, now) =
            (f64::from(given.gamma()), f64::from(given.power()), iteration as f64);
        let factor = match given.lr_policy() {
            "step" | "multistep" => gamma.powi(self.steps_taken(iteration)),
            "exp" => gamma.powf(now),
            "inv" => (1.0 + gamma * now).powf(-power),
            "poly" => (1.0 - now / f64::from(given.max_iter())).powf(power),
            "sigmoid" => 1.0 / (1.0 + (-gamma * (now - f64::from(given.stepsize()))).exp()),
            _ => 1.0,
        };
        (f64::from(given.base_lr()) * factor) as f32
    }

    /// How often a stepping policy has lowered the rate.
    pub fn steps_taken(&self, iteration: u64) -> i32 {
        match self.given.lr_policy() {
            "step" => (iteration / self.given.stepsize() as u64) as i32,
            "multistep" => {
                // Caffe takes the values in order, and at most one in an iteration.
                let due = self.given.stepvalue.iter().scan(-1, |last: &mut i64, &value| {
                    *last = i64::from(value).max(*last + 1);
                    Some(*last)
                });
                due.take_while(|&due| due as u64 <= iteration).count() as i32
            }
            _ => 0,
        }
    }
}

pub fn is_due(iteration: u64, interval: i32) -> bool {
    interval > 0 && iteration.is_multiple_of(interval as u64)
}

fn check(given: &SolverParameter) -> Result<Method> {
    let policies = ["fixed", "step", "multistep", "exp", "inv", "poly", "sigmoid"];
    let (policy, regularization) = (given.lr_policy(), given.regularization_type());
    let (method, mut refusals) = (Method::of(given), Refusals::default());
    for (is_set, what) in [
        (method.is_none(), format!("the solver type {:?}", given.r#type())),
        (given.snapshot_diff(), "snapshot_diff".into()),
        (given.debug_info(), "debug_info".into()),
        (
            !["L1", "L2"].contains(&regularization),
            format!("the regularization_type {regularization:?}"),
        ),
        (!policy.is_empty() && !policies.contains(&policy), format!("the lr_policy {policy:?}")),
    ] {
        if is_set {
            refusals.add(what, || "the solver".into());
        }
    }
    let method = refusals.into_result().map(|()| method.expect("others have been refused"))?;
    let has_both = given.net.is_some() || given.net_param.is_some();
    let nets = [
        given.net.is_some(),
        given.net_param.is_some(),
        given.train_net.is_some(),
        given.train_net_param.is_some(),
    ];
    require!(
        nets.iter().filter(|&&is_given| is_given).count() == 1,
        "it needs exactly one of net, net_param, train_net and train_net_param"
    );
    require!(!policy.is_empty(), "it needs an lr_policy: one of {}", policies.join(", "));
    let (tests, test_nets) =
        (given.test_iter.len(), given.test_net.len() + given.test_net_param.len());
    require!(
        tests == test_nets || (has_both && tests > test_nets),
        "it needs one test_iter for each test net"
    );
    require!(
        [0, tests].contains(&given.test_state.len()),
        "it needs one test_state for each test net, or none"
    );

    let counts = [
        ("max_iter", given.max_iter(), 0),
        ("display", given.display(), 0),
        ("snapshot", given.snapshot(), 0),
        ("device_id", given.device_id(), 0),
        ("test_interval", given.test_interval(), i32::from(tests > 0)),
        ("test_iter", given.test_iter.iter().copied().min().unwrap_or(1), 1),
        ("iter_size", given.iter_size(), 1),
        ("average_loss", given.average_loss(), 1),
        ("stepsize", given.stepsize(), i32::from(policy == "step")),
    ];
    for (name, value, least) in counts {
        require!(value >= least, "{name} must be at least {least}, and is {value}");
    }
    let numbers = [
        ("base_lr", given.base_lr()),
        ("gamma", given.gamma()),
        ("power", given.power()),
        ("momentum", given.momentum()),
        ("weight_decay", given.weight_decay()),
    ];
    match numbers.into_iter().find(|(_, value)| !value.is_finite()) {
        Some((name, value)) => {
            Err(invalid(format_args!("{name} must be a finite number, and is {value}")))
        }
        None => method.check(given).map(|()| method),
    }
}
