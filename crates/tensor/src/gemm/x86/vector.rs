//! The operations that the algorithm needs from a kind of register.

/// Of a tile of `c`.
pub const ROWS: usize = 6;

/// The floats in a line of the cache.
pub const LINE: usize = 16;

#[derive(Clone, Copy)]
pub struct View {
    pub start: *const f32,
    pub row_step: usize,
    pub column_step: usize,
}

impl View {
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        Self {
            start: self.start.wrapping_add(row * self.row_step + column * self.column_step),
            ..self
        }
    }
}

/// As `tile::tile`.
pub type Tile<V> = unsafe fn(View, *const V, usize, [f32; 2], View, usize);

/// Each function needs a CPU that has these registers, and one with a pointer needs `len` elements there.
pub trait Vector: Copy + 'static {
    const LANES: usize;
    /// How many are in a row of a tile. That leaves a few registers free.
    const IN_ROW: usize;
    /// By the vectors in a row, and by the rows, both less one.
    const TILES: &[[Tile<Self>; ROWS]];

    unsafe fn splat(value: f32) -> Self;
    /// The first `len` lanes, and zeros.
    unsafe fn load(from: *const f32, len: usize) -> Self;
    unsafe fn store(self, to: *mut f32, len: usize);
    unsafe fn times(self, other: Self) -> Self;
    unsafe fn times_plus(self, factor: Self, term: Self) -> Self;
    /// Exchanges the rows and the columns of the square in the first `LANES`.
    unsafe fn transpose(square: &mut [Self; 16]);
}
