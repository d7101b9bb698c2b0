//! Our client and server on loopback, beside a bare socket and beside TVM's own pair.

#[path = "../tests/rpc/crowd.rs"]
mod crowd;
#[path = "../tests/rpc/stock_server.rs"]
mod stock_server;
#[expect(dead_code, reason = "the other benchmarks use the rest")]
#[path = "../../../benches/speed/table.rs"]
mod table;

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use stock_server::{StockServer, python};
use table::{Peer, Table, Target, timed};
use vaddr_rpc::{Config, Server};

const LEN: usize = 64 << 20;
const CALLS: usize = 1000;

/// Returns a way to have TVM's client do something on `port`, and to learn how long it took.
fn stock_client(port: u16, echo: &str) -> impl Fn(&str) -> Duration + use<> {
    let mut child = python("benches/stock_pair.py", &[&port.to_string(), echo]);
    let answers = BufReader::new(child.stdout.take().unwrap());
    let pipes = RefCell::new((child, answers.lines()));
    move |action| {
        let (child, answers) = &mut *pipes.borrow_mut();
        writeln!(child.stdin.as_mut().unwrap(), "{action}").unwrap();
        Duration::from_secs_f64(answers.next().unwrap().unwrap().parse().unwrap())
    }
}

/// The far end takes or gives `LEN` bytes of memory on request.
fn bare_socket() -> TcpStream {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let mut far = listener.accept().unwrap().0;
    [&near, &far].into_iter().for_each(|end| end.set_nodelay(true).unwrap());
    std::thread::spawn(move || {
        let (mut memory, mut request) = (vec![1; LEN], [0]);
        while far.read_exact(&mut request).is_ok() {
            match &request {
                b"w" => far.read_exact(&mut memory).and_then(|()| far.write_all(b"k")).unwrap(),
                _ => far.write_all(&memory).unwrap(),
            }
        }
    });
    near
}

fn main() {
    let mut table = Table::brief();
    let devices = ["cpu", "opencl"].map(|spec| vaddr::Device::open(spec).unwrap());
    let (server, stock_server) = (
        Server::start("127.0.0.1:0", devices.into(), Config::default()).unwrap(),
        StockServer::start(""),
    );
    let port = server.local_addr().port();
    let (stock, stock_on_ours) =
        (stock_client(stock_server.port, "testing.echo"), stock_client(port, "vaddr.echo"));
    let (mut bare, mut ours, mut theirs) = (&bare_socket(), vec![1u8; LEN], vec![1u8; LEN]);

    for remote in ["cpu", "opencl"] {
        let stream =
            vaddr_rpc::open(&format!("tvm,port={port},remote={remote}")).unwrap().stream().unwrap();
        let x = stream.upload(&ours).unwrap();
        for action in ["write", "read"] {
            let mut own = || match action {
                "write" => timed(|| stream.write(&x, &ours).unwrap()),
                _ => timed(|| stream.read(&mut ours, &x).unwrap()),
            };
            let mut socket = || {
                timed(|| match action {
                    "write" => bare
                        .write_all(b"w")
                        .and(bare.write_all(&theirs))
                        .and(bare.read_exact(&mut [0]))
                        .unwrap(),
                    _ => bare.write_all(b"r").and(bare.read_exact(&mut theirs)).unwrap(),
                })
            };
            let name = format!("{action} 64 MiB, {remote}, per KiB");
            let mut stock_pair = || stock(action);
            let mut peers = vec![Peer("a bare socket", Target::FasterBy(0.5), &mut socket)];
            // TVM's wheel has no OpenCL.
            if remote == "cpu" {
                peers.push(Peer("TVM's pair", Target::FasterBy(20.0), &mut stock_pair));
            }
            table.compare(&name, LEN >> 10, &mut own, &mut peers);
        }
        if remote == "cpu" {
            let calls = format!("call {CALLS}");
            let mut own =
                || timed(|| (0..CALLS).for_each(|_| assert_eq!(stream.get(&x).unwrap(), 1)));
            let peers =
                &mut [Peer("TVM's pair, an echo", Target::TimeAtMost(1.0), &mut || stock(&calls))];
            table.compare("a small call: read a byte", CALLS, &mut own, peers);
            table.compare(
                "a small call: TVM's client on our server",
                CALLS,
                &mut || stock_on_ours(&calls),
                peers,
            );
        }
    }
    table.once("32 clients at once", || {
        format!("every value was right, in {:.2?}", timed(|| crowd::run(port)))
    });
    table.print();
}
