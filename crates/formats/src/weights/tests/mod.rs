//! Expected values come from `tests/reference/weights.py`.

mod damaged;
mod properties;

use std::fs;

use candle_core::DType;
use serde_json::Value;
use sha2::{Digest, Sha256};
use tempfile::tempdir;

use super::*;
use crate::ErrorKind;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/weights").join(name)
}

#[track_caller]
fn assert_refused<T: fmt::Debug>(result: Result<T>, expected: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == ErrorKind::Input && error.to_string().contains(expected), "{error:?} lacks {expected:?}");
}

/// Each tensor as the reference script describes it, sorted.
fn digests(file: &WeightFile) -> Vec<String> {
    let digest = |TensorInfo { name, dtype, shape, .. }: &TensorInfo| {
        let digest = Sha256::digest(file.bytes(name).unwrap());
        format!("{name} {dtype} {shape:?} {:016x}", u64::from_be_bytes(*digest.first_chunk().unwrap()))
    };
    let mut lines: Vec<_> = file.tensors().iter().map(digest).collect();
    lines.sort();
    lines
}

fn assert_equals_pytorch(folder: &Path, expected: &str, files: usize) {
    let expected: BTreeMap<String, Value> = serde_json::from_slice(&fs::read(fixture(expected)).unwrap()).unwrap();
    assert_eq!(expected.len(), files);
    for (name, expected) in expected {
        let file = WeightFile::open(folder.join(&name)).unwrap();
        let mut lines: Vec<String> = serde_json::from_value(expected["tensors"].clone()).unwrap();
        lines.sort();
        assert_eq!(digests(&file), lines, "{name}");
        assert!(file.tensors().iter().all(|info| info.saved_on.as_deref() == expected["saved_on"].as_str()), "{name}");

        let out = tempdir().unwrap();
        file.convert(out.path().join("model.safetensors")).unwrap();
        assert_eq!(digests(&WeightFile::open(out.path()).unwrap()), lines, "{name}, converted");
    }
}

#[test]
fn every_format_and_protocol_equals_pytorch() {
    assert_equals_pytorch(&fixture("readable"), "readable.json", 12);
    for (name, format) in
        [("zip4.pt", "pytorch-zip"), ("legacy4.pt", "pytorch-legacy"), ("types.safetensors", "safetensors")]
    {
        assert_eq!(serde_json::json!(WeightFile::open(fixture("readable").join(name)).unwrap().format()), format);
    }
}

#[test]
#[ignore = "needs the shared data"]
fn published_checkpoints_equal_pytorch() {
    let shared = PathBuf::from(std::env::var_os("SCONCE_SHARED").expect("SCONCE_SHARED is not set"));
    assert_equals_pytorch(&shared.join("data/torch_checkpoints"), "shared.json", 3);
}

#[test]
fn every_type_loads_with_its_values() {
    let file = WeightFile::open(fixture("readable/zip2.pt")).unwrap().under("types").unwrap();
    assert_eq!(file.tensors().len(), 16);
    let builder = file.var_builder(DType::F64, &Device::Cpu);
    for TensorInfo { name, dtype, .. } in file.tensors().iter().filter(|info| info.name != "c64") {
        assert_eq!(Some(file.load(name, &Device::Cpu).unwrap().dtype()), dtype.loads_as());
        let expected = match name.as_bytes() {
            b"bool" => [[0., 1., 1.], [1., 1., 1.]],
            [b'u', ..] => [[0., 1., 2.], [3., 4., 96.]],
            _ => [[0., 1., -2.], [3., -4., 96.]],
        };
        assert_eq!(builder.get((2, 3), name).unwrap().to_vec2::<f64>().unwrap(), expected, "{name}");
    }
    assert_refused(file.load("c64", &Device::Cpu), "no type for c64");
    assert_refused(StoredType::U64.tensor(&[0xff; 8], &[1], &Device::Cpu), "2^63");
    assert_refused(builder.get(6, "f32").map_err(Error::from), "has the shape [2, 3], and the model needs [6]");
    assert_refused(builder.get(6, "absent").map_err(Error::from), "no tensor named \"absent\"");
    assert_refused(file.under("f3"), "begins with \"f3.\"");
}

#[test]
fn training_arguments_are_read_as_plain_data() {
    for name in ["zip2.pt", "zip5.pt", "legacy2.pt", "legacy4.pt"] {
        let file = WeightFile::open(fixture("readable").join(name)).unwrap().under("model").unwrap();
        let expected = serde_json::json!({
            "lr": 0.1, "hidden": "<torch._utils._rebuild_tensor_v2>", "path": "<pathlib.PosixPath>",
        });
        assert_eq!(file.metadata_value("args").unwrap(), Some(expected), "{name}");
        assert_eq!(file.metadata_value("absent").unwrap(), None);
    }
}

