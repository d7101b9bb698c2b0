//! One client's allocations. Every address from the wire is looked up here, never on the device, which
//! would also find the memory of others.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::rc::{Rc, Weak};

use vaddr::{Addressing, Allocation, BufferId, Error, ErrorKind, Request, Result, Stream, VAddr};

use crate::wire::Tensor;

const MAX_ALLOCATIONS: usize = 1 << 18;

/// A limit on a client's bytes.
pub struct Quota {
    used_bytes: Rc<Cell<u64>>,
    limit_bytes: u64,
    what: &'static str,
}

impl Quota {
    pub fn new(limit_bytes: u64, what: &'static str) -> Self {
        Self { used_bytes: Rc::default(), limit_bytes, what }
    }

    pub fn used_bytes(&self) -> u64 {
        self.used_bytes.get()
    }

    /// Charges `len_bytes` in place of `replaced_bytes`, whose charge the caller is about to drop.
    pub fn charge(&self, len_bytes: u64, replaced_bytes: u64) -> Result<Charge> {
        let (used, Self { limit_bytes, what, .. }) = (self.used_bytes(), self);
        if len_bytes > limit_bytes - (used - replaced_bytes) {
            let message = format!(
                "{len_bytes} more bytes exceed the limit of {limit_bytes} for a client's {what}, which take {used}"
            );
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        self.used_bytes.set(used + len_bytes);
        Ok(Charge { used_bytes: self.used_bytes.clone(), len_bytes })
    }
}

/// Bytes that count against a client's limit until this is dropped.
pub struct Charge {
    used_bytes: Rc<Cell<u64>>,
    len_bytes: u64,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.used_bytes.set(self.used_bytes.get() - self.len_bytes);
    }
}

pub struct Block {
    allocation: Allocation<u8>,
    pub device: usize,
    /// Whether the client has freed it, and only views keep it.
    is_freed: Cell<bool>,
    _charge: Charge,
    _buffer_charge: Option<Rc<Charge>>,
}

pub struct Memory {
    pub allocated: Quota,
    blocks: BTreeMap<u64, Rc<Block>>,
    /// Real pointers cannot move, so a small allocation keeps a whole driver buffer alive. Each such buffer is
    /// charged here.
    buffers: Quota,
    buffer_charges: HashMap<(usize, BufferId), Weak<Charge>>,
}

pub fn len_bytes(tensor: &Tensor) -> Result<u64> {
    let refused =
        || Error::invalid(format!("the shape {:?} is negative or overflows", tensor.shape));
    Ok(tensor.len_bits().ok_or_else(refused)?.div_ceil(8))
}

pub fn within_limit(count: usize, most: usize, what: &str) -> Result<()> {
    if count < most {
        return Ok(());
    }
    Err(Error::new(ErrorKind::OutOfMemory, format!("a client may hold at most {most} {what}")))
}

impl Memory {
    pub fn new(limit_bytes: u64) -> Self {
        // The limit is doubled because an allocation may leave half of a buffer unused. The constant lets even a
        // small limit hold a few buffers.
        let buffers = Quota::new(
            limit_bytes.saturating_mul(2).saturating_add(64 << 20),
            "scattered driver buffers",
        );
        Self {
            allocated: Quota::new(limit_bytes, "allocations"),
            blocks: BTreeMap::new(),
            buffers,
            buffer_charges: HashMap::new(),
        }
    }

    pub fn allocations(&self) -> usize {
        self.blocks.len()
    }

    fn charge_buffer(
        &mut self,
        device: usize,
        allocation: &Allocation<u8>,
    ) -> Result<Option<Rc<Charge>>> {
        let properties = allocation.device().properties();
        if properties.addressing != Addressing::Real {
            return Ok(None);
        }
        let buffer = allocation.device().resolve(allocation)?.buffer;
        let charge = match self.buffer_charges.get(&(device, buffer)).and_then(Weak::upgrade) {
            Some(charge) => charge,
            None => Rc::new(
                self.buffers.charge(properties.block_bytes.max(allocation.len() as u64), 0)?,
            ),
        };
        self.buffer_charges.insert((device, buffer), Rc::downgrade(&charge));
        Ok(Some(charge))
    }

    /// The streams are of `device`. All of a client's memory comes from the blocks of `owner`, since each stream
    /// would keep blocks of its own while it is busy. The zeroing is queued on `stream`, and so ordered before any use.
    pub fn allocate(
        &mut self,
        device: usize,
        [owner, stream]: [&Stream; 2],
        len_bytes: u64,
        alignment: u64,
    ) -> Result<u64> {
        within_limit(self.blocks.len(), MAX_ALLOCATIONS, "allocations")?;
        let slack_bytes = alignment.saturating_sub(stream.device().properties().alignment);
        let _charge = self.allocated.charge(len_bytes.saturating_add(slack_bytes), 0)?;
        let addr = owner.allocate_raw(Request::bytes(len_bytes).aligned(alignment.max(1)))?;
        let owned = Allocation::from_raw(stream.device(), addr.cast());
        let allocation = owned.inspect_err(|_| drop(stream.device().free(addr)))?;
        let _buffer_charge = self.charge_buffer(device, &allocation)?;
        stream.fill(&allocation, 0, allocation.len())?;
        let block =
            Block { allocation, device, is_freed: Cell::new(false), _charge, _buffer_charge };
        self.blocks.insert(addr.get(), Rc::new(block));
        Ok(addr.get())
    }

    pub fn free(&mut self, device: usize, data: u64) -> Result<()> {
        let (block, addr) = self.locate(device, data, 0, 0)?;
        if addr != block.allocation.addr() {
            let message =
                format!("{addr} is not the start of its allocation, {}", block.allocation.addr());
            return Err(Error::new(ErrorKind::Interior, message));
        }
        if block.is_freed.replace(true) {
            return Err(Error::new(ErrorKind::Freed, format!("{addr} is freed already")));
        }
        self.release(block.clone());
        Ok(())
    }

    /// Drops a reference to a block. If the client has freed it and no view is left, its memory is freed.
    pub fn release(&mut self, block: Rc<Block>) {
        if !block.is_freed.get() || Rc::strong_count(&block) > 2 {
            return;
        }
        self.blocks.remove(&block.allocation.addr().get());
        let device = block.allocation.device().clone();
        let is_large = block.allocation.len() as u64 > device.properties().block_bytes;
        drop(block);
        if is_large {
            // Otherwise a small allocation could reuse this large buffer, and hold it beyond the client's limit.
            device.trim_idle();
        }
    }

    /// Checks `len_bytes` at `data + offset`. `data` may be an interior address.
    pub fn locate(
        &self,
        device: usize,
        data: u64,
        offset: u64,
        len_bytes: u64,
    ) -> Result<(&Rc<Block>, VAddr)> {
        let nearest = self.blocks.range(..=data).next_back();
        let found = nearest.filter(|(base, block)| {
            block.device == device && data - **base <= block.allocation.len() as u64
        });
        let Some((&base, block)) = found else {
            let message = format!("{data:#x} is in no allocation of this client on that device");
            return Err(Error::new(ErrorKind::Unallocated, message));
        };
        let size = block.allocation.len() as u64;
        if (data - base).saturating_add(offset).saturating_add(len_bytes) > size {
            let message = format!(
                "{len_bytes} bytes at {data:#x} + {offset} overrun the {size} bytes at {base:#x}"
            );
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        Ok((block, VAddr::new(data + offset)))
    }
}
