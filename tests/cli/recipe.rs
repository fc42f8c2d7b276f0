//! Runs with LPIPS and a discriminator. The trainer's own tests hold their figures to PyTorch's.

use std::fs;

use crate::harness::*;

const PAPER: &str = "train @adversarial/paper.toml --dtype f32";
const FIGURES: [&str; 5] = ["loss", "lpips", "adaptive_weight", "discriminator_loss", "fake_logit"];

fn figures(sandbox: &Sandbox, run: &str) -> [Vec<f64>; 5] {
    FIGURES.map(|name| sandbox.figures(run, name))
}

#[test]
fn raes_own_yaml_trains_as_the_same_toml_does_and_names_what_it_ignores() {
    let (sandbox, model) = (Sandbox::new(), fs::read_to_string(fixture("vision/rae/rae.yaml")).unwrap());
    let in_fixtures = |text: String, name: &str| {
        text.replace(&format!(": {name}\n"), &format!(": {}\n", fixture(&format!("vision/rae/{name}"))))
    };
    let model = ["encoder", "decoder", "model.pt"].into_iter().fold(model, in_fixtures);
    let model = model.replace("'encoder'", &fixture("vision/rae/encoder"));
    let scheduler = |lr: &str| {
        format!("{{type: cosine, warmup_epochs: 2, decay_end_epoch: 10, final_lr: {lr}e-5, warmup_from_zero: true}}")
    };
    let training = format!(
        "training:
  epochs: 10
  ema_decay: 0.8
  global_batch_size: 4
  clip_grad: 0.0
  log_interval: 100
  checkpoint_interval: 4 # in epochs
  optimizer: {{lr: 2e-4, betas: [0.9, 0.95], eps: 1.0e-4}}
  scheduler: {}
gan:
  disc:
    arch: {{dino_ckpt_path: '{}', ks: 3, key_depths: [0, 2], norm_type: 'bn', recipe: 'S_8'}}
    optimizer: {{lr: 3.0e-4, eps: 1.0e-4}}
    scheduler: {}
  loss: {{disc_loss: hinge, disc_weight: 0.75, perceptual_weight: 1, disc_start: 4, disc_upd_start: 2, lpips_start: 1}}
",
        scheduler("2.0"),
        fixture("adversarial/dino.safetensors"),
        scheduler("3.0"),
    );
    sandbox.write("stage1.yaml", model + &training);
    let line = "train stage1.yaml --data @vision/images --dtype f32 --out yaml --set data.augment=false \
                --set lpips.vgg=@adversarial/vgg.safetensors";
    sandbox.says(line, 2, &["`lpips.heads`"]);

    sandbox.write("src/disc/.caches/vgg.pth", fs::read(fixture("adversarial/heads.pth")).unwrap());
    sandbox.says(line, 0, &["no effect here: training.log_interval, gan.disc.arch.recipe\n"]);
    sandbox.expect(&format!("{PAPER} --out toml"), 0);
    assert_eq!(figures(&sandbox, "yaml"), figures(&sandbox, "toml"));
    assert_eq!(figures(&sandbox, "yaml").map(|values| values.len()), [10, 9, 6, 8, 8]);
    assert!(sandbox.path("yaml/checkpoints/step-00000008").is_dir());
    assert_eq!(sandbox.json("eval yaml @vision/images")["images"], 4);
}

#[test]
fn a_run_resumes_with_its_discriminator_to_the_same_bits() {
    let sandbox = Sandbox::new();
    sandbox.expect(&format!("{PAPER} --out run --set train.checkpoint_every=1 --set train.keep_checkpoints=10"), 0);
    let whole = figures(&sandbox, "run");
    // From after and from before the discriminator's first update.
    for kept in [6, 1] {
        for step in kept + 1..=10 {
            fs::remove_dir_all(sandbox.path(&format!("run/checkpoints/step-{step:08}"))).unwrap();
        }
        sandbox.says("train --out run --resume --set discriminator.kernel=5", 2, &["cannot change", "`kernel`"]);
        sandbox.says("train --out run --resume", 0, &[&format!("step-{kept:08}")]);
        assert_eq!(figures(&sandbox, "run"), whole);
    }
    assert_eq!(sandbox.json("eval run/checkpoints/step-00000007 @vision/images")["images"], 4);
}

#[test]
fn a_resumed_run_can_take_on_a_discriminator_and_drop_it() {
    let sandbox = Sandbox::new();
    sandbox.expect(&format!("{PAPER} --out run --set gan.weight=0 --set train.steps=5"), 0);
    sandbox.expect("train --out run --resume --set gan.weight=0.75 --set train.steps=7", 0);
    sandbox.says("train --out run --resume --set gan.weight=0 --set train.steps=8", 0, &["not hold the discriminator"]);
    assert_eq!((sandbox.losses("run").len(), sandbox.figures("run", "discriminator_loss").len()), (8, 2));
}

#[test]
fn a_late_fault_in_any_network_is_undone() {
    let sandbox = Sandbox::new();
    sandbox.expect(&format!("{PAPER} --out healthy"), 0);
    let first = if test_device() == "cpu" { "portable" } else { "cublas" };
    for site in ["lpips.*", "dino.*", "discriminator.*"] {
        let fault =
            format!("--gemm-route {first} --inject-fault dtype=f32,kind=wrong,site={site},after=700,route={first}");
        // Without SIMD the CPU has no second route to step down to.
        let output = sandbox
            .command(&format!("{PAPER} --out {site} {fault} --json"))
            .env_remove("SCONCE_SIMD")
            .output()
            .unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("goes back to its verified state"), "{output:?}");
        let result: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(
            result["runtime"]["fallbacks"][0]["site"].as_str().unwrap().starts_with(&site[..site.len() - 1]),
            "{result}"
        );
        for (got, healthy) in figures(&sandbox, site).concat().into_iter().zip(figures(&sandbox, "healthy").concat()) {
            assert_close(got, healthy, 2e-3 * healthy.abs().max(0.1));
        }
    }
}
