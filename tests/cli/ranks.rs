//! Several processes that share a job. Evaluation needs no engine, and training needs MPI or NCCL.

mod launcher;
#[cfg(any(feature = "mpi", feature = "cuda"))]
mod training;

use std::fs;

use self::launcher::Ranks;
use crate::evaluation::write_images;
use crate::harness::*;
use crate::images::fid::FID;
use crate::images::read_shards;
use crate::images::shards::{files, write_classes};
use crate::latents::{EVAL_FULLY, assert_has_the_statistics};

#[test]
fn sharded_evaluation_counts_each_image_once_and_writes_the_same_files() {
    let sandbox = Sandbox::new();
    write_images(&sandbox, 23);
    sandbox.write("images/007.png", "damaged");
    for (model, batch, size) in [("mae", "--batch 3", 2), ("rae", "", 3), ("rae", "--batch 1", 5)] {
        let line = |name| {
            format!(
                "eval @vision/{model} images --dtype f32 {batch} --save-npz {name}.npz --csv {name}.csv --worst {name}.png"
            )
        };
        let expected = sandbox.json(&line("alone"));
        let ending = Ranks::start(&sandbox, &line("shared"), &vec!["--json"; size]).wait().says(0, &[]);
        let result = ending.json();
        assert!(result["images"] == 22 && result["skipped"] == expected["skipped"], "{result}");
        assert_eq!(ending.stderr.matches("007.png").count(), 1, "{}", ending.stderr);
        for name in ["loss", "psnr", "ssim", "mse", "mae", "r2"] {
            assert_close(number(&result[name]), number(&expected[name]), 1e-6);
        }
        let names = |file| {
            let text = fs::read_to_string(sandbox.path(file)).unwrap();
            text.lines().map(|line| line.split(',').next().unwrap().to_owned()).collect::<Vec<_>>()
        };
        assert_eq!(names("shared.csv"), names("alone.csv"));
        for [shared, alone] in [["shared.npz", "alone.npz"], ["shared.png", "alone.png"]] {
            let [shared, alone] = [shared, alone].map(|name| pixels(sandbox.path(name)).into_iter().map(f32::from));
            assert!(largest_difference(shared, &alone.collect::<Vec<_>>()) <= 1.0);
        }
    }
}

#[test]
fn the_frechet_distance_lpips_and_latent_statistics_are_sharded_too() {
    let sandbox = Sandbox::new();
    // The same batches on both sides, since a GPU rounds differently at each size.
    let line = format!("{EVAL_FULLY} --batch 6");
    let expected = sandbox.json(&line);
    let result = Ranks::start(&sandbox, &line, &["--json"; 3]).wait().says(0, &[]).json();
    for name in ["frechet_dinov2", "lpips"] {
        assert_close(number(&result[name]), number(&expected[name]), 1e-6 * number(&expected[name]));
    }
    let line = "latent-stats @vision/rae @latents/images.npy --out stat.pt --dtype f32";
    assert_eq!(Ranks::start(&sandbox, line, &["--json"; 3]).wait().says(0, &[]).json()["images"], 41);
    assert_has_the_statistics(&sandbox, "stat.pt");
}

#[test]
fn latents_pictures_and_fid_of_several_ranks_are_those_of_one() {
    let sandbox = Sandbox::new();
    write_classes(&sandbox);
    let run = |line: &str| {
        let alone =
            sandbox.json(&format!("{} --batch 1 --device {}", line.replace("OUT", "alone"), launcher::device()));
        let line = format!("{} --batch 1", line.replace("OUT", "shared"));
        [alone, Ranks::start(&sandbox, &line, &["--json"; 3]).wait().says(0, &[]).json()]
    };
    run("encode @vision/rae images --out OUT/latents --shard-size 3 --flip");
    for name in ["latents", "latents_flip"] {
        let [alone, shared] =
            ["alone/latents", "shared/latents"].map(|folder| floats(&read_shards(&sandbox, folder, name)));
        assert_close(largest_difference(shared, &alone), 0.0, 1e-5);
    }
    let index = |folder: &str| fs::read(sandbox.path(folder).join("latents/index.jsonl")).unwrap();
    assert!(index("alone") == index("shared"));
    run("decode @vision/rae alone/latents --out OUT/pictures");
    assert!(files(&sandbox, "alone/pictures") == files(&sandbox, "shared/pictures"));
    let [alone, shared] = run(&format!("eval @vision/rae @vision/images {FID}"));
    assert_close(number(&shared["fid"]), number(&alone["fid"]), 1e-5 * number(&alone["fid"]));
}

#[test]
fn more_ranks_than_images_evaluate_and_one_ranks_error_is_the_jobs() {
    let sandbox = Sandbox::new();
    write_images(&sandbox, 2);
    let line = "eval @vision/rae images --json";
    assert_eq!(Ranks::start(&sandbox, line, &["", "", ""]).wait().says(0, &[]).json()["images"], 2);
    Ranks::start(&sandbox, line, &["", "--seed 1"]).wait().says(2, &["rank 1 has other images, another seed"]);
    sandbox.write("images/001.png", "damaged");
    let ending = Ranks::start(&sandbox, line, &["--strict"; 2]).wait().says(2, &["rank 1: cannot read", "001.png"]);
    assert!(ending.json()["error"].is_string() && ending.stderr.matches("error:").count() == 1, "{}", ending.stderr);
}

#[test]
fn ranks_on_cpus_refuse_to_train_without_mpi() {
    let sandbox = Sandbox::new();
    let ranks = [0, 1].map(|_| sandbox.command(&format!("{TRAIN} --out run --device cpu")));
    Ranks::launch(&sandbox, ranks.into(), false).wait().says(2, &["torchrun started 2 ranks", "`mpirun`"]);
    assert!(!sandbox.path("run").exists());
}
