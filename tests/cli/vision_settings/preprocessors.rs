//! `preprocessor_config.json` and `config.json`.

use serde_json::{Value, json};

use super::{copy_rae, masked_loss, reference};
use crate::harness::*;

/// The small ViT-MAE in `model`, with these settings of its preprocessor.
fn with_preprocessor(settings: &Value) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.edited_mae("model", |_, tensor| Some(tensor));
    sandbox.write("model/preprocessor_config.json", settings.to_string());
    sandbox
}

fn set_in_config(sandbox: &Sandbox, key: &str, value: Value) {
    let mut config: Value = serde_json::from_slice(&std::fs::read(sandbox.path("model/config.json")).unwrap()).unwrap();
    config[key] = value;
    sandbox.write("model/config.json", config.to_string());
}

#[test]
fn each_preprocessor_gives_transformers_loss_before_and_after_an_export() {
    let cases = reference()["processors"].as_array().unwrap().clone();
    assert!(cases.len() > 10);
    for case in cases {
        eprintln!("{case}");
        let sandbox = with_preprocessor(&case["settings"]);
        sandbox.json("export model exported");
        for model in ["model", "exported"] {
            assert_close(masked_loss(&sandbox, model, case["images"].as_str().unwrap()), number(&case["loss"]), 1e-5);
        }
    }
}

#[test]
fn a_processor_that_holds_the_image_processor_comes_first() {
    let case = &reference()["processors"][6];
    let sandbox = with_preprocessor(&json!({ "size": 16 }));
    sandbox.write("model/processor_config.json", json!({ "image_processor": case["settings"] }).to_string());
    assert_close(masked_loss(&sandbox, "model", "wide"), number(&case["loss"]), 1e-5);
}

#[test]
fn a_crop_and_a_rescale_survive_training() {
    let settings =
        json!({ "size": 18, "crop_size": 16, "rescale_factor": 0.01, "image_processor_type": "BitImageProcessor" });
    let sandbox = with_preprocessor(&settings);
    let decoder = "decoder = { width = 16, layers = 1, heads = 2 }";
    sandbox.write("encoder.toml", format!("[model]\nkind = 'mae'\nencoder.from = 'model'\n{decoder}"));
    sandbox.write("whole.toml", "model.from = 'model'");
    for run in ["encoder", "whole"] {
        let data = "--data @vision-settings/wide --set train.steps=1 --set train.batch=2";
        sandbox.json(&format!("train {run}.toml {data} --out {run}"));
        let loss = masked_loss(&sandbox, run, "wide");
        assert_eq!(masked_loss(&sandbox, &format!("{run}/checkpoints/step-00000001"), "wide"), loss);

        let path = format!("{run}/final/preprocessor_config.json");
        let written: Value = serde_json::from_slice(&std::fs::read(sandbox.path(&path)).unwrap()).unwrap();
        assert_eq!((&written["size"], &written["resample"]), (&json!({ "shortest_edge": 18 }), &json!(3)));
        sandbox.write(&path, settings.to_string());
        assert_close(masked_loss(&sandbox, run, "wide"), loss, 1e-6);
    }
}

#[test]
fn what_a_preprocessor_asks_for_in_vain_is_named() {
    let line = "eval model @vision-settings/wide";
    for (settings, cause) in [
        (json!({ "size": { "height": 24, "width": 22 } }), "`size`"),
        (json!({ "size": { "shortest_edge": 16, "longest_edge": 20 } }), "longest_edge"),
        (json!({ "size": { "shortest_edge": 16 } }), "`do_center_crop`"),
        (json!({ "size": 0, "do_center_crop": true, "crop_size": 16 }), "`size`"),
        (json!({ "do_resize": false }), "`do_resize`"),
        (json!({ "do_center_crop": true, "crop_size": 13 }), "`crop_size`"),
        (json!({ "do_pad": true, "pad_size": 20 }), "`pad_size`"),
        (json!({ "rescale_factor": 0 }), "`rescale_factor`"),
        (json!({ "image_mean": [0.5, 0.5] }), "`image_mean`"),
        (json!({ "image_processor_type": "ConvNextImageProcessor" }), "ConvNext"),
        (json!([16]), "preprocessor_config.json"),
    ] {
        with_preprocessor(&settings).says(line, 2, &[cause]);
    }
    with_preprocessor(&json!({ "crop_pct": 0.875 })).says(line, 0, &["`crop_pct` has no effect"]);
}

#[test]
fn a_configs_sizes_may_be_lists() {
    let case = &reference()["processors"][0];
    let sandbox = with_preprocessor(&case["settings"]);
    set_in_config(&sandbox, "image_size", json!([16, 16]));
    set_in_config(&sandbox, "patch_size", json!([4, 4.0]));
    assert_close(masked_loss(&sandbox, "model", "wide"), number(&case["loss"]), 1e-5);
    set_in_config(&sandbox, "image_size", json!([8, 32]));
    sandbox.says("eval model @vision/images", 2, &["`image_size` is [8,32]", "squares"]);
}

#[test]
fn a_preprocessor_that_rae_would_read_differently_is_refused() {
    let sandbox = Sandbox::new();
    copy_rae(&sandbox);
    sandbox.write("encoder/preprocessor_config.json", json!({ "rescale_factor": 0.01 }).to_string());
    sandbox.says("eval rae.yaml @vision/images", 2, &["`rescale_factor`", "RAE's own code"]);
}
