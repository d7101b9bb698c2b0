//! Databases of `Datum` records.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use heed::types::Bytes;
use heed::{CommitOrAbort, EnvFlags, EnvOpenOptions, PutFlags};
use prost::Message;
use vaddr::Result;

use super::formats::Stored;
use super::images::{Colours, Decoding, datum_of};
use super::lmdb::Reader;
use super::records::Records;
use crate::files::proto::Datum;
use crate::files::{FileUses, Outputs, in_file};
use crate::{invalid, require};

pub struct Database {
    path: PathBuf,
    reader: Reader,
    /// For records that hold an image file.
    decoding: Decoding,
    /// The records that have had their warning.
    truncated: HashSet<u64>,
}

impl Database {
    pub fn open(path: &Path, colours: Colours) -> Result<Self> {
        let open = || {
            path.metadata()?;
            require!(
                !path.join("CURRENT").exists(),
                "it is a LevelDB, and only the backend LMDB is implemented"
            );
            require!(
                path.join("data.mdb").exists(),
                "it is no LMDB database, which is a folder that holds data.mdb"
            );
            let reader = Reader::new(File::open(path.join("data.mdb"))?)?;
            require!(reader.count() > 0, "it has no records");
            let decoding = Decoding::new(colours, 0, 0)?;
            Ok(Self { path: path.to_owned(), reader, decoding, truncated: HashSet::new() })
        };
        open().map_err(in_file(path))
    }
}

impl Records for Database {
    fn count(&self) -> u64 {
        self.reader.count()
    }

    fn read(&mut self, index: u64) -> Result<Datum> {
        let datum = Datum::decode(&self.reader.value(index)?[..]);
        let datum = datum.map_err(|error| invalid(format_args!("it is no Datum ({error})")))?;
        if !datum.encoded() {
            return Ok(datum);
        }
        let stored = Stored::read(datum.data())?;
        // Caffe stores and reads such a record, and one record cannot be taken out as a line of a list can.
        if stored.is_truncated && self.truncated.insert(index) {
            log::warn!(
                "{}: its JPEG is truncated, so a part of the image may be missing",
                self.name(index)
            );
        }
        Ok(datum_of(&self.decoding.apply(stored), datum.label()))
    }

    fn name(&self, index: u64) -> String {
        format!("{}: record {index}", self.path.display())
    }
}

/// Checks that a new database can be made at `database`.
pub fn check_new(database: &Path, uses: &mut FileUses<'_>) -> Result<()> {
    let file = database.join("data.mdb");
    let exists =
        || invalid(format_args!("{}: it exists already; remove it first", database.display()));
    if database.is_file() || file.exists() {
        return Err(exists());
    }
    // This call comes first, since it removes the files that a killed run left in the folder.
    uses.write([file])?;
    if database.read_dir().is_ok_and(|mut files| files.next().is_some()) {
        return Err(exists());
    }
    Ok(())
}

/// Adds a database of `count` records to `outputs`.
pub fn create(
    database: &Path,
    count: u32,
    next: impl FnMut() -> Result<Datum>,
    outputs: &mut Outputs,
) -> Result<()> {
    write_records(&outputs.add_new(&database.join("data.mdb"))?, count, next)
}

fn failed(error: heed::Error) -> vaddr::Error {
    match error {
        heed::Error::Io(error) => error.into(),
        other => invalid(other),
    }
}

/// Fills the empty `file` with `count` records, under keys such as Caffe's own tools give.
fn write_records(file: &Path, count: u32, mut next: impl FnMut() -> Result<Datum>) -> Result<()> {
    const TRANSACTION_BYTES: usize = 16 << 20;
    const MIB: usize = 1 << 20;
    let mut options = EnvOpenOptions::new().read_txn_without_tls();
    // SAFETY: no one else knows this file yet, so it needs no lock.
    let environment = unsafe { options.flags(EnvFlags::NO_SUB_DIR | EnvFlags::NO_LOCK).open(file) }
        .map_err(failed)?;
    let opened = environment.read_txn().and_then(|transaction| {
        environment.open_databases_and_commit(transaction, |opener, transaction| {
            opener
                .open_database::<Bytes, Bytes>(transaction, None)
                .map(CommitOrAbort::<_, ()>::Commit)
        })
    });
    let database =
        opened.map_err(failed)?.unwrap_commit().expect("the unnamed one is always there");
    let (digits, mut written) = (count.to_string().len().max(8), 0);
    while written < count {
        let (mut records, mut len_bytes) = (Vec::new(), 0);
        while len_bytes < TRANSACTION_BYTES && written < count {
            let (key, value) = (format!("{written:0digits$}"), next()?.encode_to_vec());
            len_bytes += key.len() + value.len();
            written += 1;
            records.push((key, value));
        }
        let commit = || {
            // The map grows with the bytes that were really read, whatever a header claims.
            let used_bytes = environment.real_disk_size()? as usize;
            // SAFETY: no transaction is open.
            unsafe {
                environment.resize((used_bytes + 4 * len_bytes + MIB).next_multiple_of(MIB))
            }?;
            let mut transaction = environment.write_txn()?;

            for (key, value) in &records {
                database.put_with_flags(
                    &mut transaction,
                    PutFlags::APPEND,
                    key.as_bytes(),
                    value,
                )?;
            }
            transaction.commit()
        };
        commit().map_err(|error| invalid(format_args!("cannot write the database: {error}")))?;
    }
    Ok(())
}
