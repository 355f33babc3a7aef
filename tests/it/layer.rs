//! Applying an update without fusing it.

use lorafuse::{Adapter, DType, ErrorKind, Fusion, Layer};

use crate::support::*;

const V: &str = "model.layers.0.self_attn.v_proj";

fn floats(array: &Nd) -> Vec<f32> {
    array.values.iter().map(|value| *value as f32).collect()
}

#[track_caller]
fn assert_close(got: &[f32], want: &[f64]) {
    assert_eq!(got.len(), want.len());
    for (got, want) in got.iter().zip(want) {
        assert!((f64::from(*got) - want).abs() < 1e-4, "{got} should be {want}");
    }
}

#[test]
fn vectors_and_batches_agree_with_f64_at_every_remainder() {
    let mut random = Random(5);
    for (rank, inputs, outputs) in [(1, 1, 1), (3, 31, 7), (4, 32, 32), (7, 101, 67), (16, 64, 130)]
    {
        let (a, b) = (random.array(&[rank, inputs], 1.0), random.array(&[outputs, rank], 1.0));
        let (x, y) = (random.array(&[6, inputs], 1.0), random.array(&[6, outputs], 1.0));
        let layer = Layer::new(&floats(&a), &floats(&b), rank, -1.5).unwrap();
        let want = y.plus(-1.5, &x.dot(&b.dot(&a).t()));

        let mut output = floats(&y);
        layer.apply(&floats(&x)[..inputs], &mut output).unwrap();
        assert_close(&output[..outputs], &want.values[..outputs]);
        assert_eq!(output[outputs..], floats(&y)[outputs..]);

        let [x, y] =
            [x, y].map(|rows| rows.reshaped(&[2, 3, rows.cols()]).f32().to_array().unwrap());
        let batch = layer.apply_batch(&x, &y).unwrap().eval().unwrap();
        assert_eq!(batch.shape(), y.shape());
        assert_close(&batch.to_f32().unwrap(), &want.values);
    }
}

#[test]
fn a_blends_layer_agrees_with_the_fused_weight() {
    let model = Model::llama(1, DType::F32);
    let folders =
        [Lora::on(&model, &["v_proj"], 2, 2).peft(), Lora::on(&model, &["v_proj"], 3, 3).mlx()];
    let [one, other] = folders.each_ref().map(|folder| Adapter::open(folder).unwrap());
    let blend = Adapter::blend(&[(&one, 0.5), (&other, -2.0)]).unwrap();
    let (x, key) = (Random(4).array(&[HIDDEN, 1], 1.0), format!("{V}.weight"));
    for (adapter, rank) in [(one, 2), (other, 3), (blend, 5)] {
        let fused = fuse_with(&model.save(), Fusion::new().adapter(&adapter, 1.0)).unwrap();
        let layer = adapter.layer(V).unwrap();
        assert_eq!((layer.rank(), layer.inputs(), layer.outputs()), (rank, HIDDEN, 7));
        let mut output = floats(&model.get(&key).dot(&x));
        layer.apply(&floats(&x), &mut output).unwrap();
        assert_close(&output, &Nd::of(fused.get(&key).unwrap()).dot(&x).values);
    }
}

#[test]
fn wrong_lengths_values_and_modules_are_errors() {
    let layer = Layer::new(&[1.0; 4], &[1.0; 6], 2, 1.0).unwrap();
    let mut output = [7.0; 3];
    refused(layer.apply(&[1.0; 3], &mut output), ErrorKind::InvalidArgument, &["input of 2"]);
    refused(layer.apply(&[1.0; 2], &mut output[..2]), ErrorKind::InvalidArgument, &["least 3"]);
    assert_eq!(output, [7.0; 3]);
    let array = |shape: &[usize]| Random(1).array(shape, 1.0).f32().to_array().unwrap();
    refused(layer.apply_batch(&array(&[4, 2]), &array(&[5, 3])), ErrorKind::InvalidArgument, &[]);
    for rank in [0, 3] {
        refused(Layer::new(&[1.0; 4], &[1.0; 6], rank, 1.0), ErrorKind::InvalidArgument, &["rank"]);
    }
    refused(Layer::new(&[f32::NAN], &[1.0], 1, 1.0), ErrorKind::NotFinite, &["A"]);
    refused(Layer::new(&[1.0], &[1.0], 1, f32::INFINITY), ErrorKind::NotFinite, &["scale"]);

    let folder = Lora::new([("model.embed_tokens", [HIDDEN, VOCABULARY])], 2, 2).mlx();
    let adapter = Adapter::open(&folder).unwrap();
    refused(adapter.layer("model.embed_tokens"), ErrorKind::Unsupported, &["embed_tokens"]);
    refused(adapter.layer(V), ErrorKind::InvalidArgument, &[V]);
}

#[test]
fn a_batch_of_integers_is_refused() {
    let layer = Layer::new(&[1.0, 2.0], &[3.0], 1, 1.0).unwrap();
    let input =
        lorafuse::mlx::Array::from_f32(&[1.0, 2.0], &[2]).unwrap().astype(DType::I32).unwrap();
    let output = lorafuse::mlx::Array::from_f32(&[0.0], &[1]).unwrap();
    refused(layer.apply_batch(&input, &output), ErrorKind::InvalidArgument, &["I32"]);
}
