//! Settings that cannot be honoured or have no effect, and names that would steer a terminal.

use serde_json::Value;

use super::{copy_images, notes};
use crate::harness::*;

#[test]
fn a_moving_average_that_is_mostly_its_initial_weights_is_warned_of() {
    let sandbox = Sandbox::new();
    // 0.99 to the power of 20.
    let words = ["moving average is still 82% its initial weights", "optimizer.ema"];
    sandbox.says(&format!("{TRAIN} --set optimizer.ema=0.99"), 0, &words);
    assert!(!notes(&sandbox, TRAIN).contains("moving average"));

    sandbox.json(&format!("{TRAIN} --set optimizer.ema=0 --out run"));
    sandbox.says("train --out run --resume --set optimizer.ema=0.8 --set train.steps=22", 0, &["still 64%"]);
}

#[test]
fn a_batch_that_cannot_be_held_is_refused_by_name() {
    let sandbox = Sandbox::new();
    // Three quarters of a terabyte of pixels.
    let model = "--set model.encoder.from=@vision/dinov2 --set model.image_size=512 \
                 --set model.decoder={width=32,layers=1,heads=2,patch=64}";
    let line = format!("train @vision/training.toml --data @vision/images {model} --set train.batch=1000000 --out run");
    sandbox.says(&line, 2, &["`train.batch` is 1000000", "Lower it to"]);
    assert!(!sandbox.path("run").exists());
}

#[test]
fn a_large_batch_on_the_cpu_is_taken_in_micro_batches() {
    let result = Sandbox::new().json("bench mae --steps 1 --set model.from=@vision/mae --batch 300 --device cpu");
    assert_eq!(result["micro_batch"], 256);
}

#[test]
fn keys_without_effect_are_named() {
    let sandbox = Sandbox::new();
    let settings = "--set train.epochs=3 --set train.steps=2 --set lpips.start=1 --set discriminator.kernel=3 \
                    --set runtime.forget_pins=true --set train.patience=2 --set train.seed=1 --seed 2 --out run";
    let words = [
        "`train.epochs` has no effect",
        "`optimizer.warmup` is 4 updates and the run has 2",
        "`[lpips]` has no effect",
        "`[discriminator]` have no effect",
        "`runtime.forget_pins` has no effect",
        "`train.patience` judges by some of the training images",
        "`--set train.seed` has no effect",
    ];
    sandbox.says(&format!("{TRAIN} {settings}"), 0, &words);
    sandbox.says("train --out run --resume --set optimizer.lr=1", 0, &["has finished after 2 steps"]);
    let line =
        "train @adversarial/paper.toml --set train.steps=1 --set optimizer.warmup=1 --set optimizer.decay_end=1.0";
    sandbox.says(line, 0, &["`gan.start` is step", "`lpips.start` is step", "`optimizer.decay_end` is not after"]);
    assert!(!notes(&sandbox, TRAIN).contains("effect"));
}

#[test]
fn an_interval_that_is_a_small_share_of_a_short_run_is_one_step() {
    let sandbox = Sandbox::new();
    sandbox.json(&format!("{TRAIN} --set train.steps=4 --set train.validate_every=0.1 --out run"));
    assert_eq!(sandbox.figures("run", "val_loss").len(), 4);
}

#[test]
fn common_flags_that_a_command_cannot_use_are_named_or_refused() {
    let sandbox = Sandbox::new();
    sandbox.says("convert @vision/mae copy.safetensors --dtype f16", 2, &["--dtype"]);
    sandbox.says("export @vision/mae copy --dtype bf16", 2, &["--dtype"]);
    assert!(!sandbox.path("copy.safetensors").exists() && !sandbox.path("copy").exists());
    sandbox.says("--seed 1 inspect @vision/mae --pin-f32 x", 0, &["`--pin-f32`, `--seed` have no effect on `inspect`"]);
    sandbox.says(
        "generate @qwen3/tied --prompt a --max-tokens 1 --device-map cuda:0=cpu",
        0,
        &["`--device-map` has no"],
    );
    assert_eq!(notes(&sandbox, &format!("{EVAL} --seed 1 --strict --offline")), "");
}

#[test]
fn names_cannot_steer_the_terminal_and_json_keeps_them_exact() {
    const NAME: &str = "a\u{1b}[2J\u{9b}\u{202e}\r\nerror: b";
    const SHOWN: &str = r"a\u{1b}[2J\u{9b}\u{202e}\r\nerror: b";
    let sandbox = Sandbox::new();
    copy_images(&sandbox, "images", 1);
    sandbox.write(&format!("images/{NAME}.png"), "damaged");
    let run = |line: &str, arguments: &[&str]| sandbox.command(line).args(arguments).output().unwrap();
    for output in [
        run("eval @vision/mae images", &[]),
        run("inspect", &[NAME]),
        run("inspect @vision/mae", &[NAME]),
        run(&format!("{TRAIN} --set train.steps=1 --out"), &[NAME]),
    ] {
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(!text.contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r']) && text.contains(SHOWN), "{text:?}");
    }
    let result: Value = sandbox.json("eval @vision/mae images");
    assert_eq!(result["skipped"][0]["path"], format!("images/{NAME}.png"));
}
