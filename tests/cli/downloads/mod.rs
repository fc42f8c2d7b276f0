//! Downloads, from a mock of the Hub.

mod gguf;
pub mod mock;

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;

use serde_json::Value;

use self::mock::{COMMIT, Mock, Reply, WEIGHTS, etag};
use crate::harness::{Sandbox, fixture};

const REPOSITORY: &str = "home/hub/models--owner--model";

/// Somebody with an empty cache, and a Hub of their own.
struct User {
    sandbox: Sandbox,
    hub: Mock,
    case: Value,
}

impl User {
    fn new() -> Self {
        let mut cases: Value = serde_json::from_slice(&fs::read(fixture("qwen3/expected.json")).unwrap()).unwrap();
        Self { sandbox: Sandbox::new(), hub: Mock::start(), case: cases["tied"][1].take() }
    }

    fn command_for(&self, model: &str) -> Command {
        let mut command = self.sandbox.command("generate --raw --temperature 0 --max-tokens 12 --dtype f32 --json");
        command.args([model, "--prompt", self.case["prompt"].as_str().unwrap()]);
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            if ["HF_", "HUGGING", "TRANSFORMERS_"].iter().any(|start| upper.starts_with(start))
                || upper.ends_with("_PROXY")
            {
                command.env_remove(name);
            }
        }
        command.env("HF_HOME", self.sandbox.path("home")).env("XDG_CACHE_HOME", self.sandbox.path("own"));
        command.env("HF_ENDPOINT", &self.hub.endpoint).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn command(&self) -> Command {
        self.command_for("owner/model")
    }

    fn blob(&self, name: &str) -> PathBuf {
        self.sandbox.path(REPOSITORY).join("blobs").join(etag(name))
    }

    #[track_caller]
    fn assert_right(&self, output: &Output) {
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let result: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(result["outputs"][0]["tokens"], self.case["tokens"]);
    }

    #[track_caller]
    fn generates(&self) {
        self.assert_right(&self.command().output().unwrap());
    }
}

#[track_caller]
fn assert_fails(command: &mut Command, code: i32, words: &[&str]) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(code), "{stderr}");
    assert!(words.iter().all(|word| stderr.contains(word)), "{stderr:?} lacks one of {words:?}");
}

/// Keeps the length, and keeps the file readable: weights lose their last values, and a config its `rope_theta`.
fn corrupt(name: &str, bytes: &mut Vec<u8>) {
    if name == WEIGHTS {
        let length = bytes.len();
        bytes[length - 20_000..].fill(0);
    } else {
        *bytes = String::from_utf8_lossy(bytes).replace("1000000.0", "2.0000000").into();
    }
}

#[test]
fn a_download_has_pythons_layout_and_is_not_repeated() {
    let user = User::new();
    user.assert_right(&user.command_for("owner/model@refs/pr/1").output().unwrap());
    assert_eq!(user.hub.take_requests()[0].path, "/owner/model/resolve/refs%2Fpr%2F1/config.json");
    let folder = user.sandbox.path(REPOSITORY);
    assert_eq!(fs::read_to_string(folder.join("refs/refs/pr/1")).unwrap(), COMMIT);
    for name in ["config.json", WEIGHTS] {
        let link = fs::read_link(folder.join("snapshots").join(COMMIT).join(name)).unwrap();
        assert_eq!(link, PathBuf::from(format!("../../blobs/{}", etag(name))));
    }
    user.assert_right(&user.command_for(&format!("owner/model@{COMMIT}")).output().unwrap());
    assert!(user.hub.take_requests().is_empty());
}

#[test]
fn a_corrupt_file_of_the_right_length_is_never_cached() {
    for name in [WEIGHTS, "config.json"] {
        let user = User::new();
        user.hub.set_fault(move |request, reply| {
            if request.fetches(name) {
                corrupt(name, &mut reply.body);
            }
        });
        assert_fails(&mut user.command(), 1, &[name, "checksum"]);
        assert_eq!(user.hub.take_fetches(name).len(), 2);
        assert!(!user.blob(name).exists());
        user.hub.set_fault(|_, _| ());
        user.generates();
    }
}

