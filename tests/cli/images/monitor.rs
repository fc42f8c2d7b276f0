//! What validation reports, and which of its figures decides.

use super::fid::FID;
use crate::harness::*;

const LPIPS: &str = "--set lpips.heads=@adversarial/heads.pth --set lpips.vgg=@adversarial/vgg.safetensors";

fn train(flags: &str) -> String {
    format!("{TRAIN} --set model.from=@vision/rae --dtype f32 {flags}")
}

#[test]
fn validation_reports_what_is_trained_on_and_what_eval_gives() {
    let sandbox = Sandbox::new();
    let fid = "--set fid.validate=true --set fid.inception=@fid/inception.safetensors";
    let best =
        &sandbox.json(&train(&format!("--out run --set train.steps=1 --set lpips.weight=0.5 {LPIPS} {fid}")))["best"];
    let lpips = "--lpips @adversarial/heads.pth --vgg @adversarial/vgg.safetensors";
    let result = sandbox.json(&format!("eval run @vision/images --dtype f32 {FID} {lpips}"));
    assert_eq!(
        [&best["pixel_loss"], &best["lpips"], &best["fid"]],
        [&result["loss"], &result["lpips"], &result["fid"]]
    );
    assert_close(number(&best["loss"]), number(&result["loss"]) + 0.5 * number(&result["lpips"]), 1e-12);
    assert_eq!(sandbox.figures("run", "val_fid"), [number(&result["fid"])]);
}

#[test]
fn the_monitored_figure_decides_which_checkpoint_is_best_and_kept() {
    let sandbox = Sandbox::new();
    // At this rate the figures wander, so they have their best at different steps.
    let flags = "--set train.steps=10 --set train.validate_every=1 --set train.keep_checkpoints=1 --set optimizer.ema=0 \
                 --set optimizer.lr=1 --set optimizer.final_lr=1";
    let mut steps = Vec::new();
    for (monitor, sign) in [("loss", 1.0), ("ssim", -1.0), ("lpips", 1.0)] {
        let run = sandbox.json(&train(&format!("--out {monitor} {flags} {LPIPS} --set train.monitor={monitor}")));
        let figures = sandbox.figures(monitor, &format!("val_{monitor}"));
        let best = (1..=10).min_by(|a, b| (sign * figures[a - 1]).total_cmp(&(sign * figures[b - 1]))).unwrap();
        assert!(run["best"]["step"] == best && run["monitor"] == monitor, "{run} {figures:?}");
        assert!(sandbox.path(&format!("{monitor}/checkpoints/step-{best:08}")).is_dir());
        steps.push(best);
    }
    assert!(steps[1..].iter().any(|step| *step != steps[0]), "{steps:?}");
    sandbox.says(
        "train --out loss --resume --set train.steps=11 --set train.monitor=psnr",
        0,
        &["`train.monitor` have changed"],
    );
    sandbox.says(&train("--out bad --set train.monitor=l1"), 2, &["`train.monitor`", "psnr"]);
}

#[test]
fn a_model_with_normalised_targets_is_summed_up_by_its_loss() {
    let sandbox = Sandbox::new();
    for line in
        [format!("{TRAIN} --out run --set train.steps=1"), "reconstruct @vision/mae @vision/images --out out".into()]
    {
        let text = String::from_utf8(sandbox.expect(&line, 0).stdout).unwrap();
        assert!(text.contains("loss") && !text.contains("PSNR"), "{text}");
    }
}
