//! Training checkpoints: RAE's `ckpt`, MAE's `args`, and which of a run's weights are taken.

use sconce::candle::{Device, Tensor};
use sconce::runtime::weights::{WeightFile, write_safetensors, write_torch};
use serde_json::{Value, json};

use super::{copy, copy_rae, masked_loss, reference};
use crate::harness::*;

fn evaluate(sandbox: &Sandbox, model: &str) -> Value {
    sandbox.json(&format!("eval {model} @vision/images --dtype f32"))
}

fn origin(result: &Value) -> Value {
    json!([result["step"], result["weights"]])
}

fn rae_loss() -> f64 {
    expected("vision/rae-expected.safetensors", "clean_loss")[0].into()
}

/// The tensors of a fixture times `factor`, with `prefix` before their names.
fn tensors(name: &str, prefix: &str, factor: f64) -> Vec<(String, Tensor)> {
    let file = WeightFile::open(fixture(name)).unwrap();
    let scaled = |name: &str| (file.load(name, &Device::Cpu).unwrap() * factor).unwrap();
    file.tensors().iter().map(|tensor| (format!("{prefix}{}", tensor.name), scaled(&tensor.name))).collect()
}

fn edit_yaml(sandbox: &Sandbox, from: &str, to: &str) {
    let yaml = std::fs::read_to_string(sandbox.path("rae.yaml")).unwrap();
    assert!(yaml.contains(from));
    sandbox.write("rae.yaml", yaml.replace(from, to));
}

#[test]
fn raes_ckpt_replaces_the_decoder_in_evaluation_and_training() {
    let sandbox = Sandbox::new();
    copy_rae(&sandbox);
    copy(&sandbox, "vision/rae/training.pt", "training.pt");
    write_torch(sandbox.path("model.pt"), &tensors("vision/rae/model.pt", "", 0.25)).unwrap();
    edit_yaml(&sandbox, "  params:", "  ckpt: training.pt\n  params:");
    let result = evaluate(&sandbox, "rae.yaml");
    assert_close(number(&result["loss"]), rae_loss(), 1e-5);
    assert_eq!(origin(&result), json!([7, "ema"]));
    assert_eq!(origin(&evaluate(&sandbox, "rae.yaml --no-ema")), json!([7, "trained"]));

    edit_yaml(&sandbox, "    pretrained_decoder_path: model.pt", "training: {epochs: 1, global_batch_size: 4}");
    let run = sandbox.json("train rae.yaml --data @vision/images --out run --dtype f32");
    assert_close(number(&run["initial"]["loss"]), rae_loss(), 1e-5);
}

#[test]
fn raes_ckpt_replaces_the_encoder_too() {
    let sandbox = Sandbox::new();
    copy_rae(&sandbox);
    let encoder = "vision/rae/encoder/model.safetensors";
    write_safetensors(sandbox.path("encoder/model.safetensors"), &tensors(encoder, "", 0.5), &[]).unwrap();
    let mut saved = tensors(encoder, "ema.encoder.encoder.", 1.0);
    saved.retain(|(name, _)| !name.contains(".layernorm."));
    saved.extend(tensors("vision/rae/model.pt", "ema.decoder.", 1.0));
    write_torch(sandbox.path("whole.pt"), &saved).unwrap();
    edit_yaml(&sandbox, "  params:", "  ckpt: whole.pt\n  params:");
    sandbox.json("export rae.yaml exported");
    for model in ["rae.yaml", "exported"] {
        assert_close(number(&evaluate(&sandbox, model)["loss"]), rae_loss(), 1e-5);
    }
    sandbox.says("eval rae.yaml @vision/images --no-ema", 2, &["`--no-ema`"]);
}

#[test]
fn other_keys_of_raes_stage_are_refused_by_name() {
    for (from, to, cause) in [
        ("  params:", "  ckpt: gone.pt\n  params:", "`stage_1.ckpt`"),
        ("  params:", "  ckpt_path: model.pt\n  params:", "Did you mean `ckpt`?"),
        ("stage1.RAE", "stage1.VAE", "`stage_1.target`"),
        ("decoder_config_path: decoder", "decoder_config_path: encoder", "`model_type`"),
    ] {
        let sandbox = Sandbox::new();
        copy_rae(&sandbox);
        edit_yaml(&sandbox, from, to);
        sandbox.says("eval rae.yaml @vision/images", 2, &[cause]);
    }
}

#[test]
fn an_encoders_last_norm_survives_an_export() {
    let sandbox = Sandbox::new();
    copy_rae(&sandbox);
    sandbox.edited_mae("encoder", |_, tensor| Some(tensor));
    edit_yaml(&sandbox, "Dinov2withNorm", "MAEwNorm");
    edit_yaml(&sandbox, "encoder_input_size: 12", "encoder_input_size: 16");
    edit_yaml(&sandbox, "'normalize': True", "'normalize': False");
    sandbox.json("export rae.yaml exported");
    assert_eq!(evaluate(&sandbox, "exported")["loss"], evaluate(&sandbox, "rae.yaml")["loss"]);
}

