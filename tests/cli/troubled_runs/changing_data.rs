//! Images that go, come or change, during a run or before a resume.

use std::fs;
use std::time::Instant;

use sconce::train::data::Image;
use sconce::train::{LossInput, Progress, Run, config::Config};
use sconce_formats::sha256;
use serde_json::Value;

use super::{Background, copy_images, notes, wait_for};
use crate::harness::*;

/// Its rate is constant after the warm-up, so its losses do not depend on its length.
const RUN: &str =
    "train @vision/training.toml --set model.from=@vision/mae --data data --set optimizer.final_lr=0.003 --dtype f32";
const ENDLESS: &str = "--set train.steps=1000000 --set train.checkpoint_every=0 --out run";

fn start_and_wait_for_steps<'a>(sandbox: &'a Sandbox, settings: &str) -> Background<'a> {
    let run = Background::start(sandbox, sandbox.command(&format!("{RUN} {ENDLESS} {settings}")));
    wait_for(|| fs::read_to_string(sandbox.path("run/metrics.jsonl")).is_ok_and(|text| text.lines().count() > 2));
    run
}

/// Requires a checkpoint of the last step that was logged, and returns that step.
#[track_caller]
fn saved_step(sandbox: &Sandbox) -> usize {
    let step = sandbox.losses("run").len();
    assert!(sandbox.path(&format!("run/checkpoints/step-{step:08}")).is_dir(), "step {step} was not saved");
    step
}

#[test]
fn a_run_that_loses_its_validation_images_saves_and_resumes_to_the_same_result() {
    let sandbox = Sandbox::new();
    copy_images(&sandbox, "data/train", 4);
    copy_images(&sandbox, "data/val", 3);
    let run = start_and_wait_for_steps(&sandbox, "--set train.validate_every=30");
    fs::rename(sandbox.path("data/val"), sandbox.path("away")).unwrap();
    run.ends(2, &["validation", "saved the checkpoint", "--resume"]);
    let step = saved_step(&sandbox);

    fs::rename(sandbox.path("away"), sandbox.path("data/val")).unwrap();
    let length = format!("--set train.steps={}", step + 2);
    sandbox.says(&format!("train --out run --resume {length}"), 0, &[&format!("step {step}: validation loss")]);
    let expected = sandbox.json(&format!("{RUN} {length} --set train.validate_every=30 --out whole"));
    assert_eq!(sandbox.losses("run"), sandbox.losses("whole"));
    assert_eq!(sandbox.json("train --out run --resume")["best"], expected["best"]);
}

#[test]
fn a_run_that_loses_its_training_images_stops_and_saves_its_unchecked_steps() {
    for (kept, flags, cause) in [(1, "", "of the 300 training images are unreadable"), (0, "--strict", "strict")] {
        let sandbox = Sandbox::new();
        copy_images(&sandbox, "data", 300);
        copy_images(&sandbox, "fewer", kept);
        let run = start_and_wait_for_steps(&sandbox, &format!("--set train.check_every=0 {flags}"));
        fs::create_dir_all(sandbox.path("fewer")).unwrap();
        fs::rename(sandbox.path("data"), sandbox.path("all")).unwrap();
        fs::rename(sandbox.path("fewer"), sandbox.path("data")).unwrap();
        run.ends(2, &[cause, "saved the checkpoint"]);
        saved_step(&sandbox);
        assert!(!sandbox.path("run/final").exists());
    }
}

/// The config of a run on `data` whose steps after the first have no spot check.
fn unchecked_run(sandbox: &Sandbox) -> Config {
    let mut config = Config::from_file(fixture("vision/training.toml")).unwrap();
    config.model.from = Some(fixture("vision/mae"));
    config.data.train = Some(sandbox.path("data"));
    config.data.workers = 1;
    config.train.check_every = 0;
    config
}

