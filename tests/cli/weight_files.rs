//! Weight files as other tools write them. Expected values come from `tests/reference/weight_objects.py`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use sconce::candle::{Device, Tensor};
use sconce::runtime::weights::{StoredType, WeightFile, write_safetensors};
use serde_json::{Value, json};

use crate::harness::{Sandbox, fixture};

fn read(name: &str) -> Vec<u8> {
    fs::read(fixture(&format!("weights/{name}"))).unwrap()
}

fn contents(path: impl AsRef<Path>) -> BTreeMap<String, (StoredType, Vec<usize>, Vec<u8>)> {
    let file = WeightFile::open(path).unwrap();
    let mut tensors = BTreeMap::new();
    for info in file.tensors() {
        tensors.insert(info.name.clone(), (info.dtype, info.shape.clone(), file.bytes(&info.name).unwrap().into()));
    }
    tensors
}

fn left_out(result: &Value) -> Vec<&str> {
    result["left_out"].as_array().unwrap().iter().map(|part| part["name"].as_str().unwrap()).collect()
}

/// Each variant must convert to exactly what PyTorch makes of it, and name what it leaves out.
#[track_caller]
fn assert_converts(family: &str, variants: &[&str], expected_left_out: &[&str]) {
    let expected = contents(fixture(&format!("weights/objects/{family}.safetensors")));
    for variant in variants {
        let sandbox = Sandbox::new();
        let result = sandbox.json(&format!("convert @weights/objects/{family}-{variant}.pt out.safetensors"));
        assert_eq!(contents(sandbox.path("out.safetensors")), expected, "{variant}");
        assert_eq!(left_out(&result), expected_left_out, "{variant}");
    }
}

fn write_weights(sandbox: &Sandbox, file: &str, tensor: &str, metadata: &[(&str, &str)]) {
    sandbox.write(file, "");
    let tensors = [(tensor.to_owned(), Tensor::new(&[1f32, 2.], &Device::Cpu).unwrap())];
    write_safetensors(sandbox.path(file), &tensors, metadata).unwrap();
}

/// `torch.save` names the folder in its archive after the file. This gives that folder another name.
fn with_stem(archive: &[u8], stem: &str) -> Vec<u8> {
    let field =
        |at: usize, width: usize| archive[at..at + width].iter().rev().fold(0, |n, &b| n * 256 + usize::from(b));
    let set = |bytes: &mut [u8], at: usize, width: usize, value: usize| {
        bytes[at..at + width].copy_from_slice(&value.to_le_bytes()[..width]);
    };
    // The zip64 end record, its locator, and the end record.
    let end = archive.len() - (56 + 20 + 22);
    let mut entries = Vec::new();
    let mut directory = Vec::new();
    let mut at = field(end + 48, 8);
    while at < end {
        let old_name = str::from_utf8(&archive[at + 46..][..field(at + 28, 2)]).unwrap();
        let name = format!("{stem}/{}", old_name.split_once('/').unwrap().1);
        let local = field(at + 42, 4);

        let mut header = archive[at..at + 46].to_vec();
        set(&mut header, 28, 2, name.len());
        set(&mut header, 42, 4, entries.len());
        directory.extend([&header, name.as_bytes()].concat());

        let mut header = archive[local..local + 30].to_vec();
        set(&mut header, 26, 2, name.len());
        // Padding, the data, and its descriptor.
        let rest = &archive[local + 30 + old_name.len()..][..field(local + 28, 2) + field(at + 24, 4) + 16];
        entries.extend([&header, name.as_bytes(), rest].concat());
        at += 46 + old_name.len();
    }
    let mut records = archive[end..].to_vec();
    set(&mut records, 40, 8, directory.len());
    set(&mut records, 48, 8, entries.len());
    set(&mut records, 56 + 8, 8, entries.len() + directory.len());
    set(&mut records, 76 + 12, 4, directory.len());
    set(&mut records, 76 + 16, 4, entries.len());
    [entries, directory, records].concat()
}

