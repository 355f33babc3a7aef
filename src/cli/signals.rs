//! While a folder is being written, a signal asks the work to stop and clean up. At any other time
//! there is nothing to clean up, and a signal ends the process as usual.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use lorafuse::{Error, ErrorKind, ExportOptions, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag;

use super::terminal;

static CAUGHT: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// Options for writing that show progress and stop on a signal.
pub fn interruptible(overwrite: bool, shows_progress: bool) -> Result<ExportOptions> {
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
    let options = ExportOptions::new().overwrite(overwrite).cancel_on(stop);
    if !shows_progress {
        return Ok(options);
    }
    let bar = terminal::progress_bar("Writing");
    Ok(options.progress(move |progress| {
        bar.set_length(progress.total_bytes());
        bar.set_position(progress.done_bytes());
    }))
}

/// `nohup` has SIGHUP ignored, and a handler would undo that. Where this cannot be found out, the
/// signal is left alone.
fn hangup_ends_us() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = ignored.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok());
    ignored.is_some_and(|mask| mask & (1 << (SIGHUP - 1)) == 0)
}

/// Ends the process by the signal that was caught, if any, so that a shell's loop stops too.
pub fn pass_on() {
    let signal = CAUGHT.load(Ordering::SeqCst);
    if signal != 0 {
        signal_hook::low_level::emulate_default_handler(signal as i32).ok();
    }
}
