//! Short summaries by which ranks see whether they hold the same things. They catch mistakes, and
//! are no defence against a rank that lies.

use std::fmt::Write;

use xxhash_rust::xxh3::Xxh3;

use super::round::Proceed;
use crate::common::error::{Result, ensure};
use crate::container::Checkpoint;
use crate::plan::Plan;
use crate::update::target::Change;

/// What is compared, in the order of the digests.
const SUBJECTS: [&str; 4] = ["version of lorafuse", "adapters or scales", "base model", "options"];
const PIECE: u64 = 1 << 20;
/// Read from the start of each of the base's tensors, to tell two fine-tunes of one model apart.
const SAMPLE: u64 = 256;

/// Hashes formatted text without holding it.
struct Digest(Xxh3);

impl Write for Digest {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        self.0.update(text.as_bytes());
        Ok(())
    }
}

/// One word for each subject. With a checkpoint, the ranks must also hold the same stage and weights.
pub fn of(plan: &Plan, checkpoint: Option<&Checkpoint>, proceed: Proceed) -> Result<String> {
    let mut digests = SUBJECTS.map(|_| Digest(Xxh3::new()));
    let [version, adapters, base, options] = &mut digests;
    write!(version, "{}", env!("CARGO_PKG_VERSION")).ok();
    for member in &plan.members {
        // The same tensors are PiSSA or plain LoRA, as the config is read.
        write!(adapters, "{:?}", member.contents.methods).ok();
        for target in &member.contents.targets {
            write!(adapters, "{:?}", (target.path(), target.scale, member.weight)).ok();
            if let Change::Update(update, _) = &target.change
                && let Some((indices, _)) = update.replaced_rows()
            {
                write!(adapters, "{indices:?}").ok();
            }
        }

        for tensor in &member.contents.tensors {
            let part = tensor.part();
            write!(adapters, "{part:?}").ok();
            for offset in (0..part.bytes()).step_by(PIECE as usize) {
                proceed()?;
                adapters.0.update(
                    &tensor
                        .input
                        .read(tensor.offset + offset, PIECE.min(part.bytes() - offset) as usize)?,
                );
            }
        }
    }
    // Stages hold different shards, so names and the config are all that every rank knows.
    write!(base, "{:?}", (plan.base.names().collect::<Vec<_>>(), plan.base.config.text())).ok();
    write!(options, "{}", plan.options.settings()).ok();
    if let Some(checkpoint) = checkpoint {
        for step in &plan.steps {
            write!(options, "{:?}", step.name).ok();
            for part in step.inputs() {
                proceed()?;
                let tensor = checkpoint.tensor(&part.name)?;
                write!(base, "{:?}", (&part, tensor.offset, checkpoint.shard_of(&part.name))).ok();
                base.0
                    .update(&tensor.input.read(tensor.offset, SAMPLE.min(part.bytes()) as usize)?);
            }
        }
    }
    Ok(digests.map(|digest| format!("{:032x}", digest.0.digest128())).join(" "))
}

/// Names the first rank and subject that differ from rank 0's.
pub fn compare(notes: &[String]) -> Result<()> {
    for (at, subject) in SUBJECTS.iter().enumerate() {
        let word = |rank: usize| notes[rank].split(' ').nth(at);
        let differing = (1..notes.len()).find(|rank| word(*rank) != word(0));
        ensure!(
            differing.is_none(),
            Distributed,
            "rank {} and rank 0 differ in their {subject}; give every rank the same",
            differing.unwrap_or(0)
        );
    }
    Ok(())
}
