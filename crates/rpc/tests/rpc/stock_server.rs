//! TVM's own server, as a child process.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

/// Runs a script of this crate with TVM's package, and with pipes.
pub fn python(script: &str, args: &[&str]) -> Child {
    let here = env!("CARGO_MANIFEST_DIR");
    let mut command = Command::new(format!("{here}/../../scripts/with-tvm"));
    command.args(["python3", &format!("{here}/{script}")]).args(args);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
}

pub struct StockServer {
    process: Child,
    pub port: u16,
}

impl StockServer {
    pub fn start(key: &str) -> Self {
        let (mut process, mut line) = (python("tests/stock_server.py", &[key]), String::new());
        BufReader::new(process.stdout.take().unwrap()).read_line(&mut line).unwrap();
        Self { port: line.trim().parse().expect("TVM's server did not start"), process }
    }
}

impl Drop for StockServer {
    fn drop(&mut self) {
        // Waiting closes its standard input.
        self.process.wait().unwrap();
    }
}
