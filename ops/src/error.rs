//! What can go wrong, and whose fault it is.

use crate::Shape;

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Who has to act on an [`Error`]. The command line makes its exit code from this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The caller's input or usage is wrong.
    Input,
    /// A device failed, or a strict context met a fallback.
    Failed,
    /// This machine cannot run the device.
    Unavailable,
    /// A disk or the network failed.
    System,
}

type Source = Box<dyn std::error::Error + Send + Sync>;

/// An error from a context, a device or an op.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Bad input or usage.
    #[error("{0}")]
    #[non_exhaustive]
    Input(String, #[source] Option<Source>),
    /// An argument has the wrong shape.
    #[error("`{argument}` is {found}, expected {expected}")]
    #[non_exhaustive]
    Shape {
        /// The argument's name.
        argument: &'static str,
        /// What the contract asks for.
        expected: String,
        /// What was given.
        found: Shape,
    },
    /// The device failed.
    #[error("{0}")]
    #[non_exhaustive]
    Device(String, #[source] Option<Source>),
    /// The device cannot open on this machine.
    #[error("{0}")]
    #[non_exhaustive]
    Unavailable(String, #[source] Option<Source>),
    /// A disk or the network failed.
    #[error("{0}")]
    #[non_exhaustive]
    System(String, #[source] Source),
    /// No provider took a call, and the context is strict.
    #[error("{op} at {site} would fall back to the host, which strict mode forbids: {reasons}")]
    #[non_exhaustive]
    Strict {
        /// The op's name.
        op: &'static str,
        /// The call site.
        site: String,
        /// Each provider and why it said no.
        reasons: String,
    },
    /// A call failed in its validation or in the provider that accepted it.
    #[error("{op} at {site}{}: {cause}", provider.map(|name| format!(" (provider {name})")).unwrap_or_default())]
    #[non_exhaustive]
    Call {
        /// The op's name.
        op: &'static str,
        /// The call site.
        site: String,
        /// The provider, once one had accepted.
        provider: Option<&'static str>,
        /// What went wrong.
        #[source]
        cause: Box<Error>,
    },
}

// A boxed source would take these away. It is only ever read.
impl std::panic::UnwindSafe for Error {}
impl std::panic::RefUnwindSafe for Error {}

impl Error {
    /// Bad input or usage: say what was found, what was expected and what to do.
    pub fn input(message: impl Into<String>) -> Self {
        Self::Input(message.into(), None)
    }

    /// An argument of the wrong shape.
    pub fn shape(argument: &'static str, found: Shape, expected: impl std::fmt::Display) -> Self {
        Self::Shape { argument, expected: expected.to_string(), found }
    }

    /// A failure of the device.
    pub fn device(message: impl Into<String>) -> Self {
        Self::Device(message.into(), None)
    }

    /// What this machine lacks to open the device.
    pub fn unavailable(reason: impl Into<String>) -> Self {
        Self::Unavailable(reason.into(), None)
    }

    /// A failure of a disk or the network. `cause` is its [`source`](std::error::Error::source).
    pub fn system(message: impl Into<String>, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::System(message.into(), cause.into())
    }

    /// Keeps the error that caused this one, for [`source`](std::error::Error::source). The message stays as it is.
    pub fn with_source(mut self, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        if let Self::Input(_, source) | Self::Device(_, source) | Self::Unavailable(_, source) = &mut self {
            *source = Some(cause.into());
        }
        self
    }

    /// Who has to act.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Input(..) | Self::Shape { .. } => ErrorKind::Input,
            Self::Device(..) | Self::Strict { .. } => ErrorKind::Failed,
            Self::Unavailable(..) => ErrorKind::Unavailable,
            Self::System(..) => ErrorKind::System,
            Self::Call { provider: Some(_), .. } => ErrorKind::Failed,
            Self::Call { cause, .. } => cause.kind(),
        }
    }
}
