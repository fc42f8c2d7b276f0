//! A repository of GGUF files, with no config.

use std::fs;

use serde_json::{Value, json};

use super::mock::{COMMIT, Reply};
use super::{User, assert_fails};
use crate::harness::fixture;

/// Each file's name in the repository, and its fixture.
const FILES: [(&str, &str); 5] = [
    ("Q5_K_M/Model-Q5_K_M-00001-of-00002.gguf", "qwen3-formats/mixed-00001-of-00002.gguf"),
    ("Q5_K_M/Model-Q5_K_M-00002-of-00002.gguf", "qwen3-formats/mixed-00002-of-00002.gguf"),
    ("Model-Q4_0.gguf", "qwen3-formats/moe.gguf"),
    ("Model-Q4_0_4_4.gguf", "qwen3/bf16.gguf"),
    ("mmproj-Q4_0.gguf", "qwen3/bf16.gguf"),
];

/// Somebody who expects the tokens of the model `name`, from a Hub that has `files`.
fn user_of(name: &str, files: &'static [(&str, &str)]) -> User {
    let mut cases: Value = serde_json::from_slice(&fs::read(fixture("qwen3-formats/expected.json")).unwrap()).unwrap();
    let user = User { case: cases[name][1].take(), ..User::new() };
    user.hub.set_fault(move |request, reply| {
        let file = files.iter().position(|(name, _)| request.path.ends_with(&format!("/{name}")));
        *reply = match file {
            Some(index) => Reply { body: fs::read(fixture(files[index].1)).unwrap(), ..Reply::new(200) }
                .with("x-repo-commit", COMMIT)
                .with("etag", format!("file{index}")),
            None if request.path.starts_with("/api/models/owner/model/revision/") => {
                let siblings: Vec<Value> = files.iter().map(|(name, _)| json!({"rfilename": name})).collect();
                Reply { body: json!({"sha": COMMIT, "siblings": siblings}).to_string().into(), ..Reply::new(200) }
            }
            // As a mirror's, it names no commit.
            None => Reply::new(404),
        };
    });
    user
}

#[test]
fn a_type_brings_all_its_parts_and_nothing_else_and_then_needs_no_network() {
    let user = user_of("mixed", &FILES);
    user.assert_right(&user.command_for("owner/model:q5_k_m").output().unwrap());
    let requests = user.hub.take_requests();
    let fetched = requests.iter().filter(|request| request.method == "GET" && request.path.ends_with(".gguf"));
    assert_eq!(fetched.map(|request| request.path.contains("Q5_K_M")).collect::<Vec<_>>(), [true; 2]);
    for name in ["owner/model:Q5_K_M", &format!("owner/model/{}@main", FILES[0].0)] {
        user.assert_right(&user.command_for(name).output().unwrap());
    }
    assert!(user.hub.take_requests().is_empty());
}

#[test]
fn the_choices_are_listed_unless_there_is_one() {
    let user = user_of("moe", &FILES);
    let choices = [FILES[0].0, FILES[2].0, FILES[3].0];
    assert_fails(&mut user.command_for("owner/model"), 2, &[&choices[..], &["3 GGUF models"]].concat());
    assert_fails(&mut user.command_for("owner/model:Q5_K"), 2, &[&choices[..], &["\"Q5_K\""]].concat());
    assert_fails(&mut user.command_for("owner/model/other.gguf"), 2, &["has no other.gguf"]);
    user.assert_right(&user.command_for("owner/model:Q4_0").output().unwrap());
    let user = user_of("moe", &FILES[2..3]);
    user.assert_right(&user.command_for("owner/model").output().unwrap());
}
