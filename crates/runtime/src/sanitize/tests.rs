//! Runs replay logs that tests/reference/sanitizer_logs.py captured on an H100 with compute-sanitizer 2025.3.1.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use serde_json::Value;

use super::log::Log;
use super::*;
use crate::ErrorKind;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/sanitize").join(name)
}

fn json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn fake(script: &str) -> Sanitizer {
    Sanitizer::at(fixture(script))
}

fn captured(case: &str) -> Vec<OsString> {
    let run = &json(&fixture("runs.json"))[case];
    vec![fixture(&format!("{case}.log")).into(), run["code"].to_string().into(), run["stdout"].as_str().unwrap().into()]
}

fn replay(case: &str) -> Report {
    fake("replay.sh").run(Tool::Memcheck, &captured(case), tempfile::tempdir().unwrap().path()).unwrap()
}

fn only_finding(case: &str) -> Finding {
    let mut report = replay(case);
    assert_eq!((&report.verdict, report.findings.len()), (&Verdict::Findings, 1), "{case}");
    report.findings.remove(0)
}

fn shell(script: &str) -> Vec<OsString> {
    vec!["sh".into(), "-c".into(), script.into()]
}

/// The line of the captured program that holds `code`.
fn line_of(code: &str) -> SourceLine {
    let source = fs::read_to_string(fixture("../../reference/sanitizer_faults.cu")).unwrap();
    SourceLine {
        file: "faults.cu".into(),
        line: source.lines().position(|line| line.contains(code)).unwrap() as u32 + 1,
    }
}

#[test]
fn the_logs_were_captured_with_the_options_in_use() {
    let runs = json(&fixture("runs.json"));
    for (tool, case) in Tool::ALL.iter().copied().zip(["write", "race", "uninitialized", "mask"]) {
        assert_eq!(runs[case]["options"], tool.options().join(" "));
        assert_eq!(tool.to_string().parse::<Tool>().unwrap(), tool);
    }
    assert_eq!("leakcheck".parse::<Tool>().unwrap_err().kind(), ErrorKind::Input);
}

#[test]
fn each_fault_is_traced_to_its_kernel_and_line() {
    use FindingKind::*;
    let write_at = ("write_at(int *, int)", "void write_at");
    let read_at = ("read_at(const double *, int, double *)", "void read_at");
    for (case, kind, (kernel, code), access_bytes) in [
        ("write", OutOfBounds, write_at, Some(4)),
        ("write_exit3", OutOfBounds, write_at, Some(4)),
        ("child", OutOfBounds, write_at, Some(4)),
        ("read", OutOfBounds, read_at, Some(8)),
        ("shared", OutOfBounds, ("write_shared(int, int *)", "tile[index] = 7"), Some(4)),
        ("helper", OutOfBounds, ("write_through_helper(int *)", "void store"), Some(4)),
        ("misaligned", Misaligned, write_at, Some(4)),
        ("uninitialized", Uninitialized, read_at, Some(8)),
        ("race", Race, ("race(int *)", "tile[threadIdx.x] ="), None),
        ("trap", Other, ("trap()", "__trap"), None),
    ] {
        let found = only_finding(case);
        let expected = (kind, Some(kernel), Some(line_of(code)), access_bytes);
        assert_eq!((found.kind, found.kernel.as_deref(), found.source, found.access_bytes), expected, "{case}");
    }
    assert_eq!(only_finding("race").races_with, [line_of("tile[63 -")]);
    let barrier = only_finding("mask");
    assert_eq!((barrier.kind, barrier.called_from, barrier.count), (Barrier, vec![line_of("__syncwarp")], 17));
}

