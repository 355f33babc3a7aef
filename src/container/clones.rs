//! Starts a shard as a clone of the base's, so that only its changed tensors need writing.
//!
//! A clone shares its blocks with the original until either is written to. macOS has no other way
//! to copy within the kernel. Linux shares ranges instead, which is the job of `shared`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Checkpoint;
use super::output::Output;
use crate::common::error::Result;
use crate::io::header::Stored;
use crate::io::input::Input;
use crate::io::staging::disk::Cloner;

/// The shards in one folder that began as clones, by their number, each with its original.
pub struct Clones {
    folder: PathBuf,
    originals: BTreeMap<usize, Arc<Input>>,
}

impl Clones {
    /// Clones each file of the base that a shard is laid out like, if the file system will.
    pub fn make(base: &Checkpoint, output: &Output, folder: &Path, cloner: Cloner) -> Result<Self> {
        let mut originals = BTreeMap::new();
        for (index, input) in laid_out_alike(base, output) {
            let path = folder.join(&output.shards[index].name);
            if let Some(Ok(())) = input.with_file(|file| cloner(file, &path))? {
                originals.insert(index, input.clone());
            }
        }
        Ok(Self { folder: folder.into(), originals })
    }

    /// The file that a shard of this folder is a clone of.
    pub(super) fn original(&self, folder: &Path, shard: usize) -> Option<&Arc<Input>> {
        self.originals.get(&shard).filter(|_| folder == self.folder)
    }

    /// Whether a tensor's bytes are already at this shard and offset.
    pub(super) fn hold(&self, folder: &Path, place: (usize, u64), stored: &Stored) -> bool {
        let original = self.original(folder, place.0);
        place.1 == stored.offset && original.is_some_and(|input| Arc::ptr_eq(input, &stored.input))
    }
}

/// The shards that have the length of one file of the base, and all their tensors where it has them.
fn laid_out_alike<'a>(
    base: &'a Checkpoint,
    output: &Output,
) -> impl Iterator<Item = (usize, &'a Arc<Input>)> {
    let mut inputs = BTreeMap::new();
    for (name, &(index, offset)) in &output.places {
        let input = base.tensors.get(&**name).filter(|stored| stored.offset == offset);
        let input = input.map(|stored| &stored.input);
        let input = input.filter(|input| input.len() == output.shards[index].len);
        let so_far = inputs.entry(index).or_insert(input);
        *so_far = so_far.filter(|so_far| input.is_some_and(|input| Arc::ptr_eq(input, so_far)));
    }
    inputs.into_iter().filter_map(|(index, input)| Some((index, input?)))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::fs::{self, File};
    use std::io;

    use super::*;
    use crate::codec::Storage;
    use crate::container::output::{Fused, SideFiles, Weight};
    use crate::container::shared::Shared;
    use crate::container::writer::Writer;

    const BASE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/tiny/base");
    const SHARD: &str = "model.safetensors";
    const NAMES: [&str; 2] =
        ["model.layers.0.self_attn.q_proj.weight", "model.layers.1.self_attn.q_proj.weight"];

    /// To its users, a clone is a copy.
    fn copy(mut from: &File, to: &Path) -> io::Result<()> {
        io::copy(&mut from, &mut File::create_new(to)?).map(drop)
    }

    /// The layout of a result that has all the base's tensors but one.
    fn without(base: &Checkpoint, left_out: &str) -> Output {
        let tensors = base.tensors.iter().filter(|(name, _)| &***name != left_out);
        base.lay_out(Fused {
            destination: Path::new("fused"),
            weights: tensors
                .map(|(name, it)| Weight {
                    name,
                    storage: Storage::dense(it.dtype),
                    shape: &it.shape,
                })
                .collect(),
            keeps_parameter_count: true,
            config: None,
            changed: BTreeSet::new(),
            record: None,
            side: SideFiles::default(),
        })
        .unwrap()
    }

    #[test]
    fn a_cloned_shard_needs_only_its_changes_written() {
        let (base, folder) =
            (Checkpoint::open(BASE.as_ref()).unwrap(), tempfile::tempdir().unwrap());
        let output = without(&base, "");
        let clones = Clones::make(&base, &output, folder.path(), copy).unwrap();
        let shared = Shared::default();
        let writer = Writer::new(folder.path(), &output, Some(&clones), &shared);
        writer.begin_files().unwrap();
        let [first, second] = NAMES.map(|name| base.tensor(name).unwrap());

        // The mark survives, which shows that the tensor is not written again.
        writer.write(NAMES[0], 0, b"mark").unwrap();
        assert_eq!(writer.copy(NAMES[0], first, 0..2048).unwrap(), 2048);
        let mut expected = fs::read(Path::new(BASE).join(SHARD)).unwrap();
        expected[first.offset as usize..][..4].copy_from_slice(b"mark");
        let data = output.shards[0].header.len();
        assert!(fs::read(folder.path().join(SHARD)).unwrap()[data..] == expected[data..]);

        let place = output.places[NAMES[0]];
        let other = Checkpoint::open(BASE.as_ref()).unwrap();
        assert!(!clones.hold(folder.path(), place, second));
        assert!(!clones.hold(folder.path(), place, other.tensor(NAMES[0]).unwrap()));
        assert!(!clones.hold(Path::new("another folder"), place, first));
    }

    #[test]
    fn a_shard_is_no_clone_if_its_layout_changes_or_the_file_system_refuses() {
        let base = Checkpoint::open(BASE.as_ref()).unwrap();
        let refuse: Cloner = |_, _| Err(io::ErrorKind::Unsupported.into());
        // Without the file's last tensor, all the others may keep their offsets.
        for (left_out, cloner) in
            [(NAMES[0], copy as Cloner), ("model.norm.weight", copy), ("", refuse)]
        {
            let folder = tempfile::tempdir().unwrap();
            let clones = Clones::make(&base, &without(&base, left_out), folder.path(), cloner);
            assert!(clones.unwrap().originals.is_empty() && !folder.path().join(SHARD).exists());
        }
    }
}
