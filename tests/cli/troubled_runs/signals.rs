//! Signals and the system's limits, in the middle of a write.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;

use super::{Background, copy_images, wait_for};
use crate::harness::*;

const CONVERT: &str = "convert large.safetensors out/copy.safetensors";

fn files_in_out(sandbox: &Sandbox) -> Vec<String> {
    let entries = fs::read_dir(sandbox.path("out")).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

/// A sandbox with an empty `out`, and `large.safetensors`, which is a hole of 4 GiB.
fn with_large_file() -> Sandbox {
    let sandbox = Sandbox::new();
    let bytes = 4_u64 << 30;
    let header = format!(r#"{{"weight":{{"dtype":"U8","shape":[{bytes}],"data_offsets":[0,{bytes}]}}}}"#);
    sandbox.write("large.safetensors", [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat());
    resize_large_file(&sandbox, 8 + header.len() as u64 + bytes);
    fs::create_dir(sandbox.path("out")).unwrap();
    sandbox
}

fn resize_large_file(sandbox: &Sandbox, bytes: u64) {
    File::options().write(true).open(sandbox.path("large.safetensors")).unwrap().set_len(bytes).unwrap();
}

/// Returns once the command has begun a file in `out`.
fn start_writing<'a>(sandbox: &'a Sandbox, line: &str) -> Background<'a> {
    let mut command = sandbox.command(line);
    // SAFETY: this may be called between fork and exec. A shell's background jobs begin with Ctrl-C ignored.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        })
    };
    let job = Background::start(sandbox, command);
    wait_for(|| !files_in_out(sandbox).is_empty());
    job
}

#[test]
fn an_interrupt_leaves_no_unfinished_file() {
    let sandbox = with_large_file();
    copy_images(&sandbox, "images", 2000);
    for line in ["eval @vision/mae images --batch 1 --csv out/scores.csv --save-npz out/all.npz", CONVERT] {
        for signal in [libc::SIGINT, libc::SIGTERM] {
            let job = start_writing(&sandbox, line);
            // SAFETY: this only sends a signal, to our own child.
            unsafe { libc::kill(job.child.id().cast_signed(), signal) };
            job.ends(1, &["interrupted"]);
            assert_eq!(files_in_out(&sandbox), [""; 0], "{line}");
        }
    }
}

#[test]
fn a_file_size_limit_is_named_and_leaves_no_unfinished_file() {
    let sandbox = with_large_file();
    let mut command = sandbox.command(CONVERT);
    // SAFETY: this may be called between fork and exec.
    unsafe {
        command.pre_exec(|| {
            libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: 60_000, rlim_max: 60_000 });
            Ok(())
        })
    };
    Background::start(&sandbox, command).ends(1, &["copy.safetensors", "file-size limit", "ulimit -f"]);
    assert_eq!(files_in_out(&sandbox), [""; 0]);
}

#[test]
fn a_weight_file_that_is_cut_short_while_in_use_is_named_as_the_cause() {
    let sandbox = with_large_file();
    let job = start_writing(&sandbox, CONVERT);
    resize_large_file(&sandbox, 0);
    job.ends(1, &["cut short or replaced"]);
}

#[test]
fn a_bus_error_is_put_down_to_a_weight_file_that_was_cut_short() {
    let sandbox = Sandbox::new();
    sandbox.edited_mae("mae", |_, tensor| Some(tensor));
    // The model is mapped first and read last. Between the two, a note on the device is printed, and a probe hangs.
    let line = "train @vision/training.toml --data @vision/images --set model.from=mae --set runtime.device=cuda:99 \
                --device auto --dtype bf16 --inject-fault dtype=bf16,kind=hang --probe-timeout 2";
    let job = Background::start(&sandbox, sandbox.command(line));
    wait_for(|| job.output().contains("cuda:99"));
    sandbox.write("mae/model.safetensors", "");
    job.ends(1, &["SIGBUS", "cut short or replaced"]);
}

#[test]
fn a_resume_removes_what_a_kill_left_in_the_folder() {
    let sandbox = Sandbox::new();
    sandbox.json(&format!("{TRAIN} --set train.steps=1 --out run"));
    let litter = ["run/.sconce-1-0.partial", "run/sheets/.sconce-1-0.partial"];
    litter.iter().for_each(|name| sandbox.write(name, "half"));
    sandbox.json("train --out run --resume");
    assert!(litter.iter().all(|name| !sandbox.path(name).exists()));
}
