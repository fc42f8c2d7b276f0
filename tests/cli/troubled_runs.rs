//! Runs whose data, folder or launcher misbehaves.

mod changing_data;
mod launchers;
mod settings;
mod signals;

use std::fs::{self, File};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use crate::harness::*;

/// A command in the background. It is killed if the test ends first.
struct Background<'a> {
    sandbox: &'a Sandbox,
    child: Child,
}

impl<'a> Background<'a> {
    fn start(sandbox: &'a Sandbox, mut command: Command) -> Self {
        let log = File::create(sandbox.path("log")).unwrap();
        Self { sandbox, child: command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap() }
    }

    fn output(&self) -> String {
        fs::read_to_string(self.sandbox.path("log")).unwrap()
    }

    /// Requires that it ends, with the exit code and each of `words` in its output.
    #[track_caller]
    fn ends(mut self, code: i32, words: &[&str]) {
        wait_for(|| self.child.try_wait().unwrap().is_some());
        let output = self.output();
        assert_eq!(self.child.wait().unwrap().code(), Some(code), "{output}");
        assert!(words.iter().all(|word| output.contains(word)), "it did not say {words:?}:\n{output}");
    }
}

impl Drop for Background<'_> {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

#[track_caller]
fn wait_for(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60), "timed out");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Fills `folder` with `count` images, which are the small ViT-MAE's four over and over.
fn copy_images(sandbox: &Sandbox, folder: &str, count: usize) {
    for index in 0..count {
        let image = fs::read(fixture(&format!("vision/images/{}.png", index % 4))).unwrap();
        sandbox.write(&format!("{folder}/{index:05}.png"), image);
    }
}

/// What a successful command says on stderr.
#[track_caller]
fn notes(sandbox: &Sandbox, line: &str) -> String {
    String::from_utf8(sandbox.expect(line, 0).stderr).unwrap()
}
