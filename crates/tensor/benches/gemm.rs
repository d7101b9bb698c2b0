//! sgemm beside OpenBLAS and CLBlast, one core each, and the cost of views at two sizes.
//!
//! The benchmark needs Debian's libopenblas-dev and libclblast-dev. `scripts/bench` installs them.

#[expect(dead_code, reason = "the other benchmarks use the rest")]
#[path = "../../../benches/speed/table.rs"]
mod table;

use std::ffi::c_int;
use std::hint::black_box;

use libloading::Library;
use vaddr::{Allocation, Device};
use vaddr_tensor::{Context, GemmEngine, Matrix, Tensor};

use table::{Peer, Table, Target, timed};

/// M, N and K.
const SHAPES: [[usize; 3]; 3] = [[64, 500, 800], [50, 4096, 500], [512, 512, 512]];

/// Those of one row: a decoder's layer, which fits the cache, and a classifier's, which does not.
const ROWS: [[usize; 3]; 2] = [[1, 3072, 768], [1, 4096, 9216]];

/// Products to one wait.
const BATCH: usize = 4;

#[rustfmt::skip]
type Sgemm = unsafe extern "C" fn(
    c_int, c_int, c_int, c_int, c_int, c_int, f32, *const f32, c_int, *const f32, c_int, f32, *mut f32, c_int,
);

#[rustfmt::skip]
type Sgemv = unsafe extern "C" fn(c_int, c_int, c_int, c_int, f32, *const f32, c_int, *const f32, c_int, f32, *mut f32, c_int);

#[derive(Clone, Copy)]
struct Case {
    sizes: [usize; 3],
    transposed: [bool; 2],
}

impl Case {
    fn inputs(&self) -> [Vec<f32>; 3] {
        let ([m, n, k], mut random) = (self.sizes, fastrand::Rng::with_seed(5));
        [m * k, k * n, m * n].map(|len| (0..len).map(|_| random.f32() - 0.5).collect())
    }

    /// Returns a function that runs a batch, after checking its result against `expected`.
    fn on(
        self,
        context: &Context,
        expected: &[f32],
    ) -> impl FnMut() -> std::time::Duration + use<> {
        let ([m, n, k], context) = (self.sizes, context.clone());
        let [a, b, c] = self.inputs().map(|values| context.stream().upload(&values).unwrap());
        let matrix = |memory: &Allocation<f32>, rows, columns, transposed| {
            if transposed {
                Matrix::new(memory.ptr(), columns, rows).transposed()
            } else {
                Matrix::new(memory.ptr(), rows, columns)
            }
        };
        let run = move |context: &Context, c: &Allocation<f32>| {
            let [a, b] =
                [matrix(&a, m, k, self.transposed[0]), matrix(&b, k, n, self.transposed[1])];
            (0..BATCH).for_each(|_| context.gemm(1.0, a, b, 0.0, matrix(c, m, n, false)).unwrap());
            context.stream().sync().unwrap();
        };
        run(&context, &c);
        let found = context.stream().read_vec(&c, m * n).unwrap();
        assert!(
            found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-3)
        );
        move || timed(|| run(&context, &c))
    }

    fn on_openblas(self, sgemm: Sgemm, [a, b, c]: &mut [Vec<f32>; 3]) {
        let [m, n, k] = self.sizes.map(|size| size as c_int);
        let [(a_form, a_leading), (b_form, b_leading)] =
            [(self.transposed[0], m, k), (self.transposed[1], k, n)].map(
                |(transposed, rows, columns)| {
                    if transposed { (112, rows) } else { (111, columns) }
                },
            );
        let (a, b, c) = (a.as_ptr(), b.as_ptr(), c.as_mut_ptr());
        for _ in 0..BATCH {
            // SAFETY: the three row-major (101) matrices have these sizes.
            unsafe {
                sgemm(101, a_form, b_form, m, n, k, 1.0, a, a_leading, b, b_leading, 0.0, c, n)
            };
        }
    }

    fn on_sgemv(self, sgemv: Sgemv, [a, b, c]: &mut [Vec<f32>; 3]) {
        let [_, n, k] = self.sizes.map(|size| size as c_int);
        let (form, rows, columns) = if self.transposed[1] { (111, n, k) } else { (112, k, n) };
        for _ in 0..BATCH {
            // SAFETY: `a` and `c` are one row each, and `b` has these sizes.
            unsafe {
                sgemv(
                    101,
                    form,
                    rows,
                    columns,
                    1.0,
                    b.as_ptr(),
                    columns,
                    a.as_ptr(),
                    1,
                    0.0,
                    c.as_mut_ptr(),
                    1,
                )
            };
        }
    }
}