#[test]
fn contiguous_tensors_are_borrowed_and_survive_a_load() {
    let file = WeightFile::open(fixture("readable/legacy2.pt")).unwrap();
    let Cow::Borrowed(row) = file.bytes("views.row").unwrap() else { panic!("a row is contiguous") };
    let loaded = file.load("views.row", &Device::Cpu).unwrap().to_vec1::<f32>().unwrap();
    assert_eq!(row, loaded.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>());
    assert_eq!(file.load("views.empty", &Device::Cpu).unwrap().dims(), [0, 3]);
}

/// The tensors of `check_written` in the reference script.
fn written_tensors() -> Vec<(String, Tensor)> {
    let types = WeightFile::open(fixture("readable/types.safetensors")).unwrap();
    let load = |name: &str| (name.to_owned(), types.load(name, &Device::Cpu).unwrap());
    let mut tensors = Vec::from(["f64", "f32", "f16", "bf16", "i64", "i32", "u32", "u8"].map(load));
    tensors.push(("transposed".into(), load("f32").1.t().unwrap()));
    tensors.push(("scalar".into(), Tensor::new(2.5f32, &Device::Cpu).unwrap()));
    tensors.push(("empty".into(), Tensor::zeros((0, 3), DType::F32, &Device::Cpu).unwrap()));
    tensors
}

#[test]
fn the_pytorch_writer_makes_the_file_that_pytorch_has_checked() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("written.pt");
    write_torch(&path, &written_tensors()).unwrap();
    if fs::read(&path).ok() != fs::read(fixture("written.pt")).ok() {
        panic!("written.pt has changed. Copy it from {:?} to the fixtures and run weights.py", folder.keep());
    }
}

#[test]
fn written_safetensors_are_aligned_and_carry_their_device() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("out.safetensors");
    write_safetensors(&path, &written_tensors(), &[("saved_on", "cuda:2")]).unwrap();
    let file = WeightFile::open(&path).unwrap();
    assert_eq!(digests(&file), digests(&WeightFile::open(fixture("written.pt")).unwrap()));
    assert_eq!(candle_core::safetensors::load(&path, &Device::Cpu).unwrap().len(), file.tensors().len());
    for info in file.tensors() {
        assert_eq!(info.saved_on.as_deref(), Some("cuda:2"));
        assert!(file.bytes(&info.name).unwrap().as_ptr().addr().is_multiple_of(info.dtype.size()));
    }
}

#[test]
fn writers_refuse_what_would_lose_data() {
    let folder = tempdir().unwrap();
    let (path, tensors) = (folder.path().join("out"), written_tensors());
    assert_refused(write_torch(&path, &[tensors[0].clone(), tensors[0].clone()]), "two tensors are named");
    assert_refused(write_safetensors(&path, &[("__metadata__".into(), tensors[0].1.clone())], &[]), "cannot hold");
    assert_refused(write_torch(folder.path(), &tensors), "not a regular file");
    assert_refused(write_torch(path.join("out"), &tensors), "folder does not exist");
    fs::write(&path, "abc").unwrap();
    assert_refused(WeightFile::open(fixture("written.pt")).unwrap().convert(&path), "already exists");
    assert_eq!(fs::read(&path).unwrap(), b"abc");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn shards_open_as_one_file_and_a_missing_one_is_named() {
    let (folder, tensors) = (tempdir().unwrap(), written_tensors());
    assert_refused(WeightFile::open(folder.path()), "none of model.safetensors");
    let open_with = |weight_map: Value| {
        let index = serde_json::json!({ "metadata": {}, "weight_map": weight_map });
        fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
        WeightFile::open(folder.path())
    };
    write_safetensors(folder.path().join("one"), &tensors[..3], &[]).unwrap();
    write_safetensors(folder.path().join("two"), &tensors[3..], &[]).unwrap();
    write_safetensors(folder.path().join("again"), &tensors[..1], &[]).unwrap();
    let whole = open_with(serde_json::json!({ "f64": "one", "u8": "two" })).unwrap();
    assert_eq!(digests(&whole), digests(&WeightFile::open(fixture("written.pt")).unwrap()));
    for (weight_map, expected) in [
        (serde_json::json!({ "f64": "one", "u8": "three" }), "shard three is missing"),
        (serde_json::json!({ "f64": "one", "u8": "one" }), "\"u8\" is not in one"),
        (serde_json::json!({ "f64": "again", "f32": "one" }), "in another shard"),
        (serde_json::json!({ "f64": "../one" }), "outside its folder"),
        (serde_json::json!({ "f64": "model.safetensors.index.json" }), "not a safetensors file"),
        (serde_json::json!({}), "no shards"),
    ] {
        assert_refused(open_with(weight_map), expected);
    }
}
