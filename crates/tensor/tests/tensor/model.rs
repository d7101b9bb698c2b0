//! Random clones, views, writes and drops, beside `ndarray` arrays that share nothing.

use ndarray::{ArrayD, Axis, IxDyn, Slice};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use vaddr::ErrorKind;
use vaddr_tensor::{Context, Tensor};

use crate::contexts;

/// An axis, two ends and a step.
type Cut = ([Index; 3], isize);

#[derive(Clone, Debug)]
enum Step {
    New(Vec<usize>),
    Clone,
    Slice(Cut),
    Select([Index; 2]),
    Transpose([Index; 2]),
    Reverse,
    Broadcast(usize),
    Reshape(Index),
    Contiguous,
    OtherStream,
    Sum(Index),
    Add(Index),
    Fill(i32),
    AddInPlace(Index),
    AssignFlipped,
    ScaleSlice(Cut),
    TryWrite,
    Lend,
    Drop,
}

fn steps() -> impl Strategy<Value = Vec<(Index, Step)>> {
    let cut = || (any::<[Index; 3]>(), prop_oneof![-3..0isize, 1..4isize]);
    let plain = [
        Step::Clone,
        Step::Reverse,
        Step::Contiguous,
        Step::OtherStream,
        Step::AssignFlipped,
        Step::TryWrite,
        Step::Lend,
    ];
    let step = prop_oneof![
        2 => prop::collection::vec(1..7usize, 0..4).prop_map(Step::New),
        7 => prop::sample::select(plain.to_vec()),
        3 => cut().prop_map(Step::Slice),
        1 => any::<[Index; 2]>().prop_map(Step::Select),
        2 => any::<[Index; 2]>().prop_map(Step::Transpose),
        1 => (1..4usize).prop_map(Step::Broadcast),
        3 => any::<Index>().prop_map(Step::Reshape),
        1 => any::<Index>().prop_map(Step::Sum),
        1 => any::<Index>().prop_map(Step::Add),
        1 => any::<i32>().prop_map(Step::Fill),
        3 => any::<Index>().prop_map(Step::AddInPlace),
        3 => cut().prop_map(Step::ScaleSlice),
        6 => Just(Step::Drop),
    ];
    prop::collection::vec((any::<Index>(), step), 1..60)
}

fn resolve(
    ([axis, one, other], step): Cut,
    shape: &[usize],
) -> (usize, std::ops::Range<usize>, isize) {
    let axis = axis.index(shape.len());
    // Leaning towards the ends keeps most slices from being empty.
    let (start, end) =
        (one.index(shape[axis] / 2 + 1), shape[axis] - other.index(shape[axis] / 2 + 1));
    (axis, start..end, step)
}

/// Splits the elements into two or three axes.
fn another_shape(len: usize, choice: Index) -> Vec<usize> {
    let divisors = |of: usize| (1..=of).filter(move |&factor| of.is_multiple_of(factor));
    let shapes =
        divisors(len).flat_map(|a| divisors(len / a).map(move |b| vec![a, b, len / a / b]));
    choice.get(&shapes.chain([vec![len]]).collect::<Vec<_>>()).clone()
}

type Pair = (Tensor<i32>, ArrayD<i32>);

/// The tensor that a step makes, if it makes one.
fn derive(
    (tensor, array): &Pair,
    other: impl Fn(Index) -> Pair,
    step: &Step,
    second: &Context,
) -> Option<Pair> {
    let (shape, rank) = (array.shape(), array.ndim());
    let (tensor, array) = match *step {
        Step::Clone => (Ok(tensor.clone()), array.clone()),
        Step::Slice(cut) if rank > 0 => {
            let (axis, range, step) = resolve(cut, shape);
            let slice = Slice::from(range.clone()).step_by(step);
            (tensor.slice(axis, range, step), array.slice_axis(Axis(axis), slice).to_owned())
        }
        Step::Select([axis, index]) if rank > 0 && !array.is_empty() => {
            let (axis, index) = (axis.index(rank), index.index(shape[axis.index(rank)]));
            (tensor.select(axis, index), array.index_axis(Axis(axis), index).to_owned())
        }
        Step::Transpose(axes) if rank > 0 => {
            let ([first, second], mut array) = (axes.map(|axis| axis.index(rank)), array.clone());
            array.swap_axes(first, second);
            (tensor.transpose(first, second), array)
        }
        Step::Reverse => {
            (tensor.permute(&(0..rank).rev().collect::<Vec<_>>()), array.t().to_owned())
        }
        Step::Broadcast(len) if rank < 5 => {
            let wider: Vec<usize> =
                [1].iter().chain(shape).map(|&old| if old == 1 { len } else { old }).collect();
            (tensor.broadcast(&wider), array.broadcast(&*wider).unwrap().to_owned())
        }
        Step::Reshape(choice) => {
            let shape = another_shape(array.len(), choice);
            let reshaped = tensor.reshape(&shape).or_else(|_| {
                assert!(!tensor.is_contiguous());
                tensor.contiguous()?.reshape(&shape)
            });
            (reshaped, array.to_shape(&*shape).unwrap().into_owned())
        }
        Step::Contiguous => (tensor.contiguous(), array.clone()),
        Step::OtherStream => (tensor.to(second), array.clone()),
        Step::Sum(axis) if rank > 0 => {
            let axis = axis.index(rank);
            (
                tensor.sum(axis),
                array.fold_axis(Axis(axis), 0i32, |sum, &value| sum.wrapping_add(value)),
            )
        }
        Step::Add(which) => {
            let (theirs, their_array) = other(which);
            let mut sum = their_array.broadcast(shape)?.to_owned();
            sum.zip_mut_with(array, |sum, &value| *sum = sum.wrapping_add(value));
            (theirs.add(tensor), sum)
        }
        _ => return None,
    };
    Some((tensor.unwrap(), array))
}

