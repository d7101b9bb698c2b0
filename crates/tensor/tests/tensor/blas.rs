//! Every routine against the host's result. All operands stand at odd offsets in one allocation, and all of
//! that is compared, so every element outside a result is a canary. Small integers keep every sum exact.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt::Debug;

use vaddr::{Allocation, ErrorKind, KernelSupport, VPtr};
use vaddr_tensor::ndarray::Array2;
use vaddr_tensor::{Context, GemmEngine, Matrix, Real, Vector};

use crate::{assert_refused, contexts};

pub trait Number: Real + From<f32> + Into<f64> + Debug {
    fn of(value: f64) -> Self;
}

impl Number for f32 {
    fn of(value: f64) -> Self {
        value as f32
    }
}

impl Number for f64 {
    fn of(value: f64) -> Self {
        value
    }
}

struct Arena<T> {
    context: Context,
    device: Allocation<T>,
    host: Vec<f64>,
}

impl<T: Number> Arena<T> {
    fn new(context: &Context, len: usize, prepare: impl FnOnce(&mut [f64])) -> Self {
        let mut random = fastrand::Rng::with_seed(len as u64);
        let mut host: Vec<f64> = (0..len).map(|_| random.i8(-4..=4).into()).collect();
        prepare(&mut host);
        let device =
            context.stream().upload(&host.iter().map(|&value| T::of(value)).collect::<Vec<_>>());
        Self { context: context.clone(), device: device.unwrap(), host }
    }

