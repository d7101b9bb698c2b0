//! BLAS calls that do not fit their device, against the bits of a device with no limits. All operands lie in one reserved
//! range, and all of that is compared. The numbers have full precision, so another order of summation would show.

use std::fmt::Debug;

use fastrand::Rng;
use vaddr::{Access, Allocation, Device, ErrorKind, Result, VPtr};
use vaddr_tensor::{Context, GemmEngine, Matrix, Vector};

use crate::assert_refused;
use crate::blas::{Number, Placed};

const ENGINES: [GemmEngine; 2] = [GemmEngine::RegisterTiled, GemmEngine::LocalTiled];
const SMALL: &str = "budget=256KiB,spill=on";
const SMALL_BYTES: u64 = 256 << 10;

fn open(options: &str, engine: GemmEngine) -> Context {
    let device = Device::open(&format!("opencl,{options}")).unwrap();
    Context::with_engine(&device.stream().unwrap(), engine).unwrap()
}

fn noise<T: Number>(len: usize) -> Vec<T> {
    let mut random = Rng::with_seed(len as u64);
    (0..len).map(|_| T::of(random.f64() - 0.5)).collect()
}

fn range_of<T: Number>(context: &Context, values: &[T]) -> Allocation<T> {
    let range = context.device().reserve(values.len()).unwrap();
    context.stream().write(&range, values).unwrap();
    range
}

#[track_caller]
fn assert_same_bits<T: Number>(found: &[T], expected: &[T], case: impl Debug) {
    let bits = |value: &T| (*value).into().to_bits();
    let wrong =
        found.iter().zip(expected).position(|(found, expected)| bits(found) != bits(expected));
    assert_eq!((wrong, found.len()), (None, expected.len()), "{case:?}");
}

/// A device with limits, and one with none.
struct Pair {
    limited: Context,
    free: Context,
}

impl Pair {
    fn new(options: &str, engine: GemmEngine) -> Self {
        Self { limited: open(options, engine), free: open("spill=off", engine) }
    }

    /// Compares `len` elements after `call`, and the numbers that it returns.
    #[track_caller]
    fn compare<T: Number>(
        &self,
        len: usize,
        case: impl Debug,
        call: impl Fn(&Context, VPtr<T>) -> Result<Vec<T>>,
    ) {
        let values = noise::<T>(len);
        let [found, expected] = [&self.limited, &self.free].map(|context| {
            let range = range_of(context, &values);
            let returned = call(context, range.ptr())
                .unwrap_or_else(|error| panic!("{case:?} on {context:?}: {error}"));
            [returned, context.stream().read_vec(&range, len).unwrap()].concat()
        });
        assert_same_bits(&found, &expected, (case, &self.limited));
    }

    fn compare_product<T: Number>(&self, count: usize, scalars: [f64; 2], placed: [Placed; 3]) {
        let end = |it: Placed| it.at(count - 1, it.shape[0].max(1) - 1, it.shape[1].max(1) - 1) + 9;
        let (len, [alpha, beta]) = (placed.map(end).into_iter().max().unwrap(), scalars.map(T::of));
        self.compare(len, (count, scalars, placed), |context, base| {
            let [a, b, c] = placed.map(|it| it.matrix(base));
            context.gemm_batched(count, alpha, a, b, beta, c).map(|()| vec![])
        });
    }

    fn compare_vectors<T: Number>(&self, len: usize, placed: [(usize, usize); 2]) {
        let end = placed.map(|(start, step)| start + len * step).into_iter().max().unwrap();
        self.compare(end, (len, placed), |context, base| {
            let [x, y] = placed.map(|(start, step)| Vector::new(base + start, len).with_step(step));
            context.axpy(T::of(0.3), x, y)?;
            context.scal(T::of(-1.7), x)?;
            Ok(vec![context.dot(x, y)?, context.asum(y)?])
        });
    }
}

/// `a`, `b` and `c`, one after another. Bits 0 to 2 of `form` transpose them.
fn in_a_row(count: usize, [m, n, k]: [usize; 3], form: u8, padding: usize) -> [Placed; 3] {
    let mut next = 3;
    [([m, k], 1), ([k, n], 2), ([m, n], 4)].map(|(shape, bit)| {
        let placed = Placed::new(next, shape, form & bit != 0, padding);
        next += count * placed.batch_stride + 5;
        placed
    })
}

