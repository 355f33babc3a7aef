use std::collections::BTreeMap;

use lorafuse::{DType, WeightMap};
use serde_json::{Value, json};

use super::{Folder, Nd, Random, Tensors, assert_rounded};

pub const HIDDEN: usize = 12;
pub const VOCABULARY: usize = 19;

/// A model's tensors and config, to be edited and then saved.
#[derive(Clone)]
pub struct Model {
    pub tensors: Tensors,
    pub config: Value,
}

impl Model {
    pub fn of<S: Into<String>>(
        shapes: impl IntoIterator<Item = (S, Vec<usize>)>,
        dtype: DType,
        config: Value,
    ) -> Self {
        let mut random = Random(1);
        Self {
            tensors: shapes
                .into_iter()
                .map(|(name, shape)| (name.into(), random.array(&shape, 1.0).tensor(dtype)))
                .collect(),
            config,
        }
    }

    /// An untied Llama with a square `q_proj`, an oblong `v_proj` that has a bias, and `up_proj`.
    pub fn llama(layers: usize, dtype: DType) -> Self {
        let mut shapes = vec![
            ("model.embed_tokens.weight".to_owned(), vec![VOCABULARY, HIDDEN]),
            ("model.norm.weight".into(), vec![HIDDEN]),
            ("lm_head.weight".into(), vec![VOCABULARY, HIDDEN]),
        ];
        for layer in 0..layers {
            let parts = [
                ("self_attn.q_proj.weight", vec![HIDDEN, HIDDEN]),
                ("self_attn.v_proj.weight", vec![7, HIDDEN]),
                ("self_attn.v_proj.bias", vec![7]),
                ("mlp.up_proj.weight", vec![21, HIDDEN]),
                ("input_layernorm.weight", vec![HIDDEN]),
            ];
            shapes
                .extend(parts.map(|(name, shape)| (format!("model.layers.{layer}.{name}"), shape)));
        }
        let config = json!({"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": layers,
                            "vocab_size": VOCABULARY, "tie_word_embeddings": false});
        Self::of(shapes, dtype, config)
    }

    /// An unconverted, tied GPT-2: no prefix, and Conv1D weights stored `[in, out]`.
    pub fn gpt2(layers: usize) -> Self {
        let mut shapes = vec![
            ("wte.weight".to_owned(), vec![VOCABULARY, HIDDEN]),
            ("wpe.weight".into(), vec![9, HIDDEN]),
            ("ln_f.weight".into(), vec![HIDDEN]),
        ];
        for layer in 0..layers {
            let parts = [("attn.c_attn", 3), ("attn.c_proj", 1), ("mlp.c_fc", 4)];
            shapes.extend(parts.map(|(name, wide)| {
                (format!("h.{layer}.{name}.weight"), vec![HIDDEN, wide * HIDDEN])
            }));
        }
        Self::of(
            shapes,
            DType::F32,
            json!({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "n_layer": layers}),
        )
    }

    /// The same model with its head tied to its embedding.
    pub fn tied(mut self) -> Self {
        self.tensors.remove("lm_head.weight");
        self.config["tie_word_embeddings"] = true.into();
        self
    }

    pub fn get(&self, name: &str) -> Nd {
        Nd::of(&self.tensors[name])
    }

    pub fn save(&self) -> Folder {
        Folder::model(&self.tensors, &self.config)
    }

    pub fn map(&self) -> WeightMap {
        let mut map: WeightMap = self.tensors.clone().into_iter().collect();
        map.set_config(self.config.to_string());
        map
    }

    /// Asserts that `got` has the expected tensors, rounded once, and is otherwise this model exactly.
    #[track_caller]
    pub fn assert_fused(&self, got: &WeightMap, expected: &BTreeMap<String, Nd>) {
        let names: std::collections::BTreeSet<_> =
            self.tensors.keys().chain(expected.keys()).map(String::as_str).collect();
        assert_eq!(got.iter().map(|(name, _)| name).collect::<Vec<_>>(), Vec::from_iter(names));
        for (name, tensor) in got.iter() {
            match expected.get(name) {
                Some(want) => assert_rounded(tensor, want),
                None => assert!(*tensor == self.tensors[name], "{name} should not have changed"),
            }
        }
    }
}

/// Plain LoRA factors, `B [out, rank]` and `A [rank, in]`, by module.
#[derive(Clone)]
pub struct Lora {
    pub factors: BTreeMap<String, (Nd, Nd)>,
    pub rank: usize,
    pub scale: f64,
}

impl Lora {
    /// Factors for modules of the given `[out, in]`.
    pub fn new<S: Into<String>>(
        modules: impl IntoIterator<Item = (S, [usize; 2])>,
        rank: usize,
        seed: u64,
    ) -> Self {
        let mut random = Random(seed);
        let pair = |(module, [out, input]): (S, [usize; 2])| {
            (module.into(), (random.array(&[out, rank], 0.5), random.array(&[rank, input], 0.5)))
        };
        Self { factors: modules.into_iter().map(pair).collect(), rank, scale: 2.5 }
    }

    /// Factors for every linear weight of the model whose module ends with one of `endings`.
    pub fn on(model: &Model, endings: &[&str], rank: usize, seed: u64) -> Self {
        let modules = model.tensors.iter().filter_map(|(name, tensor)| {
            let module = name
                .strip_suffix(".weight")
                .filter(|module| endings.iter().any(|ending| module.ends_with(ending)))?;
            Some((module, [tensor.shape()[0], tensor.shape()[1]]))
        });
        Self::new(modules, rank, seed)
    }

    /// The scaled update of a module, as `[out, in]`.
    pub fn update(&self, module: &str) -> Nd {
        let (b, a) = &self.factors[module];
        let product = b.dot(a);
        product.plus(self.scale - 1.0, &product)
    }

    /// The changed weights of a model whose keys and orientation are the adapter's.
    pub fn expected(&self, model: &Model, strength: f64) -> BTreeMap<String, Nd> {
        let fused = |module: &String| {
            (
                format!("{module}.weight"),
                model.get(&format!("{module}.weight")).plus(strength, &self.update(module)),
            )
        };
        self.factors.keys().map(fused).collect()
    }

    pub fn peft_tensors(&self) -> Tensors {
        let pair = |(module, (b, a)): (&String, &(Nd, Nd))| {
            [
                (format!("{module}.lora_A.weight"), a.f32()),
                (format!("{module}.lora_B.weight"), b.f32()),
            ]
        };
        self.factors.iter().flat_map(pair).collect()
    }

    pub fn peft_config(&self) -> Value {
        let targets: std::collections::BTreeSet<_> =
            self.factors.keys().filter_map(|module| module.rsplit('.').next()).collect();
        json!({"peft_type": "LORA", "r": self.rank, "lora_alpha": self.scale * self.rank as f64, "target_modules": targets})
    }

    pub fn peft(&self) -> Folder {
        Folder::peft(&self.peft_tensors(), &self.peft_config())
    }

    pub fn mlx_tensors(&self) -> Tensors {
        let pair = |(module, (b, a)): (&String, &(Nd, Nd))| {
            [(format!("{module}.lora_a"), a.t().f32()), (format!("{module}.lora_b"), b.t().f32())]
        };
        self.factors.iter().flat_map(pair).collect()
    }

    pub fn mlx_config(&self) -> Value {
        json!({"fine_tune_type": "lora", "num_layers": -1, "lora_parameters": {"rank": self.rank, "scale": self.scale, "dropout": 0.0}})
    }

    pub fn mlx(&self) -> Folder {
        Folder::mlx(&self.mlx_tensors(), &self.mlx_config())
    }
}
