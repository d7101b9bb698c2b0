//! Kernels on offset pointers, and the checks of their arguments.

use vaddr::{Access, Addressing, Arg, ErrorKind, Grid, KernelSupport, VAddr, VPtr};

use super::kernels::Delay;
use super::rig::{
    Check, Outcome, Rig, Verdict, holds, kernels_of, ramp, refused, same, same_elements,
};

pub(super) const CHECKS: &[Check] = &[
    ("a kernel at p + 3 changes exactly elements 3 to 12", offset_kernel),
    ("an offset is kept when it is the first use of an allocation", offset_first),
    ("two arguments can share an allocation", aliased_arguments),
    ("null reaches a kernel as null, on any device", null_arguments),
    ("grids have one to three dimensions, and may be empty", grids),
    ("a grid's offset reaches the kernel, or is refused", grid_offsets),
    (
        "kernels follow stored real pointers, in the order of the memory that they name",
        stored_pointers,
    ),
    ("bad arguments are refused before the kernel runs", bad_arguments),
    ("macro-made, __constant, __local and called OpenCL kernels take offsets", opencl_forms),
];

fn offset_kernel(rig: &Rig<'_>) -> Verdict {
    let (kernels, mut expected) = (rig.kernels()?, ramp::<f32>(64));
    let _neighbour = rig.stream.allocate::<u8>(5)?;
    let p = rig.stream.upload(&expected)?;
    // SAFETY: there are ten elements at `p + 3`.
    unsafe { rig.stream.launch(&kernels.add_one, 10, (&p + 3,)) }?;
    expected[3..13].iter_mut().for_each(|element| *element += 1.0);
    same_elements("after the launch", &rig.stream.read_vec(&p, 64)?, &expected)
}

fn offset_first(rig: &Rig<'_>) -> Verdict {
    let (stream, kernels) = (&rig.stream, rig.kernels()?);
    let (p, twos) = (stream.allocate::<f32>(50)?, stream.upload(&[2.0f32; 10])?);
    let pinned_offset = stream.pin(&p + 40, 10, Access::Write)?.offset();
    stream.copy(&p + 40, &twos, 10)?;
    // SAFETY: there are ten elements at `p + 40`.
    unsafe { stream.launch(&kernels.add_one, 10, (&p + 40,)) }?;
    // A pin of shared virtual memory counts from a `cl_mem` that may start before its block.
    let properties = rig.device.properties();
    let start = match (properties.addressing, properties.kernels) {
        (Addressing::Real, vaddr::KernelSupport::OpenClC) => {
            stream.pin(&p, 1, Access::Read)?.offset()
        }
        _ => rig.device.resolve(&p)?.offset,
    };
    same("the pin's offset", pinned_offset, start + 160)?;
    same_elements("read through p", &stream.read_vec(&p, 50)?[40..], &[3.0; 10])
}

fn aliased_arguments(rig: &Rig<'_>) -> Verdict {
    let (kernels, mut expected) = (rig.kernels()?, ramp::<f32>(100));
    let p = rig.stream.upload(&expected)?;
    // SAFETY: each pointer has twenty elements, and each work-item uses only its own.
    unsafe {
        rig.stream.launch(&kernels.axpy, 20, (2.0f32, &p + 1, &p + 57))?;
        rig.stream.launch(&kernels.axpy, 20, (3.0f32, &p + 31, &p + 31))?;
    }
    for i in 0..20 {
        expected[57 + i] += 2.0 * expected[1 + i];
        expected[31 + i] *= 4.0;
    }
    same_elements("after both launches", &rig.stream.read_vec(&p, 100)?, &expected)
}

fn null_arguments(rig: &Rig<'_>) -> Verdict {
    let other = (rig.open)("")?.stream()?;
    let (ours, theirs) = (rig.kernels()?, kernels_of(other.device())?);
    let values = rig.stream.upload(&[10, 20, 30])?;
    for (stream, kernels) in [(&rig.stream, ours), (&other, &theirs)] {
        let out = stream.upload(&[0, 0])?;
        // SAFETY: the kernel accepts null, and writes one element.
        unsafe { stream.launch(&kernels.before_or, 1, (-1, VPtr::<i32>::NULL, &out + 1)) }?;
        same("with null", stream.read_vec(&out, 2)?, vec![0, -1])?;
    }
    // SAFETY: the kernel reads the element before the end address.
    unsafe { rig.stream.launch(&ours.before_or, 1, (-1, &values + 3, &values)) }?;
    same("with an end address", rig.stream.get(&values)?, 30)?;
    // SAFETY: the kernel accepts null, and writes one element.
    let with_size = |size: usize| unsafe {
        rig.stream.launch(&ours.before_or, 1, (size, VAddr::NULL, &values))
    };
    with_size(70_000)?;
    refused(
        "a usize beyond an int",
        with_size(1 << 31),
        ErrorKind::InvalidInput,
        &["may not fit"],
    )?;
    same("with a usize", rig.stream.get(&values)?, 70_000)?;
    let (a, b) = (rig.device.to_string(), other.device().to_string());
    // SAFETY: both launches are refused, and would be in bounds otherwise.
    let (pointer, kernel) = unsafe {
        let args = (-1, VPtr::<i32>::NULL, &values);
        (other.launch(&theirs.before_or, 1, args), rig.stream.launch(&theirs.before_or, 1, args))
    };
    refused("a foreign pointer", pointer, ErrorKind::Foreign, &[&a, &b, "argument 2"])?;
    refused("a foreign kernel", kernel, ErrorKind::Foreign, &[&a, &b, "before_or"])
}

