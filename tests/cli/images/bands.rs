//! Other sizes, depths and channels, against `tests/reference/bands.py`.

use sconce::models::vision::{PixelFormat, Window};
use sconce::train::data::{Dataset, Image, read_npy_f32};

use crate::harness::*;

const EXPECTED: &str = "bands/expected.safetensors";

#[test]
fn five_deep_channels_score_as_in_pytorch_from_every_container() {
    let sandbox = Sandbox::new();
    for data in ["images.npy", "channels-first.npy", "tiff"] {
        let result = sandbox.json(&format!(
            "eval @bands/mae @bands/{data} --mask-noise @bands/noise.npy --dtype f32 --save-npz out.npz"
        ));
        for (name, reference) in [("loss", "losses"), ("psnr", "psnr"), ("ssim", "ssim")] {
            assert_close(number(&result[name]), expected(EXPECTED, reference)[0].into(), 1e-5);
        }
    }
    // To a hundredth of a stored unit, where 8 bits would be off by 15.
    let format = PixelFormat::new(5, Some(Window::new(0.0, 4096.0).unwrap())).unwrap();
    let saved = Dataset::open_as(sandbox.path("out.npz"), None, format).unwrap();
    let values = (0..4).flat_map(|index| format.unpack(saved.load(index).unwrap().pixels())).map(|unit| 4096.0 * unit);
    assert_close(largest_difference(values, &expected(EXPECTED, "picture")), 0.0, 0.01);
}

#[test]
fn data_that_does_not_fit_the_model_is_refused_by_name() {
    let sandbox = Sandbox::new();
    sandbox.says("eval @bands/mae @vision/images", 2, &["it has 3 channels, and the model takes 5"]);
    sandbox.says("eval @vision/mae @bands/images.npy", 2, &["images.npy", "16-bit", "window"]);
    sandbox.says(
        "eval @vision/mae @bands/images.npy --window 0,4095",
        2,
        &["it has 5 channels, and the model takes 3"],
    );
    sandbox.says("eval @vision/mae @bands/grey.png --window 9,-9", 2, &["from 9 to -9"]);
    sandbox.says("eval @vision/mae @vision/images --image-size 18x16", 2, &["`--image-size`", "patches of 4"]);
    sandbox.says("eval @vision/rae @vision/images --mask-ratio 0.5", 2, &["for ViT-MAE"]);
    sandbox.says("eval @vision/mae @vision/images --mask-ratio 0", 2, &["must hide some"]);
    sandbox.says("eval @bands/mae @bands/tiff --fid --inception @fid/inception.safetensors", 2, &["not 5 channels"]);
    sandbox.says(&format!("{TRAIN} --out run --set model.channels=1"), 2, &["`model.channels` must be 3"]);
}

#[test]
fn a_window_keeps_every_bit_of_a_grey_png() {
    let read = |path: &str, channels| {
        let format = PixelFormat::new(channels, Some(Window::new(0.0, 4096.0).unwrap())).unwrap();
        format.unpack(Dataset::open_as(fixture(path), None, format).unwrap().load(0).unwrap().pixels())
    };
    let first_band: Vec<f32> = read("bands/images.npy", 5).into_iter().step_by(5).collect();
    assert!(first_band.iter().any(|unit| (4096.0 * unit) % 16.0 != 0.0));
    assert_eq!(read("bands/grey.png", 1), first_band);
    assert!(read("bands/grey.png", 3).into_iter().skip(2).step_by(3).eq(first_band));
}

