//! The generic code, compiled for one kind of register.

use super::dots::Dots;
use super::multiply::Sgemm;

#[derive(Clone, Copy)]
pub struct Kernels {
    pub sgemm: Sgemm,
    pub dots: Dots,
}

/// Defines `kernels`, which is `None` on a CPU without the features, and the value of `Vector::TILES`.
macro_rules! instantiate {
    ($vector:ty, [$($feature:tt)+], $($in_row:literal)+) => {
        pub fn kernels() -> Option<super::kernels::Kernels> {
            $(#[target_feature(enable = $feature)])+
            unsafe fn sgemm(shape: &crate::engines::Shape, factors: [f32; 2], starts: [*const f32; 3]) {
                // SAFETY: this is handed out only where the CPU has the features. The rest is the caller's promise.
                unsafe { super::multiply::multiply::<$vector>(shape, factors, starts) }
            }
            $(#[target_feature(enable = $feature)])+
            unsafe fn dots(rows: [*const f32; 4], x: *const f32, len: usize) -> [f32; 4] {
                // SAFETY: as above.
                unsafe { super::dots::dots::<$vector>(rows, x, len) }
            }
            ($(is_x86_feature_detected!($feature))&&+).then_some(super::kernels::Kernels { sgemm, dots })
        }

        $(#[target_feature(enable = $feature)])+
        unsafe fn tile<const HEIGHT: usize, const IN_ROW: usize>(
            a: super::vector::View,
            panel: *const $vector,
            depth: usize,
            factors: [f32; 2],
            c: super::vector::View,
            width: usize,
        ) {
            // SAFETY: the caller meets the conditions of `tile::tile`.
            unsafe { super::tile::tile::<$vector, HEIGHT, IN_ROW>(a, panel, depth, factors, c, width) }
        }

        const TILES: &[[super::vector::Tile<$vector>; super::vector::ROWS]] = &[$([
            tile::<1, $in_row>, tile::<2, $in_row>, tile::<3, $in_row>, tile::<4, $in_row>, tile::<5, $in_row>, tile::<6, $in_row>,
        ]),+];
    };
}
pub(super) use instantiate;
