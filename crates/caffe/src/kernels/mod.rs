//! The kernels of the `.cl` files as safe functions. Only this file knows what kind of device runs them.

mod shapes;

use std::cell::OnceCell;
use std::marker::PhantomData;

use bytemuck::Pod;
use vaddr::{Arg, ByValue, Device, Grid, HostKernel, Kernel, KernelSupport, Result, Stream, VPtr};
use vaddr_tensor::Context;

pub use shapes::{Channels, Rates, Slide, Window};

const SOURCE: &str = concat!(
    include_str!("on_device.cl"),
    include_str!("common.cl"),
    include_str!("channels.cl"),
    include_str!("losses.cl"),
    include_str!("pointwise.cl"),
    include_str!("solvers.cl"),
    include_str!("windows.cl"),
);

/// The work-items in a group on a GPU.
const GROUP: usize = 128;

/// How work is cut up for a kind of device.
#[derive(Clone, Copy)]
pub struct Tuning {
    /// The workers that share a row.
    pub lanes: usize,
    /// The elements that a layer should work on at a time: enough to fill a CPU's cache, or to keep a GPU busy.
    pub working_set: usize,
    /// Whether a launch takes so long that it pays to batch small products, and to add up their results afterwards.
    pub has_dear_launches: bool,
    cores: usize,
}

impl Tuning {
    fn of(device: &Device) -> Self {
        let properties = device.properties();
        let (has_dear_launches, cores) = (
            properties.kernels != KernelSupport::Host,
            properties.compute_units.unwrap_or(1) as usize,
        );
        let (lanes, working_set) = match (properties.is_cpu, has_dear_launches) {
            (true, false) => (1, 128 << 10),
            (true, true) => (1, 512 << 10),
            (false, _) => (16, 16 << 20),
        };
        Self { lanes, working_set, has_dear_launches, cores }
    }

    /// The size of a work-group is fixed, since PoCL compiles again for each new one.
    fn grid(&self, count: usize, over: Over) -> Grid {
        if self.lanes == 1 {
            let most = if over == Over::Items { count.div_ceil(4096) } else { count };
            // A work-item is the least that a launch can be divided into, so none takes much more than a MiB of an array.
            return Grid::new([most.min((4 * self.cores.max(1)).max(count >> 18))]).with_local([1]);
        }
        let workers = match over {
            Over::Items | Over::Samples => count,
            Over::Rows => count * self.lanes,
            Over::Groups => count * GROUP,
        };
        Grid::new([workers.next_multiple_of(GROUP)]).with_local([GROUP])
    }

    /// Whether kernels need many work-items, with little for each to do.
    pub fn is_gpu(&self) -> bool {
        self.lanes > 1
    }

    /// The rows of a kernel that adds to the pixels of `planes`.
    pub fn strips(&self, planes: usize, window: &Window) -> usize {
        planes * if self.lanes == 1 { 1 } else { window.y.input as usize }
    }
}

/// A kernel's parameter: the type that a layer passes, and the type that a host function receives.
pub trait Parameter {
    type Given;
    type OnHost;
    fn arg(given: &Self::Given, extent: usize) -> Arg<'_>;
}

pub struct In<T = f32>(PhantomData<T>);
pub struct Out<T = f32>(PhantomData<T>);
pub struct Int;

macro_rules! parameter {
    ($([$($generic:tt)*])? for $kind:ty: $given:ty => $on_host:ty, $arg:expr) => {
        impl$(<$($generic)*>)? Parameter for $kind {
            type Given = $given;
            type OnHost = $on_host;
            fn arg(given: &$given, extent: usize) -> Arg<'_> {
                $arg(given, extent)
            }
        }
    };
}