#[test]
fn the_nearest_allocation_is_placed_against_the_address() {
    for (case, bytes, side, distance, offset) in [
        ("write", 1024, Side::After, 1, 1024),
        ("pool", 512, Side::After, 1, 512),
        ("read", 1024, Side::Before, 16, -16),
        ("misaligned", 1024, Side::Inside, 0, 1),
    ] {
        let found = only_finding(case);
        let address = found.address.unwrap().wrapping_sub_signed(offset);
        assert_eq!(found.allocation, Some(Allocation { address, bytes, side, distance }), "{case}");
    }
    let words = format!(
        "Invalid __global__ write of size 4 bytes\n  kernel   write_at(int *, int)\n  source   {}\n  address  0x",
        line_of("void write_at")
    );
    let printed = only_finding("pool").to_string();
    assert!(printed.starts_with(&words) && printed.contains("1 byte after the allocation of 512 bytes"), "{printed}");
}

#[test]
fn faults_without_a_source_line_are_still_findings() {
    assert_eq!(only_finding("api").kind, FindingKind::ApiError);
    let copy = only_finding("copy_uninitialized");
    assert_eq!((copy.kind, copy.access_bytes, copy.address.is_some()), (FindingKind::Uninitialized, Some(4), true));
    assert!(only_finding("no_line_info").to_string().contains("write_at(int *, int)\n  source   unknown"));
}

#[test]
fn a_flood_is_one_finding_and_keeps_its_full_count() {
    assert_eq!((only_finding("flood").count, replay("flood").errors), (100, Some(130)));
}

#[test]
fn runs_without_findings_are_told_apart() {
    assert_eq!(replay("clean").verdict, Verdict::Clean);
    assert_eq!(replay("race_clean").verdict, Verdict::Clean);
    assert_eq!(replay("exit3").verdict, Verdict::ProgramFailed { code: 3, crashed: false });
    assert_eq!(replay("segfault").verdict, Verdict::ProgramFailed { code: 11, crashed: true });
    assert!(replay("no_cuda").to_string().contains("NOT CHECKED: Target application terminated before"));
    assert!(replay("missing").to_string().contains("NOT CHECKED: Target application doesn't exist"));
}

#[test]
fn neither_the_exit_code_nor_the_log_decides_alone() {
    let text = |case: &str| fs::read_to_string(fixture(&format!("{case}.log"))).unwrap();
    let verdict = |text: &str, code| Verdict::of(&Log::parse(text), code);
    assert_eq!(verdict(&text("write"), Some(0)), Verdict::Findings);
    assert_eq!(verdict(&text("exit3"), Some(86)), Verdict::ProgramFailed { code: 86, crashed: false });
    assert_eq!(verdict("========= A new kind of fault\n========= ERROR SUMMARY: 1 error", Some(0)), Verdict::Findings);
    let refused = format!("========= Error: Device not supported.\n{}", text("api"));
    for (log, code) in [(refused.as_str(), Some(86)), ("========= COMPUTE-SANITIZER", Some(0)), (&text("clean"), None)]
    {
        assert!(matches!(verdict(log, code), Verdict::NotChecked { .. }), "{log}");
    }
}

#[test]
fn the_frames_of_older_releases_are_read() {
    let frame = |place: &str| {
        let found = Log::parse(&format!("========= Invalid read\n=========     at {place}")).findings.remove(0);
        (found.kernel.unwrap(), found.source.map(|source| source.to_string()))
    };
    assert_eq!(frame("0x70 in C:/src/a.cu:42:ns::k(int*)"), ("ns::k(int*)".into(), Some("C:/src/a.cu:42".into())));
    assert_eq!(frame("0x70 in ns::k(int*)"), ("ns::k(int*)".into(), None));
}

#[test]
fn evidence_is_complete_and_never_overwritten() {
    let root = tempfile::tempdir().unwrap();
    let parent = root.path().join("100% new");
    let run = |case| fake("replay.sh").run(Tool::Memcheck, &captured(case), &parent).unwrap().evidence;
    let (first, second) = (run("write"), run("clean"));
    assert_eq!(fs::read(first.join("sanitizer.log")).unwrap(), fs::read(fixture("write.log")).unwrap());
    assert_eq!(json(&first.join("report.json"))["verdict"], "findings");
    assert_eq!(json(&second.join("report.json"))["verdict"], "clean");
    let description = json(&first.join("run.json"));
    assert_eq!(description["versions"]["sanitizer"], "replay 1.0");
    assert_eq!(description["command"][1], "86");
}

