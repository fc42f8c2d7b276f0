//! Data-parallel training, over MPI on the CPU or over NCCL on the test device.

use std::fs;
use std::process::Command;

use sconce::models::source::Hub;
use sconce::models::vision::{Blueprint, Trainable};
use sconce::runtime::Precision;
use sconce::train::Trainer;
use sconce::train::config::Config;

use super::launcher::{Ranks, device, eventually};
use crate::evaluation::write_images;
use crate::harness::*;

const SHORT: &str = "--set train.steps=12 --json";

#[track_caller]
fn assert_follows(got: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(got.len(), expected.len());
    got.iter().zip(expected).for_each(|(got, expected)| assert_close(*got, *expected, tolerance * expected));
}

/// The losses of one rank in f32.
fn alone(sandbox: &Sandbox, line: &str) -> Vec<f64> {
    sandbox.expect(&format!("{line} --dtype f32 --out alone"), 0);
    sandbox.losses("alone")
}

fn steps_logged(sandbox: &Sandbox) -> usize {
    fs::read_to_string(sandbox.path("run/metrics.jsonl")).map_or(0, |text| text.lines().count())
}

#[test]
fn ranks_follow_one_ranks_losses_and_validation() {
    // Masks on even shares, and latent noise on uneven shares with a micro-batch.
    for (model, settings, size) in
        [("mae", "", 2), ("rae", "--set train.batch=7 --set train.micro_batch=2 --set model.latent_noise=0.8", 3)]
    {
        let sandbox = &Sandbox::new();
        let line = format!("{TRAIN} --set model.from=@vision/{model} --set train.steps=12 --dtype f32 {settings}");
        let expected = sandbox.json(&format!("{line} --out alone"));
        let ending = Ranks::start(sandbox, &line, &vec!["--out run --json"; size]).wait().says(0, &[]);
        assert_follows(&sandbox.losses("run"), &sandbox.losses("alone"), 1e-3);
        for validation in ["initial", "best"] {
            assert_follows(
                &[number(&ending.json()[validation]["loss"])],
                &[number(&expected[validation]["loss"])],
                1e-3,
            );
        }
        let sheet = |run| pixels(sandbox.path(&format!("{run}/sheets/step-00000000.png")));
        assert!(sandbox.path("run/final").is_dir() && sheet("run").len() == sheet("alone").len());
    }
}

#[test]
fn ranks_follow_one_rank_through_lpips_and_the_discriminator() {
    for (config, size) in [("paper", 2), ("options", 3)] {
        let (sandbox, line) = (&Sandbox::new(), format!("train @adversarial/{config}.toml"));
        let expected = alone(sandbox, &line);
        Ranks::start(sandbox, &line, &vec!["--dtype f32 --out run"; size]).wait().says(0, &[]);
        assert_follows(&sandbox.losses("run"), &expected, 1e-3);
        let [shared, alone] = ["run", "alone"].map(|run| sandbox.figures(run, "discriminator_loss"));
        assert!(alone.len() >= 8);
        assert_follows(&shared, &alone, 1e-3);
    }
}

/// Every checkpoint compares the ranks' weights, the heads' too, and ends the run if they differ.
#[test]
fn a_fault_in_one_ranks_discriminator_moves_every_rank() {
    let (sandbox, fault) = (&Sandbox::new(), "--inject-fault dtype=bf16,kind=nan,site=discriminator.*,after=900");
    let line = "train @adversarial/paper.toml --dtype bf16 --out run --json";
    let result = Ranks::start(sandbox, line, &["", fault]).wait().says(0, &["note: rank 1: "]).json();
    assert!(
        result["runtime"]["pinned"].as_array().unwrap().contains(&"discriminator.heads.0.conv2".into()),
        "{result}"
    );
    assert_eq!(sandbox.losses("run").len(), 10);
}

#[test]
fn a_fault_on_one_rank_moves_every_rank_to_its_policy() {
    for (fault, dtype, tolerance, notice) in [
        ("kind=error", "f32", 1e-3, "so all use f32"),
        // In the third step, which has no spot check.
        ("kind=wrong,site=decoder.*,after=180", "bf16", 2e-2, "goes back to its verified state"),
    ] {
        let sandbox = &Sandbox::new();
        let line = format!("{TRAIN} {SHORT} --set train.check_every=5");
        let (flags, expected) = (format!("--inject-fault dtype=bf16,{fault}"), alone(sandbox, &line));
        let ending = Ranks::start(sandbox, &format!("{line} --dtype bf16 --out run"), &["", &flags]).wait();
        let runtime = &ending.says(0, &["note: rank 1: ", notice]).json()["runtime"];
        assert!(runtime["pinned"].as_array().unwrap().contains(&"decoder.head".into()), "{runtime}");
        assert!(runtime["dtype"] == dtype && runtime["fallbacks"][0]["to"] == "f32", "{runtime}");
        assert_follows(&sandbox.losses("run"), &expected, tolerance);
    }
}

/// Each rank is this test again, and leaves its own weights in a file.
#[test]
fn a_fault_on_one_rank_leaves_all_weights_identical() {
    if sconce::train::Ranks::launched_as().is_some() {
        return train_as_a_rank().unwrap();
    }
    let sandbox = &Sandbox::new();
    let rank = |_| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "ranks::training::a_fault_on_one_rank_leaves_all_weights_identical"]);
        command
    };
    Ranks::launch(sandbox, (0..3).map(rank).collect(), true).wait().says(0, &[]);
    let read = |name: &str| fs::read(sandbox.path(name)).unwrap();
    assert!(read("0.weights") == read("1.weights") && read("0.weights") == read("2.weights"));
    assert!(read("0.weights") != read("0.initial"));
}