#[test]
fn unchecked_steps_are_saved_only_if_a_spot_check_vouches_for_them() {
    for is_faulty in [false, true] {
        let sandbox = Sandbox::new();
        copy_images(&sandbox, "data", 4);
        let mut runtime = options(sconce::runtime::Precision::Bf16);
        if is_faulty {
            // In the third step.
            runtime = runtime.inject_fault("dtype=bf16,kind=wrong,site=decoder.*,after=180".parse().unwrap());
        }
        let mut saved = 0;
        let observer = |progress: Progress| match progress {
            Progress::Stepped { step, .. } if step.step == 6 => fs::remove_dir_all(sandbox.path("data")).unwrap(),
            Progress::Saved { checkpoint, .. } => {
                saved = checkpoint.to_str().unwrap().rsplit('-').next().unwrap().parse().unwrap();
            }
            _ => {}
        };
        let run = Run::new(unchecked_run(&sandbox), sandbox.path("run")).runtime(runtime).on_progress(observer);
        assert!(run.train().unwrap_err().to_string().contains("training images"));
        let report: Value = serde_json::from_slice(&fs::read(sandbox.path("run/runtime.json")).unwrap()).unwrap();
        assert_eq!(report["fallbacks"].as_array().unwrap().is_empty(), !is_faulty, "{report}");
        assert!(if is_faulty { saved <= 1 } else { saved == sandbox.losses("run").len() }, "saved step {saved}");
    }
}

#[test]
fn a_run_that_diverges_saves_nothing() {
    let sandbox = Sandbox::new();
    copy_images(&sandbox, "data", 4);
    let calls = std::sync::atomic::AtomicUsize::new(0);
    let loss = move |images: &LossInput| {
        let factor = if calls.fetch_add(1, std::sync::atomic::Ordering::Relaxed) < 15 { 1.0 } else { f64::NAN };
        (&images.reconstruction - &images.original)?.sqr()?.mean_all()? * factor
    };
    let mut config = unchecked_run(&sandbox);
    config.train.check_every = 1;
    let run = Run::new(config, sandbox.path("run")).runtime(options(sconce::runtime::Precision::F32)).loss(loss);
    assert!(run.train().unwrap_err().to_string().contains("diverged at step 16"));
    assert!(!sandbox.path("run/checkpoints").exists());
}

#[test]
fn unreadable_images_are_counted_up_to_a_limit_that_can_be_raised() {
    let sandbox = Sandbox::new();
    copy_images(&sandbox, "data/train", 30);
    copy_images(&sandbox, "data/val", 4);
    let damage = |name: &str| sandbox.write(&format!("data/{name}.png"), "damaged");
    (0..10).for_each(|index| damage(&format!("train/{index:05}")));
    damage("val/00000");
    let line = format!("{RUN} --set train.steps=8");
    let summary = String::from_utf8(sandbox.expect(&format!("{line} --out a"), 0).stdout).unwrap();
    assert!(summary.contains("30 for training and 4 for validation, 11 skipped"), "{summary}");

    damage("train/00010");
    sandbox.says(&format!("{line} --out b"), 2, &["more than 10 of the 30 training images", "data.max_unreadable"]);
    let result = sandbox.json(&format!("{line} --out c --set data.max_unreadable=0.4"));
    assert!(result["images"] == 30 && result["val_images"] == 4, "{result}");
    assert_eq!(result["skipped"].as_array().unwrap().len(), 12);
    damage("val/00001");
    sandbox.says(&format!("{line} --out d --set data.max_unreadable=0.4"), 2, &["more than 1 of the 4 validation"]);
}

#[test]
fn ten_times_the_unreadable_images_take_at_most_twelve_times_as_long() {
    let seconds = |count: usize| {
        let sandbox = Sandbox::new();
        copy_images(&sandbox, "data/train", 4);
        copy_images(&sandbox, "data/val", 1);
        for index in 0..count {
            fs::File::create(sandbox.path(&format!("data/val/empty-{index:06}.png"))).unwrap();
        }
        let start = Instant::now();
        let result = sandbox.json(&format!("{RUN} --set train.steps=1 --set data.max_unreadable=1 --out run"));
        assert_eq!(result["skipped"].as_array().unwrap().len(), count);
        start.elapsed().as_secs_f64()
    };
    // The small one on both sides, in case the machine's load changes.
    let [before, large, after] = [2_000, 20_000, 2_000].map(seconds);
    assert!(large <= 12.0 * before.max(after), "{large} s against {before} and {after}");
}

