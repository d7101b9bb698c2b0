//! `pointers=real`. These run on every driver that has SVM.

use proptest::test_runner::TestRunner;
use vaddr::{Access, Arg, ErrorKind, External, RawHandle};

use crate::common::{
    add_kernel, assert_conforms, assert_guards_find_an_overrun, assert_refused, merged, model,
    seeded,
};
use crate::{open, try_open};

#[test]
fn conforms() {
    for base in ["pointers=real", "pointers=real,pool=off"] {
        assert_conforms(&|options| try_open(&merged(base, options)), 1);
    }
    assert_guards_find_an_overrun(&open("pointers=real,guard=on"));
}

#[test]
fn follows_the_model() {
    let device = open("pointers=real");
    let add = add_kernel(&device).unwrap();
    let run = |steps| {
        model::run(&device, &add, steps);
        Ok(())
    };
    TestRunner::new(seeded(20)).run(&model::steps(150), run).unwrap();
}

#[test]
fn kernels_build_and_walk_a_list_through_a_struct_of_pointers() {
    let source = "typedef struct node { global struct node *next; long value; } node;
        typedef struct { global node *head; global long *sum; } walk;
        kernel void link(global node *from, global node *to, long value) { from->next = to; from->value = value; }
        kernel void total(global const walk *w) { for (global node *n = w->head; n; n = n->next) *w->sum += n->value; }";
    let device = open("pointers=real,pool=off");
    let ([link, total], stream) = (
        ["link", "total"].map(|name| device.compile(source, "", name).unwrap()),
        device.stream().unwrap(),
    );
    let (mut nodes, sum) = (Vec::new(), stream.upload(&[0i64]).unwrap());
    // Each round adds a block that the kernel has not met.
    for value in 1..=5i64 {
        let next = nodes
            .last()
            .map_or(vaddr::VAddr::NULL, |node: &vaddr::Allocation<[u64; 2]>| node.addr());
        nodes.push(stream.allocate(1).unwrap());
        let head = nodes.last().unwrap().addr();
        let walk = stream.upload(&[head.get(), sum.addr().get()]).unwrap();
        // SAFETY: every node is live until the read below, and all work is on one stream.
        unsafe {
            stream.launch(&link, 1, (head, next, value)).unwrap();
            stream.launch(&total, 1, (walk.addr(), Arg::from(&sum).indirect())).unwrap();
        }
        assert_eq!(stream.get(&sum).unwrap(), (1..=value).map(|it| it * (it + 1) / 2).sum::<i64>());
    }
}

#[test]
fn a_write_beyond_a_region_is_kept() {
    let source = "kernel void scatter(global int *to, global const long *at) { to[*at] = 7; }";
    let device = open("pointers=real");
    let (scatter, stream) =
        (device.compile(source, "", "scatter").unwrap(), device.stream().unwrap());
    let (range, far) = (device.reserve::<i32>(1 << 20).unwrap(), 900_000);
    device.set_region(&range, 100, Some("head")).unwrap();
    let at = stream.upload(&[far as i64]).unwrap();
    // SAFETY: the index lies in the range.
    unsafe { stream.launch(&scatter, 1, (&range, &at)) }.unwrap();
    assert_eq!(stream.read_vec(&range + (far - 1), 3).unwrap(), [0, 7, 0]);
}

#[test]
fn a_pin_lends_a_buffer_over_the_same_bytes() {
    let stream = open("pointers=real").stream().unwrap();
    let range = stream.device().reserve::<u32>(1 << 20).unwrap();
    for memory in [stream.upload(&[1u32; 300]).unwrap(), range] {
        stream.fill(&memory, 1, 300).unwrap();
        let pin = stream.pin(&memory + 201, 2, Access::Write).unwrap();
        let (queue, buffer, at, nine) = (
            pin.queue().as_ptr(),
            pin.buffer().as_ptr(),
            pin.offset() as usize,
            std::ptr::from_ref(&9u32),
        );
        // SAFETY: the two elements are pinned.
        unsafe {
            let fill = cl3::command_queue::enqueue_fill_buffer(
                queue,
                buffer,
                nine.cast(),
                4,
                at,
                8,
                0,
                std::ptr::null(),
            );
            cl3::event::release_event(fill.unwrap()).unwrap();
        }
        drop(pin);
        assert_eq!(
            stream.device().stream().unwrap().read_vec(&memory + 200, 4).unwrap(),
            [1, 9, 9, 1]
        );
    }
}

#[test]
fn only_a_buffer_over_svm_can_be_adopted() {
    use cl3::memory::{
        CL_MEM_READ_WRITE, CL_MEM_USE_HOST_PTR, create_buffer, release_mem_object, svm_alloc,
        svm_free,
    };
    let stream = open("pointers=real").stream().unwrap();
    let (device, context) = (stream.device(), stream.device().properties().raw_context.as_ptr());
    // SAFETY: the objects are live until they are released here, and only the stream uses them.
    unsafe {
        let svm = svm_alloc(context, CL_MEM_READ_WRITE, 4096, 0).unwrap();
        let over = create_buffer(context, CL_MEM_USE_HOST_PTR, 4096, svm).unwrap();
        let plain = create_buffer(context, CL_MEM_READ_WRITE, 4096, std::ptr::null_mut()).unwrap();
        let adopt = |buffer| device.adopt(External::ClMem(RawHandle::from_ptr(buffer)));
        assert_refused(adopt(plain), ErrorKind::Unsupported, "clSVMAlloc");
        let addr = adopt(over).unwrap();
        assert_eq!(addr.get(), svm as u64);
        assert_refused(adopt(over), ErrorKind::InvalidInput, "already has an address");
        stream.fill(addr, 7, 4096).unwrap();
        assert_eq!(stream.pin(addr + 5, 1, Access::Read).unwrap().buffer().as_ptr(), over);
        assert_eq!(stream.get(addr + 4095).unwrap(), 7);
        device.free(addr).and_then(|()| device.trim()).unwrap();
        [over, plain].into_iter().for_each(|buffer| release_mem_object(buffer).unwrap());
        svm_free(context, svm).unwrap();
    }
}

#[test]
fn what_it_cannot_do_is_named() {
    assert_refused(try_open("pointers=real,spill=on"), ErrorKind::Unsupported, "spill=on");
    assert_refused(
        open("pointers=real").reserve_raw(1 << 40),
        ErrorKind::TooLarge,
        "pointers=real",
    );
    assert_refused(
        vaddr::Device::open("dmabuf,pointers=real"),
        ErrorKind::Unsupported,
        "only pseudo-pointers",
    );
}