#[test]
fn vector_routines_keep_their_bits() {
    for options in [SMALL, "max-buffer=128KiB", "budget=256KiB,spill=on,guard=on"] {
        let pair = Pair::new(options, GemmEngine::RegisterTiled);
        pair.compare_vectors::<f32>(200_001, [(1, 1), (200_007, 1)]);
        pair.compare_vectors::<f64>(40_000, [(1, 3), (120_007, 2)]);
        // Steps too long for one branch of a sum.
        pair.compare_vectors::<f32>(700, [(0, 1), (701, 509)]);
        pair.compare_vectors::<f32>(3, [(0, 70_000), (140_001, 1)]);
        // Overlaps in both directions, with steps that cross, and in full.
        for placed in [[(0, 1), (1, 1)], [(9, 1), (0, 1)], [(30_000, 1), (0, 2)], [(5, 1); 2]] {
            pair.compare_vectors::<f32>(70_000, placed);
        }
    }
}

#[test]
fn the_partial_sums_need_not_fit_either() {
    let pair = Pair::new("budget=32KiB,spill=on", GemmEngine::RegisterTiled);
    pair.compare::<f64>(1_200_000, "asum", |context, base| {
        Ok(vec![context.asum(Vector::new(base, 1_200_000))?])
    });
}

#[test]
fn temporaries_count_towards_the_budget() {
    let pair = Pair::new(SMALL, GemmEngine::RegisterTiled);
    pair.compare_vectors::<f32>(36_000, [(0, 1), (1, 1)]);
    pair.compare_vectors::<f32>(65_400, [(0, 1); 2]);
    let [a, b, _] = in_a_row(1, [160; 3], 0, 0);
    pair.compare_product::<f32>(1, [1.0, 0.0], [a, b, a]);
}

/// Each shape with all eight transposes. Scalars and padding vary along the way.
fn compare_shapes<T: Number>(options: &str, count: usize, shapes: &[[usize; 3]]) {
    let mut random = Rng::with_seed(1);
    for pair in ENGINES.map(|engine| Pair::new(options, engine)) {
        for (&shape, form) in shapes.iter().flat_map(|it| (0..8).map(move |form| (it, form))) {
            let scalars =
                random.choice([[1.0, 0.0], [0.7, 0.0], [-1.3, 1.0], [0.3, -2.1]]).unwrap();
            let placed = in_a_row(count, shape, form, random.choice([0, 3]).unwrap());
            pair.compare_product::<T>(count, scalars, placed);
        }
    }
}

#[test]
fn products_keep_their_bits() {
    compare_shapes::<f32>(SMALL, 1, &[[257, 321, 19], [33, 65, 1100], [2, 3, 40_003]]);
    compare_shapes::<f64>(SMALL, 1, &[[65, 70, 530]]);
    compare_shapes::<f32>("max-buffer=128KiB", 1, &[[70, 130, 300]]);
}

#[test]
fn products_of_one_row_or_column_keep_their_bits() {
    compare_shapes::<f32>(
        SMALL,
        1,
        &[[301, 1, 403], [1, 5, 33_003], [1, 40_001, 3], [1, 1, 70_005]],
    );
    compare_shapes::<f64>(SMALL, 1, &[[19, 1, 4111]]);
}

/// Few enough for Oclgrind, with each kernel that carries its sums from one launch to the next.
#[test]
fn small_products_carry_their_sums() {
    let [registers, local] = ENGINES.map(|engine| Pair::new("max-buffer=4KiB,pool=off", engine));
    for (pair, shape, form) in [
        (&local, [5, 3, 210], 0),
        (&local, [3, 1, 400], 0),
        (&local, [3, 1, 400], 1),
        (&registers, [19, 1, 61], 1),
    ] {
        pair.compare_product::<f32>(1, [0.7, 0.3], in_a_row(1, shape, form, 0));
    }
}

#[test]
fn batches_keep_their_bits() {
    compare_shapes::<f32>(SMALL, 70, &[[17, 20, 23]]);
    compare_shapes::<f32>(SMALL, 2, &[[40, 50, 700]]);
    for pair in ENGINES.map(|engine| Pair::new(SMALL, engine)) {
        // Heads of attention: one input for all, and results side by side.
        let [a, b, c] = in_a_row(9, [120, 70, 30], 0, 0);
        let placed =
            [Placed { batch_stride: 0, ..a }, b, Placed { leading: 631, batch_stride: 70, ..c }];
        pair.compare_product::<f32>(9, [0.7, 0.3], placed);
    }
}

