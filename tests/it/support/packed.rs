use lorafuse::{DType, Tensor, WeightMap};
use serde_json::json;

use super::{Model, Nd};

impl Model {
    /// Stores a module's weight as MLX's affine codes, on the grid from each group's least to its most.
    pub fn quantize(&mut self, module: &str, bits: usize, group: usize, real: DType) {
        let weight = self.get(&format!("{module}.weight"));
        let (cols, outer) = weight.shape.split_last().unwrap();
        let shape = |last: usize| [outer, &[last]].concat();
        let top = f64::from((1 << bits) - 1);
        let per_group = |value: &dyn Fn(f64, f64) -> f64| {
            let ends = |group: &[f64]| {
                value(
                    group.iter().copied().fold(f64::MAX, f64::min),
                    group.iter().copied().fold(f64::MIN, f64::max),
                )
            };
            Nd {
                shape: shape(cols / group),
                values: weight.values.chunks(group).map(ends).collect(),
            }
            .tensor(real)
        };
        let (scales, biases) =
            (per_group(&|low, high| (high - low) / top), per_group(&|low, _| low));
        let (steps, lows) = (Nd::of(&scales).values, Nd::of(&biases).values);
        let mut bytes = vec![0; weight.values.len() * bits / 8];
        for (at, value) in weight.values.iter().enumerate() {
            let code =
                ((value - lows[at / group]) / steps[at / group]).round().clamp(0.0, top) as u8;
            for bit in 0..bits {
                bytes[(at * bits + bit) / 8] |= (code >> bit & 1) << ((at * bits + bit) % 8);
            }
        }
        let codes = Tensor::from_bytes(DType::U32, &shape(cols * bits / 32), &bytes).unwrap();
        self.tensors.extend(
            [("weight", codes), ("scales", scales), ("biases", biases)]
                .map(|(leaf, tensor)| (format!("{module}.{leaf}"), tensor)),
        );

        let settings = json!({"group_size": group, "bits": bits, "mode": "affine"});
        for field in ["quantization", "quantization_config"] {
            let description = &mut self.config[field];
            if description.is_null() {
                *description = settings.clone();
            } else if (&description["bits"], &description["group_size"])
                != (&settings["bits"], &settings["group_size"])
            {
                description[module] = settings.clone();
            }
        }
    }
}

/// A module's values, decoded by the map's own config as mlx-lm would.
pub fn unpack(map: &WeightMap, module: &str) -> Nd {
    let part = |leaf: &str| map.get(&format!("{module}.{leaf}"));
    let Some(scales) = part("scales") else { return Nd::of(part("weight").unwrap()) };
    let config: serde_json::Value = serde_json::from_str(map.config().unwrap()).unwrap();
    let settings = config["quantization"].get(module).unwrap_or(&config["quantization"]);
    let [bits, group] =
        ["bits", "group_size"].map(|field| settings[field].as_u64().unwrap() as usize);
    let (scales, biases, bytes) =
        (Nd::of(scales), Nd::of(part("biases").unwrap()), part("weight").unwrap().bytes());
    assert_eq!(
        bytes.len() * 8,
        scales.values.len() * group * bits,
        "the config does not describe {module}"
    );
    let code = |at: usize| {
        (0..bits)
            .map(|bit| (bytes[(at * bits + bit) / 8] >> ((at * bits + bit) % 8) & 1) << bit)
            .sum::<u8>()
    };
    let mut shape = scales.shape.clone();
    *shape.last_mut().unwrap() *= group;
    Nd {
        shape,
        values: (0..bytes.len() * 8 / bits)
            .map(|at| f64::from(code(at)) * scales.values[at / group] + biases.values[at / group])
            .collect(),
    }
}
