//! FID and `compare`, against `tests/reference/fid.py`.

use sconce::candle::{DType, Device, Tensor};
use sconce::models::source::Hub;
use sconce::models::vision::Inception;
use sconce::runtime::Precision;
use sconce::runtime::weights::write_torch;
use sconce::train::data::Dataset;

use crate::harness::*;

const EXPECTED: &str = "fid/expected.safetensors";
pub const FID: &str = "--fid --inception @fid/inception.safetensors";
const LPIPS: &str = "--lpips @adversarial/heads.pth --vgg @adversarial/vgg.safetensors";

#[test]
fn inceptions_features_match_torch_fidelity_whatever_the_runtimes_type() {
    let runtime = options(Precision::Bf16).open().unwrap();
    let inception = Inception::open(&runtime, Some(&fixture("fid/inception.safetensors")), &Hub::from_env()).unwrap();
    let images =
        ["first", "large"].map(|name| Dataset::open(fixture(&format!("fid/{name}.npy"))).unwrap().load(0).unwrap());
    let features = inception.features(&images.each_ref().map(|image| (image.pixels(), image.size()))).unwrap();
    let expected = expected(EXPECTED, "features");
    let largest = expected.iter().copied().fold(0.0, f32::max);
    assert_close(largest_difference(features, &expected), 0.0, 1e-4 * f64::from(largest));
}

#[test]
fn fid_matches_torch_fidelity_and_a_faulty_product_does_not_move_it() {
    let distance = f64::from(expected(EXPECTED, "fid")[0]);
    let route = if test_device() == "cpu" { "simd" } else { "cublaslt" };
    let fault =
        format!("--inject-fault dtype=f32,kind=wrong,site=inception.Mixed_6b.*,route={route} --gemm-route {route}");
    let sandbox = Sandbox::new();
    let mut command = sandbox.command(&format!("compare @fid/first.npy @fid/second.npy {FID} {fault} --json"));
    // Without SIMD, the CPU has no second route to step down to.
    let output = command.env_remove("SCONCE_SIMD").output().unwrap();
    let result: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    eprintln!("{} against {distance}", result["fid"]);
    assert!(result["runtime"]["fallbacks"].to_string().contains("inception.Mixed_6b"), "{result}");
    assert_close(number(&result["fid"]), distance, 1e-3 * distance);
}

#[test]
fn eval_gives_what_compare_makes_of_its_files() {
    let sandbox = Sandbox::new();
    let files = "--save-npz drawn.npz --save-originals originals.npz";
    let evaluated =
        sandbox.json(&format!("eval @vision/rae @vision/images --image-size 16x20 {FID} {LPIPS} {files} --dtype f32"));
    let compared = sandbox.json(&format!("compare originals.npz drawn.npz {FID} {LPIPS} --dtype f32"));
    for name in ["fid", "lpips", "psnr", "ssim", "mse", "mae"] {
        assert_close(number(&compared[name]), number(&evaluated[name]), 1e-5 * number(&evaluated[name]).abs());
    }
    assert_eq!(sandbox.json("compare @vision/images originals.npz --image-size 16x20")["psnr"], 100.0);
}

#[test]
fn images_are_paired_by_name_and_sets_that_do_not_pair_have_only_fid() {
    let sandbox = Sandbox::new();
    // In other folders, so that the two orders differ.
    for (index, folder) in ["d", "c", "b", "a"].iter().enumerate() {
        let image = std::fs::read(fixture(&format!("vision/images/{index}.png"))).unwrap();
        sandbox.write(&format!("images/{folder}/{index}.png"), image);
    }
    let drawn = sandbox.json("reconstruct @vision/rae images --out drawn");
    assert_close(number(&sandbox.json("compare images drawn")["psnr"]), number(&drawn["psnr"]), 1e-9);

    sandbox.says("compare images @fid/first.npy", 2, &["4 and 6 images"]);
    sandbox.says("compare images/a @fid/large.npy", 2, &["16x16", "12x310", "`--image-size`"]);
    sandbox.write("drawn/1.png", "damaged");
    std::fs::remove_file(sandbox.path("drawn/2.png")).unwrap();
    let result = sandbox.json(&format!("compare images drawn {FID}"));
    assert!(result["other_images"] == 2 && result["psnr"].is_null() && number(&result["fid"]) > 0.0, "{result}");
}

#[test]
fn another_networks_weights_are_refused() {
    let sandbox = Sandbox::new();
    let classes = Tensor::zeros(1000, DType::F32, &Device::Cpu).unwrap();
    write_torch(sandbox.path("torchvision.pth"), &[("fc.bias".into(), classes)]).unwrap();
    sandbox.says(&format!("{EVAL} --fid --inception torchvision.pth"), 2, &["not FID's Inception"]);
    sandbox.says(&format!("{EVAL} --fid --inception @adversarial/vgg.safetensors"), 2, &["Conv2d_1a_3x3.conv.weight"]);
}

/// By `tests/reference/lpips_released.py`.
#[test]
#[ignore = "needs the Hub and the shared data"]
fn lpips_on_the_released_weights_matches_its_package() {
    let heads = shared("torch_checkpoints/lpips_v0.1_vgg.legacy.cuda0.pth");
    let result = Sandbox::new().json(&format!("compare @fid/first.npy @fid/second.npy --lpips {heads} --dtype f32"));
    let expected: f64 = std::fs::read_to_string(fixture("fid/lpips.json")).unwrap().trim().parse().unwrap();
    eprintln!("{} against {expected}", result["lpips"]);
    assert_close(number(&result["lpips"]), expected, 1e-6);
}
