//! Held-out images are not trained on, and the command says what it took for what.

use serde_json::Value;

use super::{EVAL, TRAIN, copy};
use crate::harness::{Sandbox, fixture};

fn with_images(names: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    copy(&sandbox, "twins/rgb.png", names);
    sandbox
}

/// Requires that training on `data` says `words`, and that its checkpoint counts `images`.
#[track_caller]
fn assert_trains_on(sandbox: &Sandbox, data: &str, images: usize, words: &[&str]) {
    let stderr = String::from_utf8(sandbox.expect(&format!("{TRAIN} {data} --out run"), 0).stderr).unwrap();
    assert_eq!(images_at(sandbox, 2), images, "{stderr}");
    assert!(words.iter().all(|word| stderr.contains(word)), "{words:?} are not all in:\n{stderr}");
    std::fs::remove_dir_all(sandbox.path("run")).unwrap();
}

/// The number of training images in the checkpoint of `step`.
fn images_at(sandbox: &Sandbox, step: usize) -> usize {
    let manifest = std::fs::read(sandbox.path(&format!("run/checkpoints/step-{step:08}/manifest.json"))).unwrap();
    let manifest: Value = serde_json::from_slice(&manifest).unwrap();
    manifest["data_fingerprint"].as_str().unwrap().split('-').next().unwrap().parse().unwrap()
}

#[test]
fn every_name_for_a_held_out_folder_is_held_out() {
    for (train, val) in [("train", "validation"), ("Train", "valid"), ("train", "test"), ("train2017", "val2017")] {
        let sandbox = with_images(&format!("data/{train}/a/0.png data/{train}/b/0.png data/{val}/a/0.png"));
        let words = [format!("training on `{train}`"), format!("validating on `{val}`")];
        assert_trains_on(&sandbox, "data", 2, &[&words[0], &words[1]]);
    }
}

#[test]
fn the_hubs_shards_are_told_apart_and_an_unused_one_is_not_opened() {
    let sandbox = with_images("hub/preview.png");
    let shards = ["train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001"];
    copy(&sandbox, "packed/snappy.parquet", &shards.map(|name| format!("hub/data/{name}.parquet")).join(" "));
    sandbox.write("hub/data/test-00000-of-00001.parquet", "not downloaded");
    assert_trains_on(&sandbox, "hub", 8, &["validating on `validation`", "not training on", "`test`", "preview.png"]);
}

#[test]
fn splits_are_found_in_shard_names_saved_dictionaries_and_archives() {
    let sandbox = Sandbox::new();
    copy(&sandbox, "packed/nested.tar", "shards/pets-train-000.tar shards/pets-train-001.tar shards/pets-val-000.tar");
    assert_trains_on(&sandbox, "shards", 8, &["validating on `val` (pets-val-000.tar)"]);
    assert_trains_on(&sandbox, "@datasets/splits/saved", 3, &["validating on `validation`"]);
    assert_trains_on(&sandbox, "@datasets/splits/pets.tgz", 3, &["validating on `val` (pets/val/)"]);
}

#[test]
fn a_split_may_be_links_to_folders_beside_it() {
    let sandbox = with_images("data/all/cat/0.png data/all/cat/1.png data/train/dog/0.png data/test/0.png");
    std::os::unix::fs::symlink("../all/cat", sandbox.path("data/train/cat")).unwrap();
    assert_trains_on(&sandbox, "data", 3, &["not training on `all`"]);
    assert_eq!(sandbox.json(&format!("{EVAL} data"))["images"], 4);
}

#[test]
fn classes_named_like_splits_are_trained_on_and_named() {
    let sandbox = with_images("data/bus/0.png data/train/0.png data/test_tube/0.png");
    assert_trains_on(&sandbox, "data", 3, &["training on all of", "`train`", "not a held-out split: test_tube/"]);
    copy(&sandbox, "twins/rgb.png", "data/test/0.png");
    sandbox.says(&format!("{TRAIN} data --out run"), 2, &["splits or classes", "--split all"]);
    assert_trains_on(&sandbox, "data --split all", 4, &["training on all of"]);
}

#[test]
fn lists_of_labels_are_not_splits_and_are_named() {
    let sandbox = with_images("data/images/0.png data/images/1.png data/images/2.png");
    let labels = std::fs::read(fixture("images/odd/captions.parquet")).unwrap();
    sandbox.write("data/train.parquet", &labels);
    sandbox.write("data/test.parquet", &labels);
    sandbox.write("data/meta/train_val_split.txt", "images/2.png val");
    sandbox.write("data/README.md", "---\nconfigs:\n- data_files:\n  - split: test\n    path: images/2.png\n---\n");
    assert_trains_on(&sandbox, "data", 3, &["trained on: README.md, meta/train_val_split.txt, test.parquet"]);
}

#[test]
fn validation_images_inside_the_training_folder_are_left_out() {
    let sandbox = with_images("data/a/0.png data/ab/0.png data/ab/1.png");
    assert_trains_on(&sandbox, "data --set data.val=data/a", 2, &["which is `data.val`"]);
}

#[test]
fn a_split_is_chosen_by_name_and_an_unknown_one_is_refused() {
    let sandbox = with_images("data/train/0.png data/validation/0.png data/validation/1.png data/test/0.png");
    assert_eq!(sandbox.json(&format!("{EVAL} data --split validation"))["images"], 2);
    assert_eq!(sandbox.json(&format!("{EVAL} data --split all"))["images"], 4);
    sandbox.says(&format!("{EVAL} data --split val"), 0, &["only this is read: `validation`"]);
    sandbox.says(&format!("{EVAL} data"), 0, &["all of data is read", "--split"]);
    assert_trains_on(&sandbox, "data --split validation", 2, &["training on `validation`"]);
    for command in [EVAL, TRAIN] {
        sandbox.says(&format!("{command} data --split extra"), 2, &["no split `extra`", "test, train, validation"]);
    }
    sandbox.says(&format!("{EVAL} data/test --split test"), 2, &["no split `test`"]);
}

#[test]
fn a_run_that_began_on_every_split_resumes_on_the_same_images() {
    // The first release took both folders, recorded no split, and did not see the Netpbm file.
    let sandbox = with_images("data/train/0.png data/train/1.png data/validation/0.png");
    sandbox.expect(&format!("{TRAIN} data --split all --out run"), 0);
    copy(&sandbox, "pictures/rgb.ppm", "data/train/2.ppm data/train/3.ppm");
    sandbox.says(&format!("{TRAIN} data --out run --resume --set train.steps=3"), 0, &["with the same images"]);
    assert_eq!(images_at(&sandbox, 3), 3);
    sandbox.says(&format!("{TRAIN} data --out run --resume --set train.steps=4 --split train"), 0, &["not the ones"]);
    assert_eq!(images_at(&sandbox, 4), 4);
}
