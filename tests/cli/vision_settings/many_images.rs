//! Work that must grow no faster than the number of images.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::copy;
use crate::harness::*;

/// Linear work takes a second or two at these sizes, and quadratic work many minutes.
const DEADLINE: Duration = Duration::from_secs(30);

/// The model is opened last, so a missing one ends the command once its outputs are named and checked.
fn assert_reaches_the_model(mut command: Command) {
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    let start = Instant::now();
    while child.try_wait().unwrap().is_none() && start.elapsed() < DEADLINE {
        std::thread::sleep(Duration::from_millis(20));
    }
    child.kill().unwrap();
    let stderr = String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap();
    assert!(stderr.contains("nowhere"), "after {:?}: {stderr}", start.elapsed());
}

#[test]
fn equal_stems_are_numbered_in_linear_time() {
    const IMAGES: usize = 100_000;
    let sandbox = Sandbox::new();
    sandbox.write("images/all.npy", npy("|u1", &format!("({IMAGES}, 2, 2, 3)"), &vec![0; IMAGES * 12]));
    assert_reaches_the_model(sandbox.command("reconstruct ./nowhere images --out out"));
}

#[test]
fn existing_outputs_are_told_from_the_inputs_in_linear_time() {
    let sandbox = Sandbox::new();
    let names: Vec<String> = (0..12_000).map(|index| format!("{index}.png")).collect();
    for name in &names {
        sandbox.write(name, "");
        sandbox.write(&format!("out/{name}"), "");
    }
    let mut command = sandbox.command("reconstruct ./nowhere --out out");
    command.args(names);
    assert_reaches_the_model(command);
}

#[test]
fn a_large_share_of_unreadable_images_is_said_plainly() {
    let sandbox = Sandbox::new();
    copy(&sandbox, "vision/images/0.png", "images/whole.png");
    for index in 0..9 {
        sandbox.write(&format!("images/{index}.png"), "not a picture");
    }
    for line in ["eval @vision/rae images", "latent-stats @vision/rae images --out stat.pt"] {
        sandbox.says(line, 0, &["9 of the 10 images could not be read"]);
    }
    let text = String::from_utf8(sandbox.expect("reconstruct @vision/rae images --out out", 0).stdout).unwrap();
    assert!(text.contains("(9 skipped)"), "{text}");
}
