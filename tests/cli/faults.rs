//! Injected and real faults, before and during a job.

use serde_json::Value;

use crate::harness::*;

const SHORT: &str = "--set train.steps=12";

fn strings(list: &Value, field: Option<&str>) -> Vec<String> {
    list.as_array()
        .unwrap()
        .iter()
        .map(|item| field.map_or(item, |field| &item[field]).as_str().unwrap().to_owned())
        .collect()
}

/// Runs the cases at once, since on a GPU most of the time goes to starting processes.
fn for_all<T: Send>(cases: impl IntoIterator<Item = T>, check: impl Fn(T) + Sync) {
    std::thread::scope(|scope| cases.into_iter().for_each(|case| drop(scope.spawn(|| check(case)))));
}

/// A short run's result and losses.
fn train(flags: &str) -> (Value, Vec<f64>) {
    let sandbox = Sandbox::new();
    (sandbox.json(&format!("{TRAIN} {SHORT} --out run {flags}")), sandbox.losses("run"))
}

#[track_caller]
fn assert_follows(got: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(got.len(), expected.len());
    got.iter().zip(expected).for_each(|(got, expected)| assert_close(*got, *expected, tolerance * expected));
}

/// What takes the place of a 16-bit type that has failed.
fn wide_type() -> &'static str {
    if test_device() == "cpu" { "f32" } else { "tf32" }
}

/// Requires `got` to be `exact` on the CPU, and on a GPU to be no further from it than healthy bf16 is.
#[track_caller]
fn assert_is_wide(got: &[f64], exact: &[f64], bf16: &[f64]) {
    assert_eq!(got.len(), exact.len());
    let distance = |values: &[f64]| values.iter().zip(exact).map(|(value, exact)| (value - exact).abs()).sum::<f64>();
    let allowed = if wide_type() == "f32" { 0.0 } else { distance(bf16) };
    assert!(distance(got) <= allowed, "{got:?} is not within {allowed:e} of {exact:?}");
}

/// An evaluation's loss and then a run's, with the `runtime` of each.
fn evaluate_and_train(flags: &str) -> (Vec<f64>, [Value; 2]) {
    let evaluation = Sandbox::new().json(&format!("{EVAL} {flags}"));
    let (run, losses) = train(flags);
    ([vec![number(&evaluation["loss"])], losses].concat(), [evaluation, run].map(|result| result["runtime"].clone()))
}

#[test]
fn every_kind_of_fault_gives_the_wide_result_and_is_reported() {
    let [exact, bf16] = ["--dtype f32", "--dtype bf16"].map(|flags| evaluate_and_train(flags).0);
    for_all(
        ["error", "wrong", "nan", "crash"].into_iter().flat_map(|kind| [(kind, "f16"), (kind, "bf16")]),
        |(kind, dtype)| {
            let flags = format!("--dtype {dtype} --inject-fault dtype={dtype},kind={kind}");
            let (losses, runtimes) = evaluate_and_train(&flags);
            assert_is_wide(&losses, &exact, &bf16);
            for runtime in runtimes {
                assert!(
                    runtime["fallbacks"][0]["from"] == dtype && runtime["fallbacks"][0]["to"] == wide_type(),
                    "{runtime}"
                );
            }
        },
    );
}

#[test]
fn a_healthy_machine_reports_no_fallback() {
    let reference = train("--dtype f32").1;
    for_all(["bf16", "f16"], |dtype| {
        let (result, losses) = train(&format!("--dtype {dtype} --strict --set train.check_every=1"));
        assert!(
            result["runtime"]["dtype"] == dtype && strings(&result["runtime"]["pinned"], None).is_empty(),
            "{result}"
        );
        assert_ne!(losses, reference);
        assert_follows(&losses, &reference, 2e-2);
    });
}

