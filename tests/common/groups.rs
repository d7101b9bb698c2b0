//! Every reduction of every type, beside a plain loop.

use vaddr::{Allocation, Group, Reduce, Reducible, Stream, VPtr, bf16, f16};

pub fn ptrs<T>(all: &[Allocation<T>]) -> Vec<VPtr<T>> {
    all.iter().map(Allocation::ptr).collect()
}

/// Each combination of `values` among the members has a place in the buffer.
fn check<T: Reducible + std::fmt::Debug>(
    group: &Group,
    streams: &[Stream],
    values: &[T],
    (plus, over): (impl Fn(T, T) -> T, impl Fn(T, u8) -> T),
) {
    let len = values.len().pow(streams.len() as u32);
    let of = |rank: usize, at: usize| values[at / values.len().pow(rank as u32) % values.len()];
    let is_nan = |x: T| x.partial_cmp(&x).is_none();
    for op in [Reduce::Sum, Reduce::Max, Reduce::Min, Reduce::Avg] {
        let upload = |(rank, stream): (usize, &Stream)| {
            stream.upload(&Vec::from_iter((0..len).map(|at| of(rank, at)))).unwrap()
        };
        let all = Vec::from_iter(streams.iter().enumerate().map(upload));
        group.all_reduce(&ptrs(&all), len, op).unwrap();
        let results = Vec::from_iter(
            streams.iter().zip(&all).map(|(stream, it)| stream.read_vec(it, len).unwrap()),
        );
        let bits = |result: &[T]| vaddr::bytemuck::cast_slice::<T, u8>(result).to_vec();
        assert!(results.iter().all(|result| bits(result) == bits(&results[0])));
        for (at, &found) in results[0].iter().enumerate() {
            let combine = |a: T, b: T| match op {
                Reduce::Sum | Reduce::Avg => plus(a, b),
                _ if is_nan(a) || !is_nan(b) && (a > b) == (op == Reduce::Max) => a,
                _ => b,
            };
            let expected = (0..streams.len()).map(|rank| of(rank, at)).reduce(combine).unwrap();
            let expected =
                if op == Reduce::Avg { over(expected, streams.len() as u8) } else { expected };
            assert!(
                found == expected || is_nan(found) && is_nan(expected),
                "{op:?} at {at}: {found:?}, not {expected:?}"
            );
        }
    }
}

/// Every bit pattern is combined with zero, with a scattered one, and with one of its own size. The result must be
/// that of single precision, in the order of the ranks from any member on.
fn check_16_bits<T: Reducible>(
    group: &Group,
    streams: &[Stream],
    widen: fn(T) -> f32,
    narrow: fn(f32) -> T,
) {
    let (len, size) = (3 << 16, streams.len());
    let of = |rank: usize, at: usize| -> T {
        let others = [0, at.wrapping_mul(40_503) >> 2, at - at % 2048 + at * 7 % 2048][at >> 16];
        vaddr::bytemuck::cast(if rank == 0 { at } else { others } as u16)
    };
    for op in [Reduce::Sum, Reduce::Max, Reduce::Min, Reduce::Avg] {
        let upload = |(rank, stream): (usize, &Stream)| {
            stream.upload(&Vec::from_iter((0..len).map(|at| of(rank, at)))).unwrap()
        };
        let all = Vec::from_iter(streams.iter().enumerate().map(upload));
        group.all_reduce(&ptrs(&all), len, op).unwrap();
        let read =
            |rank: usize| streams[rank].read_vec(all[rank].ptr().cast::<u16>(), len).unwrap();
        let result = read(0);
        assert!((1..size).all(|rank| read(rank) == result));
        for (at, &bits) in result.iter().enumerate() {
            let combine = |a: f32, b: f32| match op {
                Reduce::Sum | Reduce::Avg => a + b,
                _ if a.is_nan() || !b.is_nan() && (a > b) == (op == Reduce::Max) => a,
                _ => b,
            };
            let starting_at = |first: usize| {
                let wide = (first..first + size)
                    .map(|rank| widen(of(rank % size, at)))
                    .reduce(combine)
                    .unwrap();
                widen(narrow(if op == Reduce::Avg { wide / size as f32 } else { wide }))
            };
            let found = widen(vaddr::bytemuck::cast(bits));
            let is_right =
                (0..size).map(starting_at).any(|it| it == found || it.is_nan() && found.is_nan());
            assert!(is_right, "{op:?} at {at}: {found:e}, not {:e}", starting_at(0));
        }
    }
}

/// The floats add exactly in any order.
pub fn assert_every_reduction(streams: &[Stream]) {
    let group = &Group::new(streams).unwrap();
    check(
        group,
        streams,
        &[0.5, -3.0, 1024.25, f32::NAN, f32::INFINITY],
        (|a, b| a + b, |a, n| a / f32::from(n)),
    );
    check(
        group,
        streams,
        &[0.5, -3.0, 1e12, f64::NAN, f64::NEG_INFINITY],
        (|a, b| a + b, |a, n| a / f64::from(n)),
    );
    check(
        group,
        streams,
        &[0, -7, i32::MAX, i32::MIN],
        (i32::wrapping_add, |a, n| a / i32::from(n)),
    );
    check(group, streams, &[0, 7, u32::MAX, 1 << 31], (u32::wrapping_add, |a, n| a / u32::from(n)));
    check(
        group,
        streams,
        &[0, -7, i64::MAX, i64::MIN],
        (i64::wrapping_add, |a, n| a / i64::from(n)),
    );
    check(group, streams, &[0, 7, u64::MAX, 1 << 63], (u64::wrapping_add, |a, n| a / u64::from(n)));
    check_16_bits(group, streams, f16::to_f32, f16::from_f32);
    check_16_bits(group, streams, bf16::to_f32, bf16::from_f32);
}
