//! `encode` and `decode`.

use std::fs;

use sconce::candle::{Device, Tensor};
use sconce::runtime::weights::write_safetensors;
use sconce::train::data::{Dataset, Image};
use serde_json::{Value, json};

use super::read_shards;
use crate::harness::*;

/// Eleven images in two classes, of which the fourth is damaged.
pub fn write_classes(sandbox: &Sandbox) {
    let images = Dataset::open(fixture("latents/images.npy")).unwrap();
    for index in 0..11 {
        let path = sandbox.path(&format!("images/{}/{index:02}.png", if index < 5 { "cat" } else { "dog" }));
        images.load(index).unwrap().save_png(path).unwrap();
    }
    sandbox.write("images/cat/03.png", "damaged");
}

/// The names and bytes of the visible files in `folder`.
pub fn files(sandbox: &Sandbox, folder: &str) -> Vec<(String, Vec<u8>)> {
    let read = |entry: fs::DirEntry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap());
    let mut files: Vec<_> = sandbox.path(folder).read_dir().unwrap().map(|entry| read(entry.unwrap())).collect();
    files.retain(|(name, _)| !name.starts_with('.') && name != "sheet.png");
    files.sort();
    files
}

#[test]
fn decoding_the_latents_equals_reconstructing_at_any_size() {
    let sandbox = Sandbox::new();
    write_classes(&sandbox);
    for size in ["16", "8x24"] {
        // One image at a time, since a GPU rounds differently at each size of batch.
        sandbox.json(&format!(
            "encode @vision/rae images --out {size}/latents --shard-size 4 --image-size {size} --batch 1"
        ));
        assert_eq!(
            sandbox.json(&format!("decode @vision/rae {size}/latents --out {size}/decoded --batch 1"))["images"],
            10
        );
        sandbox.json(&format!("eval @vision/rae images --image-size {size} --batch 1 --save-npz {size}.npz"));
        assert!(pixels(sandbox.path(&format!("{size}/decoded"))) == pixels(sandbox.path(&format!("{size}.npz"))));
    }
    sandbox.json("reconstruct @vision/rae images --out drawn");
    let names = |folder| files(&sandbox, folder).into_iter().map(|(name, _)| name).collect::<Vec<_>>();
    assert_eq!(names("16/decoded"), names("drawn"));
}

#[test]
fn rows_have_their_names_labels_and_mirrors_in_the_datas_order() {
    let sandbox = Sandbox::new();
    write_classes(&sandbox);
    let result = sandbox.json("encode @vision/rae images --out latents --shard-size 4 --flip --dtype f32");
    assert_eq!(
        json!([result["images"], result["shards"], result["classes"], result["shape"]]),
        json!([10, 3, 2, [16, 4, 4]])
    );
    assert_eq!(read_shards(&sandbox, "latents", "labels").to_vec1::<i64>().unwrap(), [0, 0, 0, 0, 1, 1, 1, 1, 1, 1]);
    let index = fs::read_to_string(sandbox.path("latents/index.jsonl")).unwrap();
    let lines: Vec<Value> = index.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let fifth =
        json!({ "name": "dog/05.png", "label": 1, "class": "dog", "shard": "latents-00001.safetensors", "row": 1 });
    assert_eq!((lines.len(), &lines[4]), (10, &fifth));

    let image = Image::open(sandbox.path("images/dog/05.png")).unwrap();
    let mirrored = image.pixels().chunks(48).flat_map(|row| row.chunks(3).rev().flatten()).copied().collect();
    Image::new(16, 16, mirrored).unwrap().save_png(sandbox.path("mirrored.png")).unwrap();
    assert_eq!(sandbox.json("encode @vision/rae mirrored.png --out one --dtype f32")["classes"], Value::Null);
    let flipped = read_shards(&sandbox, "latents", "latents_flip").get(4).unwrap();
    assert_close(largest_difference(floats(&flipped), &floats(&read_shards(&sandbox, "one", "latents"))), 0.0, 1e-5);
}

#[test]
fn an_interrupted_job_resumes_to_the_same_files_and_only_the_same_job() {
    let sandbox = Sandbox::new();
    write_classes(&sandbox);
    let line = "encode @vision/rae images --out latents --shard-size 3";
    sandbox.json(line);
    let whole = floats(&read_shards(&sandbox, "latents", "latents"));
    let index = fs::read(sandbox.path("latents/index.jsonl")).unwrap();
    for name in ["index.jsonl", "latents-00003.safetensors"] {
        fs::remove_file(sandbox.path("latents").join(name)).unwrap();
    }
    sandbox.write("latents/latents-00000.safetensors", "cut short");
    sandbox.says("decode @vision/rae latents --out pictures", 2, &["has not finished"]);
    sandbox.says(line, 2, &["`--resume`"]);
    sandbox.says(&format!("{line} --resume --flip"), 2, &["another `--flip`"]);
    sandbox.says(&format!("{line} --resume --image-size 8"), 2, &["another model, size"]);
    sandbox.says("encode @vision/rae images/dog --out latents --shard-size 3 --resume", 2, &["other images"]);
    sandbox.says("encode @vision/rae images --out images", 2, &["not empty"]);

    let result = sandbox.json(&format!("{line} --resume"));
    assert!(result["resumed_shards"] == 2 && result["skipped"].as_array().unwrap().len() == 1, "{result}");
    assert_eq!(floats(&read_shards(&sandbox, "latents", "latents")), whole);
    assert_eq!(fs::read(sandbox.path("latents/index.jsonl")).unwrap(), index);

    let line = "decode @vision/rae latents --out pictures --batch 1";
    sandbox.json(line);
    let pictures = files(&sandbox, "pictures");
    fs::remove_file(sandbox.path("pictures/07.png")).unwrap();
    sandbox.says(line, 2, &["`--resume`"]);
    assert_eq!(sandbox.json(&format!("{line} --resume"))["resumed"], 9);
    assert!(files(&sandbox, "pictures") == pictures);
}