#[test]
fn with_no_safe_route_or_under_strict_the_exit_code_is_3() {
    for_all(
        [
            (format!("{EVAL} --dtype bf16 --inject-fault dtype=all,kind=wrong"), "no route"),
            (format!("{TRAIN} --out run --inject-fault dtype=all,kind=nan,after=40"), "no route"),
            (format!("{EVAL} --dtype f16 --strict --inject-fault dtype=f16,kind=error"), "strict"),
            (
                format!("{TRAIN} --out run --dtype bf16 --strict --inject-fault dtype=bf16,kind=nan,site=*.fc1"),
                "strict",
            ),
        ],
        |(line, cause)| Sandbox::new().says(&line, 3, &[cause]),
    );
    let doctor: Value =
        serde_json::from_slice(&Sandbox::new().expect("doctor --json --inject-fault dtype=all,kind=error", 3).stdout)
            .unwrap();
    assert!(strings(&doctor["checks"], Some("status")).contains(&"fail".into()));
}

#[test]
fn a_fault_at_some_modules_or_shapes_pins_only_those() {
    for_all(
        [
            ("kind=wrong,site=decoder.*.fc1", &["decoder.blocks.0.mlp.fc1", "decoder.blocks.1.mlp.fc1"][..]),
            ("kind=crash,site=encoder.blocks.1.attn.core", &["encoder.blocks.1.attn.core"]),
            // These are the layers with at least 40 inputs.
            ("kind=nan,min-k=40", &["encoder.blocks.0.mlp.fc2", "encoder.blocks.1.mlp.fc2", "encoder.patch_embed"]),
        ],
        |(fault, touched)| {
            let result = Sandbox::new().json(&format!("{EVAL} --dtype bf16 --inject-fault dtype=bf16,{fault}"));
            assert_eq!(strings(&result["runtime"]["pinned"], None), touched);
            let by_hand =
                Sandbox::new().json(&format!("{EVAL} --dtype bf16 --pin-f32 {}", touched.join(" --pin-f32 ")));
            assert_eq!(result["runtime"]["pinned"], by_hand["runtime"]["pinned"]);
            // A pin by hand is true f32.
            assert_close(
                number(&result["loss"]),
                number(&by_hand["loss"]),
                if wide_type() == "f32" { 0.0 } else { 2e-3 },
            );
        },
    );
}

#[test]
fn a_route_that_crashes_or_hangs_gives_way_to_another_in_the_same_type() {
    let first = if test_device() == "cpu" { "portable" } else { "cublas" };
    for_all(["crash", "hang"], |kind| {
        let flags =
            format!("--gemm-route {first} --probe-timeout 5 --inject-fault dtype=bf16,kind={kind},route={first}");
        // Without SIMD the CPU has one route only.
        let sandbox = Sandbox::new();
        let output =
            sandbox.command(&format!("{EVAL} --dtype bf16 --json {flags}")).env_remove("SCONCE_SIMD").output().unwrap();
        let runtime = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["runtime"];
        assert!(runtime["dtype"] == "bf16" && strings(&runtime["pinned"], None).is_empty(), "{runtime}");
        assert!(strings(&runtime["fallbacks"], Some("reason"))[0].contains(&format!("a {kind}")), "{runtime}");
    });
}

