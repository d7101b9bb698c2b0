//! LMDB databases of `Datum` records.

use std::collections::BTreeMap;

use std::fs::File;
use std::path::{Path, PathBuf};

use heed::types::Bytes;
use heed::{CommitOrAbort, Database, Env, EnvFlags, EnvOpenOptions, PutFlags, WithoutTls};
use parking_lot::Mutex;
use prost::Message;
use vaddr::Result;

use crate::files::in_file;
use crate::files::proto::Datum;
use crate::{invalid, require};

fn failed(error: heed::Error) -> vaddr::Error {
    match error {
        heed::Error::Io(error) => error.into(),
        other => invalid(other),
    }
}

/// LMDB lets a process open a database only once. Each has its number of [`Records`].
static OPEN: Mutex<BTreeMap<PathBuf, (Env<WithoutTls>, usize)>> = Mutex::new(BTreeMap::new());

/// A database that is open for reading, and has at least one record.
pub struct Records {
    given_path: PathBuf,
    canonical_path: PathBuf,
    len: u64,
}

fn open_environment(path: &Path) -> Result<Env<WithoutTls>> {
    let Ok(file) = path.join("data.mdb").metadata() else {
        let is_leveldb = path.join("CURRENT").exists();
        require!(!is_leveldb, "it is a LevelDB, and only the backend LMDB is implemented");
        return Err(invalid("it is no LMDB database, which is a folder that holds data.mdb"));
    };
    require!(file.len() > 0, "its data.mdb is empty");
    // No lock file: Caffe's LMDB has another version of it, and the two would shut each other out.
    let (mut options, flags) =
        (EnvOpenOptions::new().read_txn_without_tls(), EnvFlags::READ_ONLY | EnvFlags::NO_LOCK);
    // SAFETY: nothing is written through the map, and the file's length is checked below. As for any
    // mapped file, no program may change it meanwhile, which the manual says.
    let environment = unsafe { options.flags(flags).open(path) }.map_err(failed)?;
    // Reading past the end of a mapped file would kill the process.
    let page_bytes = u64::from(environment.unnamed_database_stat().page_size);
    let needed =
        (environment.info().last_page_number as u64).saturating_add(1).saturating_mul(page_bytes);
    require!(file.len() >= needed, "its data.mdb is truncated: {} of {needed} bytes", file.len());
    Ok(environment)
}

fn unnamed_database(environment: &Env<WithoutTls>) -> Result<Database<'_, Bytes, Bytes>> {
    let opened = environment.read_txn().and_then(|transaction| {
        environment.open_databases_and_commit(transaction, |opener, transaction| {
            opener.open_database(transaction, None).map(CommitOrAbort::<_, ()>::Commit)
        })
    });
    opened.map_err(failed)?.unwrap_commit().ok_or_else(|| invalid("it has no records"))
}

impl Records {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let canonical_path = path.canonicalize()?;
            let mut all = OPEN.lock();
            let (environment, users) = match all.remove(&canonical_path) {
                Some(known) => known,
                None => (open_environment(&canonical_path)?, 0),
            };
            let len = environment.unnamed_database_stat().entries as u64;
            all.insert(canonical_path.clone(), (environment, users + 1));
            drop(all);
            let records = Self { given_path: path.to_owned(), canonical_path, len };
            require!(len > 0, "it has no records");
            Ok(records)
        };
        open().map_err(in_file(path))
    }

    /// Gives `read` a function that returns record `n`, counting round and round the database. That
    /// is quick for a small step forward.
    pub fn with_cursor<T>(
        &self,
        read: impl FnOnce(&mut dyn FnMut(u64) -> Result<Datum>) -> Result<T>,
    ) -> Result<T> {
        let run = || {
            let environment = OPEN.lock()[&self.canonical_path].0.clone();
            let database = unnamed_database(&environment)?;
            let transaction = environment.read_txn().map_err(failed)?;
            let (mut cursor, mut next) = (database.iter(&transaction).map_err(failed)?, 0);
            read(&mut |number| {
                let index = number % self.len;
                if index < next {
                    (cursor, next) = (database.iter(&transaction).map_err(failed)?, 0);
                }
                let found = cursor.nth((index - next) as usize).transpose().map_err(failed)?;
                let (_, bytes) =
                    found.ok_or_else(|| invalid("it lost records while it was read"))?;
                next = index + 1;
                Datum::decode(bytes)
                    .map_err(|error| invalid(format_args!("record {index} is no Datum ({error})")))
            })
        };
        run().map_err(in_file(&self.given_path))
    }

    pub fn len(&self) -> u64 {
        self.len
    }
}

impl Drop for Records {
    fn drop(&mut self) {
        let mut all = OPEN.lock();
        let (_, users) = all.get_mut(&self.canonical_path).expect("it was entered when it opened");
        *users -= 1;
        if *users == 0 {
            all.remove(&self.canonical_path);
        }
    }
}

/// Fills the new, empty `folder` with `count` records, under keys such as Caffe's own tools give.
pub fn write_records(
    folder: &Path,
    count: u32,
    mut next: impl FnMut() -> Result<Datum>,
) -> Result<()> {
    const TRANSACTION_BYTES: usize = 16 << 20;
    const MIB: usize = 1 << 20;
    // SAFETY: no one else knows this folder yet.
    let environment =
        unsafe { EnvOpenOptions::new().read_txn_without_tls().open(folder) }.map_err(failed)?;
    let database = unnamed_database(&environment)?;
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
            // The map grows with what has really been read, whatever a header claims.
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
    drop(environment);
    // heed makes its files private. A data set is for whoever may read its folder.
    let ordinary = File::create(folder.join("lock.mdb.new")).and_then(|file| file.metadata());
    let shared = ordinary.and_then(|ordinary| {
        std::fs::set_permissions(folder.join("data.mdb"), ordinary.permissions())
    });
    let tidy = |()| {
        ["lock.mdb", "lock.mdb.new"]
            .iter()
            .try_for_each(|name| std::fs::remove_file(folder.join(name)))
    };
    shared.and_then(tidy).map_err(Into::into)
}
