//! The kinds of kernel argument.

use std::ptr;

use opencl3::memory::{self as cl, cl_image_desc, cl_image_format};
use vaddr::{Access, Arg, ErrorKind, Grid, ParamKind, RawHandle};

use crate::common::assert_refused;
use crate::open;

#[test]
fn pointees_are_checked_for_their_own_alignment() {
    let source = "
        typedef struct { char tag; long2 value; } wide;
        struct packed { char tag; int value; } __attribute__((packed));
        typedef float3 point;
        struct opaque;
        #pragma pack(1)
        kernel void k(global float4 *a, global wide *b, global struct packed *c, global point *d,
                      global const void *e, global short (*f)[3], constant half *g) {
            a[0] += 1; b[0].value = 2; c[0].value = 3;
        }
        kernel void incomplete(global struct opaque *p) {}";
    let device = open("");
    let kernel = device.compile(source, "", "k").unwrap();
    let pointers: Vec<_> = kernel
        .params()
        .unwrap()
        .iter()
        .map(|param| match param.kind {
            ParamKind::Pointer { alignment, access } => (alignment, access.writes()),
            other => panic!("{other:?}"),
        })
        .collect();
    assert_eq!(
        pointers,
        [(16, true), (16, true), (1, true), (16, true), (1, false), (2, true), (2, false)]
    );

    let stream = device.stream().unwrap();
    let data = stream.upload(&[0u8; 256]).unwrap();
    // SAFETY: each pointer that is used has its element.
    let launch = |a: usize, b: usize| unsafe {
        stream.launch(
            &kernel,
            1,
            (&data + a, &data + b, &data + 101, &data + 16, &data + 1, &data + 2, &data + 6),
        )
    };
    assert_refused(launch(4, 48), ErrorKind::Misaligned, "argument 0 (`float4* a`)");
    assert_refused(launch(16, 40), ErrorKind::Misaligned, "not aligned to 16 bytes");
    launch(16, 48).unwrap();
    assert_eq!(stream.get((&data + 16).cast::<[f32; 4]>()).unwrap(), [1.0; 4]);
    assert_eq!(stream.get((&data + 64).cast::<[i64; 2]>()).unwrap(), [2; 2]);
    assert_eq!(stream.get((&data + 102).cast::<i32>()).unwrap(), 3);
}

#[test]
fn values_are_checked_for_their_size() {
    let source = "
        typedef struct { int a[5]; } five;
        enum mode { ADD = 7 };
        kernel void k(five f, enum mode m, int3 v, ulong big, global long *out) { *out = f.a[4] + m + v.z + big; }";
    let device = open("");
    let (stream, kernel) = (device.stream().unwrap(), device.compile(source, "", "k").unwrap());
    let out = stream.upload(&[0i64; 2]).unwrap();
    // SAFETY: the kernel writes one element.
    let launch = |f: Arg<'_>| unsafe {
        stream.launch(&kernel, 1, (f, 7, Arg::value(&[0, 0, 200, 0]), 1u64 << 40, &out + 1))
    };
    assert_refused(
        launch(Arg::value(&[0; 4])),
        ErrorKind::InvalidInput,
        "expected a value of 20 bytes",
    );
    launch(Arg::value(&[0, 0, 0, 0, 30])).unwrap();
    assert_eq!(stream.get(&out + 1).unwrap(), (1 << 40) + 237);
}

#[test]
fn typedefs_keep_integers_and_floats_apart() {
    let source = "typedef float real; typedef int index; kernel void k(real r, index i, global int *out) { *out = r + i; }";
    let device = open("");
    let (stream, kernel) = (device.stream().unwrap(), device.compile(source, "", "k").unwrap());
    let out = stream.upload(&[0]).unwrap();
    // SAFETY: the kernel writes one element.
    let launch = |r: Arg<'_>, i: Arg<'_>| unsafe { stream.launch(&kernel, 1, (r, i, &out)) };
    assert_refused(launch(1.into(), 2.into()), ErrorKind::InvalidInput, "expected a float");
    assert_refused(
        launch(1f32.into(), 2f32.into()),
        ErrorKind::InvalidInput,
        "expected an integer",
    );
    launch(1f32.into(), 2.into()).unwrap();
    assert_eq!(stream.get(&out).unwrap(), 3);
}

#[test]
fn constant_arguments_work_in_large_blocks_and_reach_backwards() {
    let source = "kernel void k(constant int *a, constant int *b, int at, global int *out) { *out = a[at] + b[1]; }";
    let device = open("");
    let (stream, kernel) = (device.stream().unwrap(), device.compile(source, "", "k").unwrap());
    drop(stream.allocate::<u8>(8 << 20).unwrap());
    let large = stream.upload(&(0..1 << 20).collect::<Vec<i32>>()).unwrap();
    let (small, out) = (stream.upload(&[10, 20, 30]).unwrap(), stream.upload(&[0]).unwrap());
    let run = |a: Arg<'_>, at: i32| {
        // SAFETY: every launch below stays within its allocations and extents.
        unsafe { stream.launch(&kernel, 1, (a, &small + 1, at, &out)) }
            .and_then(|()| stream.get(&out))
    };
    assert_eq!(run((&small + 3).into(), -3).unwrap(), 40);
    stream.set(&small, 11).unwrap();
    assert_eq!(run((&small + 3).into(), -3).unwrap(), 41, "a stale copy was used");
    assert_eq!(run(Arg::reads(&large + 777_777, 5), 4).unwrap(), 777_781 + 30);
    let unbounded = run((&large + 5).into(), 900_000);
    // A CPU reads constant memory in place, so its limit does not apply.
    if device.properties().is_cpu {
        assert_eq!(unbounded.unwrap(), 900_005 + 30);
    } else {
        assert_refused(unbounded, ErrorKind::Unsupported, "state the extent");
    }
}