#[test]
fn a_broken_library_gives_way_to_our_own_product_in_the_same_type() {
    // Without SIMD the CPU uses no library, and with bf16 instructions it would not begin with one.
    let has_library = std::env::var("SCONCE_SIMD").as_deref() != Ok("none") || test_device() != "cpu";
    let first = if test_device() == "cpu" && has_library { "--gemm-route simd" } else { "" };
    let checks = strings(&Sandbox::new().json("doctor --dtype bf16")["checks"], Some("name"));
    let mut own_routes = ["tensor-cores", "amx", "avx512-bf16", "portable"].into_iter();
    let best = own_routes.find(|route| checks.contains(&format!("gemm by {route}"))).unwrap();
    let healthy = train("--dtype bf16").1;
    for_all(["kind=crash", "kind=wrong,after=180"], |fault| {
        let (result, losses) = train(&format!("--dtype bf16 {first} --inject-fault dtype=bf16,route=library,{fault}"));
        let runtime = &result["runtime"];
        assert!(runtime["dtype"] == "bf16" && strings(&runtime["pinned"], None).is_empty(), "{runtime}");
        let steps = strings(&runtime["fallbacks"], Some("to"));
        assert_eq!(steps.contains(&format!("bf16 by {best}")), has_library, "{runtime}");
        assert_follows(&losses, &healthy, 2e-2);
    });
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs a GPU"]
fn a_first_route_that_does_not_take_the_jobs_type_is_named() {
    let line = format!("{EVAL} --device cuda:0 --dtype f32 --gemm-route tensor-cores");
    Sandbox::new().says(&line, 0, &["the route tensor-cores does not multiply f32"]);
}

#[test]
fn one_wrong_value_in_a_checked_step_is_caught() {
    let healthy = train("--dtype f32").1;
    // In the decoder's gradients some rows are zero, and a flip leaves those as they are.
    let sites = ["attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"];
    let cases = sites.into_iter().flat_map(|site| [100, 131, 152, 173, 204, 235].map(|after| (after, site)));
    for_all(cases, |(after, site)| {
        let fault = format!("--inject-fault dtype=bf16,kind=flip,site=encoder.blocks.*.{site},after={after}");
        let (result, losses) = train(&format!("--dtype bf16 --set train.check_every=1 {fault}"));
        let reasons = strings(&result["runtime"]["fallbacks"], Some("reason"));
        assert!(reasons.first().is_some_and(|reason| reason.contains("wrong values")), "{fault}: {result}");
        assert_follows(&losses, &healthy, 2e-2);
    });
}

#[test]
fn a_fault_that_begins_later_is_caught_and_undone() {
    let (evaluated, trained) = (Sandbox::new().json(&format!("{EVAL} --dtype f32")), train("--dtype f32").1);
    let faults = ["kind=error", "kind=wrong", "kind=nan", "kind=wrong,site=decoder.blocks.0.attn.core"];
    for_all(faults.into_iter().flat_map(|fault| [(fault, "f16"), (fault, "bf16")]), |(fault, dtype)| {
        let flags = |after| format!("--dtype {dtype} --inject-fault dtype={dtype},{fault},after={after}");
        let evaluation = Sandbox::new().json(&format!("{EVAL} --batch 1 {}", flags(30)));
        assert_close(number(&evaluation["loss"]), number(&evaluated["loss"]), 2e-2);
        // In the third step, which has no spot check.
        let (run, losses) = train(&format!("--set train.check_every=5 {}", flags(180)));
        assert_follows(&losses, &trained, 2e-2);
        for runtime in [&evaluation["runtime"], &run["runtime"]] {
            let pinned = strings(&runtime["pinned"], None);
            assert!(!pinned.is_empty() && (pinned.len() == 1 || !fault.contains("site")), "{fault}: {runtime}");
        }
    });
}

#[test]
fn steps_spoiled_in_silence_are_undone_when_the_fault_turns_loud() {
    let (faults, sandbox) = (
        "--inject-fault dtype=bf16,kind=error,after=500 --inject-fault dtype=bf16,kind=wrong,after=200",
        Sandbox::new(),
    );
    assert_follows(&train(&format!("--dtype bf16 {faults}")).1, &train("--dtype f32").1, 2e-2);
    sandbox.says(&format!("{TRAIN} --out run --dtype bf16 --strict {faults}"), 3, &["strict"]);
    assert!(sandbox.losses("run").len() <= 1);
}

#[test]
fn without_restarts_a_late_crash_exits_1_and_the_run_resumes_with_its_pins() {
    let (sandbox, pin) = (Sandbox::new(), "--inject-fault dtype=bf16,kind=nan,site=decoder.head");
    let line = format!("{TRAIN} {SHORT} --dtype bf16 --set train.checkpoint_every=2 --out run {pin}");
    sandbox.says(
        &format!("{line} --restarts 0 --inject-fault dtype=bf16,kind=crash,after=400"),
        1,
        &["crashed", "checkpoints/step-0000000", "--resume"],
    );
    let resumed = sandbox.json("train --out run --resume");
    assert_eq!(strings(&resumed["runtime"]["pinned"], None), ["decoder.head"]);
    assert_eq!(sandbox.losses("run"), train(&format!("--dtype bf16 {pin}")).1);
    assert!(strings(&resumed["runtime"]["fallbacks"], Some("site")).contains(&"decoder.head".into()));
    let cured = sandbox.json("train --out run --resume --set train.steps=13 --set runtime.forget_pins=true");
    assert!(strings(&cured["runtime"]["pinned"], None).is_empty() && sandbox.path("run/final-earlier-1").exists());
}

#[test]
fn a_real_overflow_of_f16_pins_its_module() {
    let sandbox = Sandbox::new();
    sandbox.edited_mae("large", |name, tensor| match name {
        "decoder.decoder_layers.0.intermediate.dense.weight" => (tensor * 4e4).ok(),
        "decoder.decoder_layers.0.output.dense.weight" => (tensor / 4e4).ok(),
        _ => Some(tensor),
    });
    let training = format!("{TRAIN} --set model.from=large --set train.steps=1");
    for (line, out) in [("eval large @vision/images", ["", ""]), (&training, ["--out a", "--out b"])] {
        let (result, reference) = (
            sandbox.json(&format!("{line} --dtype f16 {}", out[0])),
            sandbox.json(&format!("{line} --dtype f32 {}", out[1])),
        );
        assert_close(number(&result["loss"]), number(&reference["loss"]), 5e-3);
        assert_eq!(
            strings(&result["runtime"]["pinned"], None),
            ["decoder.blocks.0.mlp.fc1", "decoder.blocks.0.mlp.fc2"]
        );
        assert!(
            strings(&result["runtime"]["fallbacks"], Some("reason"))
                .iter()
                .all(|reason| reason.contains("overflows f16"))
        );
    }
}

#[test]
fn a_run_that_diverges_in_f32_too_blames_no_kernel() {
    for_all(["f32", "bf16", "f16"], |dtype| {
        let sandbox = Sandbox::new();
        sandbox.says(
            &format!("{TRAIN} --out run --dtype {dtype} --set optimizer.lr=1e20"),
            1,
            &["diverged", "no kernel is at fault"],
        );
        let report: Value = serde_json::from_slice(&std::fs::read(sandbox.path("run/runtime.json")).unwrap()).unwrap();
        assert!(
            strings(&report["pinned"], None).is_empty() && sandbox.losses("run").iter().all(|loss| loss.is_finite()),
            "{report}"
        );
    });
}

#[test]
fn doctor_passes_a_healthy_machine_and_shows_a_models_drift() {
    let result = Sandbox::new().json("doctor @vision/mae --dtype bf16 --pin-f32 encoder");
    // On the CPU, candle's f16 product really does round its partial sums, more or less often as the caches allow.
    let is_excused =
        |check: &Value| check["name"] == "gemm by candle" && check["dtype"] == "f16" && test_device() == "cpu";
    assert!(
        result["checks"].as_array().unwrap().iter().all(|check| check["status"] == "pass" || is_excused(check)),
        "{result}"
    );
    for drift in result["drift"].as_array().unwrap() {
        let (error, is_pinned) = (number(&drift["error"]), drift["site"].as_str().unwrap().starts_with("encoder"));
        assert!(if is_pinned { error == 0.0 } else { error > 1e-4 && error < 5e-2 }, "{drift}");
    }
    assert_eq!(result["drift"].as_array().unwrap().len(), 23);
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs a GPU"]
fn a_bad_access_is_named_by_sync_and_the_run_resumes() {
    let sandbox = Sandbox::new();
    let line = format!("{TRAIN} {SHORT} --device cuda:0 --set train.checkpoint_every=2 --out run");
    let fault = "--restarts 0 --inject-fault dtype=bf16,kind=oob,site=decoder.blocks.1.mlp.fc1,after=400";
    sandbox.says(
        &format!("{line} {fault}"),
        1,
        &["ILLEGAL_ADDRESS", "--resume --sync", "sanitize --", "checkpoints/step-0000000"],
    );
    sandbox.says(
        &format!("{line} {fault} --resume --sync --set train.steps=12").replace("=400", "=70"),
        1,
        &["decoder.blocks.1.mlp.fc1: kernel scale(bf16["],
    );
    sandbox.json(&format!("{line} --resume"));
    assert_eq!(sandbox.losses("run"), train("--device cuda:0").1);
}

/// The small fixtures are too narrow for the kernels that only Hopper has.
#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs a GPU"]
fn at_a_real_shape_runs_repeat_and_faults_in_fused_kernels_are_undone() {
    let run = |flags: &str| {
        let (sandbox, model) = (Sandbox::new(), "--set model.encoder.size=S --set model.decoder.size=S");
        let line = format!("train /dev/null {model} --data @vision/images --set train.batch=4 --set train.steps=6");
        (sandbox.json(&format!("{line} --device cuda:0 --out run {flags}")), sandbox.losses("run"))
    };
    let healthy = run("--strict").1;
    assert_eq!(run("--strict").1, healthy);
    let faults = [("attn.core", "kind=wrong"), ("attn.core", "kind=nan,after=300"), ("mlp.fc1", "kind=nan")];
    for_all(faults.into_iter().chain([("mlp.fc2", "kind=wrong,after=300")]), |(module, fault)| {
        let site = format!("decoder.blocks.3.{module}");
        let (result, losses) = run(&format!("--inject-fault dtype=bf16,site={site},{fault}"));
        assert_follows(&losses, &healthy, 2e-2);
        assert_eq!(strings(&result["runtime"]["pinned"], None), [site]);
    });
}

/// LPIPS's convolutions and DINO's 785 tokens take kernels that nothing smaller does.
#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs a GPU"]
fn the_whole_recipe_repeats_and_faults_in_its_fused_kernels_are_undone() {
    let line = "bench recipe --size S --batch 2 --steps 2 --device cuda:0 --set train.check_every=1";
    let run = |flags: &str| Sandbox::new().json(&format!("{line} {flags}"));
    let healthy = number(&run("--strict")["loss"]);
    assert_eq!(number(&run("--strict")["loss"]), healthy);
    let faults = [
        ("lpips.conv2_2", "kind=wrong", "a direct convolution"),
        ("lpips.conv4_1", "kind=nan,after=1500", "a direct convolution"),
        // A step has about 700 products, and the second and third are an unchecked warm-up.
        ("lpips.conv1_2", "kind=flip,after=2400", "a direct convolution"),
        ("dino.blocks.3.attn.core", "kind=wrong", "fused"),
        ("dino.blocks.3.attn.core", "kind=wrong,after=1500", "fused"),
    ];
    for_all(faults, |(site, fault, given_up)| {
        let result = run(&format!("--inject-fault dtype=bf16,site={site},{fault}"));
        let first = &result["runtime"]["fallbacks"][0];
        assert!(first["site"] == site && first["from"].as_str().unwrap().contains(given_up), "{fault}: {result}");
        assert_close(number(&result["loss"]), healthy, 2e-2 * healthy.abs());
    });
}

#[test]
fn the_kernel_suite_narrows_to_one_kernel_and_one_type() {
    let types = |flags| {
        strings(&Sandbox::new().json(&format!("doctor --kernels --only cast {flags}"))["checks"], Some("dtype"))
    };
    assert_eq!(types(""), ["f32", "bf16", "f16"]);
    assert_eq!(types("--dtype f16"), ["f16"]);
}

#[test]
fn the_kernel_suite_skips_by_name_and_refuses_to_check_nothing() {
    let (sandbox, line) = (Sandbox::new(), "doctor --kernels --dtype f32 --only cast");
    let checks = &sandbox.json(&format!("{line} --only noise --only gather --skip noise"))["checks"];
    assert_eq!(strings(checks, Some("name")), ["cast", "gather"]);
    sandbox.says(&format!("{line} --skip cast"), 2, &["nothing would be checked"]);
    sandbox.says(&format!("{line} --skip gem"), 2, &["no kernel `gem`", "gemm"]);
}
