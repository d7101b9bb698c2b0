//! Gets blocks from the driver when the pool has no room, and gives empty ones back.

use super::{Request, Shared};
use crate::backend::Addressing;
use crate::error::{Error, ErrorKind, Result};
use crate::headroom::Headroom;
use crate::heap::{Demand, Granted, Holder, Lack};
use crate::kernel::Access;
use crate::order::{LaneId, Order, Tick};
use crate::pool::{Arena, Plan, Search};
use crate::space::MAX_ALIGNMENT;
use crate::sync::MutexGuard;

pub(crate) const DEVICE_ARENA: Arena = 0;

/// NaN as a float, and -1 as an integer.
const POISON: u8 = 0xff;

/// Streams past the last arena share the device's.
pub(crate) fn arena_of(lane: LaneId) -> Arena {
    Arena::try_from(lane + 1).unwrap_or(DEVICE_ARENA)
}

/// Whether to wait for queued work when only that can make room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    Wait,
    Fail,
}

impl Shared {
    #[inline]
    pub(crate) fn allocate(
        &self,
        request: Request<'_>,
        arena: Arena,
        holder: Holder,
        patience: Patience,
    ) -> Result<Granted> {
        self.heap.check_process()?;
        let Request { len_bytes, alignment, label } = request;
        let room_bytes = self.limits.room_for(len_bytes, alignment.min(MAX_ALIGNMENT));
        let demand =
            Demand { len_bytes, alignment, room_bytes, arena, holder, label, adopted: false };
        let aligns = alignment.is_power_of_two() && alignment <= MAX_ALIGNMENT;
        if !aligns || room_bytes > self.properties.max_buffer_bytes {
            return Err(self.refuse(&demand, aligns));
        }
        if self.limits.guard_bytes > 0 {
            return self.allocate_poisoned(&demand, patience);
        }
        self.place(&demand, patience)
    }

    #[inline]
    fn place(&self, demand: &Demand<'_>, patience: Patience) -> Result<Granted> {
        match self.heap.allocate(demand, |pool| pool.place(demand.arena, demand.room_bytes)) {
            Ok(granted) => Ok(granted),
            Err(Lack::Addresses) => Err(self.heap.out_of_addresses(demand)),
            Err(Lack::Room) => {
                self.grow(demand, patience).inspect_err(|_| self.log_failure(demand, patience))
            }
        }
    }

    #[cold]
    fn log_failure(&self, demand: &Demand<'_>, patience: Patience) {
        if let (Some(log), Patience::Wait) = (&mut self.heap.lock().log, patience) {
            log.record("allocate failure", 0, demand.len_bytes);
        }
    }

    /// It waits for the poison, since the host may write through a real pointer at once.
    #[cold]
    fn allocate_poisoned(&self, demand: &Demand<'_>, patience: Patience) -> Result<Granted> {
        // Owned meanwhile, so that no thread that guesses the address can free it.
        let (granted, len_bytes) =
            (self.place(&Demand { holder: Holder::Owner, ..*demand }, patience)?, demand.len_bytes);
        let poison = || {
            let mut order = self.order_with(|| [(granted.base, Access::Write)])?;
            let (mapping, (lane, queue)) =
                (self.heap.decode(granted.base, len_bytes)?, order.own_lane(&*self.backend)?);
            let place = order.place(mapping.buffer, mapping.offset);
            // SAFETY: the range was decoded under this lock (O1), and is not empty.
            let fill = || unsafe { queue.fill(place, &[POISON], len_bytes) };
            order.submit(lane, &[(mapping.buffer, Access::Write)], fill)?;
            drop(order);
            let finished = queue.finish();
            // Under the lock, or this could take the failure of another thread's move.
            let _order = self.order.lock();
            queue.take_failure().and(finished)
        };
        if len_bytes > 0 {
            poison()
                .inspect_err(|_| self.heap.free_owned(granted.record, granted.base, len_bytes))?;
        }
        if demand.holder == Holder::Raw {
            self.heap.give_up_ownership(granted.record);
        }
        Ok(granted)
    }

    #[cold]
    fn refuse(&self, demand: &Demand<'_>, aligns: bool) -> Error {
        let Demand { len_bytes, alignment, room_bytes, .. } = *demand;
        if !aligns {
            let limit = MAX_ALIGNMENT;
            return Error::invalid(format!(
                "alignment {alignment} is no power of two up to {limit}"
            ));
        }
        let size = match len_bytes {
            u64::MAX => format!("{len_bytes} bytes or more"),
            _ if self.limits.guard_bytes > 0 => format!("{len_bytes} bytes between guards"),
            _ if room_bytes > len_bytes => format!("{len_bytes} bytes aligned to {alignment}"),
            _ => format!("{len_bytes} bytes"),
        };
        let (device, limit) = (&self.heap.device, self.properties.max_buffer_bytes);
        let message =
            format!("{size} is too large for {device}, whose largest buffer is {limit} bytes");
        Error::new(ErrorKind::TooLarge, message)
    }

