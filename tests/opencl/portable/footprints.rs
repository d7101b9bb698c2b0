//! Launches that find their own windows, and kernels that do more than their signatures say.

use vaddr::{Access, Allocation, Arg, Device, ErrorKind, Grid, Kernel, Stream};

use crate::common::assert_refused;
use crate::open;

/// Elements of four bytes that fill an eighth of the budget below.
const EIGHTH: usize = 8 << 10;
const TIGHT: &str = "budget=256KiB,spill=on";

fn kernel(device: &Device, params: &str, body: &str) -> Kernel {
    device.compile(&format!("kernel void k({params}) {{\n{body}\n}}"), "", "k").unwrap()
}

fn groups(items: usize) -> Grid {
    Grid::new(items).with_local(4)
}

fn pinned_bytes(device: &Device) -> u64 {
    device.report().allocations.iter().filter(|it| it.is_pinned).map(|it| it.len_bytes).sum()
}

/// Sends all that can move to the host.
fn push_out(stream: &Stream) {
    let len =
        (stream.device().stats().budget_bytes - pinned_bytes(stream.device())) as usize * 7 / 8;
    stream.fill(&stream.allocate::<u8>(len).unwrap(), 1, len).unwrap();
}

fn counting(stream: &Stream, len: usize) -> Allocation<i32> {
    let flat = stream.device().reserve(len).unwrap();
    stream.write(&flat, &Vec::from_iter(0..len as i32)).unwrap();
    flat
}

#[test]
fn a_launch_on_a_range_commits_only_its_footprint() {
    let device = open("budget=1MiB");
    let (stream, flat) = (device.stream().unwrap(), device.reserve::<i32>(1 << 28).unwrap());
    let set = kernel(&device, "global int *p, int at", "p[at + (int)get_global_id(0)] = at;");
    // The window lies far above the pointer, around it, and far below it.
    for (round, at) in [1 << 26, -3, -(1 << 26)].into_iter().enumerate() {
        // SAFETY: all these elements lie in the range.
        unsafe { stream.launch(&set, groups(8), (&flat + (1 << 27), at)) }.unwrap();
        let found = stream.read_vec(&flat + ((1 << 27) + at - 1) as usize, 10).unwrap();
        assert_eq!(found, [0, at, at, at, at, at, at, at, at, 0]);
        assert_eq!(device.stats().live_bytes, 32 * (round as u64 + 1));
    }
}

#[test]
fn a_region_does_not_narrow_a_window() {
    let device = open("");
    let known = kernel(&device, "global int *p, global int *q", "p[get_global_id(0)] *= 2;");
    let unknown = kernel(&device, "global int *p, global int *q", "p[get_global_id(0) + *q] *= 2;");
    for twice in [known, unknown] {
        let (stream, flat) = (device.stream().unwrap(), device.reserve::<i32>(300).unwrap());
        (0..3).for_each(|it| device.set_region(&flat + 100 * it, 100, None).unwrap());
        stream.fill(&flat, 1, 100).unwrap();
        let bystander = stream.upload(&[0; 100]).unwrap();
        stream.fill(&flat + 100, 1, 200).unwrap();
        // SAFETY: the range has 300 elements.
        unsafe { stream.launch(&twice, groups(300), (&flat, &bystander)) }.unwrap();
        assert_eq!(stream.read_vec(&flat, 300).unwrap(), [2; 300]);
        assert_eq!(stream.read_vec(&bystander, 100).unwrap(), [0; 100]);
    }
}

#[test]
fn an_unknown_footprint_that_cannot_fit_is_explained() {
    let device = open(TIGHT);
    let gather = kernel(
        &device,
        "global int *out, global const int *table",
        "int at = *out;\n*out = table[at];",
    );
    let stream = device.stream().unwrap();
    let (out, table) = (stream.upload(&[7]).unwrap(), counting(&stream, 16 * EIGHTH));
    // SAFETY: the table has an element 7, and an extent that is stated covers it.
    let launch = |table| unsafe { stream.launch(&gather, 1, (&out, table)) };
    for words in [
        "kernel `k`",
        "argument 1 (`int* table`) needs 524288 bytes",
        "line 2 loads an index",
        "state an extent",
    ] {
        assert_refused(launch(Arg::from(&table + 1)), ErrorKind::OutOfMemory, words);
    }
    launch(Arg::reads(&table + 1, 8)).unwrap();
    assert_eq!(stream.get(&out).unwrap(), 8);
}

