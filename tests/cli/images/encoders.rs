//! The encoder families and averaged blocks, against `tests/reference/encoders.py`.

use super::{assert_latents, assert_pictures, read_shards};
use crate::harness::*;

const EXPECTED: &str = "encoders/expected.safetensors";
const FAMILIES: [(&str, &str); 6] = [
    ("vit", "ViT"),
    ("clip", "CLIP"),
    ("clip-gelu", "CLIP"),
    ("dinov2-giant", "Dinov2withNorm"),
    ("dinov3", "DINOv3"),
    ("dinov3-gated", "DINOv3"),
];

/// Writes `model.yaml`: the small RAE's decoder, under these `params`.
fn write_yaml(sandbox: &Sandbox, params: &str) {
    let rae = fixture("vision/rae");
    let decoder = format!("decoder_config_path: {rae}/decoder, pretrained_decoder_path: {rae}/model.pt");
    sandbox.write("model.yaml", format!("stage_1: {{params: {{{decoder}, decoder_patch_size: 4, {params}}}}}"));
}

fn on_encoder(name: &str, class: &str) -> String {
    let path = fixture(&format!("encoders/{name}"));
    format!("encoder_cls: {class}, encoder_input_size: 12, encoder_params: {{model_name: {path}}}")
}

#[test]
fn each_family_matches_transformers_at_two_sizes_and_survives_an_export() {
    for (name, class) in FAMILIES {
        let sandbox = Sandbox::new();
        write_yaml(&sandbox, &on_encoder(name, class));
        sandbox.says("export model.yaml exported", 0, &["RAE's own code will not draw"]);
        for (model, size) in [("model.yaml", "16"), ("exported", "8x16")] {
            sandbox.json(&format!("encode {model} @vision/images --image-size {size} --out {size} --dtype f32"));
            assert_latents(&sandbox, size, EXPECTED, &format!("{name}.{size}"), 2e-5);
        }
    }
}

#[test]
fn sixteen_bits_stay_close_with_rotary_positions_and_each_activation() {
    for (name, class) in [FAMILIES[1], FAMILIES[5]] {
        let sandbox = Sandbox::new();
        write_yaml(&sandbox, &on_encoder(name, class));
        let result = sandbox.json("encode model.yaml @vision/images --out out --dtype bf16");
        assert_eq!(result["runtime"]["dtype"], "bf16");
        assert_latents(&sandbox, "out", EXPECTED, &format!("{name}.16"), 0.15);
    }
}

#[test]
fn averaged_blocks_match_pytorch_in_a_runs_checkpoint_and_its_export() {
    for name in ["clip", "dinov2-giant"] {
        let sandbox = Sandbox::new();
        let encoder =
            format!("encoder = {{ from = '{}', layers_used = [1, 0] }}", fixture(&format!("encoders/{name}")));
        let decoder = "decoder = { width = 16, layers = 1, heads = 2, patch = 4 }";
        sandbox.write(
            "run.toml",
            format!("train = {{ steps = 1, batch = 4 }}\n[model]\nimage_size = 16\n{encoder}\n{decoder}"),
        );
        let train = "train run.toml --data @vision/images --dtype f32 --out";
        sandbox.json(&format!("{train} run"));
        for (model, out) in [("run/final", "a"), ("run/checkpoints/step-00000001", "b")] {
            sandbox.json(&format!("encode {model} @vision/images --out {out} --dtype f32"));
            assert_latents(&sandbox, out, EXPECTED, &format!("{name}.averaged"), 2e-5);
        }
        for (blocks, cause) in [("[3]", "names block 3"), ("[1,1]", "twice"), ("[]", "at least one")] {
            sandbox.says(&format!("{train} bad --set model.encoder.layers_used={blocks}"), 2, &["layers_used", cause]);
        }
    }
}