fn grids(rig: &Rig<'_>) -> Verdict {
    let (stream, kernel) = (&rig.stream, &rig.kernels()?.coordinates);
    let out = stream.upload(&[999u32; 26])?;
    // SAFETY: no grid that is accepted has more than the 24 items that fit.
    let launch = |grid: Grid| unsafe { stream.launch(kernel, grid, (&out + 1,)) };
    launch(Grid::new([4, 0, 2]))?;
    same_elements("after an empty grid", &stream.read_vec(&out, 26)?, &[999; 26])?;
    launch(Grid::new([4, 3, 2]).with_local([2, 3, 1]))?;
    let inner = (0..24).map(|i| 100 * (i / 12) + 10 * (i / 4 % 3) + i % 4);
    let expected: Vec<u32> = [999].into_iter().chain(inner).chain([999]).collect();
    same_elements("coordinates", &stream.read_vec(&out, 26)?, &expected)?;
    let bad_grids = [
        Grid::new([]),
        Grid::new([1; 4]),
        Grid::new([usize::MAX, 2]),
        Grid::new([2, 2]).with_local([2]),
        Grid::new([2, 2]).with_local([2, 0]),
    ];
    bad_grids
        .into_iter()
        .try_for_each(|grid| refused("a bad grid", launch(grid), ErrorKind::InvalidInput, &[]))
}

fn grid_offsets(rig: &Rig<'_>) -> Verdict {
    let (stream, kernel) = (&rig.stream, &rig.kernels()?.mark);
    let out = stream.upload(&[0u32; 20])?;
    // SAFETY: no grid that is accepted reaches beyond four rows of five.
    let launch = |grid: Grid| unsafe { stream.launch(kernel, grid, (5u32, &out)) };
    for offset in [&[1][..], &[usize::MAX, 0]] {
        refused(
            "a bad offset",
            launch(Grid::new([3, 2]).with_offset(offset)),
            ErrorKind::InvalidInput,
            &["offset"],
        )?;
    }
    if let Some(most) = kernel.max_group_items() {
        holds(
            "a kernel's groups fit the device",
            (1..=rig.device.properties().max_group_items.unwrap_or(most)).contains(&most),
        )?;
        let too_large = Grid::new([most as usize + 1, 1]).with_local([most as usize + 1, 1]);
        refused(
            "a group beyond the kernel's largest",
            launch(too_large),
            ErrorKind::InvalidInput,
            &[],
        )?;
    }
    let marked = match launch(Grid::new([3, 2]).with_offset([1, 2])) {
        Err(error) if error.kind() == ErrorKind::Unsupported => 0,
        launched => launched.map(|()| 21)?,
    };
    let expected = Vec::from_iter(
        (0..20).map(|i| if i >= 10 && (1..4).contains(&(i % 5)) { marked } else { 0 }),
    );
    same_elements("the marks", &stream.read_vec(&out, 20)?, &expected)
}

fn stored_pointers(rig: &Rig<'_>) -> Verdict {
    let (stream, other, kernels) = (&rig.stream, rig.device.stream()?, rig.kernels()?);
    // The large one lies in another block than the table.
    let (small, large) = (other.upload(&[10, 20])?, other.allocate::<i32>(600_000)?);
    let targets = [&small + 1, &large + 599_999];
    same("a difference", rig.device.offset_from(&large + 2, targets[1])?, -599_997)?;
    refused(
        "a difference of two allocations",
        rig.device.offset_from(&small, &large),
        ErrorKind::OutOfBounds,
        &[],
    )?;
    let (table, own) =
        (stream.upload(&targets.map(|it| it.addr().get()))?, stream.allocate::<u64>(3)?);
    // SAFETY: the table has two pointers, whose targets are declared, and there are two elements at `own + 1`.
    let launch = |last: Arg<'_>| unsafe {
        stream.launch(
            &kernels.follow,
            2,
            (
                &table,
                &own + 1,
                Arg::from(&small).indirect(),
                last.indirect(),
                Arg::from(vaddr::VAddr::NULL).indirect(),
            ),
        )
    };
    if rig.device.properties().addressing != Addressing::Real {
        return refused(
            "indirect memory",
            launch(Arg::from(&large)),
            ErrorKind::Unsupported,
            &["pointers=real"],
        );
    }
    refused(
        "an overrun",
        launch(Arg::writes(targets[1], 2)),
        ErrorKind::OutOfBounds,
        &["argument 3"],
    )?;
    Delay::new(kernels, &other)?.queue()?;
    other.set(targets[1], 30)?;
    launch(Arg::writes(targets[1], 1))?;
    same("the targets", [other.get(targets[0])?, other.get(targets[1])?], [21, 31])?;
    same("a pointer that the kernel stored", stream.get(&own + 2)?, (&own + 2).addr().get())
}

