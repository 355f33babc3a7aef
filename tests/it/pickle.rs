//! `adapter_model.bin`: torch's zip and pickle, built here byte by byte.

use lorafuse::{Adapter, DType, ErrorKind, Fusion, ReadOptions, Result};

use crate::support::torch::{LEGACY, ORDERED_DICT, numbers, text, zip};
use crate::support::*;

const MODULE: &str = "model.layers.0.self_attn.v_proj";

/// A view of storage 0.
fn tensor(class: &str, offset: i32, shape: [i32; 2], strides: [i32; 2]) -> Vec<u8> {
    let class = format!("ctorch\n{class}Storage\n").into_bytes();
    let storage = [text("storage"), class, text("0"), text("cpu"), numbers(&[58])].concat();
    let parts: [&[u8]; 10] = [
        b"ctorch._utils\n_rebuild_tensor_v2\n((",
        &storage,
        b"tQ",
        &numbers(&[offset]),
        &numbers(&shape),
        b"\x86",
        &numbers(&strides),
        b"\x86\x89",
        ORDERED_DICT,
        b"tR",
    ];
    parts.concat()
}

/// An OrderedDict with a state, whose `b` is a Parameter.
fn state_dict(a: &[u8], b: &[u8]) -> Vec<u8> {
    let key = |factor| text(&format!("base_model.model.{MODULE}.lora_{factor}.weight"));
    let b = [b"ctorch._utils\n_rebuild_parameter\n", b, b"\x88", ORDERED_DICT, b"\x87R"].concat();
    [b"\x80\x02", ORDERED_DICT, b"q\x00(", &key("A"), a, &key("B"), &b, b"u}b."].concat()
}

/// Both factors share a storage: one spare value, `A [3, 12]`, then `B [7, 3]` by columns.
struct Case {
    model: Model,
    lora: Lora,
    pickle: Vec<u8>,
    storage: Vec<u8>,
}

impl Case {
    fn new(class: &str, dtype: DType) -> Self {
        let mut lora = Lora::new([(MODULE, [7, HIDDEN])], 3, 5);
        let (b, a) = lora.factors.get_mut(MODULE).unwrap();
        (*b, *a) = (Nd::of(&b.tensor(dtype)), Nd::of(&a.tensor(dtype)));
        let values = [vec![9.0], a.values.clone(), b.t().values].concat();
        let storage = Nd { shape: vec![58], values }.tensor(dtype).bytes().to_vec();
        let pickle =
            state_dict(&tensor(class, 1, [3, 12], [12, 1]), &tensor(class, 37, [7, 3], [1, 7]));
        Self { model: Model::llama(1, DType::F32), lora, pickle, storage }
    }

    fn f32() -> Self {
        Self::new("Float", DType::F32)
    }

    fn file(&self, pickle: &[u8]) -> Vec<u8> {
        zip(&[("data.pkl", pickle), ("byteorder", b"little"), ("data/0", &self.storage)])
    }

    fn read(&self, file: &[u8]) -> Result<Adapter> {
        Adapter::from_bytes(file, Some(&self.lora.peft_config().to_string()), &ReadOptions::new())
    }

    #[track_caller]
    fn assert_right(&self, adapter: &Adapter) {
        let fused = fuse_with(&self.model.save(), Fusion::new().adapter(adapter, 1.0)).unwrap();
        self.model.assert_fused(&fused, &self.lora.expected(&self.model, 1.0));
    }
}

#[test]
fn views_of_a_shared_storage_fuse_in_each_type_from_a_folder_or_bytes() {
    for (class, dtype) in [("Float", DType::F32), ("Half", DType::F16), ("BFloat16", DType::BF16)] {
        let (case, folder) = (Case::new(class, dtype), Folder::new());
        let file = case.file(&case.pickle);
        folder.write("adapter_config.json", case.lora.peft_config().to_string());
        case.assert_right(&Adapter::open(folder.write("adapter_model.bin", &file)).unwrap());
        case.assert_right(&case.read(&file).unwrap());
    }
}

#[test]
fn the_legacy_format_is_read_as_python_2_wrote_it() {
    let case = Case::f32();
    let pair = |factor, tensor: Vec<u8>| {
        let key = format!("base_model.model.{MODULE}.lora_{factor}.weight");
        [b"](U", &[key.len() as u8][..], key.as_bytes(), &tensor, b"e"].concat()
    };
    let a = pair("A", tensor("Float", 1, [3, 12], [12, 1]));
    let b = pair("B", tensor("Float", 37, [7, 3], [1, 7]));
    let pickle = [&b"ccollections\nOrderedDict\n]("[..], &a, &b, b"e\x85R."].concat();
    let file = [LEGACY, &pickle, b"]U\x010a.", &58_u64.to_le_bytes(), &case.storage].concat();
    case.assert_right(&case.read(&file).unwrap());
    refused(case.read(&file[..file.len() - 1]), ErrorKind::InvalidAdapter, &["truncated"]);
}

