use std::io;
use std::path::{Path, PathBuf};

/// A failure of local storage. It always names the file.
#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error("cannot use {path}: {cause}")]
    Io { path: PathBuf, cause: io::Error },
    #[error("{path} is damaged: {reason}")]
    Damaged { path: PathBuf, reason: String },
    #[error("{path} has format version {version}, which this tierlog does not know; run a newer release")]
    UnknownVersion { path: PathBuf, version: u32 },
}

impl LogError {
    pub fn damaged(path: impl Into<PathBuf>, reason: impl ToString) -> Self {
        Self::Damaged { path: path.into(), reason: reason.to_string() }
    }

    pub fn io_kind(&self) -> Option<io::ErrorKind> {
        match self {
            Self::Io { cause, .. } => Some(cause.kind()),
            _ => None,
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.io_kind() == Some(io::ErrorKind::NotFound)
    }
}

/// Attaches a path to an I/O error.
pub trait AtPath<T> {
    fn at(self, path: &Path) -> Result<T, LogError>;
}

impl<T> AtPath<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T, LogError> {
        self.map_err(|cause| LogError::Io { path: path.into(), cause })
    }
}
