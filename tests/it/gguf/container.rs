//! Reading and writing the files.

use std::fs;
use std::path::Path;

use lorafuse::ErrorKind::*;
use lorafuse::{Adapter, Checkpoint, ExportOptions, Fusion, Report, Result, Split, Stage};

use super::*;

const PARTS: [&str; 2] = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"];

fn export(base: &Path, output: &Path, overwrite: bool) -> Result<Report> {
    let (base, adapter) = (Checkpoint::open(base)?, Adapter::open(lora().save())?);
    let plan = Fusion::new().adapter(&adapter, 1.0).plan(base.catalog())?;
    plan.export(&base, output, &ExportOptions::new().overwrite(overwrite))
}

fn open(bytes: &[u8]) -> Result<Checkpoint> {
    Checkpoint::open(Folder::new().write("m.gguf", bytes).join("m.gguf"))
}

#[test]
fn metadata_and_untouched_tensors_keep_their_types_and_bytes() {
    let mut base = converted(&llama().tensors);
    for (type_id, size) in [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8].into_iter().enumerate() {
        if size > 0 {
            base.set(&format!("x.{type_id}"), (type_id as u32, vec![1; size]));
        }
    }
    base.set("x.nested", array([array([text(b"\xff\xfe"), text("")]), array([count(7)])]));
    base.set("x.nan", (6, vec![0xff; 4])).set("general.alignment", count(256));
    let key = "blk.0.ffn_down.weight";
    base.tensors.insert(key.into(), Stored::q8_0(&base.get(key)));

    let adapter = lora().save();
    let (mut fused, _) = base.fuse(&adapter).unwrap();
    assert!(fused.fuse(&adapter).unwrap().1.warnings()[0].contains("already fused"));
    assert_eq!(fused.metadata.remove("lorafuse.record").unwrap().0, 8);
    assert_eq!(fused.metadata, base.metadata);
    let changed = fused.tensors.iter().filter(|(name, stored)| base.tensors[*name] != **stored);
    assert_eq!(
        Vec::from_iter(changed.map(|it| it.0)),
        ["blk.0.attn_q.weight", "blk.1.attn_k.weight"]
    );
}

#[test]
fn the_record_moves_the_tensors_by_whole_blocks() {
    for alignment in [8, 32, 256, 8192] {
        let (mut base, folder) = (converted(&llama().tensors), Folder::new());
        let path = base.set("general.alignment", count(alignment)).save(&folder, "base.gguf");
        let output = folder.join("out.gguf");
        export(&path, &output, false).unwrap();
        assert_eq!(Gguf::read(&output).tensors.len(), base.tensors.len());
        assert_eq!((fs::read(output).unwrap().len() - base.bytes().len()) % 4096, 0);
    }
}

#[test]
fn a_split_model_gives_one_file_or_a_folder_of_parts() {
    let (whole, folder) = (converted(&llama().tensors), Folder::new());
    let parts = whole.split();
    let [first, second] = [0, 1].map(|at| parts[at].save(&folder, &format!("base/{}", PARTS[at])));
    let (want, _) = whole.fuse(lora().save()).unwrap();

    export(&second, &folder.join("one.gguf"), false).unwrap();
    let one = Gguf::read(folder.join("one.gguf"));
    assert_eq!(one.tensors, want.tensors);
    assert!(one.metadata.keys().eq(want.metadata.keys()));
    for overwrite in [false, true] {
        export(&folder.join("base"), &folder.join("parts"), overwrite).unwrap();
    }
    for (name, want) in PARTS.into_iter().zip(want.split()) {
        let got = Gguf::read(folder.join("parts").join(name));
        assert_eq!(got.tensors, want.tensors);
        assert!(got.metadata.keys().eq(want.metadata.keys()));
    }
    refused(export(&first, &folder.join(PARTS[0]), false), Destination, &["one part"]);

    // A merged copy may since have been changed, so neither is taken for the folder's model.
    whole.save(&folder, "base/m.gguf");
    refused(Checkpoint::open(folder.join("base")), InvalidArgument, &["m.gguf", PARTS[0]]);

    fs::copy(&first, &second).unwrap();
    refused(Checkpoint::open(&first), InvalidCheckpoint, &["not part 2"]);
    let mut short = parts[1].clone();
    short.tensors.pop_last();
    fs::write(&second, short.bytes()).unwrap();
    refused(Checkpoint::open(&first), InvalidCheckpoint, &["each of its tensors"]);
    fs::remove_file(&second).unwrap();
    refused(Checkpoint::open(&first), NotFound, &[PARTS[1]]);
    refused(open(&parts[0].bytes()), InvalidCheckpoint, &["one of 2 parts"]);
}