#[test]
fn a_fresh_model_of_any_shape_trains_and_keeps_its_settings() {
    let pixels = "image_size = '8x12'\nchannels = 5\nwindow = [100, 4000]\nstd = [0.2, 0.3, 0.2, 0.3, 0.2]";
    let part = "{ width = 16, layers = 1, heads = 2";
    for (kind, decoder) in [("mae", ""), ("rae", ", patch = 4")] {
        let sandbox = Sandbox::new();
        let parts = format!("encoder = {part}, patch = 4 }}\ndecoder = {part}{decoder} }}");
        let train = "train = { steps = 30, batch = 4 }\noptimizer.lr = 0.01";
        sandbox.write("run.toml", format!("{train}\n[model]\nkind = '{kind}'\n{pixels}\n{parts}"));
        let run = sandbox.json("train run.toml --data @bands/tiff --out run --dtype f32");
        assert!(number(&run["best"]["loss"]) < 0.9 * number(&run["initial"]["loss"]), "{run}");
        for model in ["run/final", "run/checkpoints/step-00000030"] {
            assert_eq!(sandbox.json(&format!("eval {model} @bands/tiff --dtype f32"))["loss"], run["best"]["loss"]);
        }
        sandbox.json("reconstruct run @bands/tiff --out pictures");
        let (shape, values) = read_npy_f32(sandbox.path("pictures/0.npy")).unwrap();
        assert!(shape == [1, 8, 12, 5] && values.iter().all(|value| (100.0..=4000.0).contains(value)));
    }
}

#[test]
fn fine_tuning_at_another_size_starts_from_the_interpolated_model_and_exports_it() {
    let critics = "--set lpips.weight=1 --set lpips.heads=@adversarial/heads.pth --set lpips.vgg=@adversarial/vgg.safetensors \
                   --set gan.weight=1 --set discriminator.backbone=@adversarial/dino.safetensors \
                   --set discriminator.depths=[0] --set discriminator.kernel=3 --set discriminator.cutout=0.3";
    for (model, size, flags) in [("mae", "24x12", ""), ("rae", "24", ""), ("rae", "16x24", critics)] {
        let sandbox = Sandbox::new();
        let settings = format!("--set model.from=@vision/{model} --set model.image_size={size} --set train.steps=2");
        let run = sandbox.json(&format!("{TRAIN} {settings} {flags} --out run --dtype f32"));
        let before = sandbox.json(&format!("eval @vision/{model} @vision/images --image-size {size} --dtype f32"));
        assert_eq!(before["psnr"], run["initial"]["psnr"]);
        assert_eq!(sandbox.json("eval run @vision/images --dtype f32")["psnr"], run["best"]["psnr"]);
        if size == "24" {
            let yaml = std::fs::read_to_string(sandbox.path("run/final/rae.yaml")).unwrap();
            assert!(yaml.contains("encoder_input_size: 18") && !yaml.contains("image_size"), "{yaml}");
        }
    }
}

#[test]
fn each_picture_is_reconstructed_at_its_own_aspect() {
    let sandbox = Sandbox::new();
    let image = Image::open(fixture("vision/images/0.png")).unwrap();
    let sizes = [("square", [16, 16]), ("tall", [32, 8]), ("wide", [8, 32])];
    for (name, [height, width]) in sizes {
        let resized = image.resize(width, height, sconce::train::data::Filter::Bicubic).unwrap();
        resized.save_png(sandbox.path(&format!("images/{name}.png"))).unwrap();
    }
    sandbox.json("reconstruct @vision/rae images --keep-aspect --out own --dtype f32");
    for (name, [height, width]) in sizes {
        sandbox.json(&format!(
            "reconstruct @vision/rae images/{name}.png --image-size {height}x{width} --out fixed --dtype f32"
        ));
        let [own, fixed] = ["own", "fixed"].map(|out| Image::open(sandbox.path(&format!("{out}/{name}.png"))).unwrap());
        assert!(own == fixed && own.size().sides() == [height, width], "{name}: {own:?}");
    }
}

#[test]
#[ignore = "needs the shared data"]
fn an_interpolated_and_a_one_channel_mae_have_transformers_losses() {
    for name in ["mae-interpolated", "mae-one-channel"] {
        let folder = shared(&format!("../cases/{name}"));
        let case: serde_json::Value =
            serde_json::from_slice(&std::fs::read(format!("{folder}/case.json")).unwrap()).unwrap();
        let result = Sandbox::new()
            .json(&format!("eval {folder}/model {folder}/images --mask-noise {folder}/noise.npy --dtype f32"));
        assert_close(number(&result["loss"]), number(&case["json"]["loss"]), 1e-5);
    }
}
