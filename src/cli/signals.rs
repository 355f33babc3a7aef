//! While a folder is being written, a signal asks the work to stop and clean up. At any other time
//! there is nothing to clean up, and a signal ends the process as usual.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use lorafuse::{Error, ErrorKind, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag;

static CAUGHT: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// Handles signals from now on, and returns the flag that they set.
pub fn stop_flag() -> Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    let register = || {
        // A second Ctrl-C does not wait. A closing terminal may send its signal twice by itself.
        flag::register_conditional_default(SIGINT, stop.clone())?;
        for signal in [SIGINT, SIGTERM].into_iter().chain(hangup_ends_us().then_some(SIGHUP)) {
            flag::register_usize(signal, CAUGHT.clone(), signal as usize)?;
            flag::register(signal, stop.clone())?;
        }
        // Once this has a handler, a write past `ulimit -f` is an ordinary error.
        flag::register(SIGXFSZ, Arc::default())?;
        std::io::Result::Ok(())
    };
    register().map_err(|error| {
        Error::new(ErrorKind::Io, format_args!("cannot handle signals: {error}"))
    })?;
    Ok(stop)
}

/// `nohup` has SIGHUP ignored, and a handler would undo that. Only `unsafe` code can ask the system
/// about a signal, but a child inherits an ignored one, so we see whether a child survives it.
/// Where no shell can be started, the signal is left alone.
fn hangup_ends_us() -> bool {
    let child = Command::new("/bin/sh").args(["-c", "kill -s HUP $$"]).env_clear().output();
    child.is_ok_and(|child| child.status.signal() == Some(SIGHUP))
}

/// Ends the process by the signal that was caught, if any, so that a shell's loop stops too.
pub fn pass_on() {
    let signal = CAUGHT.load(Ordering::SeqCst);
    if signal != 0 {
        signal_hook::low_level::emulate_default_handler(signal as i32).ok();
    }
}
