//! Sizes and offsets past 32 bits.

use std::fs::File;
use std::os::unix::fs::FileExt;

use lorafuse::{Adapter, Checkpoint, DType, ExportOptions, Fusion};

use crate::support::*;

const ROWS: usize = 66_001;
const COLS: usize = 32_771;

#[test]
#[ignore = "needs 5 GB of disk and of memory"]
fn a_tensor_of_more_than_4_gb_is_fused_and_the_one_behind_it_is_kept() {
    let shapes: [(_, _, &[_]); 2] =
        [("w.weight", DType::BF16, &[ROWS, COLS]), ("z.weight", DType::U8, &[4])];
    let base = Folder::hollow(&shapes);
    let file = File::options().write(true).open(base.join("model.safetensors")).unwrap();
    let (len, row_bytes) = (file.metadata().unwrap().len(), 2 * COLS);
    let start = len - 4 - (ROWS * row_bytes) as u64;
    // Small whole numbers, so that every result is exact. The base is zero but for its last row.
    let last = Nd::from_fn(1, COLS, |_, col| (col % 11) as f64);
    let tail = [last.tensor(DType::BF16).bytes(), b"tail"].concat();
    file.write_all_at(&tail, len - tail.len() as u64).unwrap();

    let a = Nd::from_fn(1, COLS, |_, col| (col % 13 + 1) as f64);
    let b = Nd::from_fn(ROWS, 1, |row, _| (row % 7 + 1) as f64);
    let row_of = |base: &Nd, row| base.plus(b.at(row, 0), &a).tensor(DType::BF16);
    let usual: Vec<_> = (0..7).map(|row| row_of(&a.plus(-1.0, &a), row)).collect();
    let last = row_of(&last, ROWS - 1);
    let wanted = |row| if row == ROWS - 1 { &last } else { &usual[row % 7] }.bytes();

    let lora = Lora { factors: [("w".into(), (b.clone(), a.clone()))].into(), rank: 1, scale: 1.0 };
    let checkpoint = Checkpoint::open(&base).unwrap();
    let fusion = Fusion::new().adapter(&Adapter::open(lora.peft()).unwrap(), 1.0);
    let plan = fusion.plan(checkpoint.catalog()).unwrap();

    let weights = plan.load(&checkpoint).unwrap();
    let loaded = weights.get("w.weight").unwrap().bytes();
    assert_eq!(loaded.len(), ROWS * row_bytes);
    assert!(loaded.chunks(row_bytes).enumerate().all(|(row, bytes)| bytes == wanted(row)));
    assert_eq!(weights.get("z.weight").unwrap().bytes(), b"tail");
    drop(weights);

    let place = Folder::new();
    plan.export(&checkpoint, place.join("out"), &ExportOptions::new()).unwrap();
    let file = File::open(place.join("out/model.safetensors")).unwrap();
    // The record makes the header one block longer.
    let (start, len) = (start + 4096, len + 4096);
    assert_eq!(file.metadata().unwrap().len(), len);
    let mut bytes = vec![0; row_bytes];
    for row in 0..ROWS {
        file.read_exact_at(&mut bytes, start + (row * row_bytes) as u64).unwrap();
        assert!(bytes == wanted(row), "row {row} differs");
    }
    file.read_exact_at(&mut bytes[..4], len - 4).unwrap();
    assert_eq!(&bytes[..4], b"tail");
}