#[test]
fn a_write_through_a_cast_of_const_survives_spilling() {
    let device = open(TIGHT);
    let stream = device.stream().unwrap();
    // A statement expression makes the second kernel unreadable.
    for body in ["*(global int *)p = value;", "*(global int *)p = value; (void)({ 0; });"] {
        let set = kernel(&device, "global const int *p, int value", body);
        let data = stream.upload(&[1; 4 * EIGHTH]).unwrap();
        let stated = (!body.contains("void")).then(|| Arg::reads(&data, 1));
        for (value, arg) in (2..).zip([Arg::from(&data)].into_iter().chain(stated)) {
            push_out(&stream);
            // SAFETY: the kernel writes one element.
            unsafe { stream.launch(&set, 1, (arg, value)) }.unwrap();
            push_out(&stream);
            assert_eq!(stream.get(&data).unwrap(), value);
        }
    }
}

#[test]
fn a_cast_to_a_wider_type_needs_its_alignment() {
    let device = open("");
    let body = "if (is_wide) *(global int4 *)(p + at) = (int4)(2); else p[at] = 2;";
    let (set, stream) =
        (kernel(&device, "global int *p, int at, int is_wide", body), device.stream().unwrap());
    let data = stream.upload(&[1; 12]).unwrap();
    // SAFETY: every launch that is accepted stays within twelve elements.
    let launch = |start: usize, at: i32, is_wide: i32| unsafe {
        stream.launch(&set, 1, (&data + start, at, is_wide))
    };
    assert_refused(
        launch(1, 0, 1),
        ErrorKind::Misaligned,
        "line 2 accesses it as a type that is aligned to 16",
    );
    launch(1, 0, 0).unwrap();
    launch(1, 3, 1).unwrap();
    assert_eq!(stream.read_vec(&data, 12).unwrap(), [1, 2, 1, 1, 2, 2, 2, 2, 1, 1, 1, 1]);
}

#[test]
fn memory_whose_pointer_is_stored_stays_until_it_is_freed() {
    let source = "typedef struct { global int *p; } Link;
        kernel void keep(global Link *link, global int *target) { link->p = target; }
        kernel void use(global Link *link, global int *out) { *out = *link->p; }";
    let device = open(TIGHT);
    let [keep, follow] = ["keep", "use"].map(|name| device.compile(source, "", name).unwrap());
    let stream = device.stream().unwrap();
    for target in [stream.allocate::<i32>(EIGHTH).unwrap(), device.reserve(EIGHTH).unwrap()] {
        let (link, out) = (stream.upload(&[0u64]).unwrap(), stream.upload(&[0]).unwrap());
        for _ in 0..2 {
            // SAFETY: the kernel writes one link.
            unsafe { stream.launch(&keep, 1, (link.addr(), &target + 5)) }.unwrap();
        }
        assert_eq!(pinned_bytes(&device), 4 * EIGHTH as u64);
        push_out(&stream);
        stream.set(&target + 5, 77).unwrap();
        // SAFETY: the link leads to live memory.
        unsafe { stream.launch(&follow, 1, (link.addr(), &out)) }.unwrap();
        assert_eq!(stream.get(&out).unwrap(), 77);
        drop(target);
        assert_eq!(pinned_bytes(&device), 0);
    }
}