parameter!([T: Pod] for In<T>: VPtr<T> => *const T, |&ptr, len| Arg::reads(ptr, len));
parameter!([T: Pod] for Out<T>: VPtr<T> => *mut T, |&ptr, len| Arg::writes(ptr, len));
parameter!(for Int: usize => i32, |&len, _| i32::try_from(len).expect("shapes fit an int").into());
parameter!(for f32: f32 => f32, |&value, _| Arg::from(value));
parameter!(for bool: bool => i32, |&flag, _| Arg::from(i32::from(flag)));
parameter!(for u32: u32 => u32, |&value, _| Arg::from(value));
parameter!(for u64: u64 => u64, |&value, _| Arg::from(value));
parameter!(for Window: Window => ByValue<Window>, |window, _| Arg::value(window));
parameter!(for Channels: Channels => ByValue<Channels>, |channels, _| Arg::value(channels));
parameter!(for Rates: Rates => ByValue<Rates>, |rates, _| Arg::value(rates));

/// The unit of a kernel's `count`.
#[derive(PartialEq)]
enum Over {
    Items,
    Samples,
    Rows,
    Groups,
}

/// `name(count over Items|Samples|Rows|Groups, parameters)`, with the extent in brackets after each pointer. An extent can use the
/// [`Tuning`], by the name that comes first.
macro_rules! kernels {
    ($tuning:ident; $($name:ident($count:ident over $over:ident $(, $arg:ident: $kind:ty $([$extent:expr])?)*);)*) => {
        /// A context with the layers' kernels, each made when it is first used.
        pub struct Kernels {
            pub blas: Context,
            pub tuning: Tuning,
            $($name: OnceCell<Kernel>,)*
        }

        #[allow(clippy::too_many_arguments, reason = "they are the kernels' own")]
        impl Kernels {
            pub fn new(blas: Context) -> Self {
                Self { tuning: Tuning::of(blas.device()), blas, $($name: OnceCell::new(),)* }
            }

            $(pub fn $name(&self, $count: usize $(, $arg: <$kind as Parameter>::Given)*) -> Result<()> {
                unsafe extern "C" {
                    #[link_name = concat!("vaddr_caffe_", stringify!($name))]
                    fn compiled(count: i32 $(, $arg: <$kind as Parameter>::OnHost)*);
                }
                let on_host = |_: &Grid, count: i32 $(, $arg: <$kind as Parameter>::OnHost)*| {
                    // SAFETY: only the launch below calls this, with pointers that it has checked.
                    unsafe { compiled(count $(, $arg)*) }
                };
                let kernel = self.made(&self.$name, stringify!($name), on_host)?;
                let $tuning = &self.tuning;
                let args = [Int::arg(&$count, 0) $(, <$kind>::arg(&$arg, 0 $(+ $extent)?))*];
                // SAFETY: the kernel keeps to the extents stated below, whatever the memory holds.
                unsafe { self.blas.stream().launch(kernel, $tuning.grid($count, Over::$over), &args[..]) }
            })*
        }
    };
}

