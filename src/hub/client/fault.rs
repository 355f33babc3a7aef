//! How a request can fail, and what the user is told.

use std::time::Duration;
use std::{fmt, io};

use reqwest::StatusCode;

use crate::common::error::{Error, ErrorKind};
use crate::hub::id::HubId;

pub const LOG_IN: &str = "set HF_TOKEN or run `hf auth login`";

pub enum Fault {
    /// An HTTP error, with the hub's name for it and the wait that it asks for.
    Status {
        status: StatusCode,
        code: Option<String>,
        retry_after: Option<Duration>,
    },
    /// No connection was made, or it was dropped.
    Connection(String),
    Silence(Duration),
    /// A file arrived, but not as the listing describes it.
    Damaged(String),
    /// The hub answered, but not with what was asked for.
    Nonsense(String),
    Xet(String),
    Cache(io::Error),
    Cancelled,
}

/// Is told how many bytes of a file are done, and fails if the work is to stop.
pub type Proceed<'a> = &'a dyn Fn(u64) -> Result<(), Fault>;

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Cache(error)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Status { status, retry_after, .. } => {
                write!(f, "the hub answered HTTP {}", status.as_u16())?;
                status.canonical_reason().map_or(Ok(()), |reason| write!(f, " {reason}"))?;
                retry_after.map_or(Ok(()), |wait| write!(f, " and asks for a wait of {wait:?}"))
            }
            Self::Connection(cause) => write!(f, "the connection failed ({cause})"),
            Self::Silence(time) => write!(f, "no answer for {time:?} (HF_HUB_DOWNLOAD_TIMEOUT)"),
            Self::Damaged(flaw) => write!(f, "what arrived {flaw}"),
            Self::Nonsense(cause) => f.write_str(cause),
            Self::Xet(cause) => write!(f, "the Xet transfer failed ({cause})"),
            Self::Cache(error) => write!(f, "the cache cannot be used ({error})"),
            Self::Cancelled => f.write_str("interrupted"),
        }
    }
}

impl Fault {
    fn code(&self) -> Option<&str> {
        match self {
            Self::Status { code, .. } => code.as_deref(),
            _ => None,
        }
    }

    /// Whether the hub said that there is no such revision, which no cached copy can overrule.
    pub fn is_unknown_revision(&self) -> bool {
        self.code() == Some("RevisionNotFound")
    }

    /// The error for a repository that could not be listed.
    pub fn of_listing(&self, id: &HubId) -> Error {
        let name = &id.name;
        match self {
            _ if self.is_unknown_revision() => Error::new(
                ErrorKind::NotFound,
                format_args!(
                    "{name} has no revision {}; give a branch, a tag or a commit",
                    id.revision()
                ),
            ),
            // The hub answers alike for a repository that is missing and one that is private.
            Self::Status { status, .. }
                if [401, 403, 404].contains(&status.as_u16()) && !self.is_gate() =>
            {
                Error::new(
                    ErrorKind::NotFound,
                    format_args!(
                        "{name} is neither a path here nor a repository that the hub will show (HTTP {}); check the path or id, and if it is private, {LOG_IN}",
                        status.as_u16()
                    ),
                )
            }
            Self::Connection(_) | Self::Silence(_) => Error::new(
                ErrorKind::Io,
                format_args!(
                    "{id} is not a path here, and the hub cannot be reached: {self}; check the path, or the network and HF_ENDPOINT"
                ),
            ),
            _ => self.of_file(id, "the file list"),
        }
    }

    /// The error for a file of a repository that exists.
    pub fn of_file(&self, id: &HubId, file: &str) -> Error {
        let remedy = match self {
            Self::Status { status, .. } if self.is_gate() => {
                let (name, status) = (&id.name, status.as_u16());
                let message = format!(
                    "{name} is gated (HTTP {status}); accept its terms on the hub, and {LOG_IN}"
                );
                return Error::new(ErrorKind::Io, message);
            }
            Self::Cancelled => {
                let message = format!("interrupted while fetching {id}; whole files stay cached");
                return Error::new(ErrorKind::Cancelled, message);
            }
            Self::Status { status: StatusCode::UNAUTHORIZED, .. } => LOG_IN,
            Self::Status { .. } => "try again later",
            Self::Connection(_) | Self::Silence(_) => "check the network, and try again",
            Self::Damaged(_) | Self::Nonsense(_) => "try again, and check any proxy or HF_ENDPOINT",
            Self::Xet(_) => "try again, or set HF_HUB_DISABLE_XET=1",
            Self::Cache(_) => "set HF_HUB_CACHE to a folder that is writable and has room",
        };
        Error::new(ErrorKind::Io, format_args!("cannot fetch {file} of {id}: {self}; {remedy}"))
    }

    fn is_gate(&self) -> bool {
        self.code() == Some("GatedRepo")
    }
}
