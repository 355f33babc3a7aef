//! The tensors that a classifier has no use for. transformers builds one without the head that its
//! base was pretrained with, so PEFT's merge does not save that head.

use super::outcome::{Finding, FindingKind as Kind};
use crate::catalog::Catalog;
use crate::common::names;
use crate::family::architecture::{Architecture, Submodel};
use crate::family::roles;
use crate::plan::Plan;
use crate::plan::step::{Source, Step};

/// Removes the findings about tensors that the fused model lacks, and that its class would not load.
pub fn excuse_unused(plan: &Plan, fused: &Catalog, findings: &mut Vec<Finding>) {
    let Some(class) = classifier(plan, fused) else { return };
    let is_changed = |name: &str| {
        let step = plan.steps.binary_search_by(|step| (*step.name).cmp(name));
        step.is_ok_and(|at| is_trained(&plan.steps[at]))
    };
    findings.retain(|found| {
        let key = found.subject();
        let is_about_absence = matches!(found.kind(), Kind::MissingTensor | Kind::WrongTying);
        !is_about_absence || is_changed(key) || !is_unused(&class, &plan.base, fused, key)
    });
}

fn is_trained(step: &Step) -> bool {
    matches!(step.source, Source::Saved(_)) || !step.edits.is_empty()
}

fn root(key: &str) -> &str {
    key.split('.').next().unwrap_or(key)
}

/// The class that the fused config names, if its head is a classifier that the adapters trained.
fn classifier<'a>(plan: &Plan, fused: &'a Catalog) -> Option<Submodel<'a>> {
    let name = fused.config.fields().ok()??.get("architectures")?.get(0)?.as_str()?;
    let whole = Architecture::with_class(&fused.config, name)?.whole().clone();
    let mut trained = plan.steps.iter().filter(|step| is_trained(step)).map(|step| &*step.name);
    trained
        .any(|key| roles::is_in_classifier(key) && whole.class.head.contains(&root(key)))
        .then_some(whole)
}

fn is_unused(whole: &Submodel, base: &Catalog, fused: &Catalog, key: &str) -> bool {
    let (root, prefix) = (root(key), whole.class.prefix());
    if whole.class.head.contains(&root) {
        return false;
    }
    let has_module = |catalog: &Catalog, module| catalog.names_in(module).next().is_some();
    // A class holds only its base model and its head. So a module beside the base model is a head.
    let is_beside_base_model = root != prefix && has_module(base, prefix);
    let is_other_head = whole.model_type.classes.values().any(|class| class.head.contains(&root));
    let inner = key.strip_prefix(prefix).and_then(|rest| rest.strip_prefix('.')).unwrap_or(key);
    if inner.starts_with("pooler.") {
        return !uses_pooler(whole, fused);
    }
    roles::is_head(names::parent(key))
        || ((is_beside_base_model || is_other_head) && !has_module(fused, root))
}

/// BERT's pooler sums up a whole text. A classifier of tokens needs none, and RoBERTa's has its own.
fn uses_pooler(whole: &Submodel, fused: &Catalog) -> bool {
    let is_for = |task| whole.model_type.tasks.get(task) == Some(&whole.class_name);
    !(is_for("token_classification")
        || is_for("question_answering")
        || fused.has("classifier.out_proj.weight"))
}