kernels! {
    t;
    copy_rows(n over Rows, len: Int, from: In[(n - 1) * from_step + len], from_step: Int,
        to: Out[(n - 1) * to_step + len], to_step: Int);
    spread(n over Rows, len: Int, period: Int, values: In[period], y: Out[n * len]);
    add_columns(bands over Rows, rows: Int, len: Int, x: In[rows * len], sums: Out[len]);

    sum_slabs(n over Rows, s: Channels, is_centred: bool, centres: In[s.channels()], ceiling: f32,
        a: In[s.elements()], b: In[s.elements()], partials: Out[s.partials(t.lanes)]);
    fold_slabs(n over Items, s: Channels, partials: Out[s.partials(t.lanes)]);
    take_totals(n over Samples, s: Channels, which: Int, divisor: f32, adds: bool,
        partials: In[s.partials(t.lanes)], sums: Out[n]);
    scale_rows(n over Rows, s: Channels, has_factors: bool, factors: In[s.channels()], has_shifts: bool,
        shifts: In[s.channels()], x: In[s.elements()], y: Out[s.elements()]);
    leak_rows(n over Rows, s: Channels, slopes: In[s.channels()], signs: In[s.elements()], x: In[s.elements()],
        y: Out[s.elements()]);
    note_batch(n over Samples, s: Channels, eps: f32, memory: f32, partials: In[s.partials(t.lanes)], means: Out[n],
        variances: Out[n], weight: Out[1], factors: Out[n], shifts: Out[n]);
    recall_batches(n over Samples, eps: f32, means: In[n], variances: In[n], weight: In[1], factors: Out[n],
        shifts: Out[n]);
    normalise_batch_back(n over Rows, s: Channels, drifts: In[s.channels()], spreads: In[s.channels()],
        factors: In[s.channels()], y: In[s.elements()], dy: In[s.elements()], dx: Out[s.elements()]);
    sum_neighbours(n over Rows, channels: Int, height: Int, width: Int, across: Int, within: Int,
        a: In[n.next_multiple_of(channels * height) * width],
        b: In[n.next_multiple_of(channels * height) * width], sums: Out[n * width]);
    normalise(n over Items, k: f32, alpha: f32, beta: f32, x: In[n], factors: Out[n], slopes: Out[n], y: Out[n]);
    normalise_by_roots(n over Items, k: f32, alpha: f32, beta: f32, x: In[n], factors: Out[n], slopes: Out[n],
        y: Out[n]);
    normalise_back(n over Items, x: In[n], factors: In[n], dy: In[n], dx: Out[n]);

    take_mean(n over Samples, s: Channels, fixed: f32, partials: In[s.partials(t.lanes)], divisor: Out[n],
        mean: Out[n]);
    loss_back(n over Items, sign: f32, divisor: In[1], dy: In[1], slopes: In[n], dx: Out[n]);
    squared_loss(n over Items, a: In[n], b: In[n], slopes: Out[n], counted: Out[n], values: Out[n]);
    cross_entropy_loss(n over Samples, ignored: f32, scores: In[n], targets: In[n], slopes: Out[n], counted: Out[n],
        values: Out[n]);
    contrastive_loss(n over Samples, len: Int, margin: f32, is_legacy: bool, a: In[n * len], b: In[n * len],
        similar: In[n], slopes: Out[n * len], counted: Out[n], values: Out[n]);
    softmax_wide(n over Groups, classes: Int, inner: Int, x: In[n * classes], y: Out[n * classes]);
    softmax_wide_back(n over Groups, classes: Int, inner: Int, y: In[n * classes], dy: In[n * classes],
        dx: Out[n * classes]);
    softmax_narrow(n over Samples, classes: Int, inner: Int, x: In[n * classes], y: Out[n * classes]);
    softmax_narrow_back(n over Samples, classes: Int, inner: Int, y: In[n * classes], dy: In[n * classes],
        dx: Out[n * classes]);
    log_loss(n over Samples, classes: Int, inner: Int, ignored: f32, labels: In[n], slopes: Out[n * classes],
        counted: Out[n], values: Out[n]);
    find_hits(n over Samples, classes: Int, inner: Int, ignored: f32, top_k: Int, labels: In[n],
        scores: In[n * classes], counted: Out[n], values: Out[n]);

    rectify(n over Items, slope: f32, x: In[n], y: Out[n]);
    rectify_back(n over Items, slope: f32, x: In[n], dy: In[n], dx: Out[n]);
    logistic(n over Items, unused: f32, x: In[n], y: Out[n]);
    logistic_back(n over Items, unused: f32, y: In[n], dy: In[n], dx: Out[n]);
    squash(n over Items, unused: f32, x: In[n], y: Out[n]);
    squash_back(n over Items, unused: f32, y: In[n], dy: In[n], dx: Out[n]);
    drop_out(n over Items, first: u64, threshold: u32, scale: f32, x: In[n], y: Out[n]);
    combine(n over Items, a: f32, x: In[n], b: f32, y: In[n], sums: Out[n]);
    multiply(n over Items, x: In[n], y: Out[n]);
    keep_larger(n over Items, input: Int, x: In[n], y: Out[n], winners: Out<i32>[n]);
    pass_to_winner(n over Items, input: Int, winners: In<i32>[n], dy: In[n], dx: Out[n]);

    sgd(n over Items, r: Rates, gradient: In[n], first: Out[n], second: Out[n], weights: Out[n]);
    nesterov(n over Items, r: Rates, gradient: In[n], first: Out[n], second: Out[n], weights: Out[n]);
    ada_grad(n over Items, r: Rates, gradient: In[n], first: Out[n], second: Out[n], weights: Out[n]);
    rms_prop(n over Items, r: Rates, gradient: In[n], first: Out[n], second: Out[n], weights: Out[n]);
    ada_delta(n over Items, r: Rates, gradient: In[n], first: Out[n], second: Out[n], weights: Out[n]);
    adam(n over Items, r: Rates, gradient: In[n], first: Out[n], second: Out[n], weights: Out[n]);

    unfold_columns(n over Rows, w: Window, images: In[n.div_ceil(w.taps()) * w.inputs()],
        columns: Out[n * w.outputs()]);
    unfold_elements(n over Items, w: Window, images: In[n.div_ceil(w.taps() * w.outputs()) * w.inputs()], columns: Out[n]);
    fold_columns(strips over Rows, planes: Int, w: Window, columns: Out[planes * w.taps() * w.outputs()],
        images: Out[planes * w.inputs()]);
    convolve_planes(n over Rows, filters: Int, each: Int, w: Window, adds: bool, weights: In[filters * w.taps()],
        images: In[n.div_ceil(each) * w.inputs()], outputs: Out[n * w.outputs()]);
    deconvolve_planes(strips over Rows, planes: Int, filters: Int, each: Int, w: Window,
        weights: In[filters * w.taps()], outputs: In[planes * each * w.outputs()], images: Out[planes * w.inputs()]);
    correlate_planes(n over Rows, each: Int, w: Window, images: In[n.div_ceil(each * w.taps()) * w.inputs()],
        outputs: In[n.div_ceil(w.taps()) * w.outputs()], lines: Out[n * w.x.output as usize]);

    pool_largest(n over Rows, w: Window, x: In[n.div_ceil(w.y.output as usize) * w.inputs()],
        y: Out[n * w.x.output as usize], winners: Out<i32>[n * w.x.output as usize]);
    unpool_largest(n over Rows, in_len: Int, out_len: Int, winners: In<i32>[n * out_len],
        dy: In[n * out_len], dx: Out[n * in_len]);
    unpool_pixels(n over Items, w: Window, winners: In<i32>[n.div_ceil(w.inputs()) * w.outputs()],
        dy: In[n.div_ceil(w.inputs()) * w.outputs()], dx: Out[n]);
    pool_mean(n over Rows, w: Window, x: In[n.div_ceil(w.y.output as usize) * w.inputs()],
        y: Out[n * w.x.output as usize]);
    unpool_mean(n over Rows, w: Window, dy: In[n.div_ceil(w.y.input as usize) * w.outputs()],
        dx: Out[n * w.x.input as usize]);
}

