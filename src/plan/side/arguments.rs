//! Warnings for what a trainer's arguments say about the model, and the result cannot be given.

use crate::adapter::Member;
use crate::adapter::side::arguments::Arguments;
use crate::catalog::config;
use crate::common::options;
use crate::common::words::listed;
use crate::container::tokenizer::Tokenizer;

pub fn of(members: &[Member]) -> impl Iterator<Item = &Arguments> {
    let beside = members.iter().filter_map(|member| member.contents.beside.as_ref());
    beside.flat_map(|beside| &beside.arguments)
}

/// For a fused model that gets this tokenizer.
pub fn warnings(members: &[Member], tokenizer: &Tokenizer) -> Vec<String> {
    let mut warnings = Vec::new();
    for Arguments { path, scaling_type, new_tokens, .. } in of(members) {
        let path = path.display();
        if let Some(kind) = scaling_type {
            warnings.push(format!(
                "{path} asks for {kind} position scaling and does not give its factor, so the result does not get it; if training was longer than the base's context, set rope_scaling and max_position_embeddings in the result's {} as the trainer logged them",
                config::FILE
            ));
        }
        let missing = listed(new_tokens.iter().filter(|it| !tokenizer.tokens().has_added(it)));
        if !missing.is_empty() {
            warnings.push(format!(
                "the result's tokenizer lacks {missing}, which training added; add the new_special_tokens of {path} to the base's tokenizer in their order, save it, and pass {} with that folder",
                options::tokenizer()
            ));
        }
    }
    warnings
}

/// For an adapter that is saved anew. Arguments can hold paths and access tokens, so they are not copied.
pub fn left_behind(members: &[Member]) -> impl Iterator<Item = String> {
    of(members).map(|arguments| {
        format!(
            "{} records how training changed the model's config or tokenizer, and is not copied; put it beside the new adapter before you fuse that",
            arguments.path.display()
        )
    })
}
