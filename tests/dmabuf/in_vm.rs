//! Tests that change `/dev` or trace the kernel, and so run only in the machine that `scripts/test-dmabuf` boots.

use std::fs;

use vaddr::dmabuf::{self, Source};
use vaddr::{Device, ErrorKind};

use crate::common::assert_refused;
use crate::sharing::import;
use crate::{MIB, alone, is_in_vm};

fn in_vm(test: impl FnOnce()) {
    assert!(is_in_vm(), "run scripts/test-dmabuf");
    alone(test);
}

#[test]
#[ignore = "scripts/test-dmabuf runs it"]
fn sources_are_tried_best_first() {
    let chosen = |spec| Device::open(spec).map(|device| dmabuf::source(&device).unwrap().clone());
    let heap = |name: &str| Source::Heap(name.into());
    let (system, cma) = ("/dev/dma_heap/system", "/dev/dma_heap/linux,cma");
    in_vm(|| {
        assert_eq!(chosen("dmabuf").unwrap(), heap("system"));
        assert_refused(chosen("dmabuf,contiguous=on"), ErrorKind::NoDevice, "linux,cma");

        // This kernel has no CMA heap, so the system heap stands in under its name.
        fs::hard_link(system, cma).unwrap();
        for spec in ["dmabuf", "dmabuf,profile=visconti", "dmabuf,heap=linux%2Ccma,contiguous=on"] {
            assert_eq!(chosen(spec).unwrap(), heap("linux,cma"));
        }
        fs::remove_file(cma).unwrap();

        fs::rename(system, "/dev/hidden-heap").unwrap();
        assert_eq!(chosen("dmabuf").unwrap(), Source::Udmabuf);
        assert_refused(chosen("dmabuf,source=heap"), ErrorKind::NoDevice, system);
        fs::rename("/dev/udmabuf", "/dev/hidden-udmabuf").unwrap();
        assert_eq!(chosen("dmabuf").unwrap(), Source::Memfd);
        fs::rename("/dev/hidden-udmabuf", "/dev/udmabuf").unwrap();
        fs::rename("/dev/hidden-heap", system).unwrap();
    });
}

#[test]
#[ignore = "scripts/test-dmabuf runs it"]
fn the_limit_of_udmabuf_is_the_largest_buffer() {
    in_vm(|| {
        let device = Device::open("dmabuf,source=udmabuf").unwrap();
        device.allocate::<u8>(64 * MIB).unwrap();
        assert_refused(device.allocate::<u8>(64 * MIB + 1), ErrorKind::TooLarge, "67108864");
    });
}

#[test]
#[ignore = "scripts/test-dmabuf runs it"]
fn the_kernel_sees_each_access_bracketed() {
    let set =
        |file: &str, text: &str| fs::write(format!("/sys/kernel/tracing/{file}"), text).unwrap();
    // The kernel's directions are 0 for both and 2 for a read.
    let traced = |work: &dyn Fn()| {
        set("trace", "");
        work();
        let trace = fs::read_to_string("/sys/kernel/tracing/trace").unwrap();
        let edges = trace.lines().filter_map(|line| {
            let edge = if line.contains(" begin: ") { '(' } else { ')' };
            Some(format!("{edge}{}", line.split_once("direction=")?.1))
        });
        edges.collect::<String>()
    };
    in_vm(|| {
        let probes = |edge| {
            let exporters =
                [format!("system_heap_dma_buf_{edge}_cpu_access"), format!("{edge}_cpu_udmabuf")];
            exporters.map(|function| format!("p:{edge} {function} direction=$arg2:u32\n")).concat()
        };
        set("kprobe_events", &["begin", "end"].map(probes).concat());
        set("events/kprobes/enable", "1");
        for spec in ["dmabuf,heap=system", "dmabuf,source=udmabuf"] {
            let stream = Device::open(spec).unwrap().stream().unwrap();
            let x = stream.allocate::<u8>(MIB).unwrap();
            let frame =
                import(stream.device(), dmabuf::create(stream.device(), 1).unwrap()).unwrap();
            assert_eq!(traced(&|| stream.write(&x, &[1]).unwrap()), "(0)0");
            assert_eq!(traced(&|| assert_eq!(stream.get(&x).unwrap(), 1)), "(2)2");
            assert_eq!(traced(&|| stream.fill(&x, 2, MIB).and(stream.sync()).unwrap()), "(0)0");
            assert_eq!(traced(&|| stream.copy(&x, &x + 9, 5).unwrap()), "(0)0");
            assert_eq!(traced(&|| stream.copy(&x, frame, 5).unwrap()), "(0(2)2)0");
        }
        set("events/kprobes/enable", "0");
    });
}