#[test]
fn guards_report_an_extent_below_the_footprint() {
    let device = open("guard=on");
    let stream = device.stream().unwrap();
    let data = stream.upload(&[0; 100]).unwrap();
    // SAFETY: both kernels stay within the allocation, and a launch that passes its extent is refused.
    let launch =
        |kernel, len| unsafe { stream.launch(kernel, groups(8), (Arg::writes(&data, len),)) };
    let exact = kernel(&device, "global int *p", "p[get_global_id(0)] = 1;");
    assert_refused(
        launch(&exact, 7),
        ErrorKind::OutOfBounds,
        "extent is 28 bytes, but its footprint is bytes 0 to 32",
    );
    launch(&exact, 8).unwrap();
    // The footprint has 22 elements, although the kernel reaches only 13.
    let loose = kernel(
        &device,
        "global int *p",
        "int i = get_global_id(0); if (i < 4) p[i * (7 - i)] = 1;",
    );
    launch(&loose, 13).unwrap();
    let looping = kernel(
        &device,
        "global int *p",
        "if (!get_global_id(0)) for (int i = 0; i < 8; i++) p[i * (7 - i)] = 1;",
    );
    launch(&looping, 13).unwrap();
    assert_refused(launch(&looping, 12), ErrorKind::OutOfBounds, "work-item [0] reaches outside");
    stream.sync().unwrap();
}

/// Runs a kernel `(out, in, n)` on buffers of twice the budget each, and compares that with a device that has no budget.
#[track_caller]
fn assert_same_in_pieces(before: &str, body: &str, grid: Grid) {
    const LEN: usize = 16 * EIGHTH;
    let source = format!(
        "{before}\nkernel void k(global int *out, global const int *in, int n) {{ {body} }}"
    );
    let [whole, pieces, beyond_a_buffer] = ["", TIGHT, "max-buffer=200KiB"].map(|options| {
        let stream = open(options).stream().unwrap();
        let kernel = stream.device().compile(&source, "", "k").unwrap();
        let (out, input) = (stream.device().reserve::<i32>(LEN).unwrap(), counting(&stream, LEN));
        // SAFETY: each kernel stays within `LEN` elements.
        unsafe { stream.launch(&kernel, grid, (&out, &input, LEN)) }.unwrap();
        stream.read_vec(&out, LEN).unwrap()
    });
    assert!(
        whole.iter().any(|it| *it != 0) && whole == pieces && whole == beyond_a_buffer,
        "{body}"
    );
}

#[test]
fn pieces_give_the_results_of_the_whole_launch() {
    let (line, spread) = (groups(256), "size_t i = get_global_id(0) * 512;");
    assert_same_in_pieces("", &format!("{spread} out[i] = in[n - 1 - i] + in[n - 2 - i];"), line);
    assert_same_in_pieces("", &format!("{spread} out[i] = in[i] + 1;"), Grid::new(251));
    assert_same_in_pieces(
        "#define GROUP get_group_id(0)\nint last(void); int last(void) { return get_num_groups(0) - 1; }",
        "local int t[4]; int l = get_local_id(0), at = (last() - GROUP) * 2048 + l;
         t[l] = in[at]; barrier(CLK_LOCAL_MEM_FENCE); out[at] = t[3 - l] + get_global_size(0);",
        line,
    );
    assert_same_in_pieces(
        "",
        "int i = (get_group_id(0) * get_local_size(0) + get_local_id(0)) * 512; out[i] = in[i] + 1;",
        Grid::new(250),
    );
    assert_same_in_pieces(
        "",
        "size_t at = (get_global_id(1) - 3) * 65536 + (get_global_id(0) - get_global_offset(0)) * 1024;
         out[at] = in[at] + get_group_id(0) * 7 + get_group_id(1) + get_num_groups(1) + get_global_size(2);",
        Grid::new([64, 2]).with_local([4, 1]).with_offset([9, 3]),
    );
}