#[test]
fn group_sizes_and_local_memory_are_checked() {
    let source = "kernel __attribute__((reqd_work_group_size(4, 1, 1)))
                  void k(local int *t, global int *out) { out[get_global_id(0)] = get_local_size(0); }";
    let device = open("");
    let (stream, kernel) = (device.stream().unwrap(), device.compile(source, "", "k").unwrap());
    let out = stream.upload(&[0; 9]).unwrap();
    // SAFETY: no grid that is accepted has more than the eight items that fit.
    let launch = |grid: Grid, local: usize| unsafe {
        stream.launch(&kernel, grid, (Arg::local::<i32>(local), &out + 1))
    };
    assert_refused(launch(8.into(), 0), ErrorKind::InvalidInput, "local memory");
    assert_refused(launch(8.into(), 1 << 28), ErrorKind::InvalidInput, "local memory exceed");
    assert_refused(
        launch(Grid::new([8]).with_local([2]), 4),
        ErrorKind::InvalidInput,
        "requires [4, 1, 1]",
    );
    assert_refused(launch(7.into(), 4), ErrorKind::InvalidInput, "must divide");
    launch(8.into(), 4).unwrap();
    assert_eq!(stream.read_vec(&out, 9).unwrap(), [0, 4, 4, 4, 4, 4, 4, 4, 4]);
}

#[test]
fn images_and_samplers_pass_through() {
    let source = "kernel void k(read_only image2d_t image, sampler_t sampler, global int *out) {
                      *out = read_imagei(image, sampler, (int2)(1, 1)).x; }";
    let device = open("");
    let (stream, kernel) = (device.stream().unwrap(), device.compile(source, "", "k").unwrap());
    let (out, context) =
        (stream.upload(&[0, 0]).unwrap(), device.properties().raw_context.as_ptr());
    let format = cl_image_format {
        image_channel_order: cl::CL_RGBA,
        image_channel_data_type: cl::CL_SIGNED_INT32,
    };
    let mut pixels: [i32; 16] = std::array::from_fn(|index| index as i32);
    // SAFETY: all-zero is a valid description, the pixels fill a 2 by 2 image, the handles are the
    // context's and outlive the launch, and the kernel writes one element.
    unsafe {
        let shape = cl_image_desc {
            image_type: cl::CL_MEM_OBJECT_IMAGE2D,
            image_width: 2,
            image_height: 2,
            ..std::mem::zeroed()
        };
        let image = cl::create_image(
            context,
            cl::CL_MEM_COPY_HOST_PTR,
            &format,
            &shape,
            pixels.as_mut_ptr().cast(),
        )
        .unwrap();
        let sampler =
            cl3::sampler::create_sampler(context, 0, cl::CL_ADDRESS_NONE, cl::CL_FILTER_NEAREST)
                .unwrap();
        let [image_arg, sampler_arg] =
            [image, sampler].map(|handle| Arg::handle(RawHandle::from_ptr(handle)));
        assert_refused(
            stream.launch(&kernel, 1, (&out, sampler_arg, &out)),
            ErrorKind::InvalidInput,
            "handle",
        );
        stream.launch(&kernel, 1, (image_arg, sampler_arg, &out + 1)).unwrap();
        assert_eq!(stream.read_vec(&out, 2).unwrap(), [0, 12]);
        cl3::sampler::release_sampler(sampler).unwrap();
        cl::release_mem_object(image).unwrap();
    }
}

#[test]
fn a_pin_gives_foreign_code_the_buffer_offset_and_queue() {
    let device = open("");
    let (stream, other) = (device.stream().unwrap(), device.stream().unwrap());
    let _neighbour = stream.allocate::<u8>(1).unwrap();
    let x = stream.upload(&[0u8; 8]).unwrap();
    let pinned = stream.pin(&x + 3, 2, Access::Write).unwrap();
    let (queue, buffer, offset) =
        (pinned.queue().as_ptr(), pinned.buffer().as_ptr(), pinned.offset() as usize);
    // SAFETY: the pin covers these two bytes, and the event is released once.
    unsafe {
        let seven = ptr::from_ref(&7u8).cast();
        let event = opencl3::command_queue::enqueue_fill_buffer(
            queue,
            buffer,
            seven,
            1,
            offset,
            2,
            0,
            ptr::null(),
        );
        opencl3::event::release_event(event.unwrap()).unwrap();
    }
    drop(pinned);
    assert_eq!(other.read_vec(&x, 8).unwrap(), [0, 0, 0, 7, 7, 0, 0, 0]);
    assert!(device.host_buffer::<f32>(100).unwrap().is_page_locked());
}

#[test]
fn too_many_work_groups_are_refused() {
    let stream = open("").stream().unwrap();
    let kernel = stream.device().compile("kernel void k() {}", "", "k").unwrap();
    for grid in [vaddr::Grid::new(1 << 44), vaddr::Grid::new([65_536; 2]).with_local([1, 1])] {
        // SAFETY: the kernel touches no memory.
        assert_refused(
            unsafe { stream.launch(&kernel, grid, ()) },
            ErrorKind::InvalidInput,
            "2^32",
        );
    }
}
