use std::process::Command;
use std::{env, fs, thread};

const MARK: &str = "LORAFUSE_TEST_ALONE";

/// Runs the calling test again in a process of its own, where it may set limits and count threads.
pub fn alone(test: impl FnOnce()) {
    if env::var_os(MARK).is_some() {
        return test();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "--include-ignored", thread::current().name().unwrap()]);
    let output = command.env(MARK, "1").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && text.contains("1 passed"), "{}\n{text}", output.status);
}

/// A number that Linux gives about this process, such as `Threads`, or `VmRSS` in KiB.
pub fn own_status(field: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    line.unwrap().trim().trim_end_matches(" kB").parse().unwrap()
}