#[test]
fn statistics_attach_to_a_trained_model_and_latents_remember_them() {
    let sandbox = Sandbox::new();
    sandbox.json("export @vision/rae attached --latent-statistics @latents/stat.pt");
    crate::latents::assert_has_the_statistics(&sandbox, "attached/stat.pt");
    assert_eq!(sandbox.json("encode attached @latents/images.npy --out latents --dtype f32")["standardised"], true);
    let latents = read_shards(&sandbox, "latents", "latents");
    let [mean, square] = [latents.mean(0), latents.sqr().unwrap().mean(0)].map(|moment| floats(&moment.unwrap()));
    assert!(mean.iter().all(|mean| mean.abs() < 1e-4) && square.iter().all(|square| (square - 1.0).abs() < 1e-2));

    sandbox.says("decode @vision/rae latents --out pictures", 2, &["are standardised", "`--latent-statistics`"]);
    sandbox.json("decode @vision/rae latents --out pictures --latent-statistics @latents/stat.pt --dtype f32");
    sandbox.json("reconstruct @vision/rae @latents/images.npy --out drawn --dtype f32");
    std::fs::remove_file(sandbox.path("drawn/sheet.png")).unwrap();
    let [decoded, drawn] = ["pictures", "drawn"].map(|name| pixels(sandbox.path(name)).into_iter().map(f32::from));
    assert_close(largest_difference(decoded, &drawn.collect::<Vec<_>>()), 0.0, 1.0);
    sandbox.says("encode attached @vision/images --out other --image-size 8", 0, &["statistics", "left out"]);
}

#[test]
fn other_programs_latents_decode_or_are_refused_by_name() {
    const EXPECTED: &str = "latents/expected.safetensors";
    let sandbox = Sandbox::new();
    let by_patch = Tensor::from_vec(expected(EXPECTED, "drawn"), (2, 16, 16), &Device::Cpu).unwrap();
    let latents = by_patch.t().unwrap().reshape((2, 16, 4, 4)).unwrap();
    let bytes = |values: &[f32]| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
    sandbox.write("samples.npy", npy("<f4", "(2, 16, 4, 4)", &bytes(&floats(&latents))));
    write_safetensors(sandbox.path("samples.safetensors"), &[("latents".into(), latents)], &[]).unwrap();
    crate::latents::write_yaml(&sandbox, &fixture("latents/stat.pt"));
    for (file, out) in [("samples.npy", "a"), ("samples.safetensors", "b")] {
        sandbox.json(&format!("decode model.yaml {file} --out {out} --dtype f32"));
        super::assert_pictures(&sandbox, out, EXPECTED, "decoded");
        assert!(sandbox.path(out).join("samples-000001.png").exists());
    }
    for (shape, value, cause) in [
        ("(4, 4, 16)", 0.0, "16 channels"),
        ("(256,)", 0.0, "[N, C, h, w]"),
        ("(16, 4, 4)", f32::NAN, "row 0 holds NaN"),
    ] {
        sandbox.write("bad.npy", npy("<f4", shape, &bytes(&[value; 256])));
        sandbox.says("decode @vision/rae bad.npy --out bad", 2, &[cause]);
    }
    sandbox.says("decode @vision/mae samples.npy --out bad", 2, &["only an RAE"]);
}

#[test]
fn a_masked_encoder_leaves_zeros_where_it_saw_nothing() {
    let sandbox = Sandbox::new();
    sandbox.json("encode @vision/mae @vision/images --out whole");
    assert!(floats(&read_shards(&sandbox, "whole", "latents")).iter().all(|value| *value != 0.0));
    sandbox.json("encode @vision/mae @vision/images --out masked --mask-ratio 0.75");
    let hidden = read_shards(&sandbox, "masked", "mask").flatten_all().unwrap().to_vec1::<u8>().unwrap();
    let sizes = floats(&read_shards(&sandbox, "masked", "latents").abs().unwrap().sum(1).unwrap());
    assert_eq!(hidden.iter().filter(|hidden| **hidden == 1).count(), 4 * 12);
    assert!(hidden.iter().zip(sizes).all(|(hidden, size)| (*hidden == 1) == (size == 0.0)));
}

/// By `tests/reference/rae_latents.py`.
#[test]
#[ignore = "needs the Hub and the shared data"]
fn the_latents_equal_those_of_raes_own_code() {
    let sandbox = Sandbox::new();
    sandbox.json(&format!("encode {} {} --out latents --dtype f32", shared("rae/rae.yaml"), shared("rae/input.png")));
    let sampled = floats(&read_shards(&sandbox, "latents", "latents")).into_iter().step_by(37);
    let difference = largest_difference(sampled, &expected("latents/rae.safetensors", "latents"));
    eprintln!("the latents differ by {difference:e}");
    assert_close(difference, 0.0, 5e-4);
}