#[test]
fn only_another_models_file_is_replaced_and_only_on_request() {
    let (base, folder) = (converted(&llama().tensors), Folder::new());
    // Ollama names its files by their hashes.
    let (path, output) = (base.save(&folder, "sha256-0a1b"), base.save(&folder, "old.gguf"));
    folder.write("notes.gguf", "mine").write("full/notes", "mine");
    let before = snapshot(&folder);
    refused(export(&path, &output, false), Destination, &["overwrite"]);
    refused(export(&path, &path, true), Destination, &["input"]);
    refused(export(&path, &folder.join("x.safetensors"), true), Destination, &["x.gguf"]);
    for name in ["notes.gguf", "full"] {
        refused(export(&path, &folder.join(name), true), Destination, &["never replaced"]);
    }
    refused(Checkpoint::open(&folder), InvalidArgument, &["notes.gguf", "old.gguf"]);
    assert!(snapshot(&folder) == before);

    set_mode(&output, 0o600);
    export(&path, &output, true).unwrap();
    assert_eq!(Gguf::read(&output).tensors, base.fuse(lora().save()).unwrap().0.tensors);
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&output.metadata().unwrap()) & 0o777, 0o600);
    assert!(snapshot(&folder).keys().eq(before.keys()));
}

#[test]
fn a_file_that_is_cut_or_altered_is_refused_and_never_panics() {
    let mut file = Gguf::new("qwen2", &[]);
    file.set("x", array([text("a"), text("b")])).add("a", &Random(1).array(&[8], 1.0));
    let bytes = file.add("b", &Random(2).array(&[2, 4], 1.0)).bytes();
    open(&bytes).unwrap();
    for len in 0..bytes.len() {
        refused(open(&bytes[..len]), InvalidCheckpoint, &["not a whole GGUF file"]);
        let mut altered = bytes.clone();
        altered[len] ^= 0x81;
        assert!(open(&altered).is_err() || len >= 32);
    }
    let with =
        |at: usize, new: &[u8]| open(&[&bytes[..at], new, &bytes[at + new.len()..]].concat());
    refused(with(4, &[1]), Unsupported, &["version 1"]);
    refused(with(4, &[0, 0, 0, 3]), Unsupported, &["big-endian"]);
    refused(with(8, &[0xff; 8]), Limit, &["tensors"]);
    refused(with(16, &[0xff; 8]), Limit, &["keys"]);
    refused(with(24, &[0xff; 8]), Limit, &["one name"]);
    let name = bytes.windows(9).rposition(|it| it == text("b").1).unwrap() + 8;
    refused(with(name, b"a"), InvalidCheckpoint, &["duplicated"]);
    refused(with(name + 21, &[99]), Unsupported, &["type 99"]);
    refused(with(name + 21, &[8]), InvalidCheckpoint, &["whole blocks"]);
    refused(with(name + 25, &[0]), InvalidCheckpoint, &["does not follow"]);

    let setting = |key, value| open(&file.clone().set(key, value).bytes());
    refused(setting("general.alignment", count(48)), InvalidCheckpoint, &["power of two"]);
    refused(setting("x", (0..9).fold(count(1), |it, _| array([it]))), Limit, &["nested"]);
    refused(setting("x", (9, [&[0; 4][..], &[0xff; 8]].concat())), Limit, &["items"]);
    refused(setting("general.type", text("adapter")), InvalidCheckpoint, &["wrong way round"]);
}

