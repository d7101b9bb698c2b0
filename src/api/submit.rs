//! The one way to a queue. Transfers, fills, copies, launches, pins and jobs all start with [`Shared::submit`].

use smallvec::SmallVec;

use super::shared::Shared;
use crate::addr::VAddr;
use crate::backend::{Place, Queue, RawHandle};
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::Access;
use crate::schedule::{Index, Session, Timeline, Use};
use crate::space::{BufferId, Mapping, RecordId};

/// Memory that a call names.
#[derive(Clone, Copy, Debug)]
pub(super) struct Operand {
    pub addr: VAddr,
    /// `None` stands for all of the allocation, also before `addr`.
    pub len_bytes: Option<u64>,
    pub access: Access,
    /// What its position in memory must be a multiple of.
    pub alignment: u64,
}

impl Operand {
    #[inline]
    pub fn new(addr: VAddr, len_bytes: u64, access: Access) -> Self {
        Self { addr, len_bytes: Some(len_bytes), access, alignment: 1 }
    }
}

/// A call whose operands have been checked and are resident. They stay where they are for as long as this
/// lives. Dropping it queues nothing.
pub(super) struct Submission<'a> {
    shared: &'a Shared,
    timeline: &'a Timeline,
    session: Session<'a>,
}

/// Storage that is lent to foreign code, until [`Shared::unpin`].
#[derive(Default)]
pub(super) struct Pin {
    records: SmallVec<[RecordId; 16]>,
    blocks: SmallVec<[(BufferId, Access); 4]>,
}

impl Shared {
    /// Makes the operands resident, and decodes them. `blame` adds an operand's position to its error.
    #[inline]
    pub(super) fn submit<'a>(
        &'a self,
        timeline: &'a Timeline,
        operands: &[Operand],
        blame: impl Fn(usize, Error) -> Error,
    ) -> Result<Submission<'a>> {
        self.heap.check_process()?;
        let mut session =
            self.pager.session_with(|| operands.iter().map(|it| (it.addr, it.access)))?;
        for (position, operand) in operands.iter().enumerate() {
            let mapping = self.decode(operand).map_err(|error| blame(position, error))?;
            let len_bytes = operand.len_bytes.unwrap_or(0);
            session.add_use(Use {
                mapping,
                addr: operand.addr.get(),
                len_bytes,
                access: operand.access,
            });
        }
        Ok(Submission { shared: self, timeline, session })
    }

    /// Checks an operand, wherever its bytes are.
    #[inline]
    pub(super) fn decode(&self, operand: &Operand) -> Result<Mapping> {
        let Operand { addr, len_bytes, alignment, .. } = *operand;
        let mapping = self.heap.decode(addr, len_bytes.unwrap_or(0))?;
        // An opaque buffer is aligned itself, so there it is the offset that counts.
        let position = if addr.is_pseudo() { mapping.offset_of(addr.get()) } else { addr.get() };
        if position & (alignment - 1) != 0 {
            let (base, inset) = (VAddr::new(mapping.base), addr.get() - mapping.base);
            let message =
                format!("{addr} ({base} + {inset} bytes) is not aligned to {alignment} bytes");
            return Err(Error::new(ErrorKind::Misaligned, message));
        }
        Ok(mapping)
    }

    pub(super) fn unpin(&self, timeline: &Timeline, pin: &Pin) {
        if self.heap.check_process().is_ok() {
            // The foreign work is entered as a use before the storage can be reused.
            let mut session = self.scheduler.session();
            pin.blocks.iter().for_each(|&block| session.unpin(timeline.id(), block));
            drop(session);
            self.heap.unpin_each(&pin.records);
        }
    }
}

impl Submission<'_> {
    /// The decoded operands, in order.
    #[inline]
    pub fn uses(&self) -> &[Use] {
        self.session.uses()
    }

    /// Adds bytes that the library itself uses beside the operands.
    pub fn add_use(&mut self, used: Use) {
        self.session.add_use(used);
    }

    /// The driver's handle for a whole block.
    pub fn buffer(&self, block: BufferId) -> RawHandle {
        self.session.place(block, 0).buffer
    }

    /// Orders the timeline after the work that conflicts with the operands, and runs `enqueue` with a place
    /// for each. The commands that it queues count as one submission, whose index is returned.
    #[inline]
    pub fn enqueue<R>(
        &mut self,
        enqueue: impl FnOnce(&dyn Queue, &[Place]) -> Result<R>,
    ) -> Result<(R, Index)> {
        let result = self.session.submit(self.timeline, enqueue)?;
        Ok((result, self.session.now()))
    }

    /// Orders the timeline as for a command, and lends it the operands' `blocks`.
    pub fn pin(mut self, blocks: impl Iterator<Item = (BufferId, Access)>) -> Result<Pin> {
        let (shared, timeline, mut pin) = (self.shared, self.timeline, Pin::default());
        let ranges = self.uses().iter().map(|used| (VAddr::new(used.addr), used.len_bytes));
        let pinned = shared.heap.pin_each(ranges, &mut pin.records).and_then(|()| {
            blocks.into_iter().try_for_each(|block| {
                self.session.pin(timeline.id(), block).map(|()| pin.blocks.push(block))
            })
        });
        drop(self);
        pinned.inspect_err(|_| shared.unpin(timeline, &pin)).map(|()| pin)
    }
}
