//! Adapters of a lower rank, and blends by TIES and DARE.

use std::sync::Arc;

use lorafuse::ErrorKind::*;
use lorafuse::{Adapter, BlendMethod, DType, Dialect, Rank, Result, SaveOptions, SaveReport};
use serde_json::json;

use crate::support::*;

const Q: &str = "model.layers.0.self_attn.q_proj";
const UP: &str = "model.layers.0.mlp.up_proj";

fn save(
    parts: &[(&Folder, f64)],
    dialect: Dialect,
    options: SaveOptions,
) -> Result<(Folder, SaveReport)> {
    let adapters: Vec<_> = parts.iter().map(|it| Adapter::open(it.0).unwrap()).collect();
    let weighted: Vec<_> = adapters.iter().zip(parts).map(|(it, part)| (it, part.1)).collect();
    let out = Folder::new();
    let report = Adapter::blend(&weighted)?.save(&out, dialect, &options.overwrite(true))?;
    Ok((out, report))
}

/// The update of a module, from the bytes that were saved for PEFT.
fn update(folder: &Folder, module: &str) -> Nd {
    let tensors = read_model(folder);
    let factor = |role| {
        Nd::of(tensors.get(&format!("base_model.model.{module}.lora_{role}.weight")).unwrap())
    };
    let config = read_json(folder.join("adapter_config.json"));
    assert!(
        config["r"] == config["lora_alpha"] && config["rank_pattern"] == config["alpha_pattern"]
    );
    factor("B").dot(&factor("A"))
}

fn rank(rank: usize) -> SaveOptions {
    SaveOptions::new().rank(Rank::Fixed(rank))
}

/// An adapter whose updates have known singular values, in factors that do not show them.
fn known() -> (Lora, [(Nd, Nd); 2]) {
    let mut random = Random(3);
    let svds = [
        random.with_spectrum([21, HIDDEN], &[4.0, 3.0, 2.0, 1.0]),
        random.with_spectrum([HIDDEN, HIDDEN], &[10.0, 1.0, 0.5, 0.1]),
    ];
    let turn = random.orthonormal(4, 4);
    let stretched =
        |power| Nd::from_fn(4, 4, |i, j| turn.at(i, j) * (1.0 + 2.0 * i as f64).powi(power));
    let mixed = |(b, a): &(Nd, Nd)| (b.dot(&stretched(-1).t()), stretched(1).dot(a));
    let factors = [(UP.into(), mixed(&svds[0])), (Q.into(), mixed(&svds[1]))].into();
    (Lora { factors, rank: 4, scale: 1.0 }, svds)
}

#[test]
fn a_rank_keeps_the_largest_singular_values_and_reports_their_share() {
    let ((lora, [up, q]), model) = (known(), Model::llama(1, DType::F32));
    for dialect in [Dialect::Peft, Dialect::MlxLm] {
        let (out, report) = save(&[(&lora.peft(), -0.5)], dialect, rank(2)).unwrap();
        let got = fuse(&model.save(), &out).unwrap();
        for (module, svd) in [(UP, &up), (Q, &q)] {
            let key = format!("{module}.weight");
            assert_rounded(got.get(&key).unwrap(), &model.get(&key).plus(-0.5, &truncated(svd, 2)));
        }
        let worst = report.least_kept().unwrap();
        assert_eq!((report.rank(), worst.module(), worst.rank()), (2, UP, 2));
        assert!((worst.kept() - 25.0 / 30.0).abs() < 1e-6);
        assert!((report.kept().unwrap() - 126.0 / 131.26).abs() < 1e-6);
        assert!(!report.warnings().concat().contains("less than half"));
    }
    let (out, report) = save(&[(&lora.peft(), 1.0)], Dialect::Peft, rank(99)).unwrap();
    assert!(report.rank() == 4 && update(&out, UP).distance(&truncated(&up, 4)) < 1e-6);
}

#[test]
fn a_share_of_the_energy_gives_each_module_its_own_rank() {
    let ((lora, [up, q]), model) = (known(), Model::llama(1, DType::F32));
    for (dialect, warning) in [(Dialect::Peft, "servers need one rank"), (Dialect::MlxLm, "padded")]
    {
        let options = SaveOptions::new().rank(Rank::Energy(0.9));
        let (out, report) = save(&[(&lora.mlx(), 1.0)], dialect, options).unwrap();
        let ranks: Vec<_> = report.approximations().iter().map(|it| it.rank()).collect();
        assert_eq!(ranks, [3, 1]);
        assert!(
            report.warnings().iter().any(|it| it.contains("from 1 to 3") && it.contains(warning))
        );
        let expected = [(UP, truncated(&up, 3)), (Q, truncated(&q, 1))].map(|(module, update)| {
            let key = format!("{module}.weight");
            (key.clone(), model.get(&key).plus(1.0, &update))
        });
        model.assert_fused(&fuse(&model.save(), &out).unwrap(), &expected.into());
        if dialect == Dialect::Peft {
            assert_eq!(read_json(out.join("adapter_config.json"))["rank_pattern"], json!({Q: 1}));
        }
    }
}

