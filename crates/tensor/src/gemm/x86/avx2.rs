//! Sixteen registers of eight floats.

use std::arch::x86_64::*;

use super::kernels::instantiate;
use super::vector::{ROWS, Tile, Vector};

instantiate!(__m256, ["avx2" "fma"], 1 2);

#[inline]
#[target_feature(enable = "avx2")]
fn first(len: usize) -> __m256i {
    _mm256_cmpgt_epi32(_mm256_set1_epi32(len as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
}

// Masked moves are slow on some of these CPUs, so a whole vector does without.
impl Vector for __m256 {
    const LANES: usize = 8;
    const IN_ROW: usize = 2;
    const TILES: &[[Tile<Self>; ROWS]] = TILES;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: the caller promises a CPU with AVX2 and FMA.
        unsafe { _mm256_set1_ps(value) }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32, len: usize) -> Self {
        // SAFETY: the caller promises a CPU with AVX2 and FMA, and `len` elements at `from`.
        unsafe {
            if len == 8 { _mm256_loadu_ps(from) } else { _mm256_maskload_ps(from, first(len)) }
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, len: usize) {
        // SAFETY: the caller promises a CPU with AVX2 and FMA, and `len` elements at `to`.
        unsafe {
            if len == 8 {
                _mm256_storeu_ps(to, self)
            } else {
                _mm256_maskstore_ps(to, first(len), self)
            }
        }
    }

    #[inline(always)]
    unsafe fn times(self, other: Self) -> Self {
        // SAFETY: the caller promises a CPU with AVX2 and FMA.
        unsafe { _mm256_mul_ps(self, other) }
    }

    #[inline(always)]
    unsafe fn times_plus(self, factor: Self, term: Self) -> Self {
        // SAFETY: the caller promises a CPU with AVX2 and FMA.
        unsafe { _mm256_fmadd_ps(self, factor, term) }
    }

    #[inline(always)]
    unsafe fn transpose(square: &mut [Self; 16]) {
        // SAFETY: the caller promises a CPU with AVX2 and FMA.
        unsafe {
            let mut next = *square;
            for i in [0, 2, 4, 6] {
                (next[i], next[i + 1]) = (
                    _mm256_unpacklo_ps(square[i], square[i + 1]),
                    _mm256_unpackhi_ps(square[i], square[i + 1]),
                );
            }
            for (i, from) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
                let (x, y) = (next[from], next[from + 2]);
                (square[i], square[i + 1]) =
                    (_mm256_shuffle_ps::<0x44>(x, y), _mm256_shuffle_ps::<0xee>(x, y));
            }
            for i in 0..4 {
                let (x, y) = (square[i], square[i + 4]);
                (square[i], square[i + 4]) =
                    (_mm256_permute2f128_ps::<0x20>(x, y), _mm256_permute2f128_ps::<0x31>(x, y));
            }
        }
    }
}
