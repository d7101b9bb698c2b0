//! Reads the events of a trace that `trace=FILE` has written, one at a time. `docs/traces.md` has the format.

use std::collections::BTreeSet;
use std::fmt;
use std::io::{self, BufRead};

use anyhow::{Context, Error, Result, anyhow, ensure};
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

const VERSION: u64 = 1;

const FOREIGN: &str = "it is not a trace of vaddr's, which starts with an event named `vaddr`";

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Event {
    /// Counted from 1. It is the line too, unless a tool has rewritten the file.
    #[serde(skip)]
    pub number: u64,
    pub ph: String,
    pub cat: String,
    pub name: String,
    /// The device.
    pub pid: u64,
    pub tid: u64,
    /// In microseconds.
    pub ts: f64,
    pub dur: f64,
    pub args: Args,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Args {
    pub name: String,
    pub budget_bytes: Option<u64>,
    pub address: Option<Address>,
    pub bytes: Option<u64>,
    pub alignment: Option<u64>,
    pub label: Option<String>,
    pub stream: Option<u64>,
    pub uses: Vec<Use>,
    pub divisible: bool,
    pub operands: Vec<Operand>,
    pub live: u64,
    pub clock: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Address(pub u64);

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let number =
            text.strip_prefix("0x").and_then(|digits| u64::from_str_radix(digits, 16).ok());
        number.map(Self).ok_or_else(|| format!("{text:?} is not a hexadecimal address"))
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Use(#[serde(with = "AccessName")] pub vaddr::Access, pub Address, pub u64);

#[derive(Deserialize)]
#[serde(remote = "vaddr::Access")]
enum AccessName {
    #[serde(rename = "r")]
    Read,
    #[serde(rename = "w")]
    Write,
    #[serde(rename = "rw")]
    ReadWrite,
}

#[derive(Debug, Deserialize)]
pub struct Operand {
    pub label: Option<String>,
    pub bytes: u64,
}

struct Reader<F> {
    visit: F,
    events: u64,
    open_devices: BTreeSet<u64>,
    /// The error of `visit` or of the header, which serde could pass on only as text.
    failure: Option<Error>,
}

/// Gives `visit` each event in turn. Returns a warning if the trace ends early.
pub fn read(text: impl BufRead, visit: impl FnMut(Event) -> Result<()>) -> Result<Option<String>> {
    let mut reader = Reader { visit, events: 0, open_devices: BTreeSet::new(), failure: None };
    let mut json = serde_json::Deserializer::from_reader(text);
    let parsed = reader.deserialize(&mut json).and_then(|()| json.end());
    let Reader { events, open_devices, failure, .. } = reader;
    match (failure, parsed) {
        (Some(failure), _) => Err(failure),
        (_, Err(error)) if error.is_eof() || error.io_error_kind() == Some(io::ErrorKind::UnexpectedEof) => {
            ensure!(events > 0, "it is cut off before its first event ends");
            Ok(Some(format!("the trace is cut off after event {events}, and is read up to there")))
        }
        (_, Err(error)) if error.is_io() => Err(error.into()),
        (_, Err(error)) if events == 0 => Err(Error::from(error).context(FOREIGN)),
        (_, Err(error)) => Err(error).context(format!("the trace is damaged after event {events}")),
        (_, Ok(())) if events == 0 => Err(anyhow!(FOREIGN)),
        (_, Ok(())) => Ok(open_devices.first().map(|device| {
            format!("device {device} never closes, so the program has crashed, was killed or still runs; its last commands have no times")
        })),
    }
}

fn check_header(header: &Value) -> Result<()> {
    let version = header["args"]["version"]
        .as_u64()
        .filter(|_| header["name"] == "vaddr")
        .context(FOREIGN)?;
    ensure!(
        version == VERSION,
        "the trace has version {version}, and this vaddr reads version {VERSION}"
    );
    Ok(())
}

impl<F> Reader<F> {
    fn keep_failure<E: de::Error>(&mut self, outcome: Result<()>) -> Result<(), E> {
        self.failure = outcome.err();
        if self.failure.is_some() { Err(E::custom("")) } else { Ok(()) }
    }
}

impl<'de, F: FnMut(Event) -> Result<()>> DeserializeSeed<'de> for &mut Reader<F> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de, F: FnMut(Event) -> Result<()>> Visitor<'de> for &mut Reader<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let Some(header) = list.next_element()? else { return Ok(()) };
        self.keep_failure(check_header(&header))?;
        self.events = 1;
        while let Some(event) = list.next_element::<Event>()? {
            self.events += 1;
            match (&*event.cat, &*event.name) {
                ("device", "open") => _ = self.open_devices.insert(event.pid),
                ("device", "close") => _ = self.open_devices.remove(&event.pid),
                _ => {}
            }
            let visited = (self.visit)(Event { number: self.events, ..event });
            self.keep_failure(visited)?;
        }
        Ok(())
    }

    /// Viewers save a trace in the format's other form, as an object.
    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        while let Some(key) = object.next_key::<String>()? {
            if key == "traceEvents" {
                object.next_value_seed(&mut *self)?;
            } else {
                object.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}
