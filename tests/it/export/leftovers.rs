//! The hidden folders that killed runs leave, and earlier outputs that cannot be removed.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::{Arc, Mutex};

use lorafuse::{DType, ErrorKind, ExportOptions, Fusion};

use super::{Job, midway};
use crate::support::*;

/// A job that has been run, and the name that its hidden folder had.
fn finished_job() -> (Arc<Job>, String) {
    let (job, name) = (Arc::new(Job::new()), Arc::new(Mutex::new(String::new())));
    let spy = midway({
        let (job, name) = (job.clone(), name.clone());
        move || *name.lock().unwrap() = job.beside().remove(0)
    });
    job.export(Fusion::new(), job.out(), &spy).unwrap();
    (job, name.lock().unwrap().clone())
}

#[test]
fn a_run_that_was_killed_while_writing_or_while_removing_is_reclaimed() {
    let (job, hidden) = finished_job();
    for files in [&["lock", "new/model.safetensors"][..], &["new/model.safetensors"], &["lock"]] {
        for file in files {
            job.place.write(&format!("{hidden}/{file}"), "");
        }
        assert_eq!(job.overwrite(job.out()).unwrap().warnings(), [""; 0]);
        job.assert_fused();
    }
}

#[test]
fn an_output_that_was_displaced_by_a_killed_run_is_put_back() {
    let (job, hidden) = finished_job();
    // Killed between the two renames that stand in for an exchange.
    job.place.write(&format!("{hidden}/lock"), "");
    fs::rename(job.out(), job.place.join(&format!("{hidden}/old"))).unwrap();
    let outcome = job.export(Fusion::new().dtype(DType::F32), job.out(), &ExportOptions::new());
    refused(outcome, ErrorKind::Destination, &["exists"]);
    job.assert_fused();
}

#[test]
fn reclaiming_follows_no_link() {
    let ((job, hidden), elsewhere) = (finished_job(), Folder::new());
    let before = snapshot(elsewhere.write("lock", "").write("old/file", "mine"));
    job.place.write(&format!("{hidden}/lock"), "");
    symlink(&elsewhere, job.place.join(&format!("{hidden}/new"))).unwrap();
    job.overwrite(job.out()).unwrap();
    job.assert_fused();

    fs::remove_dir_all(job.out()).unwrap();
    symlink(&elsewhere, job.place.join(&hidden)).unwrap();
    job.run().unwrap();
    assert_eq!(snapshot(&elsewhere), before);
}

#[cfg(target_os = "linux")]
#[test]
fn what_cannot_be_removed_is_named_by_each_run_until_it_can() {
    let job = Job::new();
    job.base.write("code/modeling.py", "code");
    job.run().unwrap();
    set_mode(job.out().join("code"), 0o555);
    let reports = [(); 2].map(|()| unprivileged(|| job.overwrite(job.out())).unwrap());

    let hidden = job.place.join(job.beside().iter().find(|name| *name != "out").unwrap());
    set_mode(hidden.join("new/code"), 0o755);
    assert!(snapshot(&hidden).keys().eq(["new/code/modeling.py"]));
    let stuck = hidden.canonicalize().unwrap().join("new/code/modeling.py");
    for report in reports {
        let [warning] = report.warnings() else { panic!("{report:?}") };
        assert!(warning.contains(&format!("cannot remove {}", stuck.display())), "{warning}");
    }
    assert_eq!(unprivileged(|| job.overwrite(job.out())).unwrap().warnings(), [""; 0]);
    job.assert_fused();
}
