//! Runs contenders in turn under criterion, and tabulates their ratios.

use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, Throughput};

pub enum Target {
    /// The peer's time over vaddr's.
    FasterBy(f64),
    /// vaddr's time over the peer's.
    TimeAtMost(f64),
    /// vaddr's time over the peer's, with nothing to meet.
    Report,
}

/// Runs one batch, and returns the time of the part that counts.
pub type Batch<'a> = &'a mut dyn FnMut() -> Duration;

pub struct Peer<'a>(pub &'a str, pub Target, pub Batch<'a>);

pub struct Table {
    criterion: Criterion,
    rows: Vec<String>,
    notes: Vec<String>,
}

pub fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// The 10th, 50th and 90th percentiles.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut sorted: Vec<f64> = values.collect();
    sorted.sort_by(f64::total_cmp);
    [1, 5, 9].map(|tenths| sorted[sorted.len() * tenths / 10])
}

impl Table {
    pub fn from_args() -> Self {
        Self::sampling(40, Duration::from_secs(4))
    }

    /// For many measures, or slow ones.
    pub fn brief() -> Self {
        Self::sampling(15, Duration::from_millis(800))
    }

    fn sampling(samples: usize, time: Duration) -> Self {
        let criterion = Criterion::default().sample_size(samples).warm_up_time(time / 4);
        let criterion = criterion.measurement_time(time).configure_from_args();
        Self { criterion, rows: Vec::new(), notes: Vec::new() }
    }

    /// Whether the command line's filter, as plain text, leaves a measure in.
    pub fn wants(&self, name: &str) -> bool {
        let filter = std::env::args().skip(1).find(|arg| !arg.starts_with('-'));
        filter.is_none_or(|filter| name.contains(&filter))
    }

    /// Each batch does `operations`.
    pub fn compare(
        &mut self,
        name: &str,
        operations: usize,
        ours: Batch<'_>,
        peers: &mut [Peer<'_>],
    ) {
        let mut samples: Vec<Vec<f64>> = Vec::new();
        let mut group = self.criterion.benchmark_group(name);
        group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements(operations as u64));
        group.bench_function("vaddr", |bencher| {
            bencher.iter_custom(|batches| {
                let run = |batch: Batch<'_>| {
                    // The first batch refills the caches that the previous contender used.
                    batch();
                    (0..batches).map(|_| batch()).sum::<Duration>()
                };
                let own = run(ours);
                let all = [own].into_iter().chain(peers.iter_mut().map(|peer| run(peer.2)));
                samples.push(
                    all.map(|time| time.as_nanos() as f64 / (batches as usize * operations) as f64)
                        .collect(),
                );
                own
            });
        });
        group.finish();
        self.tabulate(name, &samples, peers);
    }

    /// Like [`Self::compare`], for one operation that takes too long for criterion's samples.
    pub fn compare_slow(&mut self, name: &str, ours: Batch<'_>, peer: Peer<'_>) {
        let turn = |_| [ours(), peer.2()].map(|time| time.as_nanos() as f64).to_vec();
        // The first turn only warms up.
        let samples: Vec<_> = (0..12).map(turn).collect();
        self.tabulate(name, &samples[1..], &[peer]);
    }

    fn tabulate(&mut self, name: &str, samples: &[Vec<f64>], peers: &[Peer<'_>]) {
        // Empty if a filter left this measure out.
        if samples.is_empty() {
            return;
        }
        for (index, Peer(peer, target, _)) in peers.iter().enumerate() {
            let [own, theirs] =
                [0, index + 1].map(|column| spread(samples.iter().map(|sample| sample[column]))[1]);
            let faster = matches!(target, Target::FasterBy(_));
            let [low, ratio, high] = spread(
                samples
                    .iter()
                    .map(|s| if faster { s[index + 1] / s[0] } else { s[0] / s[index + 1] }),
            );
            let verdict = |met: bool| if met { "met" } else { "MISSED" };
            let target = match *target {
                Target::FasterBy(least) => format!("at least {least}: {}", verdict(ratio >= least)),
                Target::TimeAtMost(most) => format!("at most {most}: {}", verdict(ratio <= most)),
                Target::Report => "none".to_owned(),
            };
            let unit = if faster { "the rate" } else { "the time" };
            self.rows.push(format!(
                "| {name} | {own:.1} | {peer} | {theirs:.1} | {ratio:.2}× {unit} ({low:.2} to {high:.2}) | {target} |"
            ));
        }
    }

    /// Runs `measure` once, unless a filter leaves it out, and keeps its result as a note.
    pub fn once(&mut self, name: &str, measure: impl FnOnce() -> String) {
        if self.wants(name) {
            self.notes.push(format!("{name}: {}", measure()));
        }
    }

    pub fn print(self) {
        println!(
            "\n| Measure | vaddr, ns | Peer | Peer, ns | Ratio (10th to 90th percentile) | Target |"
        );
        println!(
            "|---|---|---|---|---|---|\n{}\n\n{}",
            self.rows.join("\n"),
            self.notes.join("\n")
        );
    }
}
