use candle_core::quantized::gguf_file;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::*;
use crate::ErrorKind;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/qwen3");

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn key(name: &str, value_type: u32, value: &[u8]) -> Vec<u8> {
    [&string(name)[..], &value_type.to_le_bytes(), value].concat()
}

fn list(item_type: u32, len: u64, items: &[u8]) -> Vec<u8> {
    [&item_type.to_le_bytes()[..], &len.to_le_bytes(), items].concat()
}

fn tensor(name: &str, dims: [u64; 2], code: u32, offset: u64) -> Vec<u8> {
    let dims = dims.map(u64::to_le_bytes).concat();
    [&string(name)[..], &2u32.to_le_bytes(), &dims, &code.to_le_bytes(), &offset.to_le_bytes()].concat()
}

/// A version 2 file whose data is the bytes 0 to 99.
fn file(keys: &[Vec<u8>], tensors: &[Vec<u8>]) -> Vec<u8> {
    let counts = [tensors.len() as u64, keys.len() as u64].map(u64::to_le_bytes).concat();
    let mut bytes = [&b"GGUF\x02\0\0\0"[..], &counts, &keys.concat(), &tensors.concat()].concat();
    bytes.resize(bytes.len().next_multiple_of(32), 0);
    bytes.extend(0..100);
    bytes
}

fn sample() -> Vec<u8> {
    let keys = [
        key("signed", 3, &(-7i16).to_le_bytes()),
        key("float", 12, &0.1f64.to_le_bytes()),
        key("words", 9, &list(8, 2, &[string("é"), string("")].concat())),
        key("nested", 9, &list(9, 2, &[list(7, 2, &[1, 0]), list(7, 0, &[])].concat())),
    ];
    file(&keys, &[tensor("plain", [2, 3], 0, 0), tensor("blocks", [32, 2], 8, 32)])
}

fn open(bytes: &[u8]) -> Result<Gguf> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Gguf::open(&file)
}

#[test]
fn values_and_tensors_are_read() -> Result<()> {
    let gguf = open(&sample())?;
    assert_eq!(gguf.required("signed", Value::integer::<i32>)?, -7);
    assert_eq!(gguf.required("float", Value::float)?, 0.1);
    assert_eq!(gguf.required("words", |words| words.list(Value::string))?, ["é", ""]);
    assert_eq!(gguf.required("nested", |rows| rows.list(|row| row.list(Value::bool)))?, [vec![true, false], vec![]]);
    assert_eq!(gguf.optional("absent", Value::bool)?, None);
    assert!(gguf.optional("signed", Value::integer::<u32>).unwrap_err().to_string().contains("\"signed\""));
    let blocks = gguf.tensor("blocks").unwrap();
    assert_eq!((blocks.ggml_type, blocks.shape), (GgmlType::Q8_0, &[2, 32][..]));
    assert_eq!(blocks.bytes, Vec::from_iter(32..100));
    Ok(())
}

#[test]
fn real_files_read_as_in_candle() -> Result<()> {
    for name in ["bf16.gguf", "moe_q8_0.gguf", "q4_k_m.gguf"] {
        let gguf = Gguf::open(Path::new(FIXTURES).join(name))?;
        let mut file = File::open(gguf.path()).unwrap();
        let theirs = gguf_file::Content::read(&mut file)?;
        assert_eq!(gguf.metadata().count(), theirs.metadata.len());
        assert_eq!(gguf.tensors().count(), theirs.tensor_infos.len());
        for ours in gguf.tensors() {
            let tensor = theirs.tensor(&mut file, ours.name, &candle_core::Device::Cpu)?;
            assert_eq!(ours.shape, tensor.shape().dims());
            assert!(ours.bytes == &*tensor.data()?, "{ours:?}");
        }
    }
    Ok(())
}

#[test]
fn damage_is_named() {
    let deep = (0..100).fold(list(0, 0, &[]), |inner, _| list(9, 1, &inner));
    for (bytes, expected) in [
        (vec![], "not a GGUF file"),
        (b"GGUF\x01\0\0\0".to_vec(), "version 1"),
        (b"GGUF\0\0\0\x03".to_vec(), "big-endian"),
        (file(&[key("a", 9, &list(0, u64::MAX, &[]))], &[]), "cut short"),
        (file(&[key("a", 9, &deep)], &[]), "nested too deeply"),
        (file(&[key("a", 0, &[1]), key("a", 0, &[2])], &[]), "appears twice"),
        (file(&[key("general.alignment", 4, &[0; 4])], &[]), "power of two"),
        (file(&[], &[tensor("t", [1, 1], 99, 0)]), "ggml type 99"),
        (file(&[], &[tensor("t", [33, 1], 8, 0)]), "whole number of Q8_0 blocks"),
        (file(&[], &[tensor("t", [1, 1], 0, 4)]), "not a multiple of 32"),
        (file(&[], &[tensor("t", [1 << 32, 1 << 32], 0, 0)]), "cut short"),
        (file(&[], &[tensor("t", [9, 1], 0, 0), tensor("u", [1, 1], 0, 32)]), "overlap"),
    ] {
        let message = open(&bytes).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn every_truncation_is_refused() {
    let bytes = sample();
    assert!((0..bytes.len()).all(|len| Header::parse(&bytes[..len]).is_err()));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_file_is_refused_or_consistent(
        edits in prop::collection::vec((any::<Index>(), prop_oneof![0..14u8, Just(255), any::<u8>()], 1..9usize), 1..4),
    ) {
        let mut bytes = sample();
        for (index, byte, run) in edits {
            let start = index.index(bytes.len() - run);
            bytes[start..start + run].fill(byte);
        }
        match open(&bytes) {
            Err(error) => prop_assert_eq!(error.kind(), ErrorKind::Input),
            Ok(gguf) => {
                prop_assert_eq!(gguf.metadata().count(), gguf.parts[0].header.metadata.len());
                for Tensor { ggml_type, shape, bytes, .. } in gguf.tensors() {
                    let blocks = shape.iter().product::<usize>() / ggml_type.block_len();
                    prop_assert_eq!(bytes.len(), blocks * ggml_type.block_bytes());
                }
            }
        }
    }
}
