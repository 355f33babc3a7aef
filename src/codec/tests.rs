//! What every codec must keep to, and how weights are found among a model's tensors.

use std::sync::Arc;

use super::*;
use crate::catalog::Entry;
use crate::catalog::config::Config;
use crate::common::ggml::FUSABLE;
use crate::mlx::kernel::{AFFINE_BITS, AFFINE_GROUP_SIZES, Block};

const REALS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
/// Three experts of five rows each.
const SHAPE: [usize; 3] = [3, 5, 768];
const MATRIX: [usize; 2] = [15, 768];

fn storages() -> Vec<Storage> {
    let mut members = vec![Member::Mxfp4, Member::Mxfp8, Member::Nvfp4];
    for bits in AFFINE_BITS {
        for (group_size, real) in AFFINE_GROUP_SIZES.into_iter().zip(REALS) {
            members.push(Member::Affine(mlx::affine::Affine { bits, group_size, real }));
        }
    }
    members.extend(FUSABLE.iter().map(|ggml| Member::Ggml(ggml::Ggml(ggml))));
    members.into_iter().map(Storage).chain(REALS.map(Storage::dense)).collect()
}

/// The smallest blocks that the format allows.
fn blocks(storage: Storage) -> Vec<Range<usize>> {
    let inner = (1..MATRIX[0]).filter(|row| storage.may_end_block(MATRIX, *row));
    let ends: Vec<_> = [0].into_iter().chain(inner).chain([MATRIX[0]]).collect();
    ends.windows(2).map(|ends| ends[0]..ends[1]).collect()
}

#[test]
fn the_blocks_of_a_weight_hold_each_byte_of_each_part_once() {
    for storage in storages() {
        let parts = storage.parts("m.weight", &SHAPE);
        assert_eq!(storage.bytes(&SHAPE), parts.iter().map(Part::bytes).sum::<u64>(), "{storage}");
        let mut counts: Vec<_> = parts.iter().map(|part| vec![0; part.bytes() as usize]).collect();
        for span in blocks(storage).into_iter().flat_map(|rows| storage.spans(MATRIX, rows)) {
            let counts = &mut counts[span.part][span.offset as usize..][..span.len];
            counts.iter_mut().for_each(|count| *count += 1);
        }
        assert!(counts.concat().iter().all(|count| *count == 1), "{storage}");
    }
}

#[test]
fn a_blocks_spans_are_as_long_as_the_kernels_expect() {
    for storage in storages() {
        for rows in blocks(storage).into_iter().chain(std::iter::once(0..MATRIX[0])) {
            let block = Block::read(rows.len(), MATRIX[1], storage.kernel_format(), |bytes| {
                bytes.fill(0);
                Ok(())
            });
            let len: usize = storage.spans(MATRIX, rows).iter().map(|span| span.len).sum();
            assert_eq!(block.unwrap().data.bytes().len(), len, "{storage}");
        }
    }
}

#[test]
fn a_weight_is_quantized_only_if_its_own_module_has_scales() {
    let names = [
        ["a.biases", "a.scales", "a.self_attn.weight", "a.weight"].as_slice(),
        &["b.biases", "b.inner.scales", "b.scales_of_tokens", "b.weight"],
        &["c.scales", "d.weight"],
    ];
    let entry = |name: &str| (name.into(), Entry::Known(DType::F32, [1][..].into()));
    let catalog = Catalog {
        folder: None,
        entries: Arc::new(names.concat().into_iter().map(entry).collect()),
        config: Config::Missing,
        form: None,
        is_whole: true,
        provenance: Arc::default(),
    };
    let keys = catalog.names().chain(["c.weight"]);
    assert_eq!(Vec::from_iter(keys.filter(|key| is_quantized(&catalog, key))), ["a.weight"]);
    for key in catalog.names() {
        let weight = if ["a.biases", "a.scales"].contains(&key) { "a.weight" } else { key };
        assert_eq!(weight_of(&catalog, key), weight);
    }
    assert_eq!(companions(&catalog, "a.weight"), ["a.scales", "a.biases"]);
    assert!(companions(&catalog, "b.weight").is_empty());
}
