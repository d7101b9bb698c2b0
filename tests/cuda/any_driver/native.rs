//! CUDA C and PTX.

use vaddr::{Arg, ErrorKind, Grid};

use crate::common::assert_refused;
use crate::{open, with_driver};

const CUDA_C: &str = r#"
struct pair { double weight; int count; };
extern "C" __global__ void plain(int by, int *p) { p[blockIdx.x * blockDim.x + threadIdx.x] += by * STEP; }
__global__ void mangled(pair by, const float *__restrict__ from, double *to) { *to = by.weight * by.count + *from; }
namespace ops {
template <class T> __global__ void scale(T by, T *p) { p[threadIdx.x] *= by; }
}
__global__ void reverse(int *p) {
    extern __shared__ int tile[];
    tile[threadIdx.x] = p[threadIdx.x];
    __syncthreads();
    p[threadIdx.x] = tile[blockDim.x - 1 - threadIdx.x];
}
__device__ int helper() { return 1; }
"#;

#[test]
fn cuda_c_kernels_are_found_by_their_cpp_names() {
    with_driver(|| {
        let (device, stream) = open();
        let compile = |name| device.compile(CUDA_C, "-D STEP=10", name).unwrap();
        let mut expected: Vec<i32> = (0..700).collect();
        let (p, reals) = (stream.upload(&expected).unwrap(), stream.upload(&[0.0f64; 2]).unwrap());
        let (half, pair) = (stream.upload(&[0.5f32]).unwrap(), [1.5f64.to_bits(), 4]);
        // SAFETY: each pointer has an element for each thread.
        unsafe {
            // 521 is prime, so no block size but 1 covers it exactly.
            stream.launch(&compile("plain"), 521, (2, &p + 3)).unwrap();
            stream.launch(&compile("ops::scale<int>"), 4, (-1, &p + 600)).unwrap();
            stream.launch(&compile("reverse"), 5, (&p + 650, Arg::local::<i32>(5))).unwrap();
            stream.launch(&compile("mangled"), 1, (Arg::value(&pair), &half, &reals + 1)).unwrap();
        }
        expected[3..524].iter_mut().for_each(|value| *value += 20);
        expected[600..604].iter_mut().for_each(|value| *value *= -1);
        expected[650..655].reverse();
        assert_eq!(stream.read_vec(&p, 700).unwrap(), expected);
        assert_eq!(stream.read_vec(&reals, 2).unwrap(), [0.0, 6.5]);
    });
}

#[test]
fn cuda_c_pointers_to_16_bit_floats_are_checked() {
    with_driver(|| {
        let source =
            "struct __half { unsigned short x; }; struct __nv_bfloat16 { unsigned short x; };
            __global__ void k(const __half *a, __nv_bfloat16 *b, __half c, __nv_bfloat16 d) {}";
        let (device, stream) = open();
        let (kernel, p) =
            (device.compile(source, "", "k").unwrap(), stream.allocate::<f32>(1).unwrap());
        let [half, bfloat] =
            [Arg::from(p.ptr().cast::<vaddr::f16>()), p.ptr().cast::<vaddr::bf16>().into()];
        // SAFETY: the kernel does nothing.
        let launch =
            |a, b| unsafe { stream.launch(&kernel, 1, (a, b, vaddr::f16::ONE, vaddr::bf16::ONE)) };
        launch(half, bfloat).unwrap();
        assert_refused(launch(Arg::from(&p), bfloat), ErrorKind::InvalidInput, "argument 0");
        assert_refused(launch(half, half), ErrorKind::InvalidInput, "a bfloat");
    });
}