impl Kernels {
    fn made<'a, Params>(
        &self,
        slot: &'a OnceCell<Kernel>,
        name: &str,
        on_host: impl HostKernel<Params>,
    ) -> Result<&'a Kernel> {
        if let Some(kernel) = slot.get() {
            return Ok(kernel);
        }
        let device = self.blas.device();
        let kernel = match device.properties().kernels {
            KernelSupport::Host => device.host_kernel(name, on_host),
            _ => device.compile(
                SOURCE,
                &format!("-DLANES={} -DGROUP={GROUP}", self.tuning.lanes),
                name,
            ),
        }?;
        Ok(slot.get_or_init(|| kernel))
    }
}

impl Kernels {
    pub fn stream(&self) -> &Stream {
        self.blas.stream()
    }

    /// `y += alpha * x`.
    pub fn add(&self, len: usize, alpha: f32, x: VPtr<f32>, y: VPtr<f32>) -> Result<()> {
        self.combine(len, alpha, x, 1.0, y, y)
    }

    /// Adds the `rows` rows of `x` to `sums`.
    pub fn add_to_row(&self, rows: usize, len: usize, x: VPtr<f32>, sums: VPtr<f32>) -> Result<()> {
        self.add_columns(len.div_ceil(64), rows, len, x, sums)
    }