#[test]
fn an_mae_checkpoints_arguments_are_honoured_and_exported() {
    let sandbox = Sandbox::new();
    let checkpoint = "@vision-settings/checkpoint.pth";
    sandbox.says(&format!("export {checkpoint} exported"), 0, &["`model` is \"mae_vit_tiny\""]);
    for model in [checkpoint, "exported"] {
        assert_close(masked_loss(&sandbox, model, "square"), number(&reference()["checkpoint"]), 1e-5);
    }

    std::fs::remove_file(sandbox.path("exported/model.safetensors")).unwrap();
    copy(&sandbox, "vision-settings/checkpoint.pth", "exported/pytorch_model.bin");
    let config = std::fs::read_to_string(sandbox.path("exported/config.json")).unwrap();
    sandbox.write("exported/config.json", config.replace("\"norm_pix_loss\": true", "\"norm_pix_loss\": false"));
    sandbox.says("eval exported @vision/images", 0, &["`norm_pix_loss` is true, and config.json makes it false"]);
}

#[test]
fn guesses_about_a_checkpoint_are_named() {
    let sandbox = Sandbox::new();
    let copies = ["student.", "teacher."].map(|prefix| tensors("vision-settings/checkpoint.pth", prefix, 1.0));
    write_torch(sandbox.path("two.pth"), &copies.concat()).unwrap();
    // Its decoder is too narrow for the 16 heads that are guessed, so only the encoder is used.
    let decoder = "decoder = { width = 16, layers = 1, heads = 2 }";
    sandbox.write("two.toml", format!("train.steps = 1\n[model]\nkind = 'mae'\nencoder.from = 'two.pth'\n{decoder}"));
    sandbox.says("train two.toml --data @vision/images --out run", 0, &["`num_heads` is left out", "teacher."]);
}

#[test]
fn a_layer_that_another_vit_has_before_its_blocks_is_not_passed_over() {
    let sandbox = Sandbox::new();
    let mut all = tensors("vision-settings/checkpoint.pth", "", 1.0);
    all.push(("model.norm_pre.weight".into(), Tensor::new(&[1f32; 8], &Device::Cpu).unwrap()));
    write_torch(sandbox.path("other.pth"), &all).unwrap();
    let decoder = "decoder = { width = 16, layers = 1, heads = 2 }";
    sandbox.write("run.toml", format!("train.steps = 1\n[model]\nkind = 'mae'\nencoder.from = 'other.pth'\n{decoder}"));
    sandbox.says("train run.toml --data @vision/images --out run", 2, &["norm_pre.weight is not part of it"]);
}

#[test]
fn no_ema_takes_a_finished_runs_trained_weights() {
    for kind in ["mae", "rae"] {
        let sandbox = Sandbox::new();
        let line = format!("{TRAIN} --set model.from=@vision/{kind} --set train.steps=3 --out run");
        sandbox.json(&line);
        let checkpoint = "run/checkpoints/step-00000003";
        let trained = evaluate(&sandbox, &format!("{checkpoint} --no-ema"));
        let average = evaluate(&sandbox, "run");
        assert_ne!(trained["loss"], average["loss"]);
        assert_eq!(evaluate(&sandbox, "run --no-ema")["loss"], trained["loss"]);
        assert_eq!([origin(&average), origin(&trained)], [json!([3, "ema"]), json!([3, "trained"])]);
        let text = String::from_utf8(sandbox.expect("eval run @vision/images", 0).stdout).unwrap();
        assert!(text.contains("ema, at step 3"), "{text}");

        assert_eq!(origin(&sandbox.json("export run/final exported --no-ema")), origin(&trained));
        assert_eq!(evaluate(&sandbox, "exported")["loss"], trained["loss"]);
        let drawn = sandbox.json("reconstruct run @vision/images --out pictures --no-ema --dtype f32");
        assert_eq!((&drawn["loss"], origin(&drawn)), (&trained["loss"], origin(&trained)));

        // A model that is not the newest checkpoint's, as after early stopping.
        sandbox.json("train --out run --resume --set train.steps=5");
        assert_eq!(evaluate(&sandbox, "run/final-earlier-1 --no-ema")["loss"], trained["loss"]);
        std::fs::remove_dir_all(sandbox.path("run/checkpoints/step-00000005")).unwrap();
        sandbox.says("eval run @vision/images --no-ema", 2, &["`--no-ema`", "checkpoint"]);
        assert_eq!(origin(&evaluate(&sandbox, "run")), json!([null, null]));

        let weights = format!("{checkpoint}/model.safetensors");
        let mut bytes = std::fs::read(sandbox.path(&weights)).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        sandbox.write(&weights, bytes);
        sandbox.says("eval run/final-earlier-1 @vision/images --no-ema", 2, &["damaged"]);
    }
}

#[test]
fn a_run_without_an_average_has_only_trained_weights() {
    let sandbox = Sandbox::new();
    sandbox.json(&format!("{TRAIN} --set train.steps=2 --set optimizer.ema=0 --out run"));
    for model in ["run", "run --no-ema"] {
        assert_eq!(origin(&evaluate(&sandbox, model)), json!([2, "trained"]));
    }
}

#[test]
fn flags_that_cannot_be_honoured_are_refused() {
    let sandbox = Sandbox::new();
    sandbox.says("export @vision/mae out --dtype bf16", 2, &["`--dtype`"]);
    sandbox.says("export @vision/mae out --no-ema", 2, &["`--no-ema`"]);
    assert!(!sandbox.path("out").exists());
    sandbox.says(&format!("{EVAL} --csv both --worst ./both"), 2, &["two outputs"]);
    sandbox.says("reconstruct @vision/mae @vision/images @vision/images/0.png --out out", 2, &["is a folder"]);
    let files = "@vision/images/0.png @vision/images/1.png";
    sandbox.says(&format!("reconstruct @vision/mae {files} --split val --out out"), 2, &["`--split` chooses"]);
}