fn train_as_a_rank() -> sconce::Result<()> {
    let config = Config::from_file(fixture("vision/training.toml"))?;
    let (ranks, mut options) =
        (sconce::train::Ranks::for_training(&config)?, options(Precision::Bf16).device(device().parse()?));
    if ranks.rank() == 1 {
        options = options.inject_fault("dtype=bf16,kind=nan,site=decoder.blocks.0.*,after=120".parse()?);
        options = options.inject_fault("dtype=bf16,kind=wrong,site=encoder.*,after=500".parse()?);
    }
    let runtime = ranks.open_runtime(options)?;
    let model = Blueprint::open(&fixture("vision/mae"), &Hub::from_env())?.build(&runtime, Trainable::Everything, 0)?;
    let save = |name: &str| {
        let bytes: Vec<u8> = floats(model.weights().trained()).into_iter().flat_map(f32::to_le_bytes).collect();
        fs::write(format!("{}.{name}", ranks.rank()), bytes).unwrap();
    };
    save("initial");
    let (mut trainer, share) = (Trainer::on_ranks(model.clone(), &config, 20, &ranks)?, ranks.share(4));
    let images = pixels(fixture("vision/images"));
    (0..10).try_for_each(|_| trainer.step(&images[768 * share.start..768 * share.end], true).map(drop))?;
    let pinned = runtime.report().pinned;
    assert!(["decoder.blocks.0.mlp.fc1", "encoder.patch_embed"].iter().all(|path| pinned.contains(&path.to_string())));
    save("weights");
    Ok(())
}

#[test]
fn ranks_that_do_not_agree_on_the_run_are_refused() {
    let sandbox = &Sandbox::new();
    sandbox.edited_mae("other", |_, tensor| (tensor * 1.5).ok());
    write_images(sandbox, 4);
    for (flags, code, cause) in [
        (["", "--seed 1"], 2, "the config of rank 1"),
        (["", "--set data.train=images"], 2, "other training images"),
        (["--set train.batch=1"; 2], 2, "no image"),
        (["", "--set model.from=other"], 1, "the weights of rank 1"),
    ] {
        Ranks::start(sandbox, &format!("{TRAIN} --out run"), &flags).wait().says(code, &[cause]);
    }
}

#[test]
fn a_run_goes_on_at_any_number_of_ranks_after_a_crash() {
    let sandbox = &Sandbox::new();
    let line = format!("{TRAIN} {SHORT} --set train.checkpoint_every=2");
    let (expected, crash) = (alone(sandbox, &line), "--inject-fault dtype=f32,kind=crash,after=250");
    let ending = Ranks::start(sandbox, &format!("{line} --dtype f32 --out run --rank-timeout 60"), &["", crash]);
    ending.wait().says(1, &["rank 1: the job crashed", "--resume"]);
    let first = steps_logged(sandbox);
    sandbox.says(&format!("train --out run --resume --restarts 0 {crash}"), 1, &["crashed"]);
    assert!((2..steps_logged(sandbox)).contains(&first) && steps_logged(sandbox) < 12);
    Ranks::start(sandbox, "train --out run --resume", &["", "", ""]).wait().says(0, &["resuming from"]);
    assert_follows(&sandbox.losses("run"), &expected, 1e-3);
}

#[test]
fn one_ranks_signal_stops_all_at_a_checkpoint_and_a_kill_ends_the_job() {
    let sandbox = &Sandbox::new();
    let line = format!("{TRAIN} --set train.steps=1000000 --out run --resume --rank-timeout 60");
    let after_a_step = |signal| {
        let (before, ranks) = (steps_logged(sandbox), Ranks::start(sandbox, &line, &["--json"; 2]));
        eventually(|| (steps_logged(sandbox) > before).then_some(()));
        ranks.signal(1, signal);
        ranks.wait()
    };
    let stopped = after_a_step(libc::SIGTERM).says(1, &[]).json();
    let checkpoint = format!("run/checkpoints/step-{:08}", number(&stopped["steps"]));
    assert!(stopped["interrupted"] == true && sandbox.path(&checkpoint).is_dir(), "{stopped}");

    let killed = after_a_step(libc::SIGKILL);
    // By `mpirun`, or without a launcher by rank 0.
    let told = ["signal 9", "error: "].iter().any(|words| killed.stderr.contains(words));
    assert!(killed.code != Some(0) && told, "{}", killed.stderr);
}

#[test]
fn a_rank_that_hangs_ends_the_job_after_the_timeout() {
    let sandbox = &Sandbox::new();
    let line = format!("{TRAIN} --out run --set runtime.rank_timeout=20");
    let ending = Ranks::start(sandbox, &line, &["", "--inject-fault dtype=all,kind=hang,after=250"]).wait();
    ending.says(1, &["has not answered for 20 s"]);
    assert!(steps_logged(sandbox) > 0);
}

#[test]
fn a_users_own_model_on_two_ranks_follows_one() {
    if crate::fit::serve_as_child() {
        return;
    }
    let sandbox = &Sandbox::new();
    let child = |run: &str| {
        let mut command =
            crate::fit::child("ranks::training::a_users_own_model_on_two_ranks_follows_one", &sandbox.path(run));
        command.env("SCONCE_TEST_DEVICE", device());
        command
    };
    assert!(child("alone").output().unwrap().status.success());
    Ranks::launch(sandbox, vec![child("shared"), child("shared")], true).wait().says(0, &[]);
    for name in ["loss", "val_mae", "val_r2"] {
        let [shared, alone] = ["shared", "alone"].map(|run| sandbox.figures(run, name));
        assert!(!alone.is_empty() && shared.len() == alone.len());
        shared.into_iter().zip(alone).for_each(|(shared, alone)| assert_close(shared, alone, 1e-5));
    }
}