fn bad_arguments(rig: &Rig<'_>) -> Verdict {
    use ErrorKind::{Freed, InvalidInput, Misaligned, Null, OutOfBounds};
    let (stream, axpy) = (&rig.stream, &rig.kernels()?.axpy);
    let p = stream.upload(&[1.0f32; 8])?;
    let freed = stream.allocate::<f32>(8)?.ptr();
    let (a, x) = (Arg::from(1.0f32), Arg::from(&p));
    let cases: [(&[Arg<'_>], ErrorKind, &str); 13] = [
        (&[a, x, p.ptr().cast::<f64>().into()], InvalidInput, "found one to a float of 8 bytes"),
        (&[a, Arg::reads(p.ptr().cast::<i32>(), 4), x], InvalidInput, "found one to an integer"),
        (&[1usize.into(), x, x], InvalidInput, "argument 0"),
        (&[a, x], InvalidInput, "expected 3 arguments"),
        (&[1.0f64.into(), x, x], InvalidInput, "argument 0"),
        (&[1i32.into(), x, x], InvalidInput, "argument 0"),
        (&[x, x, x], InvalidInput, "argument 0"),
        (&[a, p.addr().get().into(), x], InvalidInput, "argument 1"),
        (&[a, x, Arg::local::<f32>(4)], InvalidInput, "argument 2"),
        (&[a, (p.addr() + 2).into(), x], Misaligned, "argument 1"),
        (&[a, freed.into(), x], Freed, "argument 1"),
        (&[a, x, Arg::writes(&p + 5, 4)], OutOfBounds, "argument 2"),
        (&[a, Arg::reads(VPtr::<f32>::NULL, 4), x], Null, "argument 1"),
    ];
    for (args, kind, naming) in cases {
        // SAFETY: the launch is refused.
        refused("a bad launch", unsafe { stream.launch(axpy, 4, args) }, kind, &["axpy", naming])?;
    }
    same_elements("afterwards", &stream.read_vec(&p, 8)?, &[1.0; 8])
}

const FORMS: &str = "
#define SIGNATURE(name, T) kernel void name##_##T(constant T *scale, global T *const data, local T *spare)
typedef struct { float weight; int count; } entry;

SIGNATURE(reverse, int) {
    local int tile[8];
    size_t i = get_local_id(0);
    tile[i] = data[get_global_id(0)];
    spare[i] = scale[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    data[get_global_id(0)] = tile[7 - i] * spare[7 - i];
}

kernel void count(global entry entries[]) { entries[get_global_id(0)].count += STEP; }
kernel void count_twice(global entry *entries) { count(entries); count(entries); }";

fn opencl_forms(rig: &Rig<'_>) -> Verdict {
    if !matches!(rig.device.properties().kernels, KernelSupport::OpenClC | KernelSupport::Cuda) {
        return Err(Outcome::NotApplicable("the device does not compile OpenCL C"));
    }
    let compile = |name| rig.device.compile(FORMS, "-D STEP=5", name);
    let (stream, before) = (&rig.stream, ramp::<i32>(60));
    let data = stream.upload(&before)?;
    let grid = Grid::new([16]).with_local([8]);
    // SAFETY: `scale` has eight elements, `data` sixteen, and there are three entries at `data + 51`.
    unsafe {
        stream.launch(
            &compile("reverse_int")?,
            grid,
            (&data + 1, &data + 19, Arg::local::<i32>(8)),
        )?;
        stream.launch(&compile("count_twice")?, 3, (&data + 51,))?;
    }
    let mut expected = before.clone();
    (0..16).for_each(|i| expected[19 + i] = before[19 + (i ^ 7)] * before[1 + 7 - i % 8]);
    (0..3).for_each(|i| expected[52 + 2 * i] += 10);
    same_elements("after both launches", &stream.read_vec(&data, 60)?, &expected)
}
