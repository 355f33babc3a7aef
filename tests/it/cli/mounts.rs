//! Mounts in and on the output. Each run has a user and mount namespace of its own, and mounts only
//! what is on its desk. A bind mount from there has the same device number as the output.

use std::fs;
use std::os::unix::ffi::OsStrExt;

use super::{Desk, FUSE, Run};
use crate::support::*;

/// Runs the command after `mount` has been called with these arguments.
fn run_with_mount(desk: &Desk, mount: &str, line: &str) -> Run {
    let script = format!("mount {mount} && exec \"$0\" {line}");
    let arguments = ["-Urm", "sh", "-c", &script, env!("CARGO_BIN_EXE_lorafuse")];
    Run::of(desk.program("unshare").args(arguments))
}

/// A desk with an earlier output, and a `volume` whose files have names that the result has too.
fn desk() -> Desk {
    let desk = Desk::new();
    desk.folder.write("base/code/modeling.py", "code").write("volume/modeling.py", "mine");
    desk.run(FUSE).says(&[]);
    desk
}

#[test]
fn an_output_with_a_mount_in_it_or_on_it_is_refused_before_the_work() {
    let desk = desk();
    fs::create_dir(desk.folder.join("empty")).unwrap();
    let before = (desk.names(), snapshot(&desk.folder));
    for (mount, mention) in [
        ("--bind volume out/code", "holds the mount point code"),
        ("-t tmpfs none out/code", "holds the mount point code"),
        ("--bind volume/modeling.py out/code/modeling.py", "mount point code/modeling.py"),
        ("--bind out out", "is a mount point"),
        ("--bind empty out", "is a mount point"),
        ("-t tmpfs none out", "is a mount point"),
    ] {
        for flag in ["", "--overwrite"] {
            let run =
                run_with_mount(&desk, mount, &format!("{FUSE} -v {flag}")).ends(1, &[mention]);
            assert!(!run.stderr.contains("--overwrite") && !run.stderr.contains("publishing"));
        }
    }
    assert!((desk.names(), snapshot(&desk.folder)) == before);

    // The remedy works.
    run_with_mount(&desk, "--bind empty out", &format!("{FUSE}/inside")).says(&[]);
    desk.assert_fused("empty/inside", 1.0);
}

#[test]
fn reclaiming_a_killed_runs_folder_crosses_no_mount() {
    let desk = desk();
    let output = desk.folder.join("out").canonicalize().unwrap();
    let hash = xxhash_rust::xxh3::xxh3_64(output.as_os_str().as_bytes());
    let hidden = format!(".lorafuse-{hash:016x}-killed");
    let line = format!("{FUSE} --overwrite");
    for point in [format!("{hidden}/new/code"), hidden.clone()] {
        desk.folder.write(&format!("{hidden}/lock"), "");
        desk.folder.write(&format!("{hidden}/new/code/half"), "");
        run_with_mount(&desk, &format!("--bind volume {point}"), &line)
            .ends(0, &["cannot remove", &format!("{point}: it is a mount point")]);
        assert_eq!(snapshot(desk.folder.join("volume"))["modeling.py"], b"mine");
    }
    desk.run(&line).says(&[]);
    assert_eq!(desk.names(), ["adapter", "base", "out", "volume"]);
}