    /// Leaves the partial sums of `a` and of `a * b` for each channel.
    pub fn sum_channels(
        &self,
        s: Channels,
        a: VPtr<f32>,
        b: VPtr<f32>,
        partials: VPtr<f32>,
    ) -> Result<()> {
        self.sum_products(s, None, f32::INFINITY, [a, b], partials)
    }

    /// The same, with `centres` taken from both, and with `b` cut off at `ceiling`.
    pub fn sum_products(
        &self,
        s: Channels,
        centres: Option<VPtr<f32>>,
        ceiling: f32,
        [a, b]: [VPtr<f32>; 2],
        partials: VPtr<f32>,
    ) -> Result<()> {
        self.sum_slabs(
            s.summed_rows(),
            s,
            centres.is_some(),
            centres.unwrap_or(a),
            ceiling,
            a,
            b,
            partials,
        )?;
        if self.tuning.is_gpu() && s.summed_rows() > s.channels() {
            self.fold_slabs(2 * self.tuning.lanes * s.channels(), s, partials)?;
        }
        Ok(())
    }

    /// Whether a sample's classes are worth a group. Where they lie apart, neighbouring samples read better side by side.
    fn is_wide(&self, classes: usize, inner: usize) -> bool {
        self.tuning.is_gpu() && classes >= GROUP / 4 && inner < GROUP / 4
    }

    pub fn softmax(
        &self,
        samples: usize,
        classes: usize,
        inner: usize,
        x: VPtr<f32>,
        y: VPtr<f32>,
    ) -> Result<()> {
        let kernel =
            if self.is_wide(classes, inner) { Self::softmax_wide } else { Self::softmax_narrow };
        kernel(self, samples, classes, inner, x, y)
    }

    pub fn softmax_back(
        &self,
        samples: usize,
        classes: usize,
        inner: usize,
        y: VPtr<f32>,
        dy: VPtr<f32>,
        dx: VPtr<f32>,
    ) -> Result<()> {
        let kernel = if self.is_wide(classes, inner) {
            Self::softmax_wide_back
        } else {
            Self::softmax_narrow_back
        };
        kernel(self, samples, classes, inner, y, dy, dx)
    }

    /// Adds the sum of each channel of `x` to `sums`.
    pub fn add_channels(
        &self,
        s: Channels,
        x: VPtr<f32>,
        partials: VPtr<f32>,
        sums: VPtr<f32>,
    ) -> Result<()> {
        self.sum_channels(s, x, x, partials)?;
        self.take_totals(s.channels(), s, 0, 1.0, true, partials, sums)
    }

    /// `y = x * factors + shifts`, with one of each for a channel.
    pub fn scale(
        &self,
        s: Channels,
        [factors, shifts]: [Option<VPtr<f32>>; 2],
        x: VPtr<f32>,
        y: VPtr<f32>,
    ) -> Result<()> {
        let Some(either) = factors.or(shifts) else { return self.copy(s.elements(), x, y) };
        self.scale_rows(
            s.rows(),
            s,
            factors.is_some(),
            either,
            shifts.is_some(),
            shifts.unwrap_or(either),
            x,
            y,
        )
    }

    /// Does nothing where a blob shares its memory with another.
    pub fn copy(&self, len: usize, from: VPtr<f32>, to: VPtr<f32>) -> Result<()> {
        if from == to { Ok(()) } else { self.stream().copy(to, from, len) }
    }
}