#[test]
fn both_streams_and_the_checksum_of_an_argument_are_kept() {
    let root = tempfile::tempdir().unwrap();
    let argument = root.path().join("abc");
    fs::write(&argument, "abc").unwrap();
    let mut command = shell("head -c 300000 /dev/zero >&2; echo $SCONCE_SANITIZING");
    command.push(argument.clone().into());
    let (sender, blocks) = std::sync::mpsc::channel();
    let sanitizer = fake("only_runs.sh").on_output(move |stream, block| sender.send((stream, block.len())).unwrap());
    let folder = sanitizer.run(Tool::Racecheck, &command, root.path()).unwrap().evidence;
    let mut received = [0, 0];
    blocks.try_iter().for_each(|(stream, bytes)| received[usize::from(stream == Stream::Stderr)] += bytes);
    assert_eq!(received, [2, 300_000]);
    assert_eq!(fs::read_to_string(folder.join("stdout.txt")).unwrap(), "1\n");
    assert_eq!(fs::read(folder.join("stderr.txt")).unwrap().len(), 300_000);
    // The first example of FIPS 180.
    let digest = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    assert_eq!(json(&folder.join("run.json"))["sha256"][argument.to_str().unwrap()], digest);
}

#[test]
fn what_cannot_be_started_is_an_input_error() {
    let root = tempfile::tempdir().unwrap();
    for (script, command) in [("replay.sh", vec![]), ("replay.sh", vec!["--help".into()]), ("absent", shell("true"))] {
        assert_eq!(fake(script).run(Tool::Memcheck, &command, root.path()).unwrap_err().kind(), ErrorKind::Input);
    }
    #[cfg(not(feature = "cuda"))]
    assert!(planted_write(0, true).unwrap_err().to_string().contains("--features cuda"));
}

fn self_test(script: &str, planted: impl Fn(bool) -> Vec<OsString>) -> Vec<bool> {
    let report = fake(script).self_test(planted, tempfile::tempdir().unwrap().path()).unwrap();
    let steps: Vec<_> = report.steps.iter().map(|step| step.passed).collect();
    assert_eq!(report.passed, steps == [true; 3], "{report}");
    steps
}

#[test]
fn the_self_test_passes_only_if_all_three_runs_are_right() {
    let with = |bad_case, good_case| self_test("replay.sh", |bad| captured(if bad { bad_case } else { good_case }));
    assert_eq!(with("planted_bad", "planted_good"), [true, true, true]);
    assert_eq!(with("planted_good", "planted_good"), [false, true, false], "blind");
    assert_eq!(with("write", "planted_good"), [false, true, false], "some other fault");
    assert_eq!(with("planted_bad", "planted_bad"), [true, false, true], "always complains");
    assert_eq!(with("planted_bad", "clean"), [true, false, true], "never ran the kernel");
}

#[test]
fn the_self_test_fails_with_a_sanitizer_that_only_runs_the_program() {
    let program = |bad| shell(if bad { "exit 86" } else { "echo planted_write: the last element holds 0x5c0ce" });
    assert_eq!(self_test("only_runs.sh", program), [false; 3]);
}

proptest! {
    #[test]
    fn a_log_cut_anywhere_is_never_clean(case in prop::sample::select(&["helper", "race", "api"][..]), cut in 0..1500_usize) {
        let text = fs::read_to_string(fixture(&format!("{case}.log"))).unwrap();
        prop_assert_ne!(Verdict::of(&Log::parse(&text[..cut.min(text.len())]), Some(0)), Verdict::Clean);
    }
}