#[test]
fn rae_v2s_config_gives_its_latents_and_pictures() {
    let sandbox = Sandbox::new();
    let write = |name: &str| {
        let encoder = format!("encoder_params: {{model_name: {}}}", fixture("encoders/dinov3"));
        write_yaml(&sandbox, &format!("encoder_name: '{name}', resolution: 64, {encoder}"));
    };
    write("dinov3mls-vit-s16[layers=0.2]");
    sandbox.json("export model.yaml exported");
    for (model, out) in [("model.yaml", "a"), ("exported", "b")] {
        sandbox.json(&format!("encode {model} @vision/images --out {out} --dtype f32"));
        assert_latents(&sandbox, out, EXPECTED, "v2.latents", 2e-5);
        sandbox.json(&format!("eval {model} @vision/images --save-npz {out}.npz --dtype f32"));
        assert_pictures(&sandbox, &format!("{out}.npz"), EXPECTED, "v2.picture");
    }
    for (name, cause) in [("pe-vit-l", "only dinov2"), ("dinov3-vit-x", "s16plus"), ("dinov2-vit-b[woreg]", "`woreg`")]
    {
        write(name);
        sandbox.says("eval model.yaml @vision/images", 2, &["model.yaml", cause]);
    }
}

#[test]
fn a_yaml_files_decoder_can_be_resized_unless_it_is_trained() {
    let sandbox = Sandbox::new();
    let rae = fixture("vision/rae");
    let params = format!("{}, decoder_config_path: {rae}/decoder, decoder_patch_size: 4", on_encoder("vit", "ViT"));
    // RAEv2 has the discriminator's keys directly under `gan`.
    let training = "training: {epochs: 1, batch_size: 4}\ngan: {arch: {ks: 9}}";
    sandbox.write("train.yaml", format!("stage_1: {{params: {{{params}}}}}\n{training}"));
    let sizes = "--set model.decoder.size=S --set model.decoder.layers=0";
    sandbox.json(&format!("train train.yaml --data @vision/images --out run {sizes}"));
    let read = |name| std::fs::read_to_string(sandbox.path(name)).unwrap();
    assert!(read("run/final/decoder/config.json").contains("\"decoder_hidden_size\": 512"));
    assert!(read("run/run.toml").contains("kernel = 9"));
    sandbox.says(&format!("{TRAIN} --out other --set model.from=@vision/rae {sizes}"), 2, &["has a trained decoder"]);
}

#[test]
#[ignore = "needs the Hub"]
fn the_released_vit_and_dinov2s_averaged_blocks_match_transformers() {
    let sandbox = Sandbox::new();
    (0..2).for_each(|index| hub_square(index).save_png(sandbox.path(&format!("images/{index}.png"))).unwrap());
    let vit = "encoder_cls: ViT, encoder_input_size: 256, encoder_config_path: google/vit-base-patch16-224";
    let dinov2 = "encoder_config_path: facebook/dinov2-small, readout: {layers_used: [2, 5, 8, 11]}";
    for (name, params) in [("vit", vit), ("dinov2.averaged", dinov2)] {
        let decoder = fixture("vision/rae/decoder");
        sandbox.write("model.yaml", format!("stage_1: {{params: {{decoder_config_path: {decoder}, {params}}}}}"));
        sandbox.json(&format!("encode model.yaml images --out {name} --dtype f32"));
        let latents = read_shards(&sandbox, name, "latents");
        let sampled = floats(&latents).into_iter().step_by(97);
        let difference = largest_difference(sampled, &expected("encoders/hub.safetensors", name));
        eprintln!("{name} differs by {difference:e}");
        assert_close(difference, 0.0, 5e-4);
    }
}

#[test]
fn a_config_of_another_autoencoder_is_refused_for_its_class() {
    let sandbox = Sandbox::new();
    sandbox.write("vae.yaml", "stage_1: {target: stage1.VAE, params: {vae_type: sdvae-ema}}");
    sandbox.says("encode vae.yaml @vision/images --out out", 2, &["stage1.VAE", "only stage1.RAE"]);
}