#[test]
fn a_file_saved_under_a_name_of_any_length_opens() {
    let sandbox = Sandbox::new();
    let saved = read("objects/checkpoint_best_epoch.pth");
    assert_eq!(with_stem(&with_stem(&saved, "a"), "checkpoint_best_epoch"), saved);
    let values: Vec<u8> = [0f32, 1., 2., 3., 4., 5.].into_iter().flat_map(f32::to_le_bytes).collect();
    let expected = BTreeMap::from([("weight".to_owned(), (StoredType::F32, vec![6], values))]);

    sandbox.json("convert @weights/objects/checkpoint_best_epoch.pth out.safetensors");
    assert_eq!(contents(sandbox.path("out.safetensors")), expected);
    for length in 1..=255 {
        sandbox.write("model.pt", with_stem(&saved, &"a".repeat(length)));
        assert_eq!(contents(sandbox.path("model.pt")), expected, "{length}");
    }
}

#[test]
fn a_whole_module_gives_its_state_dict() {
    assert_converts("module", &["legacy2", "zip2", "zip4"], &["frequencies", "cache"]);
    assert_converts("compiled", &["zip2"], &[]);
}

#[test]
fn a_module_inside_a_dict_is_converted_with_the_training_arguments() {
    assert_converts("nested", &["zip2"], &["epoch"]);
    let sandbox = Sandbox::new();
    sandbox.says("convert @weights/objects/nested-zip2.pt out.safetensors --strict", 0, &["left out \"epoch\""]);
    let args = WeightFile::open(sandbox.path("out.safetensors")).unwrap().metadata_value("args").unwrap();
    assert_eq!(args, Some(json!({ "norm_pix_loss": true, "mask_ratio": 0.5, "betas": [0.9, 0.95], "resume": null })));
}

#[test]
fn whole_dtensors_are_read() {
    assert_converts("dtensor", &["zip2", "zip4"], &[]);
    assert_converts("replicated", &["zip2"], &[]);
}

#[test]
fn tensors_saved_through_numpy_are_read() {
    assert_converts("numpy", &["legacy2", "zip2", "zip3", "zip5"], &[]);
    let first = &Sandbox::new().json("inspect @weights/objects/numpy-zip2.pt")["tensors"][0];
    assert_eq!(first["saved_on"], "xla:0");
}

#[test]
fn whatever_holds_tensors_and_is_left_out_is_named() {
    let sandbox = Sandbox::new();
    sandbox.write("in.pt", read("objects/left-out.pt"));
    let names = ["annotated", "ema\x1b[2J\n", "pair", "by_parameter", "storage", "history.0", "big_endian"];
    let result = sandbox.json("inspect in.pt");
    let tensors: Vec<_> = result["tensors"].as_array().unwrap().iter().map(|tensor| &tensor["name"]).collect();
    assert_eq!(tensors, ["weight", "annotated", "queue.0"]);
    assert_eq!(left_out(&result), names);

    sandbox.says("convert in.pt out.safetensors --strict", 2, &["\"pair\"", "--strict"]);
    assert!(!sandbox.path("out.safetensors").exists());
    for line in ["inspect in.pt", "convert in.pt out.safetensors"] {
        let stderr = String::from_utf8(sandbox.expect(line, 0).stderr).unwrap();
        assert!(
            stderr.contains("[2J") && stderr.contains("argparse.Namespace") && !stderr.contains('\x1b'),
            "{stderr}"
        );
        assert!(stderr.lines().all(|line| line.starts_with("note: left out")), "{stderr}");
    }
}

