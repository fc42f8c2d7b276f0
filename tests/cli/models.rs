//! Loading and running the small models of `tests/reference/vision.py`.

use sconce::candle::DType;
use sconce::models::source::Hub;
use sconce::models::vision::{Architecture, Blueprint, Noise, Stack, Task, Trainable};
use sconce::runtime::{Precision, Rng};
use sconce::train::data::Image;

use crate::harness::*;

const MAE: &str = "vision/mae-expected.safetensors";
const RAE: &str = "vision/rae-expected.safetensors";

/// The patch features of the encoder `name`, as an RAE takes them from `pixels` of `side` resized to `input`.
pub fn features(name: &str, pixels: &[u8], side: usize, input: usize) -> sconce::candle::Tensor {
    let blueprint = Blueprint::on_encoder(name, &Hub::from_env(), |encoder| {
        let (grid, mut decoder) = (input / encoder.patch, Stack::preset("S").unwrap());
        decoder.layers = 0;
        let mut architecture = Architecture::rae(encoder, decoder);
        let Task::Rae { encoder_input, patch, .. } = &mut architecture.task else { unreachable!() };
        (*encoder_input, *patch) = (input, side / grid);
        architecture
    });
    let model = blueprint.unwrap().build(&options(Precision::F32).open().unwrap(), Trainable::Decoder, 0).unwrap();
    model.encode(pixels, &vec![Noise::Seeded(Rng::new(0)); pixels.len() / (3 * side * side)]).unwrap()
}

#[test]
fn encoders_match_transformers_at_another_resolution() {
    for (name, input) in [("mae", 32), ("dinov2", 12), ("rae/encoder", 12)] {
        let got = features(&fixture(&format!("vision/{name}")), &pixels(fixture("vision/images")), 16, input);
        assert_close(largest_difference(floats(&got), &expected(RAE, &format!("features.{name}"))), 0.0, 1e-4);
    }
}

#[test]
fn every_key_layout_of_vit_mae_gives_transformers_loss() {
    let sandbox = Sandbox::new();
    let noise: Vec<u8> = expected(MAE, "noise")[..64].iter().flat_map(|value| value.to_le_bytes()).collect();
    sandbox.write("noise.npy", npy("<f4", "(4, 16)", &noise));
    for (file, name) in [
        ("mae/model.safetensors", "model.safetensors"),
        ("mae-layouts/hub.safetensors", "model.safetensors"),
        ("mae-layouts/state-dict.safetensors", "model.safetensors"),
        ("mae-layouts/original.pth", "pytorch_model.bin"),
    ] {
        sandbox.write(&format!("{file}/{name}"), std::fs::read(fixture(&format!("vision/{file}"))).unwrap());
        sandbox.write(&format!("{file}/config.json"), std::fs::read(fixture("vision/mae/config.json")).unwrap());
        let result = sandbox.json(&format!("eval {file} @vision/images --mask-noise noise.npy --dtype f32"));
        assert_close(number(&result["loss"]), expected(MAE, "losses")[0].into(), 1e-5);
    }
}

#[test]
fn a_model_with_normalised_targets_draws_with_the_patch_statistics() {
    let runtime = options(Precision::F32).open().unwrap();
    let model = Blueprint::open(&fixture("vision/mae"), &Hub::from_env()).unwrap().load(&runtime).unwrap();
    let noise: Vec<Noise> = expected(MAE, "noise").chunks(16).take(4).map(|row| Noise::Mask(row.into())).collect();
    let results = model.reconstruct(&pixels(fixture("vision/images")), &noise).unwrap();
    let got = results.iter().flat_map(|result| result.pixels.iter().copied().map(f32::from));
    assert_close(largest_difference(got, &expected(MAE, "picture")), 0.0, 1.0);
}

#[test]
fn rae_loads_released_decoders_and_either_half_of_a_training_checkpoint() {
    let sandbox = Sandbox::new();
    let loss = |model: &str| number(&sandbox.json(&format!("eval {model} @vision/images --dtype f32"))["loss"]);
    let (folder, clean) = (fixture("vision/rae"), f64::from(expected(RAE, "clean_loss")[0]));
    assert_close(loss("@vision/rae/rae.yaml"), clean, 1e-5);

    let yaml = std::fs::read_to_string(format!("{folder}/rae.yaml"))
        .unwrap()
        .replace("model.pt", &format!("{folder}/training.pt"));
    let yaml =
        yaml.replace(": encoder", &format!(": {folder}/encoder")).replace("'encoder'", &format!("'{folder}/encoder'"));
    sandbox.write("training.yaml", yaml.replace(": decoder", &format!(": {folder}/decoder")));
    assert_close(loss("training.yaml"), clean, 1e-5);
    assert!((loss("training.yaml --no-ema") - clean).abs() > 1e-2);
}

