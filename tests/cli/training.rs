//! Whole runs.

use sconce::train::data::Image;

use crate::harness::*;

const FRESH_RAE: &str = "train @vision/training.toml --data @vision/images --set model.encoder.from=@vision/dinov2 --set model.image_size=16 \
    --set model.decoder={width=32,layers=1,heads=2,patch=4} --set optimizer.lr=1e-2 --set optimizer.ema=0";

#[test]
fn each_way_of_training_gains_and_leaves_what_it_promises() {
    let scratch = "train @vision/training.toml --data @vision/images --set model.kind=mae --set model.image_size=16 \
        --set model.encoder={width=16,layers=1,heads=2,patch=4} --set model.decoder={width=16,layers=1,heads=2}";
    let decoder_alone = format!("{TRAIN} --set model.freeze_encoder=true");
    for line in [TRAIN, &decoder_alone, scratch, FRESH_RAE] {
        let sandbox = Sandbox::new();
        let result = sandbox.json(&format!("{line} --out run"));
        assert!(number(&result["best"]["loss"]) < 0.9 * number(&result["initial"]["loss"]), "{line}: {result}");
        assert_eq!((&result["steps"], sandbox.losses("run").last()), (&20.into(), Some(&number(&result["loss"]))));
        assert_eq!(sandbox.json("eval run/final @vision/images")["loss"], result["best"]["loss"]);
        assert!(Image::open(sandbox.path("run/sheets/step-00000020.png")).is_ok());
        assert!(
            ["tensorboard", "runtime.json", "run.toml", "checkpoints/step-00000020"]
                .iter()
                .all(|name| sandbox.path("run").join(name).exists())
        );
    }
}

#[test]
fn a_run_depends_on_its_seed_and_not_on_its_workers() {
    let sandbox = Sandbox::new();
    let losses = |name: &str, extra: &str| {
        sandbox.json(&format!("{TRAIN} --set train.steps=5 --out {name} {extra}"));
        sandbox.losses(name)
    };
    let first = losses("a", "--set data.workers=1");
    assert_eq!(first, losses("b", "--set data.workers=3"));
    assert_ne!(first, losses("c", "--seed 1"));
}

#[test]
fn early_stopping_ends_with_the_best_weights() {
    let sandbox = Sandbox::new();
    // The rate climbs until it does harm.
    let settings = "--set train.steps=200 --set optimizer.warmup=200 --set optimizer.lr=2 --set train.validate_every=2 --set train.patience=3";
    let result = sandbox.json(&format!("{FRESH_RAE} {settings} --set train.keep_checkpoints=1 --out run"));
    assert_eq!(
        (&result["stopped_early"], number(&result["steps"])),
        (&true.into(), number(&result["best"]["step"]) + 6.0)
    );
    assert_eq!(sandbox.json("eval run/final @vision/images")["loss"], result["best"]["loss"]);
    let last =
        sandbox.json(&format!("eval run/checkpoints/step-{:08} @vision/images", result["steps"].as_u64().unwrap()));
    assert!(number(&last["loss"]) > number(&result["best"]["loss"]));
    assert_eq!(std::fs::read_dir(sandbox.path("run/checkpoints")).unwrap().count(), 2);
}

#[test]
fn bad_input_exits_2_names_the_cause_and_leaves_no_folder() {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("empty")).unwrap();
    sandbox.write("typo.toml", "[train]\nstpes = 3");
    sandbox.write("broken.toml", "[train\n");
    for (line, words) in [
        ("train --data nowhere".into(), &["nowhere", "not exist"][..]),
        ("train --data empty".into(), &["empty", "no images"]),
        ("train typo.toml".into(), &["typo.toml", "`train.steps`"]),
        ("train broken.toml".into(), &["broken.toml", "line 1"]),
        ("train missing.toml".into(), &["missing.toml"]),
        (format!("{TRAIN} --set train.batch=0"), &["train.batch"]),
        (format!("{TRAIN} --set model.mask_ratio=1"), &["mask ratio"]),
        (format!("{TRAIN} --pin-f32 decodr.*"), &["decodr.*", "matches no module"]),
        (format!("{TRAIN} --device cuda:7"), &["cuda:7", "cpu"]),
        (format!("{FRESH_RAE} --set model.decoder.heads=5"), &["5 heads"]),
    ] {
        sandbox.says(&format!("{line} --out run"), 2, words);
        assert!(!sandbox.path("run").exists(), "{line}");
    }
}

#[test]
fn a_run_is_never_overwritten() {
    let sandbox = Sandbox::new();
    sandbox.json(&format!("{TRAIN} --set train.steps=2 --out run"));
    let losses = sandbox.losses("run");
    sandbox.says(&format!("{TRAIN} --out run"), 2, &["already holds a run"]);
    assert_eq!(sandbox.losses("run"), losses);
    for folder in ["runs/training/final", "runs/training-2/final"] {
        assert_eq!(sandbox.json(&format!("{TRAIN} --set train.steps=1"))["model"], folder);
    }
}

#[test]
fn a_run_among_its_images_spares_them_and_its_config() {
    let sandbox = Sandbox::new();
    sandbox.write("photos/0.png", std::fs::read(fixture("vision/images/0.png")).unwrap());
    sandbox.json(
        "train @vision/training.toml --set model.from=@vision/mae --set train.epochs=8 --data photos --out photos/run",
    );
    assert_eq!((sandbox.losses("photos/run").len(), &sandbox.json("eval photos/run photos")["images"]), (2, &1.into()));
    sandbox.write("own/run.toml", "# mine");
    sandbox.says("train own/run.toml --out own", 2, &["overwritten"]);
}

#[test]
fn a_benchmark_prints_the_peers_figures() {
    let from_public_layers = Sandbox::new().json("bench nn --size S --batch 1 --steps 1");
    assert!(number(&from_public_layers["images_per_s"]) > 0.0 && number(&from_public_layers["loss"]).is_finite());
    let result = Sandbox::new().json("bench decoder --size S --batch 1 --steps 1");
    let flops =
        6.0 * 257.0 * (8.0 * (4.0 * 512.0 * 512.0 + 2.0 * 512.0 * 2048.0 + 2.0 * 257.0 * 512.0) + 2.0 * 768.0 * 512.0);
    assert_close(number(&result["images_per_s"]) * number(&result["ms_per_step"]), 1e3, 1e-6);
    assert_close(number(&result["tflops"]) * 1e12 / number(&result["images_per_s"]) / flops, 1.0, 0.01);
}

#[test]
fn a_benchmark_of_a_configured_model_claims_no_size() {
    let (sandbox, line) = (Sandbox::new(), "bench mae --steps 1 --set model.from=@vision/mae");
    assert_eq!(sandbox.json(line)["size"], "custom");
    sandbox.says(&format!("{line} --size XL"), 2, &["--size", "only one"]);
}
