//! Each tensor operation against `ndarray`, on views at odd offsets.

use ndarray::{Array, ArrayD, Axis, Ix2, IxDyn, s};
use vaddr::ErrorKind::{Foreign, InvalidInput, OutOfBounds, TooLarge};
use vaddr_tensor::{Context, Element, Tensor, ViewMut};

use crate::{assert_refused, contexts};

/// Small non-zero integers, at an odd offset in a larger storage.
fn pair(context: &Context, shape: &[usize]) -> (Tensor<f32>, ArrayD<f32>) {
    let (len, mut random) =
        (shape.iter().product::<usize>(), fastrand::Rng::with_seed(shape.len() as u64));
    let all: Vec<f32> =
        (0..len + 8).map(|_| random.choice([-4.0, -2.0, -1.0, 1.0, 2.0, 8.0]).unwrap()).collect();
    let inner =
        Tensor::from_slice(context, &[len + 8], &all).unwrap().slice(0, 3..len + 3, 1).unwrap();
    (
        inner.reshape(shape).unwrap(),
        Array::from_shape_vec(IxDyn(shape), all[3..len + 3].to_vec()).unwrap(),
    )
}

#[track_caller]
fn assert_same(tensor: vaddr::Result<Tensor<f32>>, expected: ArrayD<f32>) {
    assert_eq!(tensor.unwrap().to_ndarray().unwrap(), expected);
}

#[test]
fn arithmetic_broadcasts_both_sides() {
    for context in contexts() {
        let shapes: [(&[usize], &[usize]); 5] =
            [(&[301], &[301]), (&[4, 1, 3], &[5, 1]), (&[], &[2, 2]), (&[], &[]), (&[0, 3], &[3])];
        for (left, right) in shapes {
            let ((a, x), (b, y)) = (pair(&context, left), pair(&context, right));
            assert_same(a.add(&b), &x + &y);
            assert_same(a.sub(&b), &x - &y);
            assert_same(a.mul(&b), &x * &y);
            assert_same(a.div(&b), &x / &y);
            assert_same(a.maximum(&b), (&x + &y + (&x - &y).abs()) / 2.0);
            assert_same(a.minimum(&b), (&x + &y - (&x - &y).abs()) / 2.0);
            assert_same(a.sub(0.5), &x - 0.5);
        }
    }
}

