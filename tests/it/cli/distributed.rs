//! `fuse --distributed`, as processes on one machine.

use std::net::TcpListener;
use std::process::{Child, Command};

use serde_json::json;

use super::{Desk, FUSE, Run};
use crate::support::snapshot;

fn hosts(desk: &Desk) {
    let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let hosts = listeners.each_ref().map(|it| [it.local_addr().unwrap().to_string()]);
    desk.folder.write("hosts.json", json!(hosts).to_string());
}

fn start(desk: &Desk, rank: usize, line: &str) -> Child {
    let mut command = desk.command(&format!("{line} --distributed"));
    command.env("MLX_HOSTFILE", "hosts.json").env("MLX_RANK", rank.to_string()).spawn().unwrap()
}

pub fn pair(desk: &Desk, lines: [&str; 2]) -> [Run; 2] {
    hosts(desk);
    let children = [0, 1].map(|rank| start(desk, rank, lines[rank]));
    children.map(|child| child.wait_with_output().unwrap().into())
}

#[test]
fn two_ranks_write_what_one_does_and_only_the_first_reports() {
    let desk = Desk::new();
    let line = "fuse --model base --adapter adapter --output shared --json";
    let [first, second] = pair(&desk, [line; 2]);
    assert_eq!(first.says(&[]).json()["processes"], 2);
    assert_eq!(second.says(&[]).stdout, "");
    desk.run(FUSE).says(&[]);
    assert!(snapshot(desk.folder.join("shared")) == snapshot(desk.folder.join("out")));
}

#[test]
fn ranks_whose_adapters_have_other_names_write_what_the_first_would() {
    let desk = Desk::new();
    // So many long names make the second rank's record longer by more than a block.
    let long = "n".repeat(250);
    desk.put(&long, &desk.lora.peft());
    let line = |adapter: &str, output: &str| {
        let adapters = format!("--adapter {adapter}:0.05 ").repeat(20);
        format!("fuse --model base {adapters} --output {output}")
    };
    for run in pair(&desk, [&line("adapter", "shared"), &line(&long, "shared")]) {
        run.says(&[]);
    }
    desk.run(&line("adapter", "out")).says(&[]);
    assert!(snapshot(desk.folder.join("shared")) == snapshot(desk.folder.join("out")));
}

#[test]
#[ignore = "needs Open MPI"]
fn mpirun_succeeds_only_if_every_rank_does() {
    let desk = Desk::new();
    let mpirun = |models: [&str; 3]| {
        let mut command = Command::new("mpirun");
        command.current_dir(&desk.folder).args(["--oversubscribe", "--mca", "btl", "^tcp"]);
        command
            .envs(["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"].map(|it| (it, "1")));
        let ranks = models.map(|model| {
            let line =
                "fuse --distributed --peer-timeout 3600 --adapter adapter --output shared --model";
            let program = ["-n", "1", env!("CARGO_BIN_EXE_lorafuse")];
            Vec::from_iter(program.into_iter().chain(line.split(' ')).chain([model]))
        });
        Run::from(command.args(ranks.join(&":")).output().unwrap())
    };
    mpirun(["base", "absent", "base"]).ends(1, &["absent does not exist"]);
    assert_eq!(desk.names(), ["adapter", "base"]);
    mpirun(["base"; 3]).ends(0, &[]);
    desk.run(FUSE).says(&[]);
    assert!(snapshot(desk.folder.join("shared")) == snapshot(desk.folder.join("out")));
}

#[test]
fn a_rank_that_cannot_open_its_inputs_ends_the_other() {
    let desk = Desk::new();
    // With this timeout, only the peer's leaving can end the first rank.
    let patient = format!("{FUSE} --peer-timeout 3600 --json");
    let [first, second] =
        pair(&desk, [&patient, "fuse --model absent --adapter adapter --output out"]);
    assert_eq!(first.ends(1, &[]).kinds(), ["distributed"]);
    second.ends(1, &["absent does not exist"]);
    assert_eq!(desk.names(), ["adapter", "base", "hosts.json"]);
}

#[test]
fn a_remedy_from_another_rank_is_spelled_as_a_flag() {
    let desk = Desk::new();
    desk.run(FUSE).says(&[]);
    let [first, _] = pair(&desk, [&format!("{FUSE} --overwrite"), FUSE]);
    first.ends(1, &["rank 1 failed", "exists; pass --overwrite to replace it"]);
}

#[test]
fn no_group_and_an_absent_peer_are_errors() {
    let desk = Desk::new();
    desk.run(&format!("{FUSE} --distributed")).ends(1, &["no group", "MLX_HOSTFILE"]);
    desk.run(&format!("{FUSE} --peer-timeout 5")).ends(2, &["--distributed"]);
    desk.run(&format!("{FUSE} --distributed --peer-timeout 0")).ends(2, &["--peer-timeout"]);
    hosts(&desk);
    let alone = start(&desk, 0, &format!("{FUSE} --peer-timeout 0.25"));
    Run::from(alone.wait_with_output().unwrap()).ends(1, &["250ms"]);
    assert_eq!(desk.names(), ["adapter", "base", "hosts.json"]);
}