#[test]
fn a_file_that_is_damaged_in_the_cache_is_refused_offline_and_replaced_online() {
    let user = User::new();
    user.generates();
    for name in [WEIGHTS, "config.json"] {
        let blob = user.blob(name);
        let modified = blob.metadata().unwrap().modified().unwrap();
        let mut bytes = fs::read(&blob).unwrap();
        corrupt(name, &mut bytes);
        fs::write(&blob, &bytes).unwrap();
        File::open(&blob).unwrap().set_modified(modified).unwrap();
        user.hub.take_requests();
        assert_fails(user.command().arg("--offline"), 2, &[name, "checksum"]);
        user.generates();
        assert_eq!(user.hub.take_fetches(name).len(), 1);
        assert_eq!(fs::read(blob.with_extension("changed")).ok(), (name != WEIGHTS).then_some(bytes));
    }
}

#[test]
fn eight_processes_share_a_cold_cache() {
    for _ in 0..20 {
        let user = User::new();
        let ranks: Vec<Child> = (0..8).map(|_| user.command().spawn().unwrap()).collect();
        let outputs: Vec<Output> = ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect();
        for output in &outputs {
            user.assert_right(output);
        }
        assert_eq!(user.hub.take_fetches(WEIGHTS).len(), 1);
    }
}

#[test]
fn a_blob_that_another_process_has_locked_is_left_to_it() {
    let user = User::new();
    let lock = format!("home/hub/.locks/models--owner--model/{}.lock", etag(WEIGHTS));
    user.sandbox.write(&lock, "");
    let lock = File::open(user.sandbox.path(&lock)).unwrap();
    lock.lock().unwrap();
    let mut waiting = user.command().spawn().unwrap();
    while !user.hub.take_requests().iter().any(|request| request.file() == WEIGHTS) {
        assert!(waiting.try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(20));
    }
    std::thread::sleep(Duration::from_millis(300));
    fs::copy(fixture("qwen3/tied/model.safetensors"), user.blob(WEIGHTS)).unwrap();
    lock.unlock().unwrap();
    user.assert_right(&waiting.wait_with_output().unwrap());
    assert!(user.hub.take_fetches(WEIGHTS).is_empty());
}

