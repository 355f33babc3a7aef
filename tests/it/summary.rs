//! The JSON form of reports, as a front end other than the command gets it.

use lorafuse::{Adapter, Checkpoint, DType, Fusion, InputNames, Spelling, Summary};
use serde_json::{Value, json};

use crate::support::*;

/// Asserts that the values have these names, in order.
#[track_caller]
fn assert_named<T: serde::Serialize>(values: &[T], names: &str) {
    assert_eq!(json!(values), Value::from_iter(names.split_whitespace()));
}

#[test]
fn kinds_of_problem_keep_their_names() {
    use lorafuse::ErrorKind::*;
    use lorafuse::FindingKind::*;
    assert_named(
        &[InvalidArgument, NotFound, Io, InvalidCheckpoint, InvalidAdapter, Unsupported, Limit],
        "invalid_argument not_found io invalid_checkpoint invalid_adapter unsupported limit",
    );
    assert_named(
        &[Layout, Mismatch, NotFinite, UpdateLost, Destination, OutOfMemory, Mlx, Distributed],
        "layout mismatch not_finite update_lost destination out_of_memory mlx distributed",
    );
    assert_named(&[Cancelled], "cancelled");
    assert_named(
        &[MissingUpdate, WrongScale, Transposed, RoundedAway, WrongValues, ChangedBystander],
        "missing_update wrong_scale transposed rounded_away wrong_values changed_bystander",
    );
    assert_named(
        &[WrongShape, MissingTensor, ExtraTensor, WrongTying, WrongConfig, NotCompared],
        "wrong_shape missing_tensor extra_tensor wrong_tying wrong_config not_compared",
    );
}

#[test]
fn facts_about_models_and_adapters_keep_their_names() {
    use lorafuse::{Action::*, DType::*, Dialect::*, Layout::*, Method::*, ScaleSource};
    assert_named(&[Updated, Replaced, Added], "updated replaced added");
    assert_named(&[Linear, Conv1d, Ambiguous, Unknown], "linear conv1d ambiguous unknown");
    assert_named(&[Peft, MlxLm], "peft mlx");
    assert_named(
        &[Lora, Dora, Ia3, LoHa, LoKr, Tokens, Whole],
        "lora dora ia3 loha lokr tokens whole",
    );
    assert_named(
        &[ScaleSource::Config, ScaleSource::Header, ScaleSource::Default],
        "config header default",
    );
    assert_named(
        &[Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64, C64, F4],
        "BOOL U8 U16 U32 U64 I8 I16 I32 I64 F16 BF16 F32 F64 C64 F4",
    );
    assert_named(
        &[F6E2M3, F6E3M2, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0],
        "F6_E2M3 F6_E3M2 F8_E4M3 F8_E4M3FNUZ F8_E5M2 F8_E5M2FNUZ F8_E8M0",
    );
}

#[cfg(feature = "cli")]
#[test]
fn a_check_gives_the_object_that_the_command_prints() {
    let desk = crate::cli::Desk::new();
    let base = Checkpoint::open(desk.folder.join("base")).unwrap();
    let adapter = Adapter::open(desk.folder.join("adapter")).unwrap();
    let fusion = Fusion::new().adapter(&adapter, 0.5).stage(lorafuse::Stage::layers(1..3));
    let plan = fusion.plan(base.catalog()).unwrap();
    let sources = InputNames::new().model("base", &base).adapter("adapter", &adapter, 0.5);

    let object = json!(Summary::of_check(&sources, &plan));
    assert_eq!(object["stage"], json!({"first": 1, "end": 3, "model_layers": 4}));
    let run = desk.run("check --model base --adapter adapter:0.5 --layers 1..3 --json");
    assert_eq!(object, run.json());
}

#[test]
fn warnings_and_problems_take_the_spelling_that_is_asked_for() {
    let model = Model::llama(1, DType::BF16);
    let (folder, lora) = (model.save(), Lora::on(&model, &["q_proj"], 2, 1).peft());
    let (base, adapter) = (Checkpoint::open(&folder).unwrap(), Adapter::open(&lora).unwrap());
    // An update this small is lost in rounding.
    let fusion = Fusion::new().adapter(&adapter, 1e-6);
    let plan = fusion.plan(base.catalog()).unwrap();
    let weights = plan.load(&base).unwrap();
    let (sources, report) = (InputNames::new().model("base", &base), weights.report().unwrap());
    let errors = [fusion.min_retained(0.9).plan(base.catalog()).unwrap().load(&base).unwrap_err()];

    for (spelling, remedy) in [
        (Spelling::Rust, "pass Fusion::dtype(DType::F32)"),
        (Spelling::Command, "pass --dtype f32"),
        (Spelling::Python, r#"pass dtype="f32""#),
    ] {
        let done = Summary::of_export(&sources, &plan, report, "".as_ref(), Default::default(), 1);
        let done = json!(done.with_warnings(&["mine".into()]).spelled(spelling));
        assert_eq!(done["warnings"][0], "mine");
        assert!(done["warnings"][1].as_str().unwrap().ends_with(remedy), "{done}");
        let failed = json!(Summary::of_errors(&errors).spelled(spelling));
        assert_eq!(failed["ok"], false);
        assert!(failed["problems"][0]["message"].as_str().unwrap().ends_with(remedy), "{failed}");
    }
}