#[test]
fn a_pattern_for_one_module_does_not_reach_another_whose_name_ends_alike() {
    let (mut lora, _) = known();
    let factors = std::mem::take(&mut lora.factors).into_values();
    lora.factors = ["outer.block.fc".into(), "block.fc".into()].into_iter().zip(factors).collect();
    let options = SaveOptions::new().rank(Rank::Energy(0.9));
    let (out, _) = save(&[(&lora.peft(), 1.0)], Dialect::Peft, options).unwrap();
    assert_eq!(Adapter::open(&out).unwrap().info().ranks(), [1, 3]);
}

#[test]
fn a_blend_is_cut_as_a_whole_and_parts_that_cancel_leave_zeros() {
    let (lora, [up, _]) = known();
    let (own, other) = (lora.peft(), Lora::new([(UP, [21, HIDDEN])], 3, 9).peft());
    let (out, report) =
        save(&[(&other, 2.0), (&own, 1.0), (&other, -2.0)], Dialect::Peft, rank(1)).unwrap();
    assert!(update(&out, UP).distance(&truncated(&up, 1)) < 1e-5);
    assert!((report.approximations()[0].kept() - 16.0 / 30.0).abs() < 1e-5);
    let (out, report) = save(&[(&own, 0.0)], Dialect::Peft, rank(2)).unwrap();
    assert_eq!((update(&out, Q).energy(), report.kept()), (0.0, Some(1.0)));
}

#[test]
fn each_expert_is_cut_by_itself() {
    let (module, mut random) = ("model.layers.0.mlp.switch_mlp.up_proj", Random(4));
    let svds = [[3.0, 2.0], [5.0, 0.1]].map(|values| random.with_spectrum([7, 5], &values));
    let stack = |shape: &[usize], of: fn(&(Nd, Nd)) -> &Nd| Nd {
        shape: shape.into(),
        values: svds.iter().flat_map(|it| of(it).values.clone()).collect(),
    };
    let mut draft = Draft::mlx("lora");
    draft.tensors.insert(format!("{module}.lora_b"), stack(&[2, 7, 2], |it| &it.0).f32());
    draft.tensors.insert(format!("{module}.lora_a"), stack(&[2, 2, 5], |it| &it.1).f32());
    let options = SaveOptions::new().rank(Rank::Energy(0.9));
    let (out, _) = save(&[(&draft.save(), 1.0)], Dialect::MlxLm, options).unwrap();

    let key = format!("{module}.weight");
    let model = Model::with(&[(&key, &[2, 7, 5])], json!({}));
    let values = [truncated(&svds[0], 2).values, truncated(&svds[1], 1).values].concat();
    let expected = model.updated(&key, &Nd { shape: vec![2, 7, 5], values });
    model.assert_fused(&fuse(&model.save(), &out).unwrap(), &[expected].into());
}

#[test]
fn ties_trims_elects_a_sign_and_averages_what_agrees() {
    let shape = [29, HIDDEN];
    let loras = [(2, 1), (3, 2), (4, 3)].map(|(rank, seed)| Lora::new([(UP, shape)], rank, seed));
    let (folders, weights) = (loras.each_ref().map(Lora::peft), [0.5, -2.0, 1.0]);
    let parts: Vec<_> = folders.iter().zip(weights).collect();
    for density in [0.3, 1.0] {
        let trimmed = loras.each_ref().map(|lora| {
            let mut update = lora.update(UP);
            let mut order: Vec<_> = (0..update.values.len()).collect();
            order.sort_by(|i, j| update.values[*j].abs().total_cmp(&update.values[*i].abs()));
            let kept = (density * order.len() as f64) as usize;
            order[kept..].iter().for_each(|at| update.values[*at] = 0.0);
            update
        });
        let expected = Nd::from_fn(shape[0], shape[1], |row, col| {
            let values = trimmed.each_ref().map(|update| update.at(row, col));
            let sign = values.iter().sum::<f64>().signum();
            let agreeing = values.iter().zip(weights).filter(|(value, _)| *value * sign > 0.0);
            agreeing.clone().map(|(value, weight)| value * weight).sum::<f64>()
                / agreeing.count().max(1) as f64
        });
        let ties = BlendMethod::Ties { density };
        let (out, _) = save(&parts, Dialect::Peft, rank(HIDDEN).method(ties)).unwrap();
        assert!(update(&out, UP).distance(&expected) < 1e-5);

        let (out, report) = save(&parts, Dialect::Peft, SaveOptions::new().method(ties)).unwrap();
        let missed = update(&out, UP).distance(&expected).powi(2);
        assert!(report.rank() == 4 && (report.kept().unwrap() + missed - 1.0).abs() < 1e-5);
    }
}

