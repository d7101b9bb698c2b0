//! The calls through Rust.

use std::hint::black_box;
use std::time::Instant;

use vaddr::{Access, Allocation, Device, Event, Grid, HostBuffer, Kernel, Result, Rows, Stream};
use vaddr_tensor::{Context, Vector};

struct Rig {
    setting: [usize; 2],
    blas: Context,
    kernel: Kernel,
    x: Allocation<f32>,
    y: Allocation<f32>,
    /// Its first bytes are a segment as large as `x`.
    range: Allocation<f32>,
    host: Vec<f32>,
    locked: HostBuffer<f32>,
    event: Event,
    _crowd: (Vec<Stream>, Vec<Allocation<u8>>),
}

impl Rig {
    fn new(setting @ [bytes, crowd]: [usize; 2]) -> Result<Self> {
        let (device, len) = (Device::open("opencl")?, bytes / 4);
        let (stream, host, range) =
            (device.stream()?, vec![0.0; len], device.reserve(len + 100 * crowd * 128)?);
        let streams = (1..crowd).map(|_| device.stream()).collect::<Result<Vec<_>>>()?;
        let others = (0..100 * crowd).map(|_| device.allocate(1000)).collect::<Result<Vec<_>>>()?;
        streams.iter().zip(&others).try_for_each(|(stream, it)| stream.fill(it, 0, 1000))?;
        (0..100 * crowd)
            .try_for_each(|segment| stream.fill(&range + (len + 64 + 128 * segment), 0.0, 64))?;
        stream.fill(&range, 0.0, len)?;
        let (x, y, event) = (stream.upload(&host)?, stream.upload(&host)?, streams[0].record()?);
        let kernel = device.compile(include_str!("kernels.cl"), "", "empty")?;
        let (blas, locked) = (Context::new(&stream)?, device.host_buffer(len)?);
        device.sync()?;
        Ok(Self {
            setting,
            blas,
            kernel,
            x,
            y,
            range,
            host,
            locked,
            event,
            _crowd: (streams, others),
        })
    }

    fn time(&mut self, call: &str, repeats: usize) -> Result<f64> {
        let Self { blas, kernel, x, y, range, host, locked, event, .. } = self;
        let (stream, len, x, y, range) = (blas.stream(), host.len(), x.ptr(), y.ptr(), range.ptr());
        let rows = Rows {
            width_bytes: 32,
            height: len as u64 / 16,
            dst_pitch_bytes: 64,
            src_pitch_bytes: 64,
        };
        let (one, [xs, ys]) =
            (Grid::new([1]).with_local([1]), [x, y].map(|it| Vector::new(it, len)));
        // SAFETY: the kernel touches no memory, and nothing looks at the bytes that the transfers share.
        let mut once: Box<dyn FnMut() -> Result<()>> = unsafe {
            match call {
                "launch" => Box::new(|| stream.launch(kernel, one, (y, x))),
                "launch_in_range" => {
                    Box::new(|| stream.launch(kernel, one, (vaddr::Arg::writes(range, len), x)))
                }
                "fill" => Box::new(|| stream.fill(y, 1.0, len)),
                "fill_in_range" => Box::new(|| stream.fill(range, 1.0, len)),
                "copy" => Box::new(|| stream.copy(y, x, len)),
                "copy_2d" => Box::new(|| stream.copy_2d(y, x, rows)),
                "write" => Box::new(|| stream.write(y, host)),
                "read" => Box::new(|| stream.read(host, x)),
                "write_2d" => Box::new(|| stream.write_2d(y, host, rows)),
                "read_2d" => Box::new(|| stream.read_2d(host, x, rows)),
                "write_async" => {
                    Box::new(|| Ok(stream.write_async(y, locked.share(0..len)?).map(drop)?))
                }
                "read_async" => Box::new(|| {
                    Ok(stream.read_async(locked.share(0..len)?, x)?.wait().map(drop)?)
                }),
                "record" => Box::new(|| stream.record().map(drop)),
                "wait_for" => Box::new(|| stream.wait_for(event)),
                "sync" => Box::new(|| stream.sync()),
                "pin" => Box::new(|| stream.pin(x, len, Access::Read).map(drop)),
                "axpy" => Box::new(|| blas.axpy(2.0, xs, ys)),
                "scal" => Box::new(|| blas.scal(2.0, ys)),
                "dot" => Box::new(|| blas.dot(xs, ys).map(drop)),
                "allocate" => Box::new(|| stream.allocate::<f32>(len).map(drop)),
                "discard" => Box::new(|| stream.discard(range + len, 64)),
                "prefetch" => Box::new(|| stream.prefetch(x)),
                "stats" => Box::new(|| Ok(_ = black_box(stream.device().stats()))),
                _ => unreachable!("Rust has every call"),
            }
        };
        let start = Instant::now();
        (0..repeats).try_for_each(|_| once())?;
        stream.sync().map(|()| start.elapsed().as_nanos() as f64)
    }
}

pub fn contender() -> impl FnMut(&str, [usize; 3]) -> Option<f64> {
    let mut rig = None::<Rig>;
    move |call, [bytes, crowd, repeats]| {
        rig.take_if(|rig| rig.setting != [bytes, crowd]);
        Some(
            rig.get_or_insert_with(|| Rig::new([bytes, crowd]).unwrap())
                .time(call, repeats)
                .unwrap(),
        )
    }
}