#[test]
fn cuda_c_mistakes_are_refused_by_name() {
    with_driver(|| {
        use ErrorKind::{Build, InvalidInput, Misaligned};
        let (device, stream) = open();
        let compile = |name| device.compile(CUDA_C, "-DSTEP=1", name);
        assert_refused(compile("absent"), Build, "absent");
        assert_refused(compile("helper"), Build, "no one kernel");
        assert_refused(compile("ops::scale"), Build, "no one kernel");
        assert_refused(device.compile(CUDA_C, "", "plain"), Build, "source(3)");
        assert_refused(
            device.compile(CUDA_C, "--no-such-option", "plain"),
            Build,
            "no-such-option",
        );

        let (plain, p) = (compile("plain").unwrap(), stream.allocate::<i32>(4096).unwrap());
        // SAFETY: every launch is refused.
        let launch = |grid: Grid, args: &[Arg<'_>]| unsafe { stream.launch(&plain, grid, args) };
        let (one, good) = (Grid::new([1]), [1.into(), Arg::from(&p)]);
        assert_refused(launch(one, &good[..1]), InvalidInput, "expected 2 arguments");
        assert_refused(launch(one, &[good[0], Arg::local::<u8>(4)]), InvalidInput, "argument 1");
        assert_refused(launch(one, &[1.0f32.into(), good[1]]), InvalidInput, "argument 0");
        assert_refused(launch(one, &[good[0], (p.addr() + 2).into()]), Misaligned, "argument 1");
        assert_refused(
            launch(one, &[good[0], good[1], Arg::local::<u8>(1 << 20)]),
            InvalidInput,
            "local memory",
        );
        assert_refused(
            launch(Grid::new([10]).with_local([4]), &good),
            InvalidInput,
            "does not divide",
        );
        assert_refused(
            launch(Grid::new([2048]).with_local([2048]), &good),
            InvalidInput,
            "threads",
        );
        assert_refused(
            launch(Grid::new([1, 70_000]).with_local([1, 1]), &good),
            InvalidInput,
            "65535",
        );
    });
}

/// The stand-in runs the twin, and a GPU the PTX.
const PTX: &str = r#"// twin: __global__ void store(unsigned *p, unsigned value) { *p = value; }
.version 7.0
.target sm_52
.address_size 64
.visible .entry store(.param .u64 p, .param .u32 value) {
    .reg .u64 %pointer;
    .reg .u32 %word;
    ld.param.u64 %pointer, [p];
    ld.param.u32 %word, [value];
    st.u32 [%pointer], %word;
    ret;
}"#;

#[test]
fn ptx_loads_and_its_arguments_are_counted() {
    with_driver(|| {
        use ErrorKind::{Build, InvalidInput};
        let (device, stream) = open();
        let windows = format!("\u{feff}{}", PTX.replace('\n', "\r\n"));
        let (store, p) =
            (device.compile(&windows, "", "store").unwrap(), stream.upload(&[0u32; 3]).unwrap());
        // SAFETY: the kernel writes one element.
        let launch = |args: &[Arg<'_>]| unsafe { stream.launch(&store, 1, args) };
        let (pointer, value) = (Arg::from(&p + 1), Arg::from(9u32));
        launch(&[pointer, value]).unwrap();
        assert_refused(launch(&[pointer]), InvalidInput, "expected 2 arguments");
        assert_refused(
            launch(&[pointer, 9u8.into()]),
            InvalidInput,
            "argument 1: expected 4 bytes",
        );
        assert_refused(launch(&[pointer, pointer]), InvalidInput, "found a pointer");
        assert_refused(launch(&[Arg::local::<u8>(8), value]), InvalidInput, "must come last");
        assert_eq!(stream.read_vec(&p, 3).unwrap(), [0, 9, 0]);

        assert_refused(device.compile(PTX, "", "load"), Build, "it has store");
        assert_refused(device.compile(PTX, "-O3", "store"), InvalidInput, "no options");
        assert_refused(device.compile(".version 7.0\nnonsense", "", "store"), Build, "line ");
    });
}

#[test]
fn kernels_that_would_not_share_a_variable_are_refused() {
    with_driver(|| {
        let (device, _) = open();
        let template =
            "__device__ int n; template <int BY> __global__ void bump(int *p) { *p = n += BY; }";
        let portable = "int n; kernel void bump(global int *p) { *p = ++n; } kernel void look(global int *p) { *p = n; }";
        for (source, first, second) in
            [(template, "bump<1>", "bump<2>"), (portable, "bump", "look")]
        {
            device.compile(source, "", first).unwrap();
            let refused = device.compile(source, "", second);
            assert_refused(refused, ErrorKind::Unsupported, "would not share");
        }
        let instances =
            "template __global__ void bump<1>(int *); template __global__ void bump<2>(int *);";
        for name in ["bump<1>", "bump<2>"] {
            device.compile(&format!("{template} {instances}"), "", name).unwrap();
        }
    });
}

#[test]
fn a_header_that_changes_is_read_again() {
    with_driver(|| {
        let ((device, stream), folder) = (open(), tempfile::tempdir().unwrap());
        let (header, out) = (folder.path().join("n.h"), stream.upload(&[0]).unwrap());
        for head in ["__global__ void k(int *p)", "kernel void k(global int *p)"] {
            let source = format!("#include {header:?}\n{head} {{ *p = N; }}");
            std::fs::write(&header, "#define N 4\n").unwrap();
            let kernel = device.compile(&source, "", "k").unwrap();
            // SAFETY: the kernel writes one element.
            unsafe { stream.launch(&kernel, 1, (&out,)) }.unwrap();
            assert_eq!(stream.get(&out).unwrap(), 4, "{head}");
            std::fs::write(&header, "#error it has changed\n").unwrap();
            assert_refused(device.compile(&source, "", "k"), ErrorKind::Build, "it has changed");
        }
    });
}
