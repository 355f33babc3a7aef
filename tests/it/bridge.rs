//! The MLX bridge: right answers, and an error for everything that MLX would crash on or let through.

use lorafuse::mlx::{self, Array, Device};
use lorafuse::{DType, ErrorKind, Result, Tensor};

use crate::support::*;

fn array(values: &Nd) -> Array {
    values.f32().to_array().unwrap()
}

fn ones(shape: &[usize]) -> Array {
    Array::from_f32(&[1.0], &[]).unwrap().broadcast_to(shape).unwrap()
}

#[track_caller]
fn check(got: Result<Array>, want: &Nd) {
    assert_rounded(&got.unwrap().eval().unwrap(), want);
}

#[test]
fn the_library_is_the_pinned_one() {
    assert!(mlx::version().starts_with("0.32."), "{}", mlx::version());
}

#[test]
fn every_operation_agrees_with_f64() {
    let mut random = Random(1);
    let (a, b, c) =
        (random.array(&[3, 5], 1.0), random.array(&[3, 5], 1.0), random.array(&[5, 2], 1.0));
    let (x, y) = (array(&a), array(&b));
    let each = |value: &dyn Fn(f64, f64) -> f64| {
        Nd::from_fn(3, 5, |row, col| value(a.at(row, col), b.at(row, col)))
    };
    check(x.add(&y), &each(&|a, b| a + b));
    check(x.subtract(&y), &each(&|a, b| a - b));
    check(x.multiply(&y), &each(&|a, b| a * b));
    check(x.divide(&y), &each(&|a, b| a / b));
    check(x.multiply_scalar(-3.0), &each(&|a, _| -3.0 * a));
    check(x.add_scalar(2.0).unwrap().sqrt(), &each(&|a, _| (a + 2.0).sqrt()));
    check(x.tanh(), &each(&|a, _| a.tanh()));
    check(x.astype(DType::BF16), &a);
    check(x.matmul(&array(&c)), &a.dot(&c));
    check(x.reshape(&[5, 3]), &a.reshaped(&[5, 3]));
    check(x.slice(1, 1..4), &Nd::from_fn(3, 3, |row, col| a.at(row, col + 1)));
    check(x.take(&[2, 0, 2, 1]), &Nd::from_fn(4, 5, |row, col| a.at([2, 0, 2, 1][row], col)));
    check(x.concatenate(&y, 1), &Nd::from_fn(3, 10, |row, col| [&a, &b][col / 5].at(row, col % 5)));
    check(
        x.slice(0, 1..2).unwrap().broadcast_to(&[4, 5]),
        &Nd::from_fn(4, 5, |_, col| a.at(1, col)),
    );
    check(x.sum(0), &Nd::from_fn(1, 5, |_, col| (0..3).map(|row| a.at(row, col)).sum()));
    let total = |row| (0..5).map(|col| a.at(row, col).exp()).sum::<f64>();
    check(x.softmax(1), &Nd::from_fn(3, 5, |row, col| a.at(row, col).exp() / total(row)));
    let largest =
        |row| (0..5).max_by(|one, other| a.at(row, *one).total_cmp(&a.at(row, *other))).unwrap();
    check(
        x.argmax(1).unwrap().astype(DType::F32),
        &Nd::from_fn(3, 1, |row, _| largest(row) as f64),
    );
}

#[test]
fn bytes_are_row_major_after_a_transpose() {
    let a = Random(2).array(&[3, 5], 1.0);
    let transposed = array(&a).transpose(&[1, 0]).unwrap();
    check(transposed.add(&transposed), &a.t().plus(1.0, &a.t()));
    check(transposed.astype(DType::F16), &a.t());
}