fn write((tensor, array): &mut Pair, other: Option<Pair>, step: &Step) {
    let (context, copies) = (tensor.context().clone(), tensor.context().detaching_copies());
    match *step {
        Step::Fill(value) => (tensor.fill(value).unwrap(), array.fill(value)).0,
        Step::AddInPlace(_) => {
            let (theirs, their_array) = other.unwrap();
            let Some(wide) = their_array.broadcast(array.shape()) else {
                assert_eq!(tensor.add_assign(&theirs).unwrap_err().kind(), ErrorKind::InvalidInput);
                return assert_eq!(context.detaching_copies(), copies);
            };
            tensor.add_assign(&theirs).unwrap();
            array.zip_mut_with(&wide, |sum, &value| *sum = sum.wrapping_add(value));
        }
        Step::AssignFlipped if array.ndim() > 0 => {
            tensor.assign(&tensor.flip(0).unwrap()).unwrap();
            array.invert_axis(Axis(0));
        }
        Step::ScaleSlice(cut) if array.ndim() > 0 => {
            let (axis, range, step) = resolve(cut, array.shape());
            tensor
                .view_mut()
                .unwrap()
                .slice(axis, range.clone(), step)
                .unwrap()
                .mul_assign(3)
                .unwrap();
            array
                .slice_axis_mut(Axis(axis), Slice::from(range).step_by(step))
                .mapv_inplace(|value| value.wrapping_mul(3));
        }
        Step::TryWrite => {
            match tensor.try_view_mut() {
                Ok(mut view) => {
                    (view.sub_assign(1).unwrap(), array.mapv_inplace(|value| value.wrapping_sub(1)))
                        .0
                }
                Err(error) => assert_eq!(error.kind(), ErrorKind::Owned),
            }
            assert_eq!(context.detaching_copies(), copies);
        }
        Step::Lend if tensor.is_contiguous() && !array.is_empty() => {
            let (first, before) = (tensor.ptr_mut().unwrap(), tensor.clone());
            context.stream().set(first, 77).unwrap();
            assert_eq!(before.to_ndarray().unwrap(), *array);
            *array.first_mut().unwrap() = 77;
            tensor.end_ptr_mut();
        }
        _ => {}
    }
}

fn run(context: &Context, second: &Context, steps: Vec<(Index, Step)>) {
    let (mut live, mut count): (Vec<Pair>, _) = (Vec::new(), 0);
    let mut new = |shape: &[usize]| {
        let array = ArrayD::from_shape_simple_fn(IxDyn(shape), || (count += 1, count).1);
        (Tensor::from_ndarray(context, &array).unwrap(), array)
    };
    for (which, step) in steps {
        if live.is_empty() {
            live.push(new(&[3, 4, 5]));
        }
        let at = which.index(live.len());
        let other = |index: Index| index.get(&live).clone();
        let operand = if let Step::AddInPlace(index) = step { Some(other(index)) } else { None };
        match (&step, derive(&live[at], other, &step, second)) {
            (Step::New(shape), _) => live.push(new(shape)),
            (Step::Drop, _) => drop(live.swap_remove(at)),
            (_, Some(derived)) => live.push(derived),
            (_, None) => {
                write(&mut live[at], operand, &step);
                live.iter().for_each(|(tensor, array)| {
                    assert_eq!(tensor.to_ndarray().unwrap(), array, "{step:?}")
                });
            }
        }
    }
    live.drain(..).for_each(|(tensor, array)| assert_eq!(tensor.to_ndarray().unwrap(), array));
    assert_eq!(context.device().stats().live_allocations, 0);
}

#[test]
fn tensors_behave_as_values() {
    for context in contexts() {
        let second = Context::new(&context.device().stream().unwrap()).unwrap();
        let config = Config {
            cases: 150,
            rng_seed: RngSeed::Fixed(5),
            failure_persistence: None,
            ..Config::default()
        };
        TestRunner::new(config)
            .run(&steps(), |steps| (run(&context, &second, steps), Ok(())).1)
            .unwrap();
        assert!(context.detaching_copies() > 200 && second.detaching_copies() > 5);
    }
}