    #[track_caller]
    fn compare(&self, what: impl Debug) {
        let found = self.context.stream().read_vec(&self.device, self.host.len()).unwrap();
        let wrong =
            found.iter().zip(&self.host).position(|(&found, &expected)| found.into() != expected);
        assert_eq!(wrong, None, "{what:?} in {} on {:?}", std::any::type_name::<T>(), self.context);
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Placed {
    pub start: usize,
    /// After any transposition.
    pub shape: [usize; 2],
    pub transposed: bool,
    pub leading: usize,
    pub batch_stride: usize,
}

impl Placed {
    pub fn new(start: usize, shape: [usize; 2], transposed: bool, padding: usize) -> Self {
        let [rows, columns] = if transposed { [shape[1], shape[0]] } else { shape };
        Self {
            start,
            shape,
            transposed,
            leading: columns + padding,
            batch_stride: rows * (columns + padding) + padding,
        }
    }

    pub fn at(&self, batch: usize, row: usize, column: usize) -> usize {
        let (row, column) = if self.transposed { (column, row) } else { (row, column) };
        self.start + batch * self.batch_stride + row * self.leading + column
    }

    pub fn matrix<T>(&self, base: VPtr<T>) -> Matrix<T> {
        let [rows, columns] =
            if self.transposed { [self.shape[1], self.shape[0]] } else { self.shape };
        let matrix =
            Matrix::new(base + self.start, rows, columns).with_leading_dimension(self.leading);
        let matrix = matrix.with_batch_stride(self.batch_stride);
        if self.transposed { matrix.transposed() } else { matrix }
    }
}

fn check_product<T: Number>(
    context: &Context,
    count: usize,
    [alpha, beta]: [f64; 2],
    [a, b, c]: [Placed; 3],
) {
    let [m, n] = c.shape;
    let results = || (0..count * m * n).map(|i| (i / (m * n), i / n % m, i % n));
    let end = |placed: &Placed| placed.at(count, placed.shape[0], placed.shape[1]) + 9;
    let len = [a, b, c].iter().map(end).max().unwrap();
    let is_apart = c.start > a.start.max(b.start) + 2;
    let mut arena = Arena::<T>::new(context, len, |host| {
        if beta == 0.0 && is_apart {
            results().for_each(|(batch, i, j)| host[c.at(batch, i, j)] = f64::NAN);
        }
    });
    let gather = |placed: Placed, batch| {
        Array2::from_shape_fn(placed.shape, |(i, j)| arena.host[placed.at(batch, i, j)])
    };
    let sums: Vec<_> = (0..count).map(|batch| gather(a, batch).dot(&gather(b, batch))).collect();
    for (batch, i, j) in results() {
        let out = &mut arena.host[c.at(batch, i, j)];
        *out = alpha * sums[batch][[i, j]] + if beta == 0.0 { 0.0 } else { beta * *out };
    }
    let [left, right, out] = [a, b, c].map(|placed| placed.matrix(arena.device.ptr()));
    context.gemm_batched(count, T::of(alpha), left, right, T::of(beta), out).unwrap();
    arena.compare((count, alpha, beta, a, b, c));
}

/// Each shape with all eight transposes. Counts, scalars and padding vary along the way.
fn check_shapes<T: Number>(context: &Context, shapes: &[[usize; 3]]) {
    let mut random = fastrand::Rng::with_seed(1);
    for (&[m, n, k], form) in shapes.iter().flat_map(|shape| (0..8).map(move |form| (shape, form)))
    {
        let (count, padding) = (random.choice([1, 1, 3]).unwrap(), random.choice([0, 3]).unwrap());
        let mut a = Placed::new(3, [m, k], form & 1 != 0, padding);
        let b =
            Placed::new((a.start + count * a.batch_stride + 6) | 1, [k, n], form & 2 != 0, padding);
        let c =
            Placed::new((b.start + count * b.batch_stride + 6) | 1, [m, n], form & 4 != 0, padding);
        if random.u8(..4) == 0 {
            a.batch_stride = 0;
        }
        let scalars = random.choice([[1.0, 0.0], [2.0, 0.0], [-1.0, 1.0], [0.5, -2.0]]).unwrap();
        check_product::<T>(context, count, scalars, [a, b, c]);
    }
}

fn own_engines() -> impl Iterator<Item = Context> {
    use GemmEngine::*;
    contexts().flat_map(|context| {
        let engines = match context.device().properties().kernels {
            KernelSupport::Host => vec![Host],
            KernelSupport::OpenClC => vec![RegisterTiled, LocalTiled],
            _ => vec![LocalTiled],
        };
        engines
            .into_iter()
            .map(move |engine| Context::with_engine(context.stream(), engine).unwrap())
    })
}

fn library_of(context: &Context) -> GemmEngine {
    match context.device().properties().kernels {
        KernelSupport::Host => GemmEngine::Host,
        KernelSupport::OpenClC => GemmEngine::ClBlast,
        _ => GemmEngine::CuBlas,
    }
}

fn libraries() -> impl Iterator<Item = Context> {
    // A machine with a GPU need not have the libraries. Here they must be there.
    let is_elsewhere =
        std::env::var_os("VADDR_TEST_CUDA").is_some_and(|driver| driver == "hardware");
    contexts().filter_map(move |context| {
        match Context::with_engine(context.stream(), library_of(&context)) {
            Err(error) if is_elsewhere => {
                let _ = std::io::Write::write_all(
                    &mut std::io::stderr(),
                    format!("NOT RUN: {error}\n").as_bytes(),
                );
                None
            }
            made => Some(made.unwrap()),
        }
    })
}

/// Makes two tests of each function. CLBlast takes a minute to compile its kernels, so the short run leaves out the second.
macro_rules! on_every_engine {
    ($($check:ident),*) => {
        mod own_engines {
            $(#[test] fn $check() { super::$check(super::own_engines()) })*
        }

        mod libraries {
            $(#[test] fn $check() { super::$check(super::libraries()) })*
        }
    };
}

on_every_engine!(
    products_of_every_form,
    large_batches_keep_to_their_offsets_and_strides,
    empty_sums_overlaps_and_interleaved_results,
    gemv_with_steps_and_a_transpose,
    every_extent_is_checked_before_anything_runs
);

/// `scripts/gpu-check` runs this to tell whether the other tests could use the library.
#[test]
fn the_vendor_library_starts() {
    for context in contexts() {
        let engine = library_of(&context);
        let context = Context::with_engine(context.stream(), engine).unwrap_or_else(|error| {
            panic!("{engine:?} cannot start on {}: {error}", context.device())
        });
        // A library builds its kernels at its first product, which can fail too.
        let placed = [1, 11, 21].map(|start| Placed::new(start, [2, 2], false, 1));
        check_product::<f32>(&context, 1, [1.0, 0.0], placed);
    }
}

fn products_of_every_form(contexts: impl Iterator<Item = Context>) {
    let shapes = [
        [1, 1, 1],
        [1, 37, 5],
        [29, 1, 300],
        [2, 2, 1],
        [7, 17, 33],
        [8, 47, 16],
        [13, 64, 129],
        [66, 131, 40],
        [521, 20, 3],
        [197, 147, 259],
    ];
    for context in contexts {
        check_shapes::<f32>(&context, &shapes);
        check_shapes::<f64>(&context, &shapes[1..8]);
    }
}

/// Lengths on both sides of each kernel's steps, and beyond the length that a work-item keeps.
#[test]
fn products_of_one_row_or_column_on_every_engine() {
    let shapes = [[1, 70, 67], [135, 1, 9], [1, 3, 4200], [4200, 1, 3], [1, 1, 130]];
    for context in own_engines() {
        check_shapes::<f32>(&context, &shapes);
        check_shapes::<f64>(&context, &shapes[..2]);
    }
}

/// Two products of dense matrices, with gaps between them. Libraries have paths of their own for
/// dense operands whose sides are multiples of their tiles. Bits 0 to 2 of `form` transpose a, b and c.
fn check_dense_batch<T: Number>(context: &Context, [m, n, k]: [usize; 3], form: u8) {
    let mut next = 3;
    let placed = [([m, k], 1), ([k, n], 2), ([m, n], 4)].map(|(shape, bit)| {
        let batch_stride = shape[0] * shape[1] + 5;
        let placed = Placed { batch_stride, ..Placed::new(next, shape, form & bit != 0, 0) };
        next += 2 * batch_stride + 6;
        placed
    });
    check_product::<T>(context, 2, [2.0, f64::from(form % 2)], placed);
}

fn large_batches_keep_to_their_offsets_and_strides(contexts: impl Iterator<Item = Context>) {
    let is_stand_in = std::env::var_os("VADDR_STAND_IN").is_some();
    for context in contexts {
        let shape = match context.engine() {
            // CLBlast changes its method at a size that it tunes for each device: up to 1984 on GPUs.
            GemmEngine::ClBlast if context.device().properties().is_cpu => [1024; 3],
            GemmEngine::ClBlast | GemmEngine::CuBlas if !is_stand_in => [2048; 3],
            // Beyond every block size of our own engines and of `matrixmultiply`.
            GemmEngine::Host | GemmEngine::RegisterTiled => [576, 1088, 320],
            // These have no block larger than 64.
            _ => [128, 192, 128],
        };
        check_dense_batch::<f32>(&context, shape, 1);
        check_dense_batch::<f64>(&context, shape, 0);
    }
}

/// Gives CLBlast other parameters for one of its kernels, on the context's device.
fn tune_clblast<T>(context: &Context, kernel: &CStr, parameters: &[(&CStr, usize)]) {
    #[rustfmt::skip]
    type Override = unsafe extern "C" fn(
        *mut c_void, *const c_char, c_int, usize, *const *const c_char, *const usize,
    ) -> c_int;
    let (names, values): (Vec<_>, Vec<_>) =
        parameters.iter().map(|(name, value)| (name.as_ptr(), value)).unzip();
    let (device, bits) = (context.device().properties().raw_device.as_ptr(), 8 * size_of::<T>());
    // SAFETY: the type is that of CLBlast's header, and both arrays have the stated length.
    let status = unsafe {
        let library = libloading::Library::new("libclblast.so.1").unwrap();
        let set = library.get::<Override>(b"CLBlastOverrideParameters").unwrap();
        set(device, kernel.as_ptr(), bits as c_int, names.len(), names.as_ptr(), values.as_ptr())
    };
    assert_eq!(status, 0);
}

/// Several GPUs use `GEMMK=1`, which writes a row-major result in place, and treat 64 as large.
/// CLBlast keeps its parameters by device, so on a sub-device they reach no other test.
pub fn check_clblast_tuned_for_a_gpu() {
    let stream = vaddr::Device::open("opencl:0.0").unwrap().stream().unwrap();
    let context = Context::with_engine(&stream, GemmEngine::ClBlast).unwrap();
    #[rustfmt::skip]
    let tuning = [
        (c"GEMMK", 1), (c"KREG", 4), (c"KWG", 1), (c"KWI", 1), (c"MDIMA", 4), (c"MDIMC", 4),
        (c"MWG", 16), (c"NDIMB", 4), (c"NDIMC", 4), (c"NWG", 16), (c"SA", 0), (c"SB", 0),
        (c"STRM", 0), (c"STRN", 0), (c"VWM", 2), (c"VWN", 2),
    ];
    tune_clblast::<f32>(&context, c"Xgemm", &tuning);
    tune_clblast::<f32>(&context, c"GemmRoutine", &[(c"XGEMM_MIN_INDIRECT_SIZE", 64)]);
    for shape in [[64, 64, 64], [80, 48, 96], [67, 65, 69]] {
        (0..8).for_each(|form| check_dense_batch::<f32>(&context, shape, form));
    }
    // The temporary lies in one block with the operands, before some and after others.
    let (device, len) = (stream.device(), 67 * 67);
    device.trim().unwrap();
    let a = stream.upload(&vec![2.0f32; len]).unwrap();
    let gap = stream.allocate::<u8>(64 << 10).unwrap();
    let [b, c] = [3.0f32, 0.0].map(|value| stream.upload(&vec![value; len]).unwrap());
    drop(gap);
    let [a_67, b_67, c_67] = [&a, &b, &c].map(|it| Matrix::new(it.ptr(), 67, 67));
    context.gemm(1.0, a_67, b_67, 0.0, c_67).unwrap();
    assert_eq!(stream.read_vec(&c, len).unwrap(), vec![6.0 * 67.0; len]);
}

#[test]
fn a_result_with_a_beta_of_zero_does_not_come_back() {
    for engine in [GemmEngine::RegisterTiled, GemmEngine::LocalTiled, GemmEngine::ClBlast] {
        let stream = vaddr::Device::open("opencl,budget=1MiB,spill=on").unwrap().stream().unwrap();
        let (context, device) = (Context::with_engine(&stream, engine).unwrap(), stream.device());
        // With a pitch of 41, the elements between the rows must stay.
        for (beta, leading, returns) in [(0.0, 40, false), (1.0, 40, true), (0.0, 41, true)] {
            let c = stream.upload(&vec![5.0f32; 39 * leading + 40]).unwrap();
            drop(device.allocate::<u8>(1 << 20).unwrap());
            let ones = stream.upload(&[1.0f32; 80]).unwrap();
            let (a, before) = (Matrix::new(ones.ptr(), 40, 2), device.stats().restored_bytes);
            let result = Matrix::new(c.ptr(), 40, 40).with_leading_dimension(leading);
            context.gemm(1.0, a, a.transposed(), beta, result).unwrap();
            assert_eq!(device.stats().restored_bytes > before, returns, "{engine:?}");
            let expected = |at: usize| if at % leading < 40 { 2.0 + 5.0 * beta } else { 5.0 };
            assert_eq!(
                stream.read_vec(&c, c.len()).unwrap(),
                Vec::from_iter((0..c.len()).map(expected))
            );
        }
    }
}

/// Few enough for Oclgrind, with each operand an allocation's whole.
#[test]
fn small_products_stay_inside_their_allocations() {
    for (context, form) in
        own_engines().flat_map(|context| (0..4).map(move |form| (context.clone(), form)))
    {
        for [m, n, k] in [[7, 19, 18], [1, 5, 3]] {
            let [a, b, c] = [m * k, k * n, m * n]
                .map(|len| context.stream().upload(&vec![1.0f32; len]).unwrap());
            let matrix = |of: &Allocation<f32>, shape, transposed| {
                Placed::new(0, shape, transposed, 0).matrix(of.ptr())
            };
            let (a, b) = (matrix(&a, [m, k], form & 1 != 0), matrix(&b, [k, n], form & 2 != 0));
            context.gemm(1.0, a, b, 2.0, matrix(&c, [m, n], false)).unwrap();
            assert_eq!(context.stream().read_vec(&c, m * n).unwrap(), vec![k as f32 + 2.0; m * n]);
        }
    }
}

#[test]
fn the_default_engine_suits_the_device() {
    for context in contexts() {
        let properties = context.device().properties();
        let installed = |engine| Context::with_engine(context.stream(), engine).is_ok();
        let expected = match properties.kernels {
            KernelSupport::Host => GemmEngine::Host,
            KernelSupport::OpenClC if properties.is_cpu => GemmEngine::RegisterTiled,
            _ => [GemmEngine::CuBlas, GemmEngine::ClBlast, GemmEngine::LocalTiled]
                .into_iter()
                .find(|&engine| installed(engine))
                .unwrap(),
        };
        assert_eq!(context.engine(), expected);
        let unfit =
            if expected == GemmEngine::Host { GemmEngine::ClBlast } else { GemmEngine::Host };
        assert_refused(
            Context::with_engine(context.stream(), unfit),
            ErrorKind::Unsupported,
            &["engine"],
        );
    }
}

fn empty_sums_overlaps_and_interleaved_results(contexts: impl Iterator<Item = Context>) {
    for context in contexts {
        let place = |start, shape| Placed::new(start, shape, false, 1);
        let check = |count, scalars, placed| check_product::<f32>(&context, count, scalars, placed);
        for scalars in [[1.0, 0.0], [1.0, 3.0]] {
            check(2, scalars, [place(1, [3, 0]), place(31, [0, 4]), place(61, [3, 4])]);
            check(2, [0.0, scalars[1]], [place(1, [3, 2]), place(31, [2, 4]), place(61, [3, 4])]);
            check(1, scalars, [place(1, [9, 9]); 3]);
            check(
                2,
                scalars,
                [place(1, [9, 9]), Placed::new(2, [9, 9], true, 0), place(3, [9, 9])],
            );
        }
        check(0, [1.0, 0.0], [place(1, [3, 2]), place(31, [2, 4]), place(61, [3, 4])]);
        check(1, [1.0, 0.0], [place(1, [0, 2]), place(31, [2, 4]), place(61, [0, 4])]);
        let side_by_side = Placed { leading: 13, batch_stride: 4, ..place(91, [3, 4]) };
        check(3, [1.0, 1.0], [place(1, [3, 2]), place(41, [2, 4]), side_by_side]);
    }
}

fn check_vectors<T: Number>(context: &Context) {
    for (len, x_step, y_step) in [(0, 1, 1), (1, 1, 5), (300, 1, 1), (257, 3, 2), (70_000, 1, 1)] {
        let (x_start, y_start) = (1, (len * x_step + 4) | 1);
        let mut arena = Arena::<T>::new(context, y_start + len * y_step + 7, |_| {});
        let (xs, ys) = (|i: usize| x_start + i * x_step, |i: usize| y_start + i * y_step);
        let x = Vector::new(&arena.device + x_start, len).with_step(x_step);
        let y = Vector::new(&arena.device + y_start, len).with_step(y_step);
        let host = &mut arena.host;
        assert_eq!(
            context.dot(x, y).unwrap().into(),
            (0..len).map(|i| host[xs(i)] * host[ys(i)]).sum::<f64>()
        );
        assert_eq!(
            context.asum(y).unwrap().into(),
            (0..len).map(|i| host[ys(i)].abs()).sum::<f64>()
        );
        context.axpy(T::of(0.5), x, y).unwrap();
        (0..len).for_each(|i| host[ys(i)] += 0.5 * host[xs(i)]);
        context.scal(T::of(-3.0), x).unwrap();
        (0..len).for_each(|i| host[xs(i)] *= -3.0);
        // Shifted by one, so that it overlaps.
        context.axpy(T::of(1.0), x, Vector::new(&arena.device + 2, len)).unwrap();
        let before = host.clone();
        (0..len).for_each(|i| host[2 + i] += before[xs(i)]);
        arena.compare((len, x_step, y_step));
    }
}

#[test]
fn vector_routines_with_steps() {
    for context in contexts() {
        check_vectors::<f32>(&context);
        check_vectors::<f64>(&context);
    }
}

#[test]
fn quick_returns_are_those_of_reference_blas() {
    // A product would make this NaN a quiet one.
    let signalling = f32::from_bits(0x7f80_0001);
    for context in contexts() {
        let stream = context.stream();
        let nans = stream.upload(&[f32::NAN, f32::INFINITY, f32::NAN, f32::NAN]).unwrap();
        let (a, x) = (Matrix::new(nans.ptr(), 2, 2), Vector::new(nans.ptr(), 2));
        let after = |before: [f32; 2], call: &dyn Fn(VPtr<f32>) -> vaddr::Result<()>| {
            let y = stream.upload(&before).unwrap();
            call(y.ptr()).unwrap();
            stream.read_vec(y.ptr().cast::<u32>(), 2).unwrap()
        };
        let bits = |values: [f32; 2]| values.map(f32::to_bits);
        let (vector, row) = (|y| Vector::new(y, 2), |y| Matrix::new(y, 1, 2));
        let (first_row, no_columns) =
            (Matrix::new(nans.ptr(), 1, 2), Matrix::new(nans.ptr(), 2, 0));
        let unchanged: [&dyn Fn(VPtr<f32>) -> vaddr::Result<()>; 5] = [
            &|y| context.axpy(0.0, x, vector(y)),
            &|y| context.scal(1.0, vector(y)),
            &|y| context.gemv(0.0, a, x, 1.0, vector(y)),
            &|y| context.gemv(1.0, no_columns, Vector::new(nans.ptr(), 0), 0.0, vector(y)),
            &|y| context.gemm(0.0, first_row, a, 1.0, row(y)),
        ];
        for (index, call) in unchanged.into_iter().enumerate() {
            assert_eq!(after([-0.0, signalling], call), bits([-0.0, signalling]), "{index}");
        }
        let scaled = after([3.0, -1.0], &|y| context.gemv(0.0, a, x, 2.0, vector(y)));
        assert_eq!(scaled, bits([6.0, -2.0]));
        let cleared = after([f32::NAN; 2], &|y| context.gemm(0.0, first_row, a, 0.0, row(y)));
        assert_eq!(cleared, bits([0.0; 2]));
        let multiplied = after([f32::NAN, 5.0], &|y| context.scal(0.0, vector(y)));
        assert!(f32::from_bits(multiplied[0]).is_nan() && multiplied[1] == 0);
    }
}

fn gemv_with_steps_and_a_transpose(contexts: impl Iterator<Item = Context>) {
    for (context, transposed) in
        contexts.flat_map(|context| [(context.clone(), false), (context, true)])
    {
        let (a, mut arena) =
            (Placed::new(1, [5, 7], transposed, 2), Arena::<f64>::new(&context, 130, |_| {}));
        let (x, y) = (
            Vector::new(&arena.device + 71, 7).with_step(3),
            Vector::new(&arena.device + 101, 5).with_step(2),
        );
        context.gemv(2.0, a.matrix(arena.device.ptr()), x, -1.0, y).unwrap();
        for i in 0..5 {
            let sum: f64 = (0..7).map(|p| arena.host[a.at(0, i, p)] * arena.host[71 + 3 * p]).sum();
            arena.host[101 + 2 * i] = 2.0 * sum - arena.host[101 + 2 * i];
        }
        arena.compare(transposed);
    }
}

#[test]
fn a_long_sum_keeps_its_precision() {
    for context in contexts() {
        let x = context.stream().upload(&vec![0.1f32; 3_000_000]).unwrap();
        let total = context.asum(Vector::new(x.ptr(), x.len())).unwrap();
        assert!((total / 300_000.0 - 1.0).abs() < 1e-5, "{total}");
    }
}

fn every_extent_is_checked_before_anything_runs(contexts: impl Iterator<Item = Context>) {
    use ErrorKind::{Foreign, InvalidInput, Misaligned, Null, OutOfBounds, TooLarge};
    for context in contexts {
        let arena = Arena::<f32>::new(&context, 40, |_| {});
        let at = |start, rows, columns| Matrix::new(&arena.device + start, rows, columns);
        let (a, b, c) = (at(0, 2, 3), at(6, 3, 4), at(20, 2, 4));
        let gemm = |count, a, b, c| context.gemm_batched(count, 1.0, a, b, 0.0, c);
        assert_refused(gemm(1, at(35, 2, 3), b, c), OutOfBounds, &["matrix a"]);
        assert_refused(gemm(1, a, b.with_leading_dimension(16), c), OutOfBounds, &["matrix b"]);
        assert_refused(gemm(3, a, b.with_batch_stride(0), c), OutOfBounds, &["matrix c"]);
        assert_refused(gemm(1, a, a, c), InvalidInput, &["[2, 3] and [2, 3]", "[2, 4]"]);
        assert_refused(gemm(1, a, b, c.transposed()), InvalidInput, &["[4, 2]"]);
        assert_refused(
            gemm(1, a.with_leading_dimension(2), b, c),
            InvalidInput,
            &["matrix a", "3 elements", "2 apart"],
        );
        assert_refused(gemm(2, a, b, c.with_batch_stride(7)), InvalidInput, &["overlap"]);
        assert_refused(
            gemm(1, a.with_leading_dimension(usize::MAX), b, c),
            TooLarge,
            &["matrix a"],
        );
        assert_refused(gemm(usize::MAX, a, b, c), TooLarge, &["matrix a"]);
        assert_refused(
            gemm(1, a.with_leading_dimension(1 << 62), b, c),
            OutOfBounds,
            &["matrix a"],
        );
        assert_refused(gemm(1, Matrix::new(VPtr::NULL, 2, 3), b, c), Null, &["matrix a"]);
        assert_refused(
            gemm(1, Matrix::new((arena.device.addr() + 1).cast(), 2, 3), b, c),
            Misaligned,
            &["matrix a"],
        );
        let elsewhere = vaddr::Device::open("cpu").unwrap().allocate::<f32>(6).unwrap();
        assert_refused(gemm(1, Matrix::new(elsewhere.ptr(), 2, 3), b, c), Foreign, &["matrix a"]);

        let vector = |start, len| Vector::new(&arena.device + start, len);
        assert_refused(context.axpy(1.0, vector(0, 3), vector(9, 4)), InvalidInput, &["3", "4"]);
        assert_refused(
            context.axpy(1.0, vector(0, 3), vector(30, 3).with_step(5)),
            OutOfBounds,
            &["vector y"],
        );
        assert_refused(context.scal(2.0, vector(0, 3).with_step(0)), InvalidInput, &["step"]);
        assert_refused(context.dot(vector(38, 3), vector(0, 3)), OutOfBounds, &["vector x"]);
        assert_refused(context.asum(vector(0, usize::MAX)), TooLarge, &["vector x"]);
        assert_refused(
            context.gemv(1.0, a, vector(9, 2), 0.0, vector(20, 2)),
            InvalidInput,
            &["[2, 3] and [2]"],
        );
        arena.compare("refused calls");
    }
}
