//! Reads the values of an LMDB file, in the order of their keys.
//!
//! LMDB's own library maps the file and trusts it, so damage there kills the process. This reader checks each step
//! instead, and takes no lock: Caffe's LMDB has another version of the lock file, so the two would shut each other out.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};

use vaddr::{Error, Result};

use crate::{invalid, require};

/// Like LMDB, this reads files that were written on a machine with the same words.
const WORD: usize = size_of::<usize>();

/// A page starts with its number, two spare bytes, its kind, and the two ends of its free space.
const HEADER: usize = WORD + 8;
const BRANCH: u64 = 1;
const LEAF: u64 = 2;
const OVERFLOW: u64 = 4;

/// Each of the first two pages has a magic number, a version, two words, and two trees: that of the free pages, and ours.
const FREE_TREE: usize = HEADER + 8 + 2 * WORD;
const MAIN_TREE: usize = FREE_TREE + 8 + 5 * WORD;
const META_END: usize = MAIN_TREE + 8 + 7 * WORD;

/// A node's flag for a value that lies in overflow pages.
const BIG: u64 = 1;

pub struct Reader {
    file: File,
    len_bytes: u64,
    page_bytes: u64,
    root: u64,
    depth: usize,
    count: u64,
    /// The pages from the root to a leaf, each with the node that the cursor is at.
    path: Vec<(Page, usize)>,
    index: u64,
}

struct Page(Vec<u8>);

enum Value {
    Inline(Vec<u8>),
    /// The length counts the first page's header.
    Overflow {
        page: u64,
        len_bytes: u64,
    },
}

fn damaged(what: &str) -> Error {
    invalid(format_args!("its data.mdb is damaged: {what}"))
}

impl Page {
    fn bytes(&self, start: usize, len: usize) -> Result<&[u8]> {
        self.0
            .get(start..)
            .and_then(|rest| rest.get(..len))
            .ok_or_else(|| damaged("a record lies outside its page"))
    }

    fn number(&self, start: usize, len: usize) -> Result<u64> {
        let (bytes, push) = (self.bytes(start, len)?.iter(), |number: u64, &byte: &u8| {
            number << 8 | u64::from(byte)
        });
        Ok(if cfg!(target_endian = "big") {
            bytes.fold(0, push)
        } else {
            bytes.rev().fold(0, push)
        })
    }

    fn nodes(&self) -> Result<usize> {
        let nodes = (self.number(WORD + 4, 2)? as usize).saturating_sub(HEADER) / 2;
        if nodes > 0 { Ok(nodes) } else { Err(damaged("a page is empty")) }
    }

    /// A node's first number, its flags, and where its value starts.
    fn node(&self, index: usize) -> Result<(u64, u64, usize)> {
        let start = self.number(HEADER + 2 * index, 2)? as usize;
        Ok((
            self.number(start, 4)?,
            self.number(start + 4, 2)?,
            start + 8 + self.number(start + 6, 2)? as usize,
        ))
    }
}

impl Reader {
    pub fn new(file: File) -> Result<Self> {
        let len_bytes = file.metadata()?.len();
        let mut reader = Self {
            file,
            len_bytes,
            page_bytes: 0,
            root: 0,
            depth: 0,
            count: 0,
            path: Vec::new(),
            index: 0,
        };
        let first = reader.meta(0)?;
        reader.page_bytes = first.number(FREE_TREE, 4)?;
        if !reader.page_bytes.is_power_of_two() || !(256..=1 << 16).contains(&reader.page_bytes) {
            return Err(damaged("its pages have no possible size"));
        }
        let second = reader.meta(reader.page_bytes)?;
        let transaction = |meta: &Page| meta.number(META_END - WORD, WORD);
        let meta = if transaction(&second)? > transaction(&first)? { second } else { first };
        reader.depth = meta.number(MAIN_TREE + 6, 2)? as usize;
        reader.count = meta.number(MAIN_TREE + 8 + 3 * WORD, WORD)?;
        reader.root = meta.number(MAIN_TREE + 8 + 4 * WORD, WORD)?;
        let pages = meta.number(META_END - 2 * WORD, WORD)?.saturating_add(1);
        let complete = reader.check_length(pages.saturating_mul(reader.page_bytes));
        if reader.count > len_bytes / 8
            || reader.depth > 32
            || (reader.count > 0 && reader.depth == 0)
        {
            return complete.and(Err(damaged("its tree has no possible size")));
        }
        // LMDB does not write pages that one transaction took and freed, so a short file may still have all its records.
        if complete.is_err() && !reader.has_every_record() {
            complete?;
        }
        Ok(reader)
    }