#[test]
fn the_wait_that_the_hub_asks_for_is_kept() {
    let user = User::new();
    let in_two_seconds = Reply::new(503).with("date", "Wed, 21 Oct 2015 07:28:00 GMT");
    let mut refusals = vec![
        ("tokenizer.json", Reply::new(429).with("retry-after", 2)),
        ("generation_config.json", Reply::new(429).with("ratelimit", r#""resolvers";r=0;t=2"#)),
        (WEIGHTS, in_two_seconds.with("retry-after", "Wed, 21 Oct 2015 07:28:02 GMT")),
    ];
    let names: Vec<&str> = refusals.iter().map(|(name, _)| *name).collect();
    user.hub.set_fault(move |request, reply| {
        if let Some(index) = refusals.iter().position(|(name, _)| *name == request.file()) {
            *reply = refusals.remove(index).1;
        }
    });
    user.generates();
    let requests = user.hub.take_requests();
    for name in names {
        let times: Vec<_> =
            requests.iter().filter(|request| request.file() == name).map(|request| request.time).collect();
        assert!(times[1] - times[0] >= Duration::from_secs(2), "{name}");
    }
}

#[test]
fn a_wait_past_the_limit_is_refused_at_once() {
    let user = User::new();
    user.hub.set_fault(|_, reply| *reply = Reply::new(429).with("retry-after", 86_400));
    assert_fails(&mut user.command(), 1, &["429", "86400 s", "360 s"]);
    assert_eq!(user.hub.take_requests().len(), 1);
}

#[test]
fn a_dropped_transfer_goes_on_where_it_ended() {
    let user = User::new();
    user.hub.set_fault(|request, reply| reply.cut = request.to_storage.then_some(30_000));
    user.generates();
    let ranges: Vec<_> =
        user.hub.take_fetches(WEIGHTS).iter().map(|fetch| fetch.headers.get("range").cloned()).collect();
    let expected: Vec<_> = (0..9).map(|part| (part > 0).then(|| format!("bytes={}-", 30_000 * part))).collect();
    assert_eq!(ranges, expected);
}

#[test]
fn what_an_earlier_run_left_is_used_if_it_is_sound() {
    let whole = fs::read(fixture("qwen3/tied/model.safetensors")).unwrap();
    let too_long = [&whole[..], b"more"].concat();
    for (left, ignores_range, fetches) in
        [(&whole[..1000], false, 1), (&whole[..1000], true, 1), (&[0; 1000][..], false, 2), (&too_long[..], false, 2)]
    {
        let user = User::new();
        user.sandbox.write(&format!("{REPOSITORY}/blobs/{}.incomplete", etag(WEIGHTS)), left);
        let whole = whole.clone();
        user.hub.set_fault(move |request, reply| {
            if ignores_range && request.to_storage {
                *reply = Reply { body: whole.clone(), ..Reply::new(200) };
            }
        });
        user.generates();
        let seen = user.hub.take_fetches(WEIGHTS);
        assert_eq!(seen.len(), fetches);
        assert_eq!(seen[0].headers["range"], format!("bytes={}-", left.len()));
    }
}

#[test]
fn a_file_in_xet_comes_over_plain_http() {
    let user = User::new();
    user.hub.set_fault(|request, reply| {
        if request.file() == WEIGHTS {
            reply.headers.insert("x-xet-hash", "ab".repeat(32));
        }
    });
    user.assert_right(&user.command().env("HF_HUB_DISABLE_XET", "1").output().unwrap());
    assert!(user.hub.take_requests().iter().all(|request| !request.path.contains("xet")));
}

#[test]
fn the_token_goes_to_the_hub_and_nowhere_else() {
    for (variable, expected) in [("", "Bearer hf_stored"), ("hf_given", "Bearer hf_given")] {
        let user = User::new();
        user.sandbox.write("home/token", "hf_stored\n");
        user.assert_right(&user.command().env("HF_TOKEN", variable).output().unwrap());
        let requests = user.hub.take_requests();
        assert!(requests.iter().any(|request| request.to_storage));
        for request in requests {
            let sent = request.headers.get("authorization").map(String::as_str);
            assert_eq!(sent, (!request.to_storage).then_some(expected), "{request:?}");
        }
    }
}

#[test]
fn a_proxy_is_used_for_its_scheme_unless_the_host_is_exempt() {
    for (variable, exempt, is_used) in
        [("HTTP_PROXY", "", true), ("HTTPS_PROXY", "", false), ("ALL_PROXY", "a, 127.0.0.1", false)]
    {
        let user = User::new();
        let proxy = Mock::start();
        let output = user.command().env(variable, &proxy.endpoint).env("NO_PROXY", exempt).output().unwrap();
        user.assert_right(&output);
        assert_eq!(proxy.take_requests().is_empty(), !is_used, "{variable}");
        assert_eq!(user.hub.take_requests().is_empty(), is_used, "{variable}");
    }
}

#[test]
fn names_from_the_server_stay_inside_the_cache() {
    for (header, word) in [("x-linked-etag", "ETag"), ("x-repo-commit", "commit")] {
        let user = User::new();
        user.hub.set_fault(move |_, reply| _ = reply.headers.insert(header, "../../../../outside".into()));
        assert_fails(&mut user.command(), 1, &[word]);
        assert_eq!(fs::read_dir(user.sandbox.path("")).unwrap().count(), 0);
    }
}

#[test]
fn bad_settings_and_revisions_are_named() {
    let user = User::new();
    for (variable, value) in [("HF_ENDPOINT", "no address"), ("HF_HUB_DOWNLOAD_TIMEOUT", "soon"), ("HF_TOKEN", "a\nb")]
    {
        assert_fails(user.command().env(variable, value), 2, &[variable]);
    }
    user.hub.set_fault(|_, reply| *reply = Reply::new(404).with("x-error-code", "RevisionNotFound"));
    assert_fails(&mut user.command_for("owner/model@v9"), 2, &["v9", "no such revision"]);
}
