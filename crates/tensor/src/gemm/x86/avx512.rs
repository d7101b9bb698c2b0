//! Thirty-two registers of sixteen floats.

use std::arch::x86_64::*;

use super::kernels::instantiate;
use super::vector::{ROWS, Tile, Vector};

instantiate!(__m512, ["avx512f"], 1 2 3 4);

#[inline(always)]
fn first(len: usize) -> __mmask16 {
    ((1u32 << len) - 1) as u16
}

impl Vector for __m512 {
    const LANES: usize = 16;
    const IN_ROW: usize = 4;
    const TILES: &[[Tile<Self>; ROWS]] = TILES;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: the caller promises a CPU with AVX-512.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32, len: usize) -> Self {
        // SAFETY: the caller promises a CPU with AVX-512, and `len` elements at `from`.
        unsafe {
            if len == 16 { _mm512_loadu_ps(from) } else { _mm512_maskz_loadu_ps(first(len), from) }
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, len: usize) {
        // SAFETY: the caller promises a CPU with AVX-512, and `len` elements at `to`.
        unsafe {
            if len == 16 {
                _mm512_storeu_ps(to, self)
            } else {
                _mm512_mask_storeu_ps(to, first(len), self)
            }
        }
    }

    #[inline(always)]
    unsafe fn times(self, other: Self) -> Self {
        // SAFETY: the caller promises a CPU with AVX-512.
        unsafe { _mm512_mul_ps(self, other) }
    }

    #[inline(always)]
    unsafe fn times_plus(self, factor: Self, term: Self) -> Self {
        // SAFETY: the caller promises a CPU with AVX-512.
        unsafe { _mm512_fmadd_ps(self, factor, term) }
    }

    #[inline(always)]
    unsafe fn transpose(square: &mut [Self; 16]) {
        // SAFETY: the caller promises a CPU with AVX-512.
        unsafe {
            let evens =
                _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odds = _mm512_add_epi32(evens, _mm512_set1_epi32(1));
            // Each round moves one bit of an element's column into its row.
            for _ in 0..4 {
                let last = *square;
                for i in 0..8 {
                    square[i] = _mm512_permutex2var_ps(last[2 * i], evens, last[2 * i + 1]);
                    square[i + 8] = _mm512_permutex2var_ps(last[2 * i], odds, last[2 * i + 1]);
                }
            }
        }
    }
}