#[test]
fn any_other_global_is_refused_by_name() {
    let case = Case::f32();
    let on_stack = [text("decimal"), text("Decimal"), b"\x93.".to_vec()].concat();
    for pickle in [&b"\x80\x02cdecimal\nDecimal\n)R."[..], &on_stack] {
        refused(case.read(&case.file(pickle)), ErrorKind::Unsupported, &["decimal.Decimal"]);
    }
}

#[test]
fn other_files_in_its_place_are_named() {
    let case = Case::f32();
    let big = zip(&[("data.pkl", &case.pickle), ("byteorder", b"big"), ("data/0", &case.storage)]);
    refused(case.read(&big), ErrorKind::Unsupported, &["big-endian"]);
    let invalid =
        |file: &[u8], mention| refused(case.read(file), ErrorKind::InvalidAdapter, &[mention]);
    invalid(b"version https://git-lfs.github.com/spec/v1\n", "Git LFS");
    invalid(&case.file(&case.pickle)[..300], "truncated");
    invalid(&zip(&[("data.pkl", &case.pickle)]), "no data/0");
    invalid(&case.file(&[&b"}"[..], &text("epoch"), b"K\x03s."].concat()), "epoch is no tensor");
    invalid(&case.file(b"K\x03."), "not a dictionary");
    invalid(&case.file(b"}K\x01K\x03s."), "key that is no name");
    invalid(&case.file(b"0."), "operation 0x30");

    let mut compressed = case.file(&case.pickle);
    let directory = compressed.windows(4).position(|mark| mark == b"PK\x01\x02").unwrap();
    compressed[directory + 10] = 8;
    refused(case.read(&compressed), ErrorKind::Unsupported, &["compressed"]);
    let a = tensor("Float", 1, [3, 12], [12, 1]);
    let negated = [&a[..a.len() - 2], b"}tR"].concat();
    refused(case.read(&case.file(&state_dict(&negated, &a))), ErrorKind::Unsupported, &["negated"]);
    let (shape, at) = (
        [b"(", &numbers(&[1; 17])[..], b"t"].concat(),
        a.windows(2).position(|mark| mark == b"tQ").unwrap() + 7,
    );
    let deep = [&a[..at], &shape, &a[at + 11..]].concat();
    refused(case.read(&case.file(&state_dict(&deep, &a))), ErrorKind::Limit, &["16 axes"]);
}

#[test]
fn a_view_stays_in_its_storage_and_cannot_multiply_it() {
    let case = Case::f32();
    let with_b = |offset, shape, strides| {
        let a = tensor("Float", 1, [3, 12], [12, 1]);
        case.read(&case.file(&state_dict(&a, &tensor("Float", offset, shape, strides))))
    };
    with_b(37, [7, 3], [3, 1]).unwrap();
    refused(with_b(38, [7, 3], [3, 1]), ErrorKind::InvalidAdapter, &["past its storage"]);
    refused(with_b(37, [7, 3], [-3, 1]), ErrorKind::InvalidAdapter, &["damaged"]);
    refused(with_b(0, [1 << 30, 3], [0, 1]), ErrorKind::Limit, &["strided"]);
}

#[test]
fn a_huge_or_deeply_nested_pickle_meets_a_limit() {
    let case = Case::f32();
    let nested = [&b")"[..], &vec![0x85; 4_000_000], b"."].concat();
    refused(case.read(&case.file(&nested)), ErrorKind::Limit, &["4000000 operations"]);
    refused(case.read(&case.file(&vec![b'N'; 32_000_001])), ErrorKind::Limit, &["32000000 bytes"]);
}

#[test]
fn a_damaged_file_is_refused_or_gives_the_same_weights() {
    let case = Case::f32();
    let file = case.file(&case.pickle);
    for at in 0..file.len() {
        assert!(case.read(&file[..at]).is_err(), "cut at {at}");
        let mut flipped = file.clone();
        flipped[at] ^= 1 << (at % 8);
        if let Ok(adapter) = case.read(&flipped) {
            case.assert_right(&adapter);
        }
    }
}

#[test]
fn a_damaged_pickle_with_a_right_checksum_never_panics() {
    let case = Case::f32();
    for at in 0..case.pickle.len() {
        assert!(case.read(&case.file(&case.pickle[..at])).is_err(), "cut at {at}");
        for bit in 0..8 {
            let mut flipped = case.pickle.clone();
            flipped[at] ^= 1 << bit;
            let read = case.read(&case.file(&flipped)).and_then(|adapter| adapter.check_values());
            assert!(!read.is_err_and(|error| error.kind() == ErrorKind::Io), "bit {bit} of {at}");
        }
    }
}
