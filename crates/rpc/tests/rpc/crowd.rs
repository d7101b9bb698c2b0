//! Thirty-two clients at once, each of which checks its own data.

/// The server has a CPU and an OpenCL device.
pub fn run(port: u16) {
    let all_connected = &std::sync::Barrier::new(32);
    std::thread::scope(|scope| {
        for client in 0..32u32 {
            scope.spawn(move || {
                let device = vaddr_rpc::open(&format!(
                    "tvm,port={port},remote={}",
                    ["cpu", "opencl"][client as usize % 2]
                ));
                all_connected.wait();
                let stream = device.unwrap().stream().unwrap();
                for round in 1..10 {
                    let mut numbers: Vec<u32> =
                        (0..round * 30_001).map(|n| n * 32 + client).collect();
                    let x = stream.upload(&numbers).unwrap();
                    stream.copy(&x + 1, &x, 1000).unwrap();
                    numbers.copy_within(..1000, 1);
                    assert!(stream.read_vec(&x, x.len()).unwrap() == numbers);
                }
            });
        }
    });
}
