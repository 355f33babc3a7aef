//! Real processes on loopback. Each rank is this test program, running `rank` alone.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use lorafuse::distributed::{self, Group};
use lorafuse::{
    Adapter, Checkpoint, DType, ErrorKind, ExportOptions, Fusion, Result, Split, Tensor,
};
use rustix::process::{Signal, getpid, kill_process};
use serde_json::json;

use crate::support::*;

fn act(role: &str, base: &str, adapter: &str, out: &str, timeout: u64) -> Result<String> {
    let group = Group::join(Duration::from_secs(timeout))?;
    refused(Group::join(Duration::ZERO), ErrorKind::InvalidArgument, &["more than zero"]);
    refused(Group::join(Duration::from_secs(1)), ErrorKind::Distributed, &["already"]);
    let checkpoint = Checkpoint::open(base)?;
    let fusion = Fusion::new()
        .threads(1)
        .adapter(&Adapter::open(adapter)?, if role == "half" { 0.5 } else { 1.0 });
    if role == "pipeline" {
        let stage = group.stage(checkpoint.catalog(), Split::Even)?;
        let plan = fusion.stage(stage.clone()).plan(checkpoint.catalog())?;
        group.agree(&plan)?;
        let (next, previous) =
            ((group.rank() + 1) % group.size(), (group.rank() + group.size() - 1) % group.size());
        let own =
            Tensor::from_f32(&vec![group.rank() as f32; 2 * group.rank()], &[group.rank(), 2])?;
        assert!(group.send(&own, group.rank()).is_err());
        let unusual = Tensor::from_bytes(DType::F8E4M3, &[1], &[0])?;
        refused(group.send(&unusual, next), ErrorKind::InvalidArgument, &["cannot be sent"]);
        group.send(&own, next)?;
        let got = group.recv(previous)?;
        return Ok(format!(
            "layers {:?}, got {:?} {:?}",
            stage.layer_range().unwrap(),
            got.shape(),
            got.to_f32()?
        ));
    }
    let role = role.to_owned();
    let options = ExportOptions::new().progress(move |progress| match role.as_str() {
        "die" if progress.done_bytes() > 0 => kill_process(getpid(), Signal::KILL).unwrap(),
        "freeze" if progress.done_bytes() > 0 => kill_process(getpid(), Signal::STOP).unwrap(),
        "hang" => std::thread::sleep(Duration::from_secs(600)),
        "slow" => std::thread::sleep(Duration::from_millis(timeout * 300)),
        _ => {}
    });
    let report = group.export(&fusion.plan(checkpoint.catalog())?, &checkpoint, out, &options)?;
    Ok(format!("retained {:.9}", report.median_retained().unwrap()))
}

#[test]
#[ignore = "a process that the other tests start"]
fn rank() {
    let Ok(arguments) = env::var("LORAFUSE_TEST_RANK") else { return };
    let (role, base, adapter, out, timeout): (String, String, String, String, u64) =
        serde_json::from_str(&arguments).unwrap();
    let outcome = act(&role, &base, &adapter, &out, timeout);
    println!("{outcome:?}");
    distributed::exit(outcome.is_err().into());
}

/// Kills its process when it is dropped, so that a failing test leaves none behind.
struct Rank(Child);

impl Drop for Rank {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

impl Rank {
    #[track_caller]
    fn ends(&mut self, code: i32, mention: &str) {
        let text = std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        assert_eq!(self.0.wait().unwrap().code(), Some(code), "{text}");
        assert!(text.contains(mention), "no {mention:?} in: {text}");
    }
}

struct Cluster {
    model: Model,
    base: Folder,
    adapter: Folder,
    hosts: Folder,
    place: Folder,
    timeout: u64,
}

impl Cluster {
    /// A share's edge falls inside the large weight.
    fn new(size: usize, timeout: u64) -> Self {
        let mut model = Model::llama(3, DType::BF16);
        model.tensors.insert(
            "model.layers.1.mlp.up_proj.weight".into(),
            Random(3).array(&[1600, 1024], 1.0).tensor(DType::BF16),
        );
        let base = Folder::sharded(&model.tensors, &model.config, |name| name.len() % 2);
        base.write("tokenizer.json", "{}");
        let ports: Vec<_> = (0..size).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
        let hosts = Folder::new();
        hosts.write(
            "hosts.json",
            json!(
                ports
                    .iter()
                    .map(|port| [port.local_addr().unwrap().to_string()])
                    .collect::<Vec<_>>()
            )
            .to_string(),
        );
        Self {
            adapter: Lora::on(&model, &["q_proj", "up_proj"], 2, 1).peft(),
            model,
            base,
            hosts,
            place: Folder::new(),
            timeout,
        }
    }

    fn command(&self, rank: &str, role: &str, [base, adapter, place]: [&Path; 3]) -> Command {
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args(["distributed::rank", "--exact", "--ignored", "--nocapture"])
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        command.env("MLX_RANK", rank).env("MLX_HOSTFILE", self.hosts.join("hosts.json"));
        command.env(
            "LORAFUSE_TEST_RANK",
            json!([role, base, adapter, place.join("out"), self.timeout]).to_string(),
        );
        command
    }

    fn paths(&self) -> [&Path; 3] {
        [self.base.path(), self.adapter.path(), self.place.path()]
    }

    fn start_with(&self, rank: usize, role: &str, paths: [&Path; 3]) -> Rank {
        // A rank that stops itself is woken if its process group loses its shell, so it gets its own.
        Rank(self.command(&rank.to_string(), role, paths).process_group(0).spawn().unwrap())
    }

    fn start(&self, roles: &[&str]) -> Vec<Rank> {
        roles
            .iter()
            .enumerate()
            .map(|(rank, role)| self.start_with(rank, role, self.paths()))
            .collect()
    }

