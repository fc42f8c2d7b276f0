//! `sconce doctor -- COMMAND`, on copies of a system library under NVIDIA's names.

use serde_json::{Value, json};

use crate::harness::*;

/// Examines a program that is started by a shell, and loads each of `libraries`.
fn examine(libraries: &[&str], code: i32) -> Value {
    let sandbox = Sandbox::new();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let harmless = maps.split_whitespace().find(|word| word.contains("/libgcc_s")).unwrap();
    for library in libraries {
        sandbox.write(library, std::fs::read(harmless).unwrap());
    }
    let preload: Vec<String> = libraries.iter().map(|library| format!("$PWD/{library}")).collect();
    sandbox.write("job.sh", format!("echo noise; LD_PRELOAD={} /bin/true; exit 7", preload.join(":")));
    serde_json::from_slice(&sandbox.expect("doctor --json -- sh job.sh", code).stdout).unwrap()
}

#[test]
fn a_mismatch_in_another_program_is_named_and_a_matching_pair_is_not() {
    let mixed = examine(&["wheel/libcublas.so.13", "toolkit/libcublasLt.so.13.1.0.3"], 3);
    let problem = mixed["problems"][0].as_str().unwrap();
    assert!(problem.contains("wheel/libcublas.so.13") && problem.contains("CUBLAS_STATUS_INVALID_VALUE"), "{mixed}");

    let healthy = examine(&["wheel/libcublas.so.13", "wheel/libcublasLt.so.13"], 0);
    assert_eq!((&healthy["problems"], &healthy["exit_code"]), (&json!([]), &json!(7)));
    assert_eq!(healthy["libraries"].as_array().unwrap().len(), 2);
    assert_eq!(examine(&[], 0)["libraries"], json!([]));
    Sandbox::new().says("doctor --dtype f16 -- true", 0, &["`--dtype`", "no effect"]);
    Sandbox::new().says("doctor -- no-such-program", 2, &["cannot run no-such-program"]);
}