#[test]
fn dare_draws_anew_for_each_adapter_and_module_and_alike_in_each_run() {
    let lora = Lora::new([(UP, [200, 20]), (Q, [200, 20])], 2, 1);
    let (folder, dare) = (lora.peft(), rank(20).method(BlendMethod::Dare { density: 0.25 }));
    let parts = [(&folder, 0.25), (&folder, 0.5)];
    let (out, _) = save(&parts, Dialect::Peft, dare.clone().threads(1)).unwrap();
    // Divided by the density, the weights are 1 and 2. So each value shows who kept it.
    let draws = [UP, Q].map(|module| {
        let (found, whole) = (update(&out, module), lora.update(module));
        let draw = |row, col| (found.at(row, col) / whole.at(row, col)).round().clamp(0.0, 3.0);
        let rebuilt = Nd::from_fn(200, 20, |row, col| draw(row, col) * whole.at(row, col));
        assert!(found.distance(&rebuilt) < 1e-5);
        Nd::from_fn(200, 20, draw).values
    });
    for (draw, chance) in [(0.0, 9.0), (1.0, 3.0), (2.0, 3.0), (3.0, 1.0)] {
        let share = draws[0].iter().filter(|it| **it == draw).count() as f64 / 4000.0;
        assert!((share - chance / 16.0).abs() < 0.025, "{share} of the values got {draw}");
    }
    assert!(draws[0] != draws[1] && draws[0][..240] != draws[0][240..480]);
    let (again, _) = save(&parts, Dialect::Peft, dare.threads(3)).unwrap();
    assert_eq!(snapshot(&out), snapshot(&again));
}

#[test]
fn dora_is_cut_with_a_warning_and_is_not_pruned() {
    let mut draft = Draft::peft(json!({"use_dora": true}));
    draft.linear(Q, [HIDDEN, HIDDEN]);
    let magnitudes = draft.add(&format!("{Q}.lora_magnitude_vector"), &[HIDDEN]);
    let (out, report) = save(&[(&draft.save(), 1.0)], Dialect::Peft, rank(1)).unwrap();
    assert!(report.warnings().concat().contains("magnitudes stay"));
    let key = format!("base_model.model.{Q}.lora_magnitude_vector");
    assert_eq!(Nd::of(read_model(&out).get(&key).unwrap()), magnitudes);
    let ties = SaveOptions::new().method(BlendMethod::Ties { density: 0.5 });
    refused(save(&[(&draft.save(), 1.0)], Dialect::Peft, ties).map(drop), Unsupported, &["DoRA"]);
}

#[test]
fn a_refusal_leaves_nothing_behind() {
    let (adapter, parent) = (Adapter::open(known().0.peft()).unwrap(), Folder::new());
    let huge = Adapter::blend(&[(&adapter, 3e38)]).unwrap();
    let dare = |density| SaveOptions::new().method(BlendMethod::Dare { density });
    for (adapter, options, kind, mention) in [
        (&adapter, rank(0), InvalidArgument, "the rank is 0"),
        (&adapter, rank(usize::MAX), InvalidArgument, "from 1 to 65536"),
        (&adapter, SaveOptions::new().rank(Rank::Energy(f64::NAN)), InvalidArgument, "energy"),
        (&adapter, dare(0.0), InvalidArgument, "density"),
        (&adapter, rank(1).threads(0), InvalidArgument, "threads"),
        (&adapter, rank(1).cancel_on(Arc::new(true.into())), Cancelled, "nothing was written"),
        (&huge, dare(0.1), NotFinite, "smaller weights"),
    ] {
        refused(adapter.save(parent.join("out"), Dialect::Peft, &options), kind, &[mention]);
        assert_eq!(parent.path().read_dir().unwrap().count(), 0);
    }
}

#[test]
fn a_density_that_leaves_nothing_is_warned_of() {
    let adapter = Lora::new([(UP, [29, HIDDEN])], 2, 1).peft();
    for (density, is_empty) in [(1e-9, true), (0.5, false)] {
        for method in [BlendMethod::Ties { density }, BlendMethod::Dare { density }] {
            let options = SaveOptions::new().method(method);
            let (out, report) = save(&[(&adapter, 1.0)], Dialect::Peft, options).unwrap();
            assert_eq!(update(&out, UP).values.iter().all(|it| *it == 0.0), is_empty);
            assert_eq!(report.warnings().concat().contains(&format!("zero in {UP}")), is_empty);
        }
    }
}

#[test]
fn single_experts_are_written_so_that_peft_can_stack_them() {
    let modules = [0, 1].map(|expert| format!("model.layers.0.mlp.experts.{expert}.w2"));
    let [first, second] = [(0, 1), (1, 3)]
        .map(|(at, rank)| Lora::new([(&*modules[at], [7, 5])], rank, at as u64).peft());
    let options = SaveOptions::new().rank(Rank::Energy(1.0));
    let (out, _) = save(&[(&first, 1.0), (&second, 1.0)], Dialect::Peft, options).unwrap();
    let config = read_json(out.join("adapter_config.json"));
    let targets = json!([modules[0], modules[1], "model.layers.0.mlp.experts.w2"]);
    assert_eq!([&config["target_modules"], &config["rank_pattern"]], [&targets, &json!({})]);
}
