//! Tables that grow without copying, and shrink again.
//!
//! Each array is twice as long as the one before. An id is an array's number above a place in it, and
//! new items go to the first array with room, so that the later ones empty.

use std::ops::{Index, IndexMut, Range};
use std::ptr::NonNull;
use std::sync::OnceLock;
// Loom need not see these: like the `OnceLock`, each is set once, before any id leads to it.
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::pages::{SharedZero, Zero, Zeroed};

const ARRAYS: usize = 32;
const PLACE_BITS: u32 = 26;
const FIRST_LEN: u64 = if cfg!(loom) { 8 } else { 1024 };

/// Shrinking leaves this much room, since a caller may have reserved it before it let go of the lock.
const KEPT_ROOM: usize = 256;

/// No id has this bit.
pub(crate) const UNUSED_ID_BIT: u32 = (ARRAYS as u32) << PLACE_BITS;

const fn len_of(array: usize) -> usize {
    let len = FIRST_LEN << array;
    if len < 1 << PLACE_BITS { len as usize } else { 1 << PLACE_BITS }
}

#[inline]
fn split(id: u32) -> (usize, usize) {
    ((id >> PLACE_BITS) as usize, (id & ((1 << PLACE_BITS) - 1)) as usize)
}

/// Items under ids that are reused.
#[derive(Default)]
pub(crate) struct StableSlab<T> {
    arrays: [Array<T>; ARRAYS],
    /// A bit for each array that has room.
    roomy: u32,
    room: usize,
    capacity: usize,
}

#[derive(Default)]
struct Array<T> {
    items: Zeroed<T>,
    /// The places from here on have never been used.
    fresh: usize,
    /// A stack of the places that have been vacated, and its height.
    vacated: Zeroed<u32>,
    vacancies: usize,
}

impl<T: Zero> StableSlab<T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.capacity - self.room
    }

    /// How many items can be inserted.
    #[inline]
    pub fn room(&self) -> usize {
        self.room
    }

    /// Makes room for `more` items. `None` if the host has none.
    pub fn reserve(&mut self, more: usize) -> Option<()> {
        self.reserve_with(more, |_| Some(()))
    }

    /// The same, and gives `mirror` an item for each new id.
    pub fn reserve_mirrored<M: SharedZero>(
        &mut self,
        more: usize,
        mirror: &Mirror<M>,
    ) -> Option<()> {
        self.reserve_with(more, |index| mirror.reserve(index))
    }

    fn reserve_with(&mut self, more: usize, prepare: impl Fn(usize) -> Option<()>) -> Option<()> {
        while self.room < more {
            let index = self.arrays.iter().position(|array| array.items.is_empty())?;
            prepare(index)?;
            let len = len_of(index);
            let (items, vacated) = (Zeroed::new(len)?, Zeroed::new(len)?);
            self.arrays[index] = Array { items, vacated, fresh: 0, vacancies: 0 };
            (self.roomy, self.room) = (self.roomy | 1 << index, self.room + len);
            self.capacity += len;
        }
        Some(())
    }

    /// Room must have been reserved.
    #[inline]
    pub fn insert(&mut self, item: T) -> u32 {
        let index = self.roomy.trailing_zeros();
        let array = &mut self.arrays[index as usize];
        let place = if array.vacancies > 0 {
            array.vacancies -= 1;
            array.vacated[array.vacancies] as usize
        } else {
            array.fresh += 1;
            array.fresh - 1
        };
        array.items[place] = item;
        let is_full = (array.vacancies == 0) & (array.fresh == array.items.len());
        self.roomy &= !(u32::from(is_full) << index);
        self.room -= 1;
        index << PLACE_BITS | place as u32
    }

    /// Takes up to `most` neighbouring ids, which count as inserted. Takes none while there is a vacancy to fill first.
    /// Room must have been reserved.
    pub fn take_run(&mut self, most: usize) -> Range<u32>
    where
        T: Default,
    {
        let index = self.roomy.trailing_zeros();
        let array = &self.arrays[index as usize];
        let first = index << PLACE_BITS | array.fresh as u32;
        let fresh = if array.vacancies > 0 { 0 } else { array.items.len() - array.fresh };
        let run = first..first + most.min(fresh) as u32;
        run.clone().for_each(|_| _ = self.insert(T::default()));
        run
    }

    /// Removal never allocates.
    #[inline]
    pub fn remove(&mut self, id: u32) {
        let (index, place) = split(id);
        let array = &mut self.arrays[index];
        array.vacated[array.vacancies] = place as u32;
        array.vacancies += 1;
        (self.roomy, self.room) = (self.roomy | 1 << index, self.room + 1);
    }

    /// `None` for an id with [`UNUSED_ID_BIT`].
    #[inline]
    pub fn get(&self, id: u32) -> Option<&T> {
        let (index, place) = split(id);
        Some(&self.arrays.get(index)?.items[place])
    }

    #[inline]
    pub fn get_mut(&mut self, id: u32) -> Option<&mut T> {
        let (index, place) = split(id);
        Some(&mut self.arrays.get_mut(index)?.items[place])
    }

    /// The ids in use, among some that have been removed.
    pub fn ids(&self) -> impl Iterator<Item = u32> {
        self.arrays.iter().zip(0..).flat_map(|(array, index)| {
            (0..array.fresh as u32).map(move |place| index << PLACE_BITS | place)
        })
    }

    /// Gives back the empty arrays but the first, and the same parts of `mirror`.
    pub fn shrink<M: SharedZero>(&mut self, mirror: &Mirror<M>) {
        self.shrink_with(|index| mirror.arrays[index].get().into_iter().for_each(Zeroed::clear));
    }

    /// Gives back the empty arrays but the first, and reports the number of each.
    pub fn shrink_with(&mut self, mut report: impl FnMut(usize)) {
        for (index, array) in self.arrays.iter_mut().enumerate().skip(1) {
            let is_empty = array.fresh > 0 && array.vacancies == array.fresh;
            if is_empty && self.room >= array.items.len() + KEPT_ROOM {
                let len = std::mem::take(array).items.len();
                (self.room, self.capacity) = (self.room - len, self.capacity - len);
                self.roomy &= !(1 << index);
                report(index);
            }
        }
    }
}

