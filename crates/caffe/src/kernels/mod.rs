//! The kernels of `layers.cl` as safe functions. Only this file knows what kind of device runs them.

use std::cell::OnceCell;
use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use vaddr::{Arg, ByValue, Grid, HostKernel, Kernel, KernelSupport, Result, Stream, VPtr};
use vaddr_tensor::Context;

const SOURCE: &str = concat!(include_str!("on_device.cl"), include_str!("layers.cl"));

/// Fixed, since PoCL compiles again for each new size.
const GROUP: usize = 128;

/// How a window slides along one axis. Each field, and `input + 2 * pad + stride + size`, fits an `int`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Slide {
    pub input: u32,
    pub output: u32,
    pub size: u32,
    pub pad: u32,
    pub stride: u32,
    pub dilation: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Window {
    pub y: Slide,
    pub x: Slide,
}

impl Window {
    /// The pixels of an input plane.
    pub fn inputs(&self) -> usize {
        self.y.input as usize * self.x.input as usize
    }

    /// The pixels of an output plane.
    pub fn outputs(&self) -> usize {
        self.y.output as usize * self.x.output as usize
    }

    pub fn taps(&self) -> usize {
        self.y.size as usize * self.x.size as usize
    }
}

/// A kernel's parameter: what a layer gives, and what a host function then gets.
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
parameter!(for u32: u32 => u32, |&value, _| Arg::from(value));
parameter!(for u64: u64 => u64, |&value, _| Arg::from(value));
parameter!(for Window: Window => ByValue<Window>, |window, _| Arg::value(window));

/// What a kernel's `count` is a count of.
#[derive(PartialEq)]
enum Over {
    Items,
    Rows,
}

/// `name(count over Items|Rows, parameters)`, with the extent in brackets after each pointer.
macro_rules! kernels {
    ($($name:ident($count:ident over $over:ident $(, $arg:ident: $kind:ty $([$extent:expr])?)*);)*) => {
        /// A context with the layers' kernels, each made when it is first used.
        pub struct Kernels {
            pub blas: Context,
            $($name: OnceCell<Kernel>,)*
        }

        #[allow(clippy::too_many_arguments, reason = "they are the kernels' own")]
        impl Kernels {
            pub fn new(blas: Context) -> Self {
                Self { blas, $($name: OnceCell::new(),)* }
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
                let args = [Int::arg(&$count, 0) $(, <$kind>::arg(&$arg, 0 $(+ $extent)?))*];
                // SAFETY: the kernel keeps to the extents stated below, whatever the memory holds.
                unsafe { self.blas.stream().launch(kernel, self.grid($count, Over::$over), &args[..]) }
            })*
        }
    };
}

kernels! {
    copy_rows(n over Rows, len: Int, from: In[(n - 1) * from_step + len], from_step: Int,
        to: Out[(n - 1) * to_step + len], to_step: Int);
    spread(n over Rows, len: Int, period: Int, values: In[period], y: Out[n * len]);
    add_columns(bands over Rows, rows: Int, len: Int, x: In[rows * len], sums: Out[len]);
    add_rows(n over Items, len: Int, x: In[n * len], sums: Out[n]);

    gate(n over Items, slope: f32, signs: In[n], x: In[n], y: Out[n]);
    drop_out(n over Items, first: u64, threshold: u32, scale: f32, x: In[n], y: Out[n]);
    multiply(n over Items, x: In[n], y: Out[n]);
    keep_larger(n over Items, input: Int, x: In[n], y: Out[n], winners: Out<i32>[n]);
    pass_to_winner(n over Items, input: Int, winners: In<i32>[n], dy: In[n], dx: Out[n]);
    descend(n over Items, scale: f32, l1: f32, l2: f32, rate: f32, momentum: f32, gradient: In[n],
        velocity: Out[n], weights: Out[n]);

    unfold_columns(n over Rows, w: Window, images: In[n.div_ceil(w.taps()) * w.inputs()],
        columns: Out[n * w.outputs()]);
    fold_columns(n over Rows, w: Window, columns: In[n.div_ceil(w.y.input as usize) * w.taps() * w.outputs()],
        images: Out[n * w.x.input as usize]);

    pool_largest(n over Rows, w: Window, x: In[n.div_ceil(w.y.output as usize) * w.inputs()],
        y: Out[n * w.x.output as usize], winners: Out<i32>[n * w.x.output as usize]);
    unpool_largest(n over Rows, in_len: Int, out_len: Int, winners: In<i32>[n * out_len],
        dy: In[n * out_len], dx: Out[n * in_len]);
    pool_mean(n over Rows, w: Window, x: In[n.div_ceil(w.y.output as usize) * w.inputs()],
        y: Out[n * w.x.output as usize]);
    unpool_mean(n over Rows, w: Window, dy: In[n.div_ceil(w.y.input as usize) * w.outputs()],
        dx: Out[n * w.x.input as usize]);

    sum_neighbours(n over Rows, channels: Int, height: Int, width: Int, across: Int, within: Int,
        a: In[n.next_multiple_of(channels * height) * width],
        b: In[n.next_multiple_of(channels * height) * width], sums: Out[n * width]);
    normalise(n over Items, k: f32, alpha: f32, beta: f32, x: In[n], factors: Out[n], slopes: Out[n], y: Out[n]);
    normalise_back(n over Items, x: In[n], factors: In[n], dy: In[n], dx: Out[n]);

    softmax(n over Items, classes: Int, inner: Int, x: In[n * classes], y: Out[n * classes]);
    softmax_back(n over Items, classes: Int, inner: Int, y: In[n * classes], dy: In[n * classes],
        dx: Out[n * classes]);
    log_loss(n over Items, classes: Int, inner: Int, ignored: f32, labels: In[n], chances: In[n * classes],
        losses: Out[n]);
    log_loss_back(n over Items, classes: Int, inner: Int, ignored: f32, divisor: f32, labels: In[n],
        chances: In[n * classes], dy: In[1], dx: Out[n * classes]);
    find_hits(n over Items, classes: Int, inner: Int, ignored: f32, top_k: Int, labels: In[n],
        scores: In[n * classes], hits: Out[n]);
}

impl Kernels {
    /// Adds the `rows` rows of `x` to `sums`.
    pub fn add_to_row(&self, rows: usize, len: usize, x: VPtr<f32>, sums: VPtr<f32>) -> Result<()> {
        self.add_columns(len.div_ceil(64), rows, len, x, sums)
    }

    /// How many elements a layer should work on at a time: what a CPU's cache holds, or a GPU needs.
    pub fn working_set(&self) -> usize {
        if self.blas.device().properties().is_cpu { 128 << 10 } else { 16 << 20 }
    }

    fn lanes(&self) -> usize {
        if self.blas.device().properties().is_cpu { 1 } else { 16 }
    }

    fn grid(&self, count: usize, over: Over) -> Grid {
        let items = if over == Over::Rows { count * self.lanes() } else { count };
        Grid::new([items.next_multiple_of(GROUP)]).with_local([GROUP])
    }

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
            _ => device.compile(SOURCE, &format!("-DLANES={}", self.lanes()), name),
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
        self.blas.axpy(alpha, vaddr_tensor::Vector::new(x, len), vaddr_tensor::Vector::new(y, len))
    }

    /// Does nothing where a blob shares its memory with another.
    pub fn copy(&self, len: usize, from: VPtr<f32>, to: VPtr<f32>) -> Result<()> {
        if from == to { Ok(()) } else { self.stream().copy(to, from, len) }
    }
}
