//! `--quantize` and `--group-size`.

use lorafuse::QuantizedFormat::{Affine, Fp8, Mxfp4};
use lorafuse::{Adapter, DType, Fusion};
use serde_json::json;

use super::{Desk, FUSE};
use crate::support::*;

#[test]
fn the_command_has_each_format_and_refuses_flags_that_contradict_it() {
    let shapes = [("model.layers.0.self_attn.q_proj.weight", vec![128, 256])];
    let desk = Desk::of(Model::of(shapes, DType::BF16, json!({"model_type": "llama"})));
    let adapter = Adapter::open(desk.folder.join("adapter")).unwrap();
    let to = |format| Fusion::new().adapter(&adapter, 1.0).quantize(format);
    let widths = [2, 3, 4, 5, 6, 8].map(|bits| (format!("{bits}bit"), to(Affine(bits))));
    let others = [
        ("mxfp4".into(), to(Mxfp4)),
        ("fp8".into(), to(Fp8)),
        ("4bit --group-size 32".into(), to(Affine(4)).group_size(32)),
    ];
    for (flags, fusion) in widths.into_iter().chain(others) {
        desk.run(&format!("{FUSE} --overwrite --quantize {flags}")).ends(0, &[]);
        let wanted = fuse_with(&desk.model.save(), fusion).unwrap();
        assert_same(&read_model(desk.folder.join("out")), &wanted);
    }
    let check = |flags| desk.run(&format!("check --model base --adapter adapter {flags}"));
    check("--quantize 4bit").says(&["quantization added"]);
    check("--quantize 7bit").ends(2, &["mxfp4"]);
    check("--quantize 4bit --bits 8").ends(2, &["cannot be used with"]);
    check("--group-size 32").ends(2, &["--quantize"]);
    check("--quantize fp8 --group-size 32").ends(1, &["drop --group-size"]);
    check("--bits 8").ends(1, &["pass --quantize 8bit in the place of --bits"]);
}