#[test]
fn writes_keep_to_their_view() {
    type Write =
        (fn(&mut ViewMut<'_, f32>, &Tensor<f32>) -> vaddr::Result<()>, fn(f32, f32) -> f32);
    let writes: [Write; 6] = [
        (|view, _| view.fill(0.25), |_, _| 0.25),
        (|view, other| view.assign(other), |_, other| other),
        (|view, other| view.add_assign(other), |old, other| old + other),
        (|view, other| view.sub_assign(other), |old, other| old - other),
        (|view, _| view.mul_assign(3.0), |old, _| old * 3.0),
        (|view, other| view.div_assign(other), |old, other| old / other),
    ];
    for (context, (on_device, on_host)) in
        contexts().flat_map(|context| writes.map(|write| (context.clone(), write)))
    {
        let ((mut all, mut expected), (row, values)) =
            (pair(&context, &[7, 300]), pair(&context, &[131]));
        let mut view = all.view_mut().unwrap();
        on_device(&mut view.select(0, 0).unwrap().slice(0, 3..134, 1).unwrap(), &row).unwrap();
        on_device(&mut view.slice(0, 2.., 2).unwrap().slice(1, 1..263, -2).unwrap(), &row).unwrap();
        expected
            .slice_mut(s![0, 3..134])
            .zip_mut_with(&values, |old, &other| *old = on_host(*old, other));
        expected
            .slice_mut(s![2..;2, 1..263;-2])
            .zip_mut_with(&values, |old, &other| *old = on_host(*old, other));
        assert_same(Ok(all), expected);
    }
}

#[test]
fn reductions_along_each_axis() {
    for context in contexts() {
        let (tensor, array) = pair(&context, &[3, 517, 2]);
        let (tensor, array) = (tensor.flip(1).unwrap(), array.slice(s![.., ..;-1, ..]).into_dyn());
        for axis in 0..3 {
            assert_same(tensor.sum(axis), array.sum_axis(Axis(axis)));
            assert_same(
                tensor.sub(9.0).unwrap().max(axis),
                array.fold_axis(Axis(axis), -99.0f32, |a, &b| a.max(b - 9.0)),
            );
        }
        let empty = Tensor::<f32>::zeros(&context, &[2, 0]).unwrap();
        assert_eq!(empty.sum(1).unwrap().to_vec().unwrap(), [0.0; 2]);
        assert_eq!(empty.max(0).unwrap().shape(), [0]);
        assert_refused(empty.max(1), InvalidInput, &["[2, 0]"]);
        let with_nan = Tensor::from_slice(
            &context,
            &[3, 2],
            &[f32::NAN, 1.0, 1.0, f32::NAN, f32::NEG_INFINITY, f32::NEG_INFINITY],
        );
        assert_eq!(format!("{}", with_nan.unwrap().max(1).unwrap()), "[ NaN,  NaN, -inf]");
    }
}

fn check_integers<T: Element>(context: &Context, [a, b]: [[T; 3]; 2], expected: [[T; 3]; 3]) {
    let [a, b] = [a, b].map(|values| Tensor::from_slice(context, &[3], &values).unwrap());
    assert_eq!(
        [a.add(&b), a.mul(&b), a.div(&b)].map(|result| result.unwrap().to_vec().unwrap()),
        expected
    );
}

#[test]
fn integers_wrap_and_divide_by_zero() {
    macro_rules! check {
        ($context:expr, $($type:ty)*) => {$({
            let (a, b) = ([<$type>::MIN, <$type>::MAX, 7], [!0, <$type>::MAX - 1, 0]);
            let each = |op: fn($type, $type) -> $type| [0, 1, 2].map(|i| op(a[i], b[i]));
            let divide = |a: $type, b| if b == 0 { 0 } else { a.wrapping_div(b) };
            check_integers($context, [a, b], [each(<$type>::wrapping_add), each(<$type>::wrapping_mul), each(divide)]);
        })*};
    }
    for context in contexts() {
        check!(&context, u8 i8 u16 i16 u32 i32 u64 i64);
    }
}

#[test]
fn matmul_takes_any_strides_and_batches() {
    let two = |array: ndarray::ArrayViewD<'_, f32>| {
        array.into_dimensionality::<Ix2>().unwrap().to_owned()
    };
    for context in contexts() {
        let ((a, x), (b, y)) = (pair(&context, &[2, 6, 6]), pair(&context, &[6, 10]));
        let (first, rows) = (a.select(0, 1).unwrap(), two(x.index_axis(Axis(0), 1)));
        let columns = two(y.view());
        assert_same(first.matmul(&b), rows.dot(&columns).into_dyn());
        assert_same(b.transpose(0, 1).unwrap().matmul(&first), columns.t().dot(&rows).into_dyn());
        let (flipped, stepped) = (first.flip(0).unwrap(), b.slice(1, 1.., 3).unwrap());
        assert_same(
            flipped.matmul(&stepped),
            rows.slice(s![..;-1, ..]).dot(&columns.slice(s![.., 1..;3])).into_dyn(),
        );
        let (vector, values) = (b.select(1, 3).unwrap(), columns.column(3));
        assert_same(first.matmul(&vector), rows.dot(&values).into_dyn());
        assert_same(vector.matmul(&first), values.dot(&rows).into_dyn());
        assert_eq!(vector.matmul(&vector).unwrap().get(&[]).unwrap(), values.dot(&values));

        let products = a.broadcast(&[3, 2, 6, 6]).unwrap().flip(1).unwrap().matmul(&b).unwrap();
        assert_eq!(products.shape(), [3, 2, 6, 10]);
        assert_same(products.select(0, 2).unwrap().select(0, 0), rows.dot(&columns).into_dyn());
        assert_same(a.matmul(&b).unwrap().select(0, 1), rows.dot(&columns).into_dyn());
        assert_same(
            first.slice(1, ..0, 1).unwrap().matmul(&b.slice(0, ..0, 1).unwrap()),
            ArrayD::zeros(&[6, 10][..]),
        );
        assert_refused(b.matmul(&a), InvalidInput, &["[6, 10]", "[2, 6, 6]"]);
        assert_refused(vector.sum(0).unwrap().matmul(&a), InvalidInput, &["[]", "[2, 6, 6]"]);
    }
}

#[test]
fn tensors_move_between_devices() {
    let host = Context::open("cpu").unwrap();
    for context in contexts() {
        let (ours, array) = pair(&context, &[4, 5]);
        let theirs = ours.transpose(0, 1).unwrap().to(&host).unwrap();
        assert_eq!(theirs.context().device(), host.device());
        assert_same(
            theirs.flip(0).unwrap().to(&context),
            array.t().slice(s![..;-1, ..]).into_dyn().to_owned(),
        );
        let names = [&*host.device().to_string(), &context.device().to_string()];
        assert_refused(ours.add(&ours.to(&host).unwrap()), Foreign, &names);
        assert_refused(ours.clone().assign(&ours.to(&host).unwrap()), Foreign, &names);
        assert_refused(ours.matmul(&theirs), Foreign, &names);
        assert_refused(
            Tensor::from_allocation(&context, &[1], host.stream().upload(&[1]).unwrap()),
            Foreign,
            &names,
        );
    }
}

#[test]
fn mistakes_show_both_sides() {
    for context in contexts() {
        let (mut t, other) = (pair(&context, &[2, 3]).0, pair(&context, &[4]).0);
        assert_refused(t.add(&other), InvalidInput, &["[2, 3]", "[4]"]);
        assert_refused(t.add_assign(&other), InvalidInput, &["[2, 3]", "[4]"]);
        assert_refused(t.broadcast(&[3]), InvalidInput, &["[2, 3]", "[3]"]);
        assert_refused(t.reshape(&[7]), InvalidInput, &["[2, 3] has 6", "[7] has 7"]);
        assert_refused(
            t.transpose(0, 1).unwrap().reshape(&[6]),
            InvalidInput,
            &["[3, 2]", "[6]", "contiguous"],
        );
        assert_refused(t.transpose(0, 1).unwrap().ptr(), InvalidInput, &["[1, 3]", "contiguous"]);
        assert_refused(t.slice(1, 2..4, 1), OutOfBounds, &["2..4", "[2, 3]"]);
        assert_refused(t.select(1, usize::MAX), OutOfBounds, &["[2, 3]"]);
        assert_refused(t.slice(1, .., 0), InvalidInput, &["step"]);
        assert_refused(t.sum(2), InvalidInput, &["axis 2", "[2, 3]"]);
        assert_refused(t.permute(&[0, 0]), InvalidInput, &["[0, 0]", "[2, 3]"]);
        assert_refused(t.get(&[2, 0]), OutOfBounds, &["[2, 0]", "[2, 3]"]);
        assert_refused(t.get(&[1]), InvalidInput, &["[1]", "[2, 3]"]);
        assert_refused(
            Tensor::from_slice(&context, &[2, 3], &[1; 5]),
            InvalidInput,
            &["6 elements, not 5"],
        );
        assert_refused(t.broadcast(&[1; 9]), InvalidInput, &["more than 8 axes"]);
        assert_refused(t.broadcast(&[1 << 62, 2, 3]), TooLarge, &["4611686018427387904, 2, 3"]);
        assert_refused(
            Tensor::<u8>::zeros(&context, &[0, 1 << 40, 1 << 40]),
            TooLarge,
            &["1099511627776"],
        );
        assert_refused(
            t.broadcast(&[1 << 60, 2, 3]).unwrap().to_vec(),
            TooLarge,
            &["largest buffer"],
        );
        for step in [isize::MIN, isize::MAX] {
            assert_eq!(
                t.slice(0, .., step).unwrap().to_vec().unwrap(),
                t.select(0, (step < 0).into()).unwrap().to_vec().unwrap()
            );
        }
    }
}

#[test]
fn display_aligns_columns_and_shortens_long_axes() {
    for context in contexts() {
        let t = Tensor::from_slice(&context, &[2, 1, 2], &[1.0f64, -2.5, 1e300, 4.0]).unwrap();
        assert_eq!(t.to_string(), "[[[  1.0,  -2.5]],\n\n [[1e300,   4.0]]]");
        assert_eq!(
            format!("{:.2}", t.select(0, 0).unwrap().transpose(0, 1).unwrap()),
            "[[ 1.00],\n [-2.50]]"
        );
        assert_eq!(t.select(0, 0).unwrap().max(1).unwrap().sum(0).unwrap().to_string(), "1.0");
        assert_eq!(t.slice(0, ..0, 1).unwrap().to_string(), "[] of shape [0, 1, 2]");
        let ramp = Tensor::from_slice(&context, &[100], &(0..100).collect::<Vec<i32>>()).unwrap();
        let row = "[ 0,  1,  2, ..., 97, 98, 99]";
        let huge = ramp.broadcast(&[1 << 50, 100]).unwrap();
        assert_eq!(
            huge.to_string(),
            format!("[{row},\n {row},\n {row},\n ...,\n {row},\n {row},\n {row}]")
        );
        assert!(
            format!("{huge:?}")
                .starts_with("Tensor<i32> { shape: [1125899906842624, 100], strides: [0, 1]")
        );
    }
}
