use super::{Matrix, Svd};

fn assert_close(found: &Matrix, expected: &Matrix) {
    assert_eq!((found.rows, found.cols), (expected.rows, expected.cols));
    for (found, expected) in found.values.iter().zip(&expected.values) {
        assert!((found - expected).abs() < 1e-9, "{found} is not {expected}");
    }
}

fn assert_orthonormal(columns: &Matrix) {
    let identity = Matrix::from_fn(columns.cols, columns.cols, |i, j| f64::from(i == j)).unwrap();
    assert_close(&Matrix::product(columns.t(), columns.view()).unwrap(), &identity);
}

fn rebuilt(Svd { u, values, vt }: &Svd) -> Matrix {
    Matrix::from_fn(u.rows, u.cols, |i, k| u.at(i, k) * values[k]).unwrap().times(vt).unwrap()
}

#[test]
fn qr_has_the_signs_of_householder_reflections() {
    let matrix = Matrix { rows: 3, cols: 2, values: vec![3.0, 1.0, 4.0, -7.0, 0.0, 12.0] };
    let (q, r) = matrix.qr().unwrap();
    assert_close(&r, &Matrix { rows: 2, cols: 2, values: vec![-5.0, 5.0, 0.0, 13.0] });
    assert_close(&q.times(&r).unwrap(), &matrix);
}

#[test]
fn decompositions_of_every_shape_give_the_matrix_back() {
    for (rows, cols) in [(9, 4), (4, 9), (5, 5), (1, 3), (3, 0)] {
        let matrix = Matrix::noise(rows, cols, 1).unwrap();
        let (q, r) = matrix.qr().unwrap();
        assert_orthonormal(&q);
        assert!((0..r.rows).all(|row| r.row(row)[..row].iter().all(|value| *value == 0.0)));
        assert_close(&q.times(&r).unwrap(), &matrix);

        let svd = matrix.svd().unwrap();
        assert_orthonormal(&svd.u);
        assert_orthonormal(&svd.vt.transposed().unwrap());
        assert!(svd.values.is_sorted_by(|a, b| a >= b));
        assert_close(&rebuilt(&svd), &matrix);

        let gram = Matrix::product(matrix.t(), matrix.view()).unwrap();
        let (values, vt) = gram.eigen().unwrap();
        assert!(values.is_sorted_by(|a, b| a >= b));
        assert_close(&rebuilt(&Svd { u: vt.transposed().unwrap(), values, vt }), &gram);
    }
}

#[test]
fn the_leading_triplets_are_those_of_the_whole_svd() {
    let noise = |rows, cols| Matrix::noise(rows, cols, 2).unwrap();
    let low_rank = noise(120, 2).times(&noise(2, 130)).unwrap();
    for matrix in [noise(150, 210), noise(170, 110), low_rank, Matrix::zeros(99, 120).unwrap()] {
        let (found, exact) = (matrix.leading(3).unwrap(), matrix.svd().unwrap());
        assert_orthonormal(&found.u);
        assert_close(&rebuilt(&found), &rebuilt(&exact.truncated(3).unwrap()));
    }
}

#[test]
fn the_identity_plus_a_skew_symmetric_matrix_is_inverted() {
    for size in [1, 2, 24, 25, 101] {
        let noise = Matrix::noise(size, size, 3).unwrap();
        let identity = Matrix::from_fn(size, size, |i, j| f64::from(i == j)).unwrap();
        let mut matrix =
            Matrix::from_fn(size, size, |i, j| 5.0 * (noise.at(i, j) - noise.at(j, i))).unwrap();
        matrix.add_to_diagonal(1.0);
        assert_close(&matrix.inverse().unwrap().times(&matrix).unwrap(), &identity);
    }
}