impl<T: Zero> Index<u32> for StableSlab<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: u32) -> &T {
        self.get(id).expect("it is an id")
    }
}

impl<T: Zero> IndexMut<u32> for StableSlab<T> {
    #[inline]
    fn index_mut(&mut self, id: u32) -> &mut T {
        self.get_mut(id).expect("it is an id")
    }
}

/// Atomics under the ids of a [`StableSlab`], for readers that take no lock. The mirror's addresses stay valid for as
/// long as it lives, so a reader may follow any id, however stale.
#[derive(Default)]
pub(crate) struct Mirror<T> {
    /// Null, or the first item of the array. Going through its `OnceLock` would slow decoding.
    starts: [AtomicPtr<T>; ARRAYS],
    arrays: [OnceLock<Zeroed<T>>; ARRAYS],
}

/// The last place of each array.
const LAST_PLACES: [u32; ARRAYS] = {
    let (mut places, mut array) = ([0; ARRAYS], 0);
    while array < ARRAYS {
        places[array] = len_of(array) as u32 - 1;
        array += 1;
    }
    places
};

impl<T: SharedZero> Mirror<T> {
    /// Ignores [`UNUSED_ID_BIT`].
    #[inline]
    pub fn get(&self, id: u32) -> Option<&T> {
        let array = split(id).0 % ARRAYS;
        // Acquire: pairs with the store in `reserve`.
        let start = NonNull::new(self.starts[array].load(Ordering::Acquire))?;
        // SAFETY: the array lives as long as `self`, and the mask keeps the place inside it.
        Some(unsafe { start.add((id & LAST_PLACES[array]) as usize).as_ref() })
    }

    fn reserve(&self, array: usize) -> Option<()> {
        if self.arrays[array].get().is_none() {
            let items = Zeroed::new(len_of(array))?;
            let items = self.arrays[array].get_or_init(|| items);
            self.starts[array].store(items.as_ptr().cast_mut(), Ordering::Release);
        }
        Some(())
    }
}

#[cfg(all(test, not(loom)))]
#[test]
fn items_keep_their_ids_while_arrays_come_and_go() {
    let (mut table, mut model) = (StableSlab::<u64>::default(), Vec::new());
    let mut random = fastrand::Rng::with_seed(1);
    for len in [20_000, 100, 9000, 0] {
        while model.len() < len {
            let item = random.u64(..);
            table.reserve(1).unwrap();
            model.push((table.insert(item), item));
        }
        while model.len() > len {
            table.remove(model.swap_remove(random.usize(..model.len())).0);
        }
        table.shrink_with(drop);
        assert!(model.iter().all(|&(id, item)| table[id] == item));
    }
    assert_eq!(table.room(), len_of(0));

    table.reserve(len_of(0) + 1).unwrap();
    let last = (0..=len_of(0)).map(|_| table.insert(0)).max().unwrap();
    table.remove(last);
    table.shrink_with(drop);
    assert!(table.room() >= KEPT_ROOM, "reserved room was taken away");
}

#[cfg(all(test, not(loom)))]
#[test]
fn a_run_is_of_unused_neighbours_in_one_array() {
    let mut table = StableSlab::<u64>::default();
    table.reserve(len_of(0) + 100).unwrap();
    let first = table.insert(7);
    assert_eq!(table.take_run(1000), 1..1001);
    assert_eq!(table.take_run(64), 1001..1024);
    assert_eq!((table[first], table.len()), (7, 1024));
    table.remove(5);
    assert!(table.take_run(64).is_empty());
    assert_eq!(table.insert(0), 5);
    assert_eq!(table.take_run(2), 1 << PLACE_BITS..(1 << PLACE_BITS) + 2);
}
