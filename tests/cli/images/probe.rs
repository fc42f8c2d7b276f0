//! `linear-probe`, against scikit-learn in `tests/reference/probe.py`.

use serde_json::Value;

use crate::harness::*;

fn reference(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(fixture(&format!("probe/{name}.json"))).unwrap()).unwrap()
}

#[test]
fn both_classifiers_match_scikit_learn_on_either_pooling() {
    for (flag, pooling) in [("", "class"), ("--pool mean", "mean")] {
        let result = Sandbox::new().json(&format!("linear-probe @encoders/dinov3 @probe/data --dtype f32 {flag}"));
        assert!(result["images"] == 60 && result["val_images"] == 30 && result["classes"] == 3, "{result}");
        for (name, tolerance) in [("knn_accuracy", 1e-12), ("linear_accuracy", 1e-12), ("linear_loss", 2e-3)] {
            assert_close(number(&result[name]), number(&reference("expected")[pooling][name]), tolerance);
        }
    }
}

#[test]
fn any_model_is_probed_on_folders_and_what_is_missing_is_named() {
    let sandbox = Sandbox::new();
    super::shards::write_classes(&sandbox);
    for model in ["vision/mae", "vision/rae", "latents/siglip", "vision/mae-layouts/encoder-only.pth"] {
        let result = sandbox.json(&format!("linear-probe @{model} images --val images/ --neighbours 1"));
        assert!(result["knn_accuracy"] == 1.0 && result["val_images"] == 10, "{model}: {result}");
    }
    sandbox.says("linear-probe @vision/mae images", 2, &["no validation split", "`--holdout`"]);
    sandbox.says("linear-probe @vision/mae @vision/images --holdout 1", 2, &["a folder for each class"]);
    sandbox.says("linear-probe @latents/siglip images --holdout 2 --pool class", 2, &["no class token"]);
}

#[test]
#[ignore = "needs the Hub and the shared data"]
fn the_released_dinov2_classifies_the_flowers_as_in_scikit_learn() {
    let result = Sandbox::new().json(&format!("linear-probe facebook/dinov2-small {} --dtype f32", shared("photos")));
    eprintln!("{result}");
    // The JPEG decoders differ a little, which may cost one of the hundred images.
    for (name, tolerance) in [("knn_accuracy", 0.011), ("linear_accuracy", 0.011), ("linear_loss", 0.005)] {
        assert_close(number(&result[name]), number(&reference("hub")[name]), tolerance);
    }
}
