//! Usage, help, logging, pipes and terminals.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use lorafuse::DType;
use rustix::pty::{self, OpenptFlags};

use super::{Desk, FUSE, Run, assert_mentions};
use crate::support::*;

#[test]
fn wrong_usage_exits_2_with_one_object_under_json() {
    let desk = Desk::new();
    let mistakes = [
        ("--stage 2/2", "--stage"),
        ("--layers 3..3", "--layers"),
        ("--stage 0/2 --layers 0..1", "cannot be used with"),
        ("--bits 7", "--bits"),
        ("--bits 4 --dequantize", "cannot be used with"),
        ("--min-retained 90", "0 to 1"),
        ("--threads 0", "--threads"),
        ("--dtype f64", "f64"),
        ("--outptu x", "--outptu"),
        ("--export-gguf", "--export-gguf"),
        ("--scale -0.5", "--adapter ADAPTER:-0.5"),
    ];
    for (flags, mention) in mistakes {
        assert_eq!(desk.run(&format!("{FUSE} {flags}")).ends(2, &[mention]).stdout, "");
        let run = desk.run(&format!("{FUSE} {flags} --json")).ends(2, &[mention]);
        assert_eq!(run.kinds(), ["usage"]);
        assert_mentions(run.json()["problems"][0]["message"].as_str().unwrap(), &[mention]);
    }
    desk.run("").ends(2, &["Usage"]);
    assert_eq!(desk.names(), ["adapter", "base"]);
}

#[test]
fn help_has_examples_and_the_version_names_mlx() {
    let desk = Desk::new();
    for command in ["", "fuse", "check", "verify", "inspect", "convert", "completions"] {
        desk.run(&format!("{command} --help")).says(&["Examples:", &format!("lorafuse {command}")]);
    }
    let pinned = format!("(MLX {})", lorafuse::mlx::version());
    desk.run("--version").says(&[env!("CARGO_PKG_VERSION"), &pinned]);
}

#[test]
fn completions_complete_in_bash() {
    let desk = Desk::new();
    let script = desk.run("completions bash").says(&[]).stdout;
    let ask = "COMP_WORDS=(lorafuse fuse --min); COMP_CWORD=2; _lorafuse lorafuse --min fuse; echo $COMPREPLY";
    desk.folder.write("ask.sh", format!("{script}\n{ask}"));
    Run::of(desk.program("bash").arg("ask.sh")).says(&["--min-retained"]);
    for shell in ["zsh", "fish"] {
        desk.run(&format!("completions {shell}")).says(&["min-retained"]);
    }
}

#[test]
fn logging_is_off_until_asked_for() {
    let desk = Desk::new();
    let line = "check --model base --adapter adapter --json";
    assert_eq!(desk.run(line).stderr, "");
    desk.run(&format!("{line} -v")).ends(0, &["DEBUG", "planned"]).json();
    let run = Run::of(desk.command(line).env("RUST_LOG", "lorafuse::plan=debug"));
    assert!(!run.ends(0, &["planned"]).stderr.contains("opened"));
}

#[test]
fn the_log_says_how_long_each_phase_took() {
    let desk = Desk::new();
    for (line, phases) in [
        (FUSE, &["open", "plan", "export", "execute", "publish"][..]),
        ("verify --model base --adapter adapter --fused out", &["verify"]),
        ("convert --adapter adapter --to peft --output copy", &["blend", "save", "publish"]),
    ] {
        let log = desk.run(&format!("{line} --verbose")).says(&[]).stderr;
        for phase in phases {
            let closed = format!(r"[ :]{phase}(\{{[^}}]*\}})?: lorafuse\S* close time\.busy=");
            assert!(regex::Regex::new(&closed).unwrap().is_match(&log), "no {phase} in {log}");
        }
    }
}

#[test]
fn a_closed_pipe_changes_no_exit_code() {
    let desk = Desk::new();
    let lines = [FUSE, "inspect base --json -v", "completions zsh", "--help"].map(|line| (line, 0));
    for (line, code) in lines.into_iter().chain([("inspect absent --json", 1), ("fuze", 2)]) {
        let (_, writer) = std::io::pipe().unwrap();
        let mut command = desk.command(line);
        let status = command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
        assert_eq!(status.code(), Some(code), "{line}");
    }
    desk.assert_fused("out", 1.0);
}

#[cfg(target_os = "linux")]
#[test]
fn a_report_that_cannot_be_written_is_a_failure() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    Run::of(Desk::new().command("inspect base --json").stdout(full)).ends(1, &["No space left"]);
}

#[test]
fn text_from_files_cannot_drive_the_terminal() {
    let evil = "x\u{1b}[2J\u{9b}\r\ny";
    let mut model = Model::llama(1, DType::F32);
    model.tensors.insert(format!("{evil}.weight"), Random(2).array(&[3, 4], 1.0).f32());
    model.config["model_type"] = evil.into();
    let desk = Desk::of(model);
    desk.folder.write(&format!("base/{evil}.gguf"), "");
    desk.put("adapter", &Lora::new([(evil, [3, 4])], 1, 1).peft());
    desk.edit("adapter/adapter_config.json", "base_model_name_or_path", evil);
    let fuse = format!("{FUSE} --overwrite");
    let lines = ["inspect base", "inspect adapter", "check --adapter adapter", &fuse];
    for line in lines.into_iter().chain(["check --model base --adapter adapter"]) {
        for run in [desk.run(line), desk.run(&format!("{line} --json -v"))] {
            let text = run.stdout + &run.stderr;
            assert!(text.contains("[2J"), "{line}: {text}");
            assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{line}: {text:?}");
            assert!(!text.contains("\ny"), "{line}: {text:?}");
        }
    }
    assert_eq!(desk.run("inspect base --json").json()["model_type"], evil);
}

#[test]
fn progress_is_shown_on_a_terminal_only() {
    let desk = Desk::new();
    let controller = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
    pty::grantpt(&controller).and_then(|()| pty::unlockpt(&controller)).unwrap();
    let name = pty::ptsname(&controller, Vec::new()).unwrap();
    let terminal = File::options().write(true).open(OsStr::from_bytes(name.as_bytes())).unwrap();
    let child = desk.command(FUSE).env("TERM", "xterm").stderr(terminal).spawn().unwrap();
    let mut shown = Vec::new();
    // Linux reports the far end's closing as an error.
    File::from(controller).read_to_end(&mut shown).ok();
    let run = Run::from(child.wait_with_output().unwrap()).says(&["Fused"]);
    assert_mentions(&String::from_utf8_lossy(&shown), &["Writing [", "B/s", " left"]);
    assert!(!run.stdout.contains("Writing"));

    let piped = Run::of(desk.command(&format!("{FUSE} --overwrite")).env("TERM", "xterm"));
    assert_eq!(piped.says(&[]).stderr, "");
}