#[test]
fn other_weight_files_in_a_folder_are_named() {
    let sandbox = Sandbox::new();
    write_weights(&sandbox, "model/one.safetensors", "a", &[("step", "1")]);
    write_weights(&sandbox, "model/two.safetensors", "b", &[("step", "2")]);
    write_weights(&sandbox, "model/adapter_model.safetensors", "lora_A", &[]);
    let index = json!({ "weight_map": { "a": "one.safetensors", "b": "two.safetensors" } });
    sandbox.write("model/model.safetensors.index.json", index.to_string());
    assert_eq!(left_out(&sandbox.json("convert model out.safetensors")), ["step", "adapter_model.safetensors"]);
    assert_eq!(left_out(&sandbox.json("inspect model/one.safetensors")), [""; 0]);
}

#[test]
fn a_second_save_to_the_same_file_is_not_lost_in_silence() {
    let sandbox = Sandbox::new();
    sandbox.write("legacy.pt", read("readable/python2.pt").repeat(2));
    sandbox.says("inspect legacy.pt", 0, &["520 bytes after the end"]);
    sandbox.write("zip.pt", read("sharded/__0_0.distcp"));
    sandbox.says("inspect zip.pt", 2, &["several archives"]);
}

#[test]
fn one_rank_s_piece_is_refused_with_the_cure() {
    let sandbox = Sandbox::new();
    for (name, words) in [
        ("dtensor.pt", ["weight: it is sharded", "[2, 3] of a [4, 3]", "full_state_dict=True"]),
        ("partial.pt", ["weight: it is sharded", "Partial", "full_tensor()"]),
        ("sharded-tensor.pt", ["weight", "ShardedTensor", "full_state_dict=True"]),
        ("__0_0.distcp", ["sharded", "DCP", "dcp_to_torch"]),
        ("zero3.pt", ["module.head.weight", "ZeRO 3", "zero_to_fp32.py"]),
        ("zero-optimizer.pt", ["fp32_flat_groups", "ZeRO", "zero_to_fp32.py"]),
        ("model-parallel.pt", ["2 model-parallel shards", "DeepSpeed", "Merge"]),
    ] {
        sandbox.says(&format!("convert @weights/sharded/{name} out.safetensors"), 2, &words);
    }
    for (file, tensor, cure) in [
        ("fsdp.safetensors", "block._flat_param", "full_state_dict=True"),
        ("xla.safetensors", "_fsdp_wrapped_module._fsdp_shard_weight", "consolidate_sharded_ckpts"),
        ("shard-00001-model-00001-of-00001.safetensors", "weight", "consolidate_safetensors_files"),
    ] {
        write_weights(&sandbox, file, tensor, &[("DCP_SHARDING_INFO", "{}")]);
        sandbox.says(&format!("convert {file} out.safetensors"), 2, &[cure]);
    }
    assert!(!sandbox.path("out.safetensors").exists());
    assert_converts("zero2", &["zip2"], &["dp_world_size", "mp_world_size"]);
}

#[test]
fn a_sharded_folder_is_refused_with_the_cure() {
    for (file, cure) in [
        ("__0_0.distcp", "dcp_to_torch"),
        ("pytorch_model_fsdp_0/.metadata", "dcp_to_torch pytorch_model_fsdp_0"),
        ("zero_to_fp32.py", "DeepSpeed ZeRO"),
        ("bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", "zero_to_fp32.py"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write(&format!("saved/{file}"), "");
        sandbox.says("inspect saved", 2, &["sharded", cure]);
    }
}

#[test]
fn convert_does_not_ignore_a_dtype() {
    let sandbox = Sandbox::new();
    write_weights(&sandbox, "in.safetensors", "weight", &[]);
    sandbox.says("convert in.safetensors out.safetensors --dtype bf16", 2, &["--dtype bf16", "\"weight\" is f32"]);
    sandbox.says("--dtype f32 --device-map cuda:1=cpu convert in.safetensors out.safetensors", 0, &["--device-map"]);
    sandbox.says("inspect in.safetensors --dtype f16", 0, &["--dtype has no effect"]);
}
