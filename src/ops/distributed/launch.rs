//! Which of MLX's backends this process was started for.

use std::env;
use std::path::Path;

use crate::common::error::{ErrorKind, Result, bail, ensure};
use crate::io::json;

pub fn backend() -> Result<&'static str> {
    if let Some(hostfile) = env::var_os("MLX_HOSTFILE") {
        return check_ring(Path::new(&hostfile)).map(|()| "ring");
    }
    // Outside mpirun, MPI would make a group of one.
    if ["OMPI_COMM_WORLD_SIZE", "PMIX_RANK"].iter().any(|name| env::var_os(name).is_some()) {
        return Ok("mpi");
    }
    bail!(
        Distributed,
        "this process is in no group; start it with `mlx.launch --backend ring` or mpirun, or set MLX_RANK and MLX_HOSTFILE"
    )
}

/// MLX reads a rank that is not a number as 0, and indexes the hosts with it unchecked.
fn check_ring(hostfile: &Path) -> Result<()> {
    let hosts: Option<Vec<Vec<String>>> =
        serde_json::from_str(&json::read_text(hostfile, ErrorKind::Distributed)?).ok();
    let count = hosts
        .filter(|hosts| hosts.iter().all(|host| !host.is_empty() && host.len() == hosts[0].len()))
        .map_or(0, |hosts| hosts.len());
    ensure!(
        count >= 2,
        Distributed,
        "MLX_HOSTFILE, {}, must list two or more ranks with equally many addresses, as in [[\"10.0.0.1:5000\"], [\"10.0.0.2:5000\"]]",
        hostfile.display()
    );
    let rank = env::var("MLX_RANK").unwrap_or_default();
    ensure!(
        rank.parse().is_ok_and(|rank: usize| rank < count),
        Distributed,
        "MLX_RANK is {rank:?}, and must be a number from 0 to {}",
        count - 1
    );
    Ok(())
}
