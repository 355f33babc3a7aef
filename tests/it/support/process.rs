use std::process::Command;
use std::{env, fs, thread};

use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

const MARK: &str = "LORAFUSE_TEST_ALONE";

/// Runs the calling test again in a process of its own, where it may set limits and count threads.
pub fn alone(test: impl FnOnce()) {
    alone_with(|_| {}, test);
}

/// The same, with a chance to set that process's environment first.
pub fn alone_with(prepare: impl FnOnce(&mut Command), test: impl FnOnce()) {
    if env::var_os(MARK).is_some() {
        return test();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    prepare(&mut command);
    command.args(["--exact", "--include-ignored", thread::current().name().unwrap()]);
    let output = command.env(MARK, "1").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && text.contains("1 passed"), "{}\n{text}", output.status);
}

/// Runs `work` on a thread that permissions apply to. Root ignores them unless it gives up that right.
pub fn unprivileged<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let run = || {
        let mut rights = capabilities(None).unwrap();
        rights.effective.remove(CapabilitySet::DAC_OVERRIDE | CapabilitySet::DAC_READ_SEARCH);
        set_capabilities(None, rights).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(run).join().unwrap())
}

/// A number that Linux gives about this process, such as `Threads`, or `VmRSS` in KiB.
pub fn own_status(field: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    line.unwrap().trim().trim_end_matches(" kB").parse().unwrap()
}