    #[cold]
    fn grow(&self, demand: &Demand<'_>, patience: Patience) -> Result<Granted> {
        let requested = || format!("{} bytes requested", demand.len_bytes);
        if demand.room_bytes > self.limits.budget_bytes {
            return Err(self.out_of_memory(
                &requested(),
                demand.room_bytes - self.limits.budget_bytes,
                None,
            ));
        }
        if patience == Patience::Wait {
            self.recall_stranded()?;
        }
        let refusal = loop {
            let mut refusal = None;
            let supply = self.supply.lock();
            if let Some(granted) = self.find_room(demand, &mut refusal) {
                return granted;
            }
            if patience == Patience::Fail {
                return Err(Error::new(ErrorKind::OutOfMemory, "there is no room without waiting"));
            }
            if !self.order.lock().has_retiring_blocks() {
                break refusal;
            }
            drop(supply);
            self.await_retiring_block(Tick::MAX)?;
        };
        let heap = self.heap.lock();
        let (short_bytes, spills) = (heap.shortage(demand.room_bytes), heap.residency.spills);
        drop(heap);
        if self.properties.addressing == Addressing::Real || (short_bytes > 0 && !spills) {
            return Err(self.out_of_memory(&requested(), short_bytes, refusal));
        }
        self.allocate_by_moving(demand, &requested())
    }

    /// Tries everything short of waiting. Needs the supply lock.
    fn find_room(
        &self,
        demand: &Demand<'_>,
        refusal: &mut Option<Error>,
    ) -> Option<Result<Granted>> {
        let search = |scope| match self
            .heap
            .allocate(demand, |pool| pool.search(scope, demand.room_bytes))
        {
            Ok(granted) => Some(Ok(granted)),
            Err(Lack::Addresses) => Some(Err(self.heap.out_of_addresses(demand))),
            Err(Lack::Room) => None,
        };
        let is_wasteful = || self.heap.lock().is_wasteful();
        search(Search::Arena(demand.arena))
            .or_else(|| is_wasteful().then(|| search(Search::Everywhere))?)
            .or_else(|| {
                // Other streams keep their empty blocks: taking them would make two streams that
                // allocate in turn call the driver every time.
                let is_open = self.order.lock().open_lanes();
                self.give_back(|arena| {
                    arena == demand.arena
                        || arena != DEVICE_ARENA && !is_open(LaneId::from(arena - 1))
                });
                self.add_block(demand, refusal)
            })
            .or_else(|| search(Search::LastResort))
            .or_else(|| {
                self.give_back(|_| true);
                self.add_block(demand, refusal)
            })
    }

    /// `None` if the budget or the driver has no room; the driver's word goes to `refusal`.
    fn add_block(
        &self,
        demand: &Demand<'_>,
        refusal: &mut Option<Error>,
    ) -> Option<Result<Granted>> {
        let _headroom = match self.reserve_block(&mut self.order.lock(), demand.arena) {
            Ok(headroom) => headroom,
            Err(error) => {
                *refusal = Some(error);
                return None;
            }
        };
        let mut refused: Option<Plan> = None;
        for roomy in [true, false] {
            let plan = self.heap.lock().pool.plan(demand.room_bytes, roomy);
            let plan = plan.filter(|&plan| refused != Some(plan))?;
            match self.backend.create_buffer(plan.len_bytes) {
                Ok(buffer) => {
                    let start = buffer.handle().0;
                    let id = self.order.lock().add_block(buffer, plan.len_bytes);
                    return Some(self.heap.allocate_in_new_block(demand, id, start, plan));
                }
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    (*refusal, refused) = (Some(error), Some(plan));
                }
                Err(error) => return Some(Err(error)),
            }
        }
        None
    }

    /// Grows the tables for one more block. Hold the result while the driver makes the block.
    pub(super) fn reserve_block(&self, order: &mut Order, arena: Arena) -> Result<Headroom> {
        let headroom = Headroom::hold()?;
        order.reserve(&headroom)?;
        self.heap.reserve_block(&headroom, arena).map(|()| headroom)
    }

    /// Retires the chosen arenas' empty blocks, and releases those whose work is done. Needs the
    /// supply lock, so that a block on its way out is never mistaken for a shortage.
    pub(super) fn give_back(&self, chosen: impl Fn(Arena) -> bool) {
        self.give_back_under(self.order.lock(), chosen);
    }

    /// Lets go of adopted and unpooled blocks that have been freed, unless that would mean waiting.
    pub(crate) fn release_spent_blocks(&self) {
        if let Some(_supply) = self.supply.try_lock()
            && let Some(order) = self.order.try_lock()
            && (order.has_retiring_blocks() || self.heap.lock().pool.has_spent_blocks())
        {
            self.give_back_under(order, |_| false);
        }
    }

    fn give_back_under(&self, mut order: MutexGuard<'_, Order>, chosen: impl Fn(Arena) -> bool) {
        order.retire(self.heap.take_empty_blocks(chosen));
        let idle = order.take_idle_buffers();
        drop(order);
        for (buffer, len_bytes) in idle {
            drop(buffer);
            self.heap.lock().pool.note_released(len_bytes);
        }
    }

    /// Waits, holding no lock, for some of the work up to `cutoff` that keeps retired blocks.
    /// Returns whether there was any.
    fn await_retiring_block(&self, cutoff: Tick) -> Result<bool> {
        let obstacle = self.order.lock().retirement_obstacle(cutoff)?;
        let Some((lane, (marked, fence))) = obstacle else {
            return Ok(false);
        };
        fence.wait()?;
        self.order.lock().note_done(lane, marked);
        Ok(true)
    }

    pub(super) fn trim_idle(&self) {
        if self.heap.process.is_current() {
            let _supply = self.supply.lock();
            self.give_back(|_| true);
        }
    }

    pub(super) fn trim(&self) -> Result<()> {
        self.heap.check_process()?;
        self.trim_idle();
        // Work that other threads submit from here on cannot keep this going.
        let cutoff = self.order.lock().now();
        while self.await_retiring_block(cutoff)? {}
        let _supply = self.supply.lock();
        self.give_back(|_| false);
        Ok(())
    }
}
