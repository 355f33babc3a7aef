use std::collections::BTreeMap;

use lorafuse::{Result, WeightMap};
use serde_json::{Value, json};

use super::{Folder, Model, Nd, Random, Tensors, fuse};

/// A config with some fields set.
pub fn merged(mut config: Value, extra: Value) -> Value {
    config.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    config
}

/// An adapter of any kind, made tensor by tensor. PEFT's has the scale 1.5 at rank 2, as has mlx-lm's.
pub struct Draft {
    pub tensors: Tensors,
    pub config: Value,
    random: Random,
}

impl Draft {
    pub fn peft(extra: Value) -> Self {
        let alpha = if matches!(extra["peft_type"].as_str(), Some("LOHA" | "LOKR")) {
            "alpha"
        } else {
            "lora_alpha"
        };
        let config = merged(json!({"peft_type": "LORA", "r": 2, alpha: 3}), extra);
        Self { tensors: Tensors::new(), config, random: Random(11) }
    }

    pub fn mlx(kind: &str) -> Self {
        let config = json!({"fine_tune_type": kind, "lora_parameters": {"rank": 2, "scale": 1.5}});
        Self { tensors: Tensors::new(), config, random: Random(12) }
    }

    /// Adds a tensor of random values, and returns them.
    pub fn add(&mut self, key: &str, shape: &[usize]) -> Nd {
        let values = self.random.array(shape, 1.0);
        self.tensors.insert(key.into(), values.f32());
        values
    }

    /// Adds two factors to a module, and returns the first times the second.
    pub fn product(
        &mut self,
        module: &str,
        [left, right]: [&str; 2],
        [rows, cols]: [usize; 2],
    ) -> Nd {
        let left = self.add(&format!("{module}.{left}"), &[rows, 2]);
        left.dot(&self.add(&format!("{module}.{right}"), &[2, cols]))
    }

    fn is_peft(&self) -> bool {
        self.config.get("peft_type").is_some()
    }

    /// Adds LoRA factors to a linear layer of `[out, in]`, and returns their product.
    pub fn linear(&mut self, module: &str, [out, input]: [usize; 2]) -> Nd {
        if self.is_peft() {
            self.product(module, ["lora_B.weight", "lora_A.weight"], [out, input])
        } else {
            self.product(module, ["lora_a", "lora_b"], [input, out]).t()
        }
    }

    /// The same for a table of `[entries, width]`.
    pub fn embedding(&mut self, module: &str, [entries, width]: [usize; 2]) -> Nd {
        if self.is_peft() {
            self.product(module, ["lora_embedding_B", "lora_embedding_A"], [width, entries]).t()
        } else {
            self.product(module, ["lora_a", "lora_b"], [entries, width])
        }
    }

    pub fn save(&self) -> Folder {
        if self.is_peft() {
            Folder::peft(&self.tensors, &self.config)
        } else {
            Folder::mlx(&self.tensors, &self.config)
        }
    }

    pub fn fuse(&self, model: &Model) -> Result<WeightMap> {
        fuse(&model.save(), &self.save())
    }

    /// Asserts that fusing changes exactly these tensors, to these values. Returns the result's config.
    #[track_caller]
    pub fn assert_gives<S: Into<String>>(
        &self,
        model: &Model,
        expected: impl IntoIterator<Item = (S, Nd)>,
    ) -> Value {
        let got = self.fuse(model).unwrap();
        let expected: BTreeMap<_, _> =
            expected.into_iter().map(|(key, values)| (key.into(), values)).collect();
        model.assert_fused(&got, &expected);
        serde_json::from_str(got.config().unwrap()).unwrap()
    }
}

impl Model {
    /// An F32 model of these tensors.
    pub fn with(shapes: &[(&str, &[usize])], config: Value) -> Self {
        Self::of(
            shapes.iter().map(|(key, shape)| (*key, shape.to_vec())),
            lorafuse::DType::F32,
            config,
        )
    }

    /// A key, and its tensor plus a [`Draft`]'s scale times the product.
    pub fn updated(&self, key: &str, product: &Nd) -> (String, Nd) {
        (key.into(), self.get(key).plus(1.5, product))
    }
}
