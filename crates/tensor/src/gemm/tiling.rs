//! Chooses the tiles of a product that does not fit the device. Nothing here touches a device.
//!
//! A window is one interval, so a tile of some columns spans the whole of its rows. Such a tile can be *packed* into a
//! temporary instead, which takes less room and costs a copy.

use std::iter::successors;

use super::method::Summation;
use crate::element::Real;
use crate::engines::Product;
use crate::matrix::Matrix;
use crate::parts::halved;

/// The bytes that could be paged in the time that one more command takes.
pub(super) const COMMAND_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy)]
pub(super) struct Tiling {
    /// The products of the batch that one launch takes. If there are several, they are whole and not packed.
    pub count: usize,
    /// As [`Product::sizes`], for the largest tile.
    pub sizes: [usize; 3],
    /// For `a`, `b` and `c`.
    pub is_packed: [bool; 3],
}

impl Tiling {
    /// The tiling that moves the fewest bytes, among those whose launches fit `part_bytes`. If none does, the smallest.
    pub fn choose<T: Real>(product: &Product<T>, summation: Summation, part_bytes: u64) -> Self {
        let whole @ [m, n, k] = product.sizes();
        let lengths =
            |len, unit| successors(Some(len), move |&len| (len > unit).then(|| halved(len)));
        let batches = lengths(product.count, 1).map(|count| Self {
            count,
            sizes: whole,
            is_packed: [false; 3],
        });
        let sizes = lengths(m, 1)
            .flat_map(|rows| lengths(n, 1).map(move |columns| (rows, columns)))
            .flat_map(|(m, n)| lengths(k, summation.slab_unit).map(move |k| [m, n, k]));
        let tiles = sizes.flat_map(|sizes| {
            // A slab of interleaved terms lies in several places, so only packing can bring it together.
            let is_scattered = summation.interleaved > 1 && sizes[2] < k;
            (0..8)
                .map(move |bits| Self {
                    count: 1,
                    sizes,
                    is_packed: [1, 2, 4].map(|bit| bits & bit != 0),
                })
                .filter(move |tiling| !is_scattered || tiling.is_packed[..2] == [true; 2])
        });
        let rank = |tiling: &Self| {
            let (room_bytes, moved_bytes) = tiling.costs(product, summation);
            (room_bytes.max(part_bytes), moved_bytes)
        };
        batches.chain(tiles).min_by_key(rank).expect("the whole product is a candidate")
    }

    /// The running sums that pass from one slab to the next.
    pub fn carried_len<T: Real>(&self, product: &Product<T>, summation: Summation) -> usize {
        let [m, n, k] = self.sizes;
        if k < product.sizes()[2] { summation.carried * m * n } else { 0 }
    }

    /// The first tile of `a`, `b` and `c`, which no later one exceeds.
    pub fn first_tiles<T: Real>(&self, product: &Product<T>) -> [Matrix<T>; 3] {
        let Product { a, b, c, .. } = product.tile(0..self.count, self.sizes.map(|len| 0..len));
        [a, b, c]
    }

    /// The bytes that one launch needs on the device, and an estimate of those that the whole product moves.
    fn costs<T: Real>(&self, product: &Product<T>, summation: Summation) -> (u64, u128) {
        let parts = |whole: usize, part| whole.div_ceil(part) as u128;
        let [down, across, slabs] = [0, 1, 2].map(|it| parts(product.sizes()[it], self.sizes[it]));
        let launches = down * across * slabs;
        // Slabs change fastest and rows slowest, and an operand stays for as long as its tile does.
        let loads = [
            if slabs == 1 { down } else { launches },
            if slabs * across == 1 { 1 } else { launches },
            2 * down * across,
        ];
        let bytes = |len: usize| len as u64 * size_of::<T>() as u64;
        let mut room_bytes = bytes(self.carried_len(product, summation));
        let mut moved_bytes = launches * u128::from(COMMAND_BYTES);
        for (index, tile) in self.first_tiles(product).into_iter().enumerate() {
            let [rows, columns] = tile.stored;
            let window_bytes =
                bytes((self.count - 1) * tile.batch_stride + (rows - 1) * tile.leading + columns);
            let (room, load) = if self.is_packed[index] {
                let dense_bytes = bytes(rows * columns);
                let read_bytes = window_bytes.min(dense_bytes + rows as u64 * COMMAND_BYTES);
                (dense_bytes, read_bytes + dense_bytes + COMMAND_BYTES)
            } else {
                (window_bytes, window_bytes)
            };
            room_bytes += room;
            moved_bytes += loads[index] * u128::from(load);
        }
        (room_bytes, moved_bytes * parts(product.count, self.count))
    }
}