/// The logits of a language model and both gradients, with rows longer than the gaps that a packing kernel pages in.
#[test]
fn products_with_a_vocabulary_keep_their_bits() {
    let (tokens, channels, words) = (16, 24, 17_001);
    let products = [
        ([tokens, words, channels], 2),
        ([words, channels, tokens], 1),
        ([tokens, channels, words], 0),
    ];
    for pair in ENGINES.map(|engine| Pair::new(SMALL, engine)) {
        for (shape, form) in products {
            pair.compare_product::<f32>(1, [1.0, f64::from(form % 2)], in_a_row(1, shape, form, 0));
        }
        assert!(pair.limited.device().stats().peak_reserved_bytes <= SMALL_BYTES);
    }
}

#[test]
fn results_may_overlap_inputs_and_sums_may_be_empty() {
    for pair in ENGINES.map(|engine| Pair::new(SMALL, engine)) {
        let [a, b, c] = in_a_row(1, [270; 3], 2, 1);
        for placed in [[a, b, a], [a, b, b], [a; 3], [a, b, Placed { start: 40_000, ..c }]] {
            pair.compare_product::<f32>(1, [0.7, 0.3], placed);
        }
        for beta in [0.0, 0.3] {
            pair.compare_product::<f32>(1, [0.0, beta], [a, b, c]);
            pair.compare_product::<f32>(2, [1.0, beta], in_a_row(2, [270, 270, 0], 4, 1));
        }
    }
}

#[test]
fn parts_shrink_to_the_room_that_pins_leave() {
    let pair = Pair::new("budget=1MiB,spill=on", GemmEngine::RegisterTiled);
    let stream = pair.limited.stream();
    let held = stream.allocate::<u8>(900 << 10).unwrap();
    let _pin = stream.pin(&held, held.len(), Access::Read).unwrap();
    pair.compare_vectors::<f32>(60_000, [(0, 1), (60_001, 1)]);
    pair.compare_product::<f32>(1, [0.7, 0.3], in_a_row(1, [150, 170, 300], 0, 0));
}

#[test]
fn a_shortage_names_the_call_and_changes_nothing() {
    // The written half fits, and the storage for the other half does not.
    for options in ["budget=256KiB,spill=on,host-budget=512KiB", "budget=768KiB"] {
        type Call = fn(&Context, VPtr<f32>) -> Result<()>;
        let calls: [(Call, &str); 4] = [
            (|it, p| it.scal(2.0, Vector::new(p, 250_000)), "`sscal` on vector x (1000000 bytes)"),
            (
                |it, p| {
                    it.axpy(
                        2.0,
                        Vector::new(p, 2_000),
                        Vector::new(p + 2_000, 2_000).with_step(120),
                    )
                },
                "`saxpy` on vector y (959524 bytes), vector x (8000 bytes)",
            ),
            (
                |it, p| {
                    let a = Matrix::new(p, 490, 4);
                    it.gemm(1.0, a, a.transposed(), 0.0, Matrix::new(p + 2_000, 490, 490))
                },
                "`sgemm` on matrix c (960400 bytes), matrix a (7840 bytes)",
            ),
            (
                |it, p| {
                    let (x, y) = (Vector::new(p, 500), Vector::new(p + 500, 490));
                    it.gemv(1.0, Matrix::new(p + 1_000, 490, 500), x, 0.0, y)
                },
                "`sgemv` on matrix a (980000 bytes), vector x (2000 bytes)",
            ),
        ];
        let (context, values) = (open(options, GemmEngine::RegisterTiled), noise::<f32>(125_000));
        for (call, words) in calls {
            let range = context.device().reserve(250_000).unwrap();
            context.stream().write(&range, &values).unwrap();
            let error = call(&context, range.ptr()).unwrap_err();
            assert!(!error.to_string().contains("kernel"), "{error}");
            assert_refused(Err::<(), _>(error), ErrorKind::OutOfMemory, &[words]);
            let found = context.stream().read_vec(&range, values.len()).unwrap();
            assert_same_bits(&found, &values, words);
        }
    }
}

#[test]
fn clblast_refuses_tiles_but_its_columns_run_by_parts() {
    let pair = Pair::new(SMALL, GemmEngine::ClBlast);
    pair.compare_product::<f32>(1, [0.7, 0.3], in_a_row(1, [301, 1, 403], 0, 0));
    let range = range_of(&pair.limited, &noise::<f32>(120_100));
    let [a, b, c] = in_a_row(1, [200; 3], 0, 0).map(|it| it.matrix(range.ptr()));
    let refused = pair.limited.gemm(1.0, a, b, 0.0, c);
    assert_refused(refused, ErrorKind::OutOfMemory, &["`sgemm`", "ClBlast", "LocalTiled"]);
}
