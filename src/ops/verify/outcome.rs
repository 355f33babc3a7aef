//! What a verification found.

use std::fmt;

use crate::common::message::{Message, Warnings};

/// The way in which a fused checkpoint is wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FindingKind {
    /// The tensor is still the base's.
    MissingUpdate,
    /// The update is there at another size: halved or doubled, say.
    WrongScale,
    /// The update was added the wrong way round.
    Transposed,
    /// Each value is within rounding of the right one, but little of the update is left.
    RoundedAway,
    /// A tensor that the adapters change has other wrong values.
    WrongValues,
    /// A tensor that no adapter changes differs from the base's.
    ChangedBystander,
    /// The tensor has another shape.
    WrongShape,
    /// The fused checkpoint lacks the tensor.
    MissingTensor,
    /// The tensor comes from neither the base nor an adapter.
    ExtraTensor,
    /// The head is tied to the embedding and should not be, or the other way round.
    WrongTying,
    /// A field of the config does not match the tensors, or is not what the adapter was trained with.
    WrongConfig,
    /// The tensor is stored in a way that cannot be compared, so it may be right or wrong.
    NotCompared,
    /// The checkpoint's record shows that it was fused from another base than the one given, so it
    /// may be right or wrong. This is then the only finding.
    OtherBase,
}

/// One reason not to trust a fused checkpoint.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Finding {
    kind: FindingKind,
    #[serde(rename = "subject")]
    name: String,
    pub(crate) message: Message,
    pub(super) retained: Option<f64>,
    /// The error relative to the right values; infinite if it has no size.
    #[serde(skip)]
    pub(super) severity: f64,
}

impl Finding {
    /// The message is the name followed by `predicate`.
    pub(super) fn new(kind: FindingKind, name: &str, predicate: impl fmt::Display) -> Self {
        let message = Message::new(&format!("{name} {predicate}"));
        Self { kind, name: name.into(), message, retained: None, severity: f64::INFINITY }
    }

    /// What sort of fault it is.
    pub fn kind(&self) -> FindingKind {
        self.kind
    }

    /// The tensor, by the base's key unless it is an extra one; or the config's field; or `the base`.
    pub fn subject(&self) -> &str {
        &self.name
    }

    /// The share of the update that is there, if the tensor has an update and it was measured.
    /// See [`TensorReport::retained`](crate::TensorReport::retained).
    pub fn retained(&self) -> Option<f64> {
        self.retained
    }

    /// The subject and what is wrong, on one line, with control characters escaped.
    pub fn message(&self) -> &str {
        self.message.as_str()
    }
}

/// The result of [`Plan::verify`](crate::Plan::verify).
#[derive(Clone, Debug, PartialEq)]
#[must_use = "a verification that failed is not an `Err`; ask whether it passed"]
pub struct Verification {
    pub(super) findings: Vec<Finding>,
    pub(crate) warnings: Warnings,
    pub(super) compared: usize,
    pub(super) median_retained: Option<f64>,
}

impl Verification {
    /// Whether there are no findings.
    pub fn passed(&self) -> bool {
        self.findings.is_empty()
    }

    /// Everything that is wrong, worst first: the checkpoint's structure, then values by their error.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// What is no fault, but was not checked in full.
    pub fn warnings(&self) -> &[String] {
        self.warnings.in_rust()
    }

    /// How many weights had every value compared. A quantized weight counts once.
    pub fn compared(&self) -> usize {
        self.compared
    }

    /// The median share of the update that is there, over the weights that have one.
    pub fn median_retained(&self) -> Option<f64> {
        self.median_retained
    }
}