#[test]
fn stages_share_out_the_layers_and_the_tied_embedding() {
    let (mut file, folder) = (converted(&llama().tensors), Folder::new());
    file.add("rope_freqs.weight", &Random(1).array(&[4], 1.0));
    file.add("output_norm.weight", &Random(2).array(&[WIDTH], 1.0));
    let (want, _) = file.fuse(lora().save()).unwrap();
    let base = Checkpoint::open(file.save(&folder, "m.gguf")).unwrap();
    let fusion = Fusion::new().adapter(&Adapter::open(lora().save()).unwrap(), 1.0);
    for (index, others) in [["blk.1", "output_norm"], ["blk.0"; 2]].into_iter().enumerate() {
        let stage = Stage::split(base.catalog(), index, 2, Split::Even).unwrap();
        let map = fusion.clone().stage(stage).plan(base.catalog()).unwrap().load(&base).unwrap();
        let own =
            want.tensors.iter().filter(|(name, _)| !others.iter().any(|it| name.starts_with(it)));
        assert!(
            map.iter()
                .map(|(name, it)| (name, it.bytes()))
                .eq(own.map(|(name, it)| (&**name, &*it.bytes)))
        );
    }
}

#[test]
fn a_quantized_weight_keeps_its_type_or_becomes_f16_on_request() {
    let (mut base, mut draft, key) =
        (converted(&llama().tensors), Draft::peft(json!({})), "blk.0.attn_q.weight");
    base.tensors.insert(key.into(), Stored::q8_0(&base.get(key)));
    base.set("general.file_type", count(7));
    let want = base.get(key).plus(1.5, &swapped(&draft.linear(Q, [WIDTH, WIDTH]), [4, 2, 4, 1]));
    let fusion = Fusion::new().adapter(&Adapter::open(draft.save()).unwrap(), 1.0);

    let (kept, _) = base.fuse_with(fusion.clone()).unwrap();
    assert_eq!((kept.tensors[key].type_id, &kept.metadata["general.file_type"]), (8, &count(7)));
    for (got, want) in kept.get(key).values.chunks(32).zip(want.values.chunks(32)) {
        let step = want.iter().fold(0.0, |most, it| it.abs().max(most)) / 127.0;
        assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() <= 1.5 * step));
    }
    let (dense, _) = base.fuse_with(fusion.dequantize(true)).unwrap();
    assert_eq!((dense.tensors[key].type_id, &dense.metadata["general.file_type"]), (1, &count(1)));
    assert_rounded(&dense.tensors[key].tensor(), &want);
}

#[test]
fn mxfp4_becomes_f16_unless_that_cannot_hold_it() {
    let (mut base, key) = (converted(&llama().tensors), "blk.0.attn_v.weight");
    let fusion = Fusion::new().adapter(&Adapter::open(lora().save()).unwrap(), 1.0);
    // Each row is one block, with sixteen values of 6 and sixteen of -0.5, times its scale.
    let mut dequantized = |exponent: u8| {
        let bytes = [&[127 + exponent][..], &[0x97; 16]].concat().repeat(16);
        base.tensors.insert(key.into(), Stored { type_id: 39, shape: vec![16, WIDTH], bytes });
        base.fuse_with(fusion.clone().dequantize(true))
    };
    let (dense, _) = dequantized(1).unwrap();
    assert_eq!((dense.tensors[key].type_id, &dense.metadata["general.file_type"]), (1, &count(1)));
    assert_eq!(dense.get(key).values, [[12.0; 16], [-1.0; 16]].concat().repeat(16));
    refused(dequantized(20), NotFinite, &[key]);
}
