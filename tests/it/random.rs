//! Seeded cases of every shape, rank, type, layout, dialect and thread count, against f64.

use std::collections::BTreeMap;
use std::ops::Range;

use lorafuse::{Adapter, Checkpoint, DType, ExportOptions, Fusion, Split, Stage, WeightMap};
use serde_json::json;

use crate::support::*;

const TYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
/// Around the kernels' tile of 6 by 64, their strip of 12 rows, and a vector of 4, 8 or 16.
const EDGES: [usize; 18] = [1, 2, 3, 5, 6, 7, 8, 11, 12, 13, 15, 16, 17, 25, 63, 64, 65, 129];

fn pick<T: Copy>(random: &mut Random, choices: &[T]) -> T {
    choices[random.below(choices.len())]
}

/// A model, and what its weights must be once every adapter that was added is fused.
struct Case {
    random: Random,
    model: Model,
    /// Each with its `[out, in]`.
    modules: Vec<(String, [usize; 2])>,
    is_conv1d: bool,
    layers: usize,
    fusion: Fusion,
    expected: BTreeMap<String, Nd>,
}

impl Case {
    fn new(mut random: Random, layers: usize, shape: impl Fn(&mut Random) -> [usize; 2]) -> Self {
        let is_conv1d = random.below(3) == 0;
        let (stack, leaf) =
            if is_conv1d { ("h", "attn.c_proj") } else { ("layers", "mlp.up_proj") };
        let (mut modules, mut tensors) = (Vec::new(), Tensors::new());
        for layer in 0..layers {
            let (module, [out, input]) = (format!("{stack}.{layer}.{leaf}"), shape(&mut random));
            let stored = if is_conv1d { [input, out] } else { [out, input] };
            let weight = random.array(&stored, 1.0).tensor(pick(&mut random, &TYPES));
            tensors.insert(format!("{module}.weight"), weight);
            modules.push((module, [out, input]));
            // The fused projection's shape is the evidence for the layout.
            let (bystander, shape) =
                if is_conv1d { ("attn.c_attn", [3, 9]) } else { ("norm", [1, 3]) };
            let name = format!("{stack}.{layer}.{bystander}.weight");
            tensors.insert(name, random.array(&shape, 1.0).f32());
        }
        let model = Model { tensors, config: json!({"num_hidden_layers": layers}) };
        let (fusion, expected) = (Fusion::new(), BTreeMap::new());
        Self { random, model, modules, is_conv1d, layers, fusion, expected }
    }

    fn add_adapter(&mut self, rank: usize) {
        let random = &mut self.random;
        let mut lora = Lora::new(self.modules.clone(), rank, random.next());
        let (dtype, strength) = (pick(random, &TYPES), pick(random, &[1.0, 0.5, -0.75, 3.0]));
        let (is_peft, is_dora) = (self.is_conv1d || random.below(2) == 0, random.below(3) == 0);
        for (b, a) in lora.factors.values_mut() {
            (*b, *a) = (Nd::of(&b.tensor(dtype)), Nd::of(&a.tensor(dtype)));
        }
        let (mut tensors, mut config) = if is_peft {
            (lora.peft_tensors(), merged(lora.peft_config(), json!({"use_dora": is_dora})))
        } else {
            (lora.mlx_tensors(), lora.mlx_config())
        };
        tensors.values_mut().for_each(|factor| *factor = Nd::of(factor).tensor(dtype));
        if is_dora && !is_peft {
            config["fine_tune_type"] = "dora".into();
        }

        let orient = |values: Nd| if self.is_conv1d { values.t() } else { values };
        for (module, [out, input]) in &self.modules {
            let key = format!("{module}.weight");
            let base = self.model.get(&key);
            let mut adapted = orient(base.clone()).plus(1.0, &lora.update(module));
            if is_dora {
                let lengths = random.array(&[*out], 2.0);
                for (row, length) in adapted.values.chunks_mut(*input).zip(&lengths.values) {
                    let norm = row.iter().map(|value| value * value).sum::<f64>().sqrt();
                    row.iter_mut().for_each(|value| *value *= length / norm);
                }
                let leaf = if is_peft { "lora_magnitude_vector" } else { "m" };
                tensors.insert(format!("{module}.{leaf}"), lengths.f32());
            }
            let change = orient(adapted).plus(-1.0, &base);
            let sum = self.expected.entry(key).or_insert(base);
            *sum = sum.plus(strength, &change);
        }
        let save = if is_peft { Folder::peft } else { Folder::mlx };
        let adapter = Adapter::open(save(&tensors, &config)).unwrap();
        self.fusion = self.fusion.clone().adapter(&adapter, strength);
    }

    /// Checks a load against f64, and then every other way against that load.
    fn check(mut self) {
        let shards = 1 + self.random.below(3);
        let shard_of = |name: &str| name.bytes().map(usize::from).sum::<usize>() % shards;
        let base = Folder::sharded(&self.model.tensors, &self.model.config, shard_of);
        let checkpoint = Checkpoint::open(&base).unwrap();
        let stages = 1 + self.random.below(self.layers);
        let mut fusion = || self.fusion.clone().threads(1 + self.random.below(5));
        let plan = |fusion: Fusion| fusion.plan(checkpoint.catalog()).unwrap();

        let loaded = plan(fusion()).load(&checkpoint).unwrap();
        self.model.assert_fused(&loaded, &self.expected);

        let place = Folder::new();
        plan(fusion()).export(&checkpoint, place.join("out"), &ExportOptions::new()).unwrap();
        assert_same(&read_model(place.join("out")), &loaded);

        let mut map = self.model.map();
        plan(fusion()).fuse_into(&mut map).unwrap();
        assert_same(&map, &loaded);

        let mut together = WeightMap::new();
        for index in 0..stages {
            let stage = Stage::split(checkpoint.catalog(), index, stages, Split::Even).unwrap();
            for (name, tensor) in plan(fusion().stage(stage)).load(&checkpoint).unwrap().iter() {
                assert!(together.insert(name, tensor.clone()).is_none());
            }
        }
        assert_same(&together, &loaded);
    }
}

fn for_seeds(seeds: Range<u64>, case: impl Fn(Random) -> Case) {
    for seed in seeds {
        // Shown if the test fails.
        println!("seed {seed}");
        case(Random(seed)).check();
    }
}

#[test]
fn small_weights_at_every_edge_of_a_tile() {
    for_seeds(0..150, |mut random| {
        let (layers, adapters) = (1 + random.below(3), 1 + random.below(3));
        // One input would make DoRA's result a sign, which rounding can flip.
        let shape = |random: &mut Random| [pick(random, &EDGES), pick(random, &EDGES[1..])];
        let mut case = Case::new(random, layers, shape);
        for _ in 0..adapters {
            let rank = pick(&mut case.random, &[1, 2, 3, 7, 8, 17]);
            case.add_adapter(rank);
        }
        case
    });
}

/// A block has as many rows as make about 2^19 values, so the width sets its height.
#[test]
fn weights_of_several_blocks_of_any_height() {
    let shapes = [[3, 270_001], [14, 47_111], [27, 21_013], [613, 1_031], [9_001, 61]];
    for (seed, shape) in (1000..).zip(shapes) {
        for_seeds(seed..seed + 1, |random| {
            let mut case = Case::new(random, 1, |_| shape);
            case.add_adapter(2);
            case
        });
    }
}