/// Makes the newest checkpoint one that has no fingerprints of contents.
fn drop_fingerprints(sandbox: &Sandbox) {
    let folder = sconce::train::checkpoint::newest(&sandbox.path("run")).unwrap();
    let path = folder.join("manifest.json");
    let mut manifest: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    manifest.as_object_mut().unwrap().remove("contents");
    fs::write(&path, manifest.to_string()).unwrap();
    fs::write(folder.join("manifest.sha256"), sha256(&path).unwrap()).unwrap();
}

#[test]
fn the_best_is_chosen_on_the_validation_images_that_a_resumed_run_has() {
    for has_fingerprints in [true, false] {
        let sandbox = Sandbox::new();
        copy_images(&sandbox, "data/train", 4);
        copy_images(&sandbox, "data/val", 2);
        let settings = "--set model.from=@vision/rae --set train.validate_every=2 --set train.patience=3";
        let before = sandbox.json(&format!("{RUN} {settings} --set train.steps=6 --out run"));
        if !has_fingerprints {
            drop_fingerprints(&sandbox);
        }
        assert!(!notes(&sandbox, "train --out run --resume").contains("changed"));
        // Far harder than the others, so that no later loss is as low as the best so far.
        let mut rng = sconce::runtime::Rng::new(0);
        for index in 0..6 {
            let pixels = (0..64 * 64 * 3).map(|_| if index % 2 == 0 { rng.bits() as u8 % 8 } else { 255 }).collect();
            Image::new(64, 64, pixels).unwrap().save_png(sandbox.path(&format!("data/val/new-{index}.png"))).unwrap();
        }
        let output = sandbox.expect("train --out run --resume --set train.steps=10 --json", 0);
        let result: Value = serde_json::from_slice(&output.stdout).unwrap();
        let best = number(&result["best"]["loss"]);
        assert!(best > number(&before["best"]["loss"]) && result["initial"].is_null(), "{result}");
        assert_eq!(number(&sandbox.json("eval run/final data/val --dtype f32")["loss"]), best);
        assert!(sandbox.figures("run", "val_loss")[3..].iter().all(|later| best <= *later));
        assert!(String::from_utf8(output.stderr).unwrap().contains("the validation images"));
    }
}

#[test]
fn moved_images_are_the_same_images_and_changed_ones_are_named() {
    let sandbox = Sandbox::new();
    copy_images(&sandbox, "data/train", 4);
    copy_images(&sandbox, "data/val", 2);
    let before = sandbox.json(&format!("{RUN} --set train.steps=2 --set data.val=data/val --out run"));
    fs::rename(sandbox.path("data"), sandbox.path("moved")).unwrap();
    let resume = "train --out run --resume --data moved --set data.val=moved/val";
    assert_eq!(sandbox.json(resume)["best"], before["best"]);

    Image::new(9, 9, vec![7; 243]).unwrap().save_png(sandbox.path("moved/train/00001.png")).unwrap();
    sandbox.says(resume, 0, &["the training images are not the ones", "some were replaced"]);
    copy_images(&sandbox, "moved/train", 6);
    sandbox.says(resume, 0, &["there were 4 and there are 6"]);
}

#[test]
fn a_run_that_began_on_all_splits_goes_on_with_them() {
    let sandbox = Sandbox::new();
    copy_images(&sandbox, "data/train", 4);
    copy_images(&sandbox, "data/validation", 3);
    let line = format!("{RUN} --split all --set train.steps=4 --set train.checkpoint_every=2");
    sandbox.json(&format!("{line} --out run"));
    let losses = sandbox.losses("run");
    // The first release took every split without being asked to.
    let config = fs::read_to_string(sandbox.path("run/run.toml")).unwrap();
    assert!(config.contains("split = \"all\"\n"), "{config}");
    sandbox.write("run/run.toml", config.replace("split = \"all\"\n", ""));
    fs::remove_dir_all(sandbox.path("run/checkpoints/step-00000004")).unwrap();
    drop_fingerprints(&sandbox);
    sandbox.says("train --out run --resume", 0, &["goes on with the same images"]);
    assert_eq!(sandbox.losses("run"), losses);
}