#[test]
fn pieces_and_other_launches_stop_merging_each_others_windows() {
    let device = open(TIGHT);
    let add =
        kernel(&device, "global int *p", "p += get_global_id(0) * 64; p[0] += 1; p[63] += 1;");
    let stream = device.stream().unwrap();
    let (flat, tensor) = (counting(&stream, 15 * EIGHTH), 3 * EIGHTH / 4);
    let [.., warm, last] = [(); 5].map(|()| {
        for (start, len) in (0..20).map(|it| (it * tensor, tensor)).chain([(0, flat.len())]) {
            // SAFETY: there is a work-item for each 64 elements.
            unsafe { stream.launch(&add, groups(len / 64), (&flat + start,)) }.unwrap();
        }
        device.report().allocations[0].segments.iter().map(|it| it.base).collect::<Vec<_>>()
    });
    assert_eq!((warm.len(), &warm), (20, &last));
    assert_eq!(stream.read_vec(&flat + 63, 3).unwrap(), [73, 74, 65]);
}

#[test]
fn a_launch_that_cannot_be_divided_changes_nothing_and_says_why() {
    let device = open(TIGHT);
    let stream = device.stream().unwrap();
    let flat = counting(&stream, 16 * EIGHTH);
    for (body, grid, words) in [
        (
            "int i = get_global_id(0) * 512; while (atomic_cmpxchg(p + i, i, 1) == 5);",
            groups(256),
            "line 2 loops on an atomic",
        ),
        (
            "p[get_global_id(0) * 512] = get_local_id(0);",
            Grid::new(256),
            "depend on the local size",
        ),
        (
            "p[get_group_id(0) == 63 ? get_local_id(0) * 40000 : get_global_id(0)] = 1;",
            groups(256),
            "a single work-group needs",
        ),
    ] {
        // SAFETY: the launch is refused.
        let launched =
            unsafe { stream.launch(&kernel(&device, "global int *p", body), grid, (&flat,)) };
        assert_refused(launched, ErrorKind::OutOfMemory, words);
    }
    assert!(stream.read_vec(&flat, flat.len()).unwrap().into_iter().eq(0..flat.len() as i32));
}

#[test]
fn ordinary_allocations_page_by_parts() {
    let device = open(&format!("{TIGHT},max-buffer=200KiB"));
    let add = kernel(
        &device,
        "global int *a, global const int *b",
        "int i = get_global_id(0) * 512; a[i] += b[i];",
    );
    let stream = device.stream().unwrap();
    // Each fits alone, then exceeds a buffer, and then the device.
    for len in [5 * EIGHTH, 7 * EIGHTH, 20 * EIGHTH] {
        let [a, b, c] =
            [1, 2, 0].map(|value| stream.upload(&vec![value; len]).unwrap().labelled("flat"));
        // SAFETY: there is a work-item for every 512th element.
        unsafe { stream.launch(&add, groups(len / 512), (&a, &b)) }.unwrap();
        stream.copy(&c, &a, len).unwrap();
        let expected = (0..len).map(|it| if it % 512 == 0 { 3 } else { 1 });
        assert!(stream.read_vec(&c, len).unwrap().into_iter().eq(expected));
        drop(stream.pin(&b + 9, 100, Access::Read).unwrap());
        assert_refused(
            stream.discard(&a, 1),
            ErrorKind::InvalidInput,
            "needs memory from `reserve`",
        );
        assert_eq!(
            (device.stats().live_bytes, device.report().labels[0].live_bytes),
            (12 * len as u64, 12 * len as u64)
        );
    }
    assert_eq!((device.stats().live_bytes, device.stats().absent_bytes), (0, 0));
}

#[test]
fn an_allocation_beyond_both_budgets_is_refused_at_once() {
    let device = open(&format!("{TIGHT},host-budget=1MiB"));
    let _promised = device.allocate::<u8>(700 << 10).unwrap();
    assert_eq!((device.stats().live_bytes, device.stats().host_bytes), (700 << 10, 0));
    assert_refused(
        device.allocate::<u8>(700 << 10),
        ErrorKind::OutOfMemory,
        "716800 bytes requested",
    );
}

#[test]
fn a_shortage_names_its_call() {
    let stream = open(TIGHT).stream().unwrap();
    let flat = stream.allocate::<u8>(1 << 20).unwrap();
    assert_refused(
        stream.pin(&flat, 1 << 19, Access::Read),
        ErrorKind::OutOfMemory,
        "a pin of 524288 bytes",
    );
}
