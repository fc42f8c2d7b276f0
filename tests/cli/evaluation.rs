//! Streaming evaluation.

use sconce::models::source::Hub;
use sconce::models::vision::Blueprint;
use sconce::runtime::stream::Limits;
use sconce::runtime::{Precision, Rng};
use sconce::train::Evaluator;
use sconce::train::data::{Dataset, Image};
use serde_json::Value;

use crate::harness::*;

const METRICS: [&str; 6] = ["loss", "psnr", "ssim", "mse", "mae", "r2"];

/// Writes the same random images as a folder and as `all.npy`.
pub fn write_images(sandbox: &Sandbox, count: usize) {
    let mut rng = Rng::new(3);
    let all: Vec<u8> = (0..count * 768).map(|_| rng.bits() as u8).collect();
    sandbox.write("all.npy", npy("|u1", &format!("({count}, 16, 16, 3)"), &all));
    std::fs::create_dir(sandbox.path("images")).unwrap();
    for (index, pixels) in all.chunks(768).enumerate() {
        Image::new(16, 16, pixels.into()).unwrap().save_png(sandbox.path(&format!("images/{index:03}.png"))).unwrap();
    }
}

#[track_caller]
fn assert_same_metrics(got: &Value, expected: &Value) {
    METRICS.iter().for_each(|name| assert_close(number(&got[name]), number(&expected[name]), 1e-5));
}

#[test]
fn metrics_depend_on_neither_the_batch_nor_the_source() {
    let sandbox = Sandbox::new();
    write_images(&sandbox, 45);
    for model in ["mae", "rae"] {
        let automatic = sandbox.json(&format!("eval @vision/{model} images --dtype f32"));
        for (data, batch, used) in [("images", 1, 1), ("images", 7, 7), ("all.npy", 10_000_000, 45)] {
            let result = sandbox.json(&format!("eval @vision/{model} {data} --batch {batch} --dtype f32"));
            assert_eq!((&result["images"], &result["batch"]), (&45.into(), &used.into()));
            assert_same_metrics(&result, &automatic);
        }
    }
    sandbox.says("eval @vision/mae images --batch 0", 2, &["batch"]);
}

#[test]
fn one_huge_batch_is_split_at_the_limit_that_binds_it() {
    let sandbox = Sandbox::new();
    write_images(&sandbox, 45);
    let (runtime, images) = (options(Precision::F32).open().unwrap(), Dataset::open(sandbox.path("all.npy")).unwrap());
    let model = Blueprint::open(&fixture("vision/mae"), &Hub::from_env()).unwrap().load(&runtime).unwrap();
    let evaluate =
        |limits: Limits| serde_json::json!(Evaluator::new(&model).batch(1 << 30).limits(limits).run(&images).unwrap());
    let real = Limits::of(runtime.device()).unwrap();
    for (limits, name) in [
        (real.clone().max_grid_slots(11), "grid"),
        (real.clone().max_elements(20_000), "indexing"),
        (real.clone().max_free_bytes(300_000), "memory"),
    ] {
        let result = evaluate(limits);
        assert!(result["bound_by"] == name && number(&result["batch"]) < 45.0, "{result}");
        assert_same_metrics(&result, &evaluate(real.clone()));
    }
}

#[test]
fn saved_files_hold_every_image_and_a_damaged_one_is_named() {
    let sandbox = Sandbox::new();
    write_images(&sandbox, 15);
    sandbox.write("images/007.png", &std::fs::read(sandbox.path("images/007.png")).unwrap()[..200]);
    let result = sandbox.json("eval @vision/rae images --save-npz out.npz --csv out.csv --worst worst.png");
    assert!(result["images"] == 14 && result["skipped"][0]["path"].as_str().unwrap().ends_with("007.png"), "{result}");

    sandbox.json("reconstruct @vision/rae images --out pictures");
    std::fs::remove_file(sandbox.path("pictures/sheet.png")).unwrap();
    assert_eq!(pixels(sandbox.path("out.npz")), pixels(sandbox.path("pictures")));
    assert_eq!(std::fs::read_to_string(sandbox.path("out.csv")).unwrap().lines().count(), 15);
    assert!(Image::open(sandbox.path("worst.png")).is_ok());

    sandbox.says("eval @vision/rae images --strict", 2, &["007.png"]);
    sandbox.says("eval @vision/rae out.npz --save-npz out.npz", 2, &["overwritten"]);
}