    fn has_every_record(&mut self) -> bool {
        (0..self.count).all(|index| match self.locate(index) {
            Ok(Value::Inline(_)) => true,
            Ok(Value::Overflow { page, len_bytes }) => self.offset_of(page, len_bytes).is_ok(),
            Err(_) => false,
        })
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    /// Reads the value at `index`. A small step forward from the last index is quick.
    pub fn value(&mut self, index: u64) -> Result<Vec<u8>> {
        match self.locate(index)? {
            Value::Inline(bytes) => Ok(bytes),
            Value::Overflow { page, len_bytes } => {
                self.page(page, OVERFLOW, len_bytes).map(|mut page| page.0.split_off(HEADER))
            }
        }
    }

    fn locate(&mut self, index: u64) -> Result<Value> {
        self.seek(index).inspect_err(|_| self.path.clear())?;
        let (leaf, node) = &self.path[self.depth - 1];
        match leaf.node(*node)? {
            (len, 0, start) => Ok(Value::Inline(leaf.bytes(start, len as usize)?.to_vec())),
            (len, BIG, start) => Ok(Value::Overflow {
                page: leaf.number(start, WORD)?,
                len_bytes: HEADER as u64 + len,
            }),
            _ => Err(damaged("a record is of no known kind")),
        }
    }

    fn seek(&mut self, index: u64) -> Result<()> {
        if index < self.index || self.path.is_empty() {
            (self.path, self.index) = (Vec::new(), 0);
        }
        loop {
            while self.path.len() < self.depth {
                // In a branch, a node's flags are the top of its child's number.
                let child = self.path.last().map(|(page, node)| page.node(*node)).transpose()?;
                let number = child.map_or(self.root, |(low, high, _)| {
                    low | if WORD > 4 { high << 32 } else { 0 }
                });
                let page = self.page(
                    number,
                    if self.path.len() + 1 == self.depth { LEAF } else { BRANCH },
                    self.page_bytes,
                )?;
                self.path.push((page, 0));
            }
            let (leaf, node) = &mut self.path[self.depth - 1];
            let step = (index - self.index).min((leaf.nodes()? - *node) as u64);
            (*node, self.index) = (*node + step as usize, self.index + step);
            while let Some((page, node)) = self.path.last()
                && *node == page.nodes()?
            {
                self.path.pop();
                self.path
                    .last_mut()
                    .ok_or_else(|| damaged("it has fewer records than it says"))?
                    .1 += 1;
            }
            if self.path.len() == self.depth {
                return Ok(());
            }
        }
    }

    fn meta(&mut self, offset: u64) -> Result<Page> {
        let meta = self.read(offset, META_END as u64)?;
        require!(
            (meta.number(HEADER, 4)?, meta.number(HEADER + 4, 4)?) == (0xbeef_c0de, 1),
            "its data.mdb is damaged, or no file of LMDB 0.9"
        );
        Ok(meta)
    }

    fn offset_of(&self, number: u64, len_bytes: u64) -> Result<u64> {
        let offset = number.saturating_mul(self.page_bytes);
        if offset.saturating_add(len_bytes) > self.len_bytes {
            return Err(damaged("a page lies beyond its end"));
        }
        Ok(offset)
    }

    fn page(&mut self, number: u64, kind: u64, len_bytes: u64) -> Result<Page> {
        let page = self.read(self.offset_of(number, len_bytes)?, len_bytes)?;
        let found = (page.number(0, WORD)?, page.number(WORD + 2, 2)? & (BRANCH | LEAF | OVERFLOW));
        if found != (number, kind) {
            return Err(damaged(&format!("page {number} is not what it should be")));
        }
        Ok(page)
    }

    fn check_length(&self, needed: u64) -> Result<()> {
        require!(
            self.len_bytes >= needed,
            "its data.mdb is truncated: {} of {needed} bytes",
            self.len_bytes
        );
        Ok(())
    }

    fn read(&mut self, offset: u64, len_bytes: u64) -> Result<Page> {
        self.check_length(offset + len_bytes)?;
        let mut bytes = vec![0; len_bytes as usize];
        self.file.seek(SeekFrom::Start(offset))?;
        self.file.read_exact(&mut bytes)?;
        Ok(Page(bytes))
    }
}