    #[track_caller]
    fn assert_nothing_written(&self) {
        assert_eq!(fs::read_dir(&self.place).unwrap().count(), 0);
    }
}

const PATIENT: u64 = 60;
/// Long enough for a ring to form on a busy machine.
const BRIEF: u64 = 10;

#[test]
fn two_and_three_ranks_write_what_one_process_writes() {
    for size in [2, 3] {
        let (cluster, alone) = (Cluster::new(size, PATIENT), Folder::new());
        let mut ranks = cluster.start(&vec!["export"; size]);
        let checkpoint = Checkpoint::open(&cluster.base).unwrap();
        let plan = Fusion::new()
            .adapter(&Adapter::open(&cluster.adapter).unwrap(), 1.0)
            .plan(checkpoint.catalog())
            .unwrap();
        let report = plan.export(&checkpoint, alone.join("out"), &ExportOptions::new()).unwrap();
        ranks.iter_mut().for_each(|rank| {
            rank.ends(0, &format!("retained {:.9}", report.median_retained().unwrap()))
        });
        assert!(snapshot(&cluster.place) == snapshot(&alone));
    }
}

#[test]
fn a_rank_killed_midway_ends_the_others_and_nothing_is_published() {
    let cluster = Cluster::new(3, BRIEF);
    let mut ranks = cluster.start(&["export", "die", "export"]);
    ranks[0].ends(1, "Distributed");
    ranks[2].ends(1, "Distributed");
    cluster.assert_nothing_written();

    let cluster = Cluster::new(2, BRIEF);
    cluster.start(&["die", "export"])[1].ends(1, "Distributed");
    assert!(!cluster.place.join("out").exists());
}

#[test]
fn a_frozen_hung_or_absent_rank_times_out_and_a_slow_one_does_not() {
    let cases = [
        (&["export", "freeze"][..], 1, "timed out"),
        (&["export", "hang"], 1, "rank 1 has made no progress"),
        (&["export"], 1, "joining the group timed out"),
        (&["export", "slow"], 0, "retained"),
    ];
    let started = cases
        .map(|case| (Cluster::new(2, BRIEF), case))
        .map(|(cluster, (roles, code, mention))| (cluster.start(roles), cluster, code, mention));
    for (mut ranks, cluster, code, mention) in started {
        ranks[0].ends(code, mention);
        assert_eq!(fs::read_dir(&cluster.place).unwrap().count(), usize::from(code == 0));
    }
}

#[test]
fn ranks_that_differ_all_refuse_before_any_writes() {
    let cluster = Cluster::new(2, PATIENT);
    let [base, adapter, place] = cluster.paths();
    let other_adapter = Lora::on(&cluster.model, &["q_proj", "up_proj"], 2, 9).peft();
    let mut other_model = cluster.model.clone();
    other_model
        .tensors
        .insert("model.norm.weight".into(), Random(9).array(&[HIDDEN], 1.0).tensor(DType::BF16));
    let other_base =
        Folder::sharded(&other_model.tensors, &other_model.config, |name| name.len() % 2);
    let elsewhere = Folder::new();
    let cases = [
        (["export", "export"], [base, other_adapter.path(), place], "differ in their adapters"),
        (["pipeline", "pipeline"], [base, other_adapter.path(), place], "differ in their adapters"),
        (["export", "half"], [base, adapter, place], "adapters or scales"),
        (["export", "export"], [other_base.path(), adapter, place], "differ in their base model"),
        (
            ["export", "export"],
            [base, adapter, elsewhere.path()],
            "file system that all ranks share",
        ),
    ];
    for (roles, paths, mention) in cases {
        for mut rank in [
            cluster.start_with(0, roles[0], cluster.paths()),
            cluster.start_with(1, roles[1], paths),
        ] {
            rank.ends(1, mention);
        }
        cluster.assert_nothing_written();
    }
}

#[test]
fn a_failure_in_one_ranks_share_is_every_ranks_error() {
    let mut cluster = Cluster::new(2, PATIENT);
    let mut lora = Lora::on(&cluster.model, &["q_proj", "up_proj"], 2, 1);
    lora.factors.get_mut("model.layers.2.mlp.up_proj").unwrap().1.values[0] = f64::NAN;
    cluster.adapter = lora.peft();
    cluster
        .start(&["export", "export"])
        .iter_mut()
        .for_each(|rank| rank.ends(1, "layers.2.mlp.up_proj"));
    cluster.assert_nothing_written();
}

#[test]
fn each_rank_gets_its_stage_and_tensors_keep_their_shape_on_the_way() {
    let cluster = Cluster::new(3, PATIENT);
    let expected = [
        "layers 0..1, got [2, 2] [2.0, 2.0, 2.0, 2.0]",
        "layers 1..2, got [0, 2] []",
        "layers 2..3, got [1, 2] [1.0, 1.0]",
    ];
    cluster
        .start(&["pipeline"; 3])
        .iter_mut()
        .zip(expected)
        .for_each(|(rank, expected)| rank.ends(0, expected));
}

#[test]
fn a_process_with_no_proper_group_says_so() {
    let cluster = Cluster::new(2, PATIENT);
    let command = |rank| cluster.command(rank, "export", cluster.paths());
    Rank(command("0").env_remove("MLX_HOSTFILE").spawn().unwrap()).ends(1, "in no group");
    Rank(command("2").spawn().unwrap()).ends(1, "from 0 to 1");
    Rank(command("first").spawn().unwrap()).ends(1, "MLX_RANK");
    cluster.hosts.write("hosts.json", "");
    Rank(command("0").spawn().unwrap()).ends(1, "two or more ranks");
}