#[test]
fn weights_that_do_not_fit_are_refused_by_name() {
    let sandbox = Sandbox::new();
    let query = "decoder.decoder_layers.1.attention.attention.query.weight";
    sandbox.edited_mae("missing", |name, tensor| (name != query).then_some(tensor));
    sandbox.says("eval missing @vision/images", 2, &[query, "is missing"]);
    sandbox.edited_mae("turned", |name, tensor| {
        Some(if name.contains("pred.weight") { tensor.t().unwrap() } else { tensor })
    });
    sandbox.says("eval turned @vision/images", 2, &["decoder_pred.weight has shape [24, 48], not [48, 24]"]);
    sandbox.edited_mae("integers", |_, tensor| tensor.to_dtype(DType::I64).ok());
    sandbox.says("eval integers @vision/images", 2, &["not floats"]);

    sandbox.edited_mae("deeper", |_, tensor| Some(tensor));
    let config = std::fs::read_to_string(sandbox.path("deeper/config.json")).unwrap();
    sandbox.write(
        "deeper/config.json",
        config.replace("\"decoder_num_hidden_layers\": 2", "\"decoder_num_hidden_layers\": 1"),
    );
    sandbox.says("eval deeper @vision/images", 2, &["decoder_layers.1", "not part of it"]);
    sandbox.write("deeper/config.json", config.replace("\"gelu\"", "\"relu\""));
    sandbox.says("eval deeper @vision/images", 2, &["hidden_act"]);

    sandbox.edited_mae("encoder", |name, tensor| name.starts_with("vit.").then_some(tensor));
    for model in ["encoder", "@vision/dinov2", "@vision/mae-layouts/encoder-only.pth"] {
        sandbox.says(&format!("eval {model} @vision/images"), 2, &["encoder-only"]);
    }
    sandbox.says("eval ./nowhere @vision/images", 2, &["nowhere"]);
}

#[test]
fn an_export_holds_the_same_tensors_under_the_hubs_names() {
    let sandbox = Sandbox::new();
    let tensors = |path: &str| {
        let file = sconce::runtime::weights::WeightFile::open(path).unwrap();
        let entry = |tensor: &sconce::runtime::weights::TensorInfo| {
            (tensor.name.clone(), (tensor.shape.clone(), file.bytes(&tensor.name).unwrap().to_vec()))
        };
        file.tensors().iter().map(entry).collect::<std::collections::BTreeMap<_, _>>()
    };
    for (model, written, original) in
        [("mae", "model.safetensors", "mae-layouts/hub.safetensors"), ("rae", "model.pt", "rae/model.pt")]
    {
        sandbox.json(&format!("export @vision/{model} {model}"));
        assert!(
            tensors(sandbox.path(model).join(written).to_str().unwrap())
                == tensors(&fixture(&format!("vision/{original}")))
        );
        let loss = |model: &str| sandbox.json(&format!("eval {model} @vision/images"))["loss"].clone();
        assert_eq!(loss(model), loss(&format!("@vision/{model}")));
        sandbox.says(&format!("export @vision/{model} {model}"), 2, &["already exists"]);
    }
}

#[test]
fn reconstruct_names_its_files_apart_and_spares_its_inputs() {
    let sandbox = Sandbox::new();
    let image = std::fs::read(fixture("vision/images/0.png")).unwrap();
    ["a/cat.png", "b/cat.png", "b/sheet.png"].iter().for_each(|name| sandbox.write(name, &image));
    sandbox.json("reconstruct @vision/rae a/cat.png b/cat.png b/sheet.png --out out");
    for name in ["cat", "cat-2", "sheet-2"] {
        assert_eq!(Image::open(sandbox.path(&format!("out/{name}.png"))).unwrap().width(), 16);
    }
    assert!(Image::open(sandbox.path("out/sheet.png")).unwrap().width() > 32);
    sandbox.says("reconstruct @vision/rae a/cat.png --out a", 2, &["overwritten"]);
    sandbox.says("reconstruct @vision/rae a/dog.png --out out", 2, &["dog.png"]);
}