#[test]
fn every_operation_refuses_bad_input() {
    let (x, row, huge) = (ones(&[2, 3]), ones(&[1, 3]), 1 << 31);
    let (half, whole) = (x.astype(DType::BF16).unwrap(), x.astype(DType::U32).unwrap());
    let long = ones(&[huge - 1]);
    let ours = [
        Array::from_f32(&[1.0; 5], &[2, 3]),
        Array::from_f32(&[], &[0, huge]),
        Array::from_f32(&[], &[0, huge - 1, huge - 1, huge - 1]),
        Array::from_f32(&[1.0], &[1; 17]),
        x.reshape(&[usize::MAX, 6]),
        x.broadcast_to(&[huge - 1, huge - 1, huge - 1, 2, 3]),
        x.transpose(&[0, usize::MAX]),
        x.slice(2, 0..1),
        x.slice(1, 2..4),
        x.take(&[0, 2]),
        ones(&[]).take(&[0]),
        x.concatenate(&half, 0),
        x.concatenate(&ones(&[2]), 1),
        long.concatenate(&long, 0),
        // MLX would broadcast or promote these.
        x.add(&row),
        x.subtract(&half),
        x.multiply(&ones(&[3, 2])),
        whole.divide(&whole),
        whole.add_scalar(1.0),
        whole.multiply_scalar(0.5),
        x.matmul(&x),
        x.matmul(&ones(&[3])),
        ones(&[1, 2, 3]).matmul(&ones(&[4, 3, 2])),
        ones(&[1 << 20, 1 << 20, 3]).matmul(&ones(&[3, 2])),
        whole.matmul(&whole.transpose(&[1, 0]).unwrap()),
        whole.sqrt(),
        whole.tanh(),
        x.sum(2),
        x.argmax(2),
        x.softmax(2),
    ];
    for (at, result) in ours.into_iter().enumerate() {
        assert_eq!(
            result.map_err(|error| error.kind()).err(),
            Some(ErrorKind::InvalidArgument),
            "case {at}"
        );
    }
    let thrown = [
        x.reshape(&[4, 2]),
        x.broadcast_to(&[2, 4]),
        x.transpose(&[0, 0]),
        x.transpose(&[0]),
        x.concatenate(&ones(&[2, 4]), 0),
        ones(&[2, 0]).argmax(1),
    ];
    for (at, result) in thrown.into_iter().enumerate() {
        assert_eq!(result.map_err(|error| error.kind()).err(), Some(ErrorKind::Mlx), "case {at}");
    }
    refused(x.astype(DType::F8E4M3), ErrorKind::Unsupported, &["F8_E4M3"]);
    refused(whole.eval().unwrap().to_f32(), ErrorKind::InvalidArgument, &["U32"]);
    refused(Tensor::from_bytes(DType::Bool, &[1], &[2]), ErrorKind::InvalidArgument, &["BOOL"]);
    refused(Tensor::from_bytes(DType::F4, &[3], &[0, 0]), ErrorKind::InvalidArgument, &["F4"]);
    assert_eq!(x.on(Device::Gpu).is_ok(), Device::Gpu.is_available());
}

#[test]
fn empty_arrays_are_computed_on() {
    let empty = ones(&[2, 0]);
    let zeros = |rows, cols| Nd::from_fn(rows, cols, |_, _| 0.0);
    check(empty.matmul(&ones(&[0, 3])), &zeros(2, 3));
    check(empty.sum(1), &zeros(2, 1));
    for result in [
        empty.softmax(1),
        empty.softmax(0),
        empty.take(&[1]),
        ones(&[2, 3]).take(&[]),
        empty.tanh(),
    ] {
        assert!(result.unwrap().eval().unwrap().bytes().is_empty());
    }
}

#[test]
fn a_failed_allocation_is_an_error_and_spoils_only_its_graph() {
    let (kept, small) = (Array::from_f32(&[1.0, 2.0], &[2]).unwrap(), ones(&[2]));
    // Four petabytes, which no overcommitting kernel can even map.
    let vast = ones(&[1 << 30, 1 << 20]);
    refused(vast.eval(), ErrorKind::OutOfMemory, &["allocat"]);
    refused(vast.eval(), ErrorKind::Mlx, &["evaluation that failed"]);
    refused(kept.add(&small), ErrorKind::Mlx, &["evaluation that failed"]);
    assert_eq!(kept.add(&ones(&[2])).unwrap().eval().unwrap().to_f32().unwrap(), [2.0, 3.0]);
}

#[test]
fn types_that_mlx_lacks_keep_their_bytes() {
    let tensor = Tensor::from_bytes(DType::F8E5M2, &[3, 1], &[7, 8, 9]).unwrap();
    assert_eq!((tensor.shape(), tensor.bytes()), (&[3, 1][..], &[7, 8, 9][..]));
    refused(tensor.to_array(), ErrorKind::Unsupported, &["F8_E5M2"]);
}

#[test]
fn a_tensor_serves_many_threads_and_outlives_its_own() {
    let make = || ones(&[64, 64]).multiply_scalar(3.0).unwrap().eval().unwrap();
    let shared = std::thread::spawn(make).join().unwrap();
    std::thread::scope(|scope| {
        for factor in [1.0, 2.0, 4.0, 8.0] {
            let shared = &shared;
            scope.spawn(move || {
                for _ in 0..50 {
                    let scaled = shared.to_array().unwrap().multiply_scalar(factor).unwrap();
                    assert_eq!(scaled.eval().unwrap().to_f32().unwrap(), [3.0 * factor; 64 * 64]);
                }
            });
        }
    });
    assert_eq!(shared.to_f32().unwrap(), [3.0; 64 * 64]);
}

#[cfg(target_os = "linux")]
#[test]
fn short_lived_threads_leave_no_threads_behind() {
    let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
    let before = threads();
    for _ in 0..1000 {
        std::thread::spawn(|| ones(&[4]).tanh().unwrap().eval().unwrap()).join().unwrap();
    }
    // Other tests start threads meanwhile, but nowhere near one for each of these.
    assert!(threads() < before + 500);
}