fn products(table: &mut Table) {
    // SAFETY: loading OpenBLAS runs only its own initialisers, and the types are its header's.
    let (sgemm, sgemv, core, _library) = unsafe {
        let library =
            Library::new("libopenblas.so.0").expect("OpenBLAS is needed; run scripts/bench");
        library.get::<extern "C" fn(c_int)>(b"openblas_set_num_threads").unwrap()(1);
        let core = library
            .get::<extern "C" fn() -> *const std::ffi::c_char>(b"openblas_get_config")
            .unwrap()();
        let core = std::ffi::CStr::from_ptr(core).to_string_lossy().into_owned();
        (
            *library.get::<Sgemm>(b"cblas_sgemm").unwrap(),
            *library.get::<Sgemv>(b"cblas_sgemv").unwrap(),
            core,
            library,
        )
    };
    println!("{core}");
    let (cpu, one_core) = (Context::open("cpu").unwrap(), Context::open("opencl:0.0").unwrap());
    let clblast = Context::with_engine(one_core.stream(), GemmEngine::ClBlast).unwrap();
    for case in ROWS
        .into_iter()
        .flat_map(|sizes| [false, true].map(|b| Case { sizes, transposed: [false, b] }))
    {
        let ([_, n, k], form) = (case.sizes, if case.transposed[1] { 'T' } else { 'N' });
        for (place, context) in [("the CPU", &cpu), ("PoCL", &one_core)] {
            let name = format!("one row on {place}, 1×{n}×{k} N{form}");
            if table.wants(&name) {
                let mut on_host = case.inputs();
                case.on_sgemv(sgemv, &mut on_host);
                let mut ours = case.on(context, &on_host[2]);
                let mut openblas = || timed(|| case.on_sgemv(sgemv, &mut on_host));
                table.compare(
                    &name,
                    BATCH,
                    &mut ours,
                    &mut [Peer("OpenBLAS's sgemv", Target::FasterBy(0.95), &mut openblas)],
                );
            }
        }
    }
    for sizes in SHAPES {
        for transposed in [[false, false], [false, true], [true, false], [true, true]] {
            let (case, [m, n, k]) = (Case { sizes, transposed }, sizes);
            let [a_form, b_form] = transposed.map(|transposed| if transposed { 'T' } else { 'N' });
            let name = |place| format!("sgemm on {place}, {m}×{n}×{k} {a_form}{b_form}");
            let mut on_host = case.inputs();
            case.on_openblas(sgemm, &mut on_host);
            let expected = on_host[2].clone();
            let mut openblas = || timed(|| case.on_openblas(sgemm, &mut on_host));
            if table.wants(&name("the CPU")) {
                let peers = &mut [Peer("OpenBLAS", Target::FasterBy(0.95), &mut openblas)];
                table.compare(&name("the CPU"), BATCH, &mut case.on(&cpu, &expected), peers);
            }
            if table.wants(&name("PoCL")) {
                let peers = &mut [
                    Peer("OpenBLAS", Target::FasterBy(0.5), &mut openblas),
                    Peer("CLBlast", Target::FasterBy(5.0), &mut case.on(&clblast, &expected)),
                ];
                table.compare(&name("PoCL"), BATCH, &mut case.on(&one_core, &expected), peers);
            }
        }
    }
}

fn views(table: &mut Table) {
    let context = Context::new(&Device::open("opencl").unwrap().stream().unwrap()).unwrap();
    let [large, small] =
        [8192, 4].map(|side| Tensor::<f32>::unfilled(&context, &[side, side]).unwrap());
    let time = |tensor: &Tensor<f32>| {
        timed(|| {
            (0..10_000)
                .for_each(|_| drop(black_box(black_box(tensor).clone().slice(0, 1.., 2).unwrap())))
        })
    };
    let peers = &mut [Peer("the same of 64 bytes", Target::TimeAtMost(1.1), &mut || time(&small))];
    table.compare("clone + slice of 256 MiB", 10_000, &mut || time(&large), peers);
}

fn main() {
    let mut table = Table::brief();
    products(&mut table);
    views(&mut table);
    table.print();
}
