//! Files that must be refused, each for the right reason.

use std::io::{Cursor, Write};

use super::*;
use crate::weights::torch::pickle::op;
use crate::weights::torch::write::{global, integer, text, tuple};

pub fn open_bytes(bytes: &[u8]) -> Result<WeightFile> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    WeightFile::open(file.path())
}

/// A PyTorch file with this pickle, and one storage.
pub fn archive(pickle: &[u8], storage: &[u8]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, data) in [("a/data.pkl", [&[op::PROTO, 2], pickle, &[op::STOP]].concat()), ("a/data/0", storage.into())]
    {
        zip.start_file(
            name,
            zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored),
        )
        .unwrap();
        zip.write_all(&data).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

/// The pickle of a view of that storage as `i16`.
pub fn tensor(offset: usize, shape: &[usize], strides: &[usize]) -> Vec<u8> {
    let id = tuple([text("storage"), global("torch", "ShortStorage"), text("0"), text("cpu"), integer(0)]);
    let counts = |counts: &[usize]| tuple(counts.iter().copied().map(integer));
    let arguments = tuple([id, vec![op::BINPERSID], integer(offset), counts(shape), counts(strides)]);
    [global("torch._utils", "_rebuild_tensor"), arguments, vec![op::REDUCE]].concat()
}

fn safetensors(header: &str) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()
}

#[test]
fn other_kinds_of_file_are_named() {
    let cases: [(&[u8], _); 8] = [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"GGUF\x03\0\0\0", "GGUF"),
        (b"{\"model_type\": \"vit_mae\"}", "not a shard index"),
        (b"\x80\x04}.", "torch.save did not write"),
        (b"plain text", "not a safetensors file"),
        (b"\xff\xff\xff\xff\xff\xff\xff\xff{\"a\"", "header claims"),
    ];
    for (bytes, expected) in cases {
        assert_refused(open_bytes(bytes), expected);
    }
    assert_refused(WeightFile::open(fixture("absent.pt")), "absent.pt");
}

#[test]
fn tensors_that_cannot_be_read_are_not_passed_over() {
    for (name, expected) in [
        ("object.pt", "the tensors inside an object of class argparse.Namespace"),
        ("sparse.pt", "adjacency: only plain, dense tensors"),
        ("negated.pt", "pending negation"),
        ("expanded.pt", "huge: it expands 4 stored bytes"),
    ] {
        assert_refused(WeightFile::open(fixture("refused").join(name)), expected);
    }
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    for name in ["zip2.pt", "legacy5.pt", "python2.pt", "types.safetensors"] {
        let bytes = fs::read(fixture("readable").join(name)).unwrap();
        for length in (9..bytes.len()).rev().step_by(bytes.len() / 100) {
            assert_refused(open_bytes(&bytes[..length]), "truncated");
        }
    }
}

#[test]
fn bombs_are_refused() {
    let one = tensor(0, &[1], &[1]);
    let doubled = |seed: &[u8], times| [seed, &[op::DUP, op::TUPLE1 + 1].repeat(times)].concat();
    let clash = [vec![op::MARK], text("a.0"), one.clone(), text("a"), tuple([one.clone()]), vec![op::DICT]].concat();
    let cases = [
        ([vec![op::EMPTY_LIST], vec![op::TUPLE1; 200_000]].concat(), "nest more than"),
        (vec![op::EMPTY_LIST, op::DUP, op::APPEND], "contain themselves"),
        (doubled(&[op::NONE], 60), "absurdly many entries"),
        (doubled(&one, 60), "absurdly many entries"),
        (doubled(&tensor(0, &[1 << 24], &[0]), 10), "add up to"),
        (tensor(0, &[1 << 40], &[0]), "expands"),
        (tensor(0, &[0, 1 << 62, 1 << 62], &[0, 0, 0]), "absurdly large"),
        (tensor(0, &[1; 33], &[1; 33]), "33 dimensions"),
        (tensor(1 << 62, &[3], &[1 << 62]), "truncated"),
        ([&[op::BINBYTES8][..], &[0x7f; 8]].concat(), "ends early"),
        (clash, "two tensors are named \"a.0\""),
    ];
    for (pickle, expected) in cases {
        assert_refused(open_bytes(&archive(&pickle, &[0; 8])), expected);
    }
    let huge = r#"{"a":{"dtype":"F32","shape":[1099511627776],"data_offsets":[0,4398046511104]}}"#;
    assert_refused(open_bytes(&safetensors(huge)), "truncated");
    assert_refused(open_bytes(&safetensors(&"{\"a\":".repeat(100_000))), "header is invalid");
}

#[test]
fn a_call_in_a_pickle_is_not_made() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("made");
    let call = [global("os", "mkdir"), tuple([text(path.to_str().unwrap())]), vec![op::REDUCE]].concat();
    let file = open_bytes(&archive(&tuple([call, tensor(0, &[1], &[1])]), &[7, 0])).unwrap();
    assert_eq!((&*file.bytes("1").unwrap(), path.exists()), (&[7, 0][..], false));
}

#[test]
fn endless_training_arguments_are_refused_and_spoil_no_tensor() {
    let doubled = [&[op::NONE][..], &[op::DUP, op::TUPLE1 + 1].repeat(20)].concat();
    let namespace = |state: &[u8]| {
        let attributes = [&[op::MARK][..], &text("a"), state, &[op::DICT]].concat();
        [global("argparse", "Namespace"), vec![op::EMPTY_TUPLE, op::NEWOBJ], attributes, vec![op::BUILD]].concat()
    };
    for value in [doubled, vec![op::EMPTY_LIST, op::DUP, op::APPEND]] {
        let entries = [text("args"), namespace(&value), text("weight"), tensor(0, &[1], &[1])].concat();
        let file = open_bytes(&archive(&[vec![op::MARK], entries, vec![op::DICT]].concat(), &[7, 0])).unwrap();
        assert_refused(file.metadata_value("args"), "\"args\" is larger than");
        file.convert(tempdir().unwrap().path().join("out.safetensors")).unwrap();
    }
}
