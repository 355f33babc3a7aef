//! Disks that fail and file systems that lack a feature. A seccomp filter on the thread that starts
//! the command makes chosen system calls fail there, with the error that such a disk would give.

use std::thread;

use libc::{EAGAIN, EDQUOT, EINVAL, EIO, ENOLCK, ENOSPC, ENOSYS, EOPNOTSUPP, EXDEV};
use lorafuse::{Checkpoint, DType, ErrorKind, ExportOptions, Fusion};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::{Desk, FUSE, Run, assert_mentions};
use crate::support::*;

const AGAIN: &str = "fuse --model base --adapter adapter:2 --output out --overwrite";

/// A system call, its error, and the argument that must be other than zero for it to fail.
type Fault = (i64, i32, Option<u8>);

fn run_with(desk: &Desk, line: &str, faults: &[Fault]) -> Run {
    let run = || {
        for &(call, error, argument) in faults {
            let rule = |index| {
                let is_set =
                    SeccompCondition::new(index, SeccompCmpArgLen::Dword, SeccompCmpOp::Ne, 0);
                SeccompRule::new(vec![is_set.unwrap()]).unwrap()
            };
            let filter = SeccompFilter::new(
                [(call, argument.map(rule).into_iter().collect())].into(),
                SeccompAction::Allow,
                SeccompAction::Errno(error as u32),
                std::env::consts::ARCH.try_into().unwrap(),
            );
            seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        }
        desk.run(line)
    };
    thread::scope(|scope| scope.spawn(run).join().unwrap())
}

/// Asserts that a run over an earlier output fails with these words, and changes nothing.
#[track_caller]
fn assert_harmless(desk: &Desk, run: impl FnOnce() -> Run, mentions: &[&str]) {
    let before = (desk.names(), snapshot(&desk.folder));
    run().ends(1, mentions);
    assert!((desk.names(), snapshot(&desk.folder)) == before);
}

fn desk_with_output() -> Desk {
    let desk = Desk::new();
    desk.run(FUSE).says(&[]);
    desk
}

#[test]
fn a_write_that_fails_at_any_step_leaves_the_earlier_output() {
    let desk = desk_with_output();
    let full = ["No space left", "free some space"];
    let no_copying = (libc::SYS_copy_file_range, EXDEV, None);
    let cases: [(&[Fault], &[&str]); 7] = [
        (&[(libc::SYS_fallocate, ENOSPC, None)], &full),
        (&[(libc::SYS_fallocate, EDQUOT, None)], &["quota"]),
        (&[(libc::SYS_pwrite64, ENOSPC, None)], &full),
        // Only past the header, which is at offset zero.
        (&[(libc::SYS_pwrite64, ENOSPC, Some(3))], &full),
        (&[(libc::SYS_pwrite64, EIO, Some(3)), no_copying], &["model.safetensors", "Input/output"]),
        (&[(libc::SYS_fsync, EIO, None)], &["cannot write", "Input/output"]),
        (&[(libc::SYS_renameat2, EIO, None)], &["cannot move the result"]),
    ];
    for (faults, mentions) in cases {
        assert_harmless(&desk, || run_with(&desk, AGAIN, faults), mentions);
    }
}

#[test]
fn a_limit_on_the_size_of_files_is_an_error_and_no_signal() {
    let desk = desk_with_output();
    assert_harmless(&desk, || desk.run_under("-f 4", AGAIN), &["File too large"]);
}

#[test]
fn an_output_larger_than_the_free_space_is_refused_before_it_is_written() {
    let desk = desk_with_output();
    let space = rustix::fs::statvfs(desk.folder.path()).unwrap();
    let rows = (2 * space.f_bavail * space.f_frsize / (1 << 21)) as usize + 1;
    let vast = Folder::hollow(&[("filler.weight", DType::BF16, &[rows, 1 << 20])]);
    // In another type, no file system can share it with the base.
    let fusion = Fusion::new().dtype(DType::F16);
    let vast = Checkpoint::open(&vast).unwrap();
    let options = ExportOptions::new().overwrite(true).progress(|_| panic!("it was begun"));
    let export =
        fusion.plan(vast.catalog()).unwrap().export(&vast, desk.folder.join("out"), &options);
    refused(export, ErrorKind::Io, &["the output needs", "free some space"]);
    assert_eq!(desk.names(), ["adapter", "base", "out"]);
    desk.assert_fused("out", 1.0);
}

#[test]
fn a_read_only_parent_is_named() {
    let desk = desk_with_output();
    let base = Checkpoint::open(desk.folder.join("base")).unwrap();
    let plan = Fusion::new().plan(base.catalog()).unwrap();
    let options = ExportOptions::new().overwrite(true);
    set_mode(&desk.folder, 0o555);
    let outcome = unprivileged(|| plan.export(&base, desk.folder.join("out"), &options));
    set_mode(&desk.folder, 0o755);
    let parent = desk.folder.path().to_str().unwrap();
    refused(outcome, ErrorKind::Io, &[parent, "check its permissions"]);
    desk.assert_fused("out", 1.0);
}

#[test]
fn a_file_system_with_no_special_calls_gives_the_same_files() {
    let wanted = desk_with_output();
    for [copy, allocate, rename] in [[EXDEV, EOPNOTSUPP, EINVAL], [ENOSYS; 3]] {
        let faults = [
            (libc::SYS_copy_file_range, copy, None),
            (libc::SYS_fallocate, allocate, None),
            // With no flags, it is the plain rename.
            (libc::SYS_renameat2, rename, Some(4)),
            (libc::SYS_flock, ENOLCK, None),
        ];
        let desk = Desk::new();
        run_with(&desk, AGAIN, &faults).says(&[]);
        desk.assert_fused("out", 2.0);
        run_with(&desk, &format!("{FUSE} --overwrite"), &faults).says(&[]);
        assert_eq!(desk.names(), wanted.names());
        assert!(snapshot(&desk.folder) == snapshot(&wanted.folder));
    }
}

#[test]
fn what_cannot_be_removed_is_a_warning_and_the_next_run_tries_again() {
    for line in [AGAIN, "convert --adapter adapter --to mlx --output out --overwrite"] {
        let desk = Desk::new();
        desk.run(line).says(&[]);
        let run = run_with(&desk, &format!("{line} --json"), &[(libc::SYS_unlinkat, EIO, None)]);
        let hidden = &desk.names()[0];
        let warnings = run.says(&[]).json()["warnings"].to_string();
        assert_mentions(&warnings, &["cannot remove", "/.lorafuse-", hidden, "Input/output"]);

        // Without locks, nothing shows that the folder's run has ended.
        let no_locks = run_with(&desk, line, &[(libc::SYS_flock, ENOLCK, None)]);
        no_locks.ends(0, &["cannot tell whether", hidden]);
        desk.run(line).says(&[]);
        assert_eq!(desk.names(), ["adapter", "base", "out"]);
    }
}

#[test]
fn a_process_that_can_start_no_thread_does_the_work_on_its_own() {
    let desk = desk_with_output();
    // A new process shares no memory, and so gives `clone` no thread-local storage.
    let storage = if cfg!(target_arch = "x86_64") { 4 } else { 3 };
    let faults = [(libc::SYS_clone3, ENOSYS, None), (libc::SYS_clone, EAGAIN, Some(storage))];
    run_with(&desk, &format!("{AGAIN} --threads 4"), &faults).says(&[]);
    desk.assert_fused("out", 2.0);
}
