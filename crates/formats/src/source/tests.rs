use std::fs;

use crate::ErrorKind;
use crate::weights::write_safetensors;
use candle_core::{Device, Tensor};
use tempfile::tempdir;

use super::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[track_caller]
fn assert_fails<T: fmt::Debug>(result: Result<T>, kind: ErrorKind, expected: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(expected), "{error:?} lacks {expected:?}");
}

fn hub_with(variables: &[(&str, &str)]) -> Hub {
    Hub::from_variables(|name| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string()))
}

fn offline(cache: &Path) -> Hub {
    hub_with(&[("HF_HUB_CACHE", cache.to_str().unwrap()), ("HF_HUB_OFFLINE", "1")])
}

/// A config, and weights in two shards.
fn write_model(folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("config.json"), "\u{feff}{\"layers\": 2}").unwrap();
    fs::write(folder.join("model.safetensors.index.json"), r#"{"weight_map": {"a": "a.st", "b": "b.st"}}"#).unwrap();
    for name in ["a", "b"] {
        let tensors = [(name.to_owned(), Tensor::new(1f32, &Device::Cpu).unwrap())];
        write_safetensors(folder.join(format!("{name}.st")), &tensors, &[]).unwrap();
    }
}

/// Caches that model as `owner/model`, and returns its folder in the cache.
fn cache_model(cache: &Path) -> PathBuf {
    let folder = cache.join("models--owner--model");
    write_model(&folder.join("snapshots").join(COMMIT));
    fs::create_dir(folder.join("refs")).unwrap();
    fs::write(folder.join("refs/main"), COMMIT).unwrap();
    folder
}

fn assert_is_the_model(source: &ModelSource) {
    assert_eq!(source.json("config.json").unwrap()["layers"], 2);
    assert_eq!(source.optional_json("generation_config.json").unwrap(), None);
    assert_eq!(source.weights().unwrap().tensors().len(), 2);
}

#[test]
fn a_folder_is_a_model() {
    let folder = tempdir().unwrap();
    write_model(folder.path());
    let resolve = |path: &Path| ModelSource::resolve(path.to_str().unwrap(), &offline(folder.path()));
    let source = resolve(folder.path()).unwrap();
    assert_is_the_model(&source);
    fs::write(folder.path().join("broken.json"), "{\n\"a\": }").unwrap();
    assert_fails(source.json("broken.json"), ErrorKind::Input, "line 2");
    assert_fails(source.file("tokenizer.json"), ErrorKind::Input, "has no tokenizer.json");
    assert_fails(source.file("../config.json"), ErrorKind::Input, "inside a model");
    assert_fails(resolve(&folder.path().join("config.json")), ErrorKind::Input, "is a file");
}

#[test]
fn a_mistyped_path_is_not_taken_for_a_hub_id() {
    let cache = tempdir().unwrap();
    // Tests run in the crate's folder, which has `src`.
    let paths =
        ["", "final", "./a", "../a", "/a", "~/no-such", "a/b/c", "a/b/", "a/b.gguf", "a\\b", "a/b@../c", "src/a"];
    for name in paths {
        assert_fails(ModelSource::resolve(name, &offline(cache.path())), ErrorKind::Input, "does not exist");
    }
    for name in ["Qwen/Qwen3-0.6B", "a/b@refs/pr/1", "src/a@main"] {
        assert_fails(ModelSource::resolve(name, &offline(cache.path())), ErrorKind::Input, "is not in the cache");
    }
}

#[test]
fn a_cached_model_opens_offline() {
    let cache = tempdir().unwrap();
    let folder = cache_model(cache.path());
    let resolve = |name: &str| ModelSource::resolve(name, &offline(cache.path()));
    for name in ["owner/model".to_owned(), format!("owner/model@{COMMIT}")] {
        let source = resolve(&name).unwrap();
        assert_is_the_model(&source);
        assert_eq!(source.to_string(), name);
    }
    fs::create_dir(folder.join("trees")).unwrap();
    let listing = r#"{"format_version": 1, "files": {"listed.json": {}, "b.st": {}}}"#;
    fs::write(folder.join(format!("trees/{COMMIT}.json")), listing).unwrap();
    fs::remove_file(folder.join("snapshots").join(COMMIT).join("b.st")).unwrap();
    let source = resolve("owner/model").unwrap();
    assert_fails(
        source.optional_file("listed.json"),
        ErrorKind::Input,
        "listed.json of owner/model is not in the cache",
    );
    assert_fails(source.file("unlisted.json"), ErrorKind::Input, "has no unlisted.json");
    assert_fails(source.weights(), ErrorKind::Input, "b.st of owner/model is not in the cache");
}

#[cfg(unix)]
#[test]
fn a_cached_blob_is_hashed_only_until_it_is_stamped() {
    // `git hash-object` and `sha256sum` of "abc".
    let git = "f2ba8f84ab5c1bce84a7b441cb1959cfc7093b7f";
    let sha256 = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    for (etag, is_read_only) in [(git, false), (sha256, true)] {
        let (cache, own) = (tempdir().unwrap(), tempdir().unwrap());
        let folder = cache_model(cache.path());
        let blob = folder.join(etag);
        fs::write(&blob, "abc").unwrap();
        std::os::unix::fs::symlink(&blob, folder.join("snapshots").join(COMMIT).join("merges.txt")).unwrap();
        if is_read_only {
            // Permissions do not stop root, and a file in the folder's place does.
            fs::write(folder.join(".verified"), "").unwrap();
        }
        let mut hub = offline(cache.path());
        hub.own_stamps = own.path().into();
        let open = |hub: &Hub| ModelSource::resolve("owner/model", hub)?.optional_file("merges.txt");
        // Hashing is the only thing here that can be cancelled.
        let stopped = hub.clone().stop_when(std::sync::Arc::new(true.into()));
        assert_fails(open(&stopped), ErrorKind::Cancelled, "merges.txt");
        assert!(open(&hub).unwrap().is_some());
        assert!(open(&stopped).unwrap().is_some());
        assert_eq!(own.path().join(etag).exists(), is_read_only);

        fs::write(&blob, "abcd").unwrap();
        assert_fails(open(&hub), ErrorKind::Input, "checksum");
    }
}

#[test]
fn the_environment_is_read_as_python_reads_it() {
    let all = [("HF_HUB_CACHE", "/a"), ("HF_HOME", "/b"), ("XDG_CACHE_HOME", "/c"), ("HF_HOME", "")];
    let default = expand_home(Path::new("~/.cache/huggingface/hub"));
    for (first, expected) in ["/a".into(), "/b/hub".into(), "/c/huggingface/hub".into(), default].iter().enumerate() {
        assert_eq!(&hub_with(&all[first..]).cache, expected);
    }
    assert!(hub_with(&[("HF_HUB_OFFLINE", "TRUE")]).offline(false).offline);
    assert!(!hub_with(&[("HF_HUB_OFFLINE", "0")]).offline);
}

#[cfg(feature = "hub")]
mod online {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::sync::{Arc, Mutex};
    use std::time::{Duration, Instant};

    use super::*;

    fn hub_at(listener: &TcpListener, cache: &Path) -> Hub {
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        hub_with(&[("HF_HUB_CACHE", cache.to_str().unwrap()), ("HF_ENDPOINT", &endpoint)])
    }

    /// Serves `folder` as `owner/model`, like a mirror whose 404s name no commit. Returns the log of requests too.
    fn serve(folder: &Path, cache: &Path) -> (Hub, Arc<Mutex<Vec<String>>>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (hub, requests) = (hub_at(&listener, cache), Arc::new(Mutex::new(Vec::new())));
        let (folder, log) = (folder.to_owned(), Arc::clone(&requests));
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let head: Vec<_> =
                    BufReader::new(&stream).lines().map(Result::unwrap).take_while(|l| !l.is_empty()).collect();
                let (method, url) = head[0].trim_end_matches(" HTTP/1.1").split_once(' ').unwrap();
                log.lock().unwrap().push(url.to_owned());
                let name = url.rsplit('/').next().unwrap();
                let (status, body) = match fs::read(folder.join(name)) {
                    _ if url.starts_with("/owner/gated/") => ("403 Forbidden".into(), Vec::new()),
                    Ok(_) if name == "flaky.json" && method == "GET" => ("400 Bad Request".into(), b"oops".into()),
                    Ok(body) if url.starts_with("/owner/model/") => {
                        (format!("200 OK\r\netag: \"{name}\"\r\nx-repo-commit: {COMMIT}"), body)
                    }
                    _ => ("404 Not Found".into(), Vec::new()),
                };
                let head = format!("HTTP/1.1 {status}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", body.len());
                stream.write_all(&[head.as_bytes(), if method == "GET" { &body } else { &[] }].concat()).unwrap();
            }
        });
        (hub, requests)
    }

    #[test]
    fn a_model_is_downloaded_once_and_then_needs_no_request() {
        let (remote, cache) = (tempdir().unwrap(), tempdir().unwrap());
        write_model(remote.path());
        let (hub, requests) = serve(remote.path(), cache.path());
        let finished = Arc::new(Mutex::new(Vec::new()));
        let log = Arc::clone(&finished);
        let hub = hub.on_progress(move |at| log.lock().unwrap().extend((at.done == at.total).then(|| at.file.clone())));
        assert_is_the_model(&ModelSource::resolve("owner/model", &hub).unwrap());
        assert_eq!(*finished.lock().unwrap(), ["config.json", "model.safetensors.index.json", "a.st", "b.st"]);
        let first_time = std::mem::take(&mut *requests.lock().unwrap());
        assert!(first_time.iter().all(|url| url.contains(COMMIT) || url.ends_with("main/config.json")));
        assert_is_the_model(&ModelSource::resolve("owner/model", &hub).unwrap());
        assert_eq!(*requests.lock().unwrap(), [""; 0]);
    }

    #[test]
    fn refusals_say_what_to_do_and_error_pages_are_not_cached() {
        let (remote, cache) = (tempdir().unwrap(), tempdir().unwrap());
        write_model(remote.path());
        fs::write(remote.path().join("flaky.json"), "{}").unwrap();
        let (hub, _) = serve(remote.path(), cache.path());
        assert_fails(ModelSource::resolve("owner/unknown", &hub), ErrorKind::Input, "Check the spelling");
        assert_fails(ModelSource::resolve("owner/gated", &hub), ErrorKind::Input, "HF_TOKEN");
        let source = ModelSource::resolve("owner/model", &hub).unwrap();
        for _ in 0..2 {
            assert_fails(source.optional_file("flaky.json"), ErrorKind::Failed, "400 Bad Request");
        }
    }

    #[test]
    fn a_silent_hub_does_not_hold_up_a_cached_model() {
        let (listener, cache) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempdir().unwrap());
        let mut hub = hub_at(&listener, cache.path());
        hub.patience = Duration::from_millis(200);
        assert_fails(ModelSource::resolve("owner/model", &hub), ErrorKind::Failed, "was silent");
        cache_model(cache.path());
        assert_is_the_model(&ModelSource::resolve("owner/model", &hub).unwrap());
    }

    #[test]
    fn a_transfer_that_stalls_is_given_up_and_keeps_what_arrived() {
        let (listener, cache) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempdir().unwrap());
        let mut hub = hub_at(&listener, cache.path());
        hub.patience = Duration::from_secs(2);
        std::thread::spawn(move || {
            let mut open = Vec::new();
            for mut stream in listener.incoming().map(Result::unwrap) {
                let head: Vec<_> =
                    BufReader::new(&stream).lines().map(Result::unwrap).take_while(|l| !l.is_empty()).collect();
                let body = if head[0].starts_with("GET") { "half" } else { "" };
                let headers = format!("etag: e\r\nx-xet-hash: x\r\nx-repo-commit: {COMMIT}\r\ncontent-length: 8");
                write!(stream, "HTTP/1.1 200 OK\r\n{headers}\r\n\r\n{body}").unwrap();
                open.push(stream);
            }
        });
        assert_fails(ModelSource::resolve("owner/model", &hub), ErrorKind::Failed, "was silent for 2s");
        assert_eq!(fs::read(cache.path().join("models--owner--model/blobs/e.incomplete")).unwrap(), b"half");
    }

    #[test]
    fn a_stalled_holder_of_the_lock_is_not_waited_for_past_the_limit() {
        let (remote, cache) = (tempdir().unwrap(), tempdir().unwrap());
        write_model(remote.path());
        let (mut hub, _) = serve(remote.path(), cache.path());
        hub.patience = Duration::from_secs(2);
        let locks = cache.path().join(".locks/models--owner--model");
        fs::create_dir_all(&locks).unwrap();
        let lock = fs::File::create(locks.join("a.st.lock")).unwrap();
        lock.lock().unwrap();
        let start = Instant::now();
        assert_is_the_model(&ModelSource::resolve("owner/model", &hub).unwrap());
        assert!(start.elapsed() >= hub.patience);
    }

    #[test]
    fn any_file_can_be_fetched_and_one_without_a_checksum_is_named() {
        let (remote, cache) = (tempdir().unwrap(), tempdir().unwrap());
        write_model(remote.path());
        fs::write(remote.path().join("merges.txt"), "a b").unwrap();
        let notices = Arc::new(Mutex::new(String::new()));
        let log = Arc::clone(&notices);
        let hub = serve(remote.path(), cache.path()).0.on_notice(move |notice| log.lock().unwrap().push_str(notice));
        let source = ModelSource::resolve("owner/model", &hub).unwrap();
        for name in ["merges.txt", "a folder/merges.txt"] {
            assert_eq!(fs::read(source.optional_file(name).unwrap().unwrap()).unwrap(), b"a b");
        }
        assert!(notices.lock().unwrap().contains("merges.txt of owner/model: the Hub gives no checksum"));
    }

    #[test]
    fn waiting_for_a_silent_hub_can_be_cancelled() {
        let (listener, cache) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempdir().unwrap());
        let stop = Arc::new(AtomicBool::new(false));
        let hub = hub_at(&listener, cache.path()).stop_when(stop.clone());
        let waiting = std::thread::spawn(move || ModelSource::resolve("owner/model", &hub));
        let _request = listener.accept().unwrap();
        let start = Instant::now();
        stop.store(true, Ordering::Relaxed);
        assert_fails(waiting.join().unwrap(), ErrorKind::Cancelled, "config.json of owner/model");
        assert!(start.elapsed() < Duration::from_secs(30));
    }

    #[test]
    #[ignore = "needs the Hub"]
    fn a_real_model_downloads_into_an_empty_cache() {
        let cache = tempdir().unwrap();
        let mut online = Hub::from_env();
        online.cache = cache.path().into();
        for hub in [online, offline(cache.path())] {
            let source = ModelSource::resolve("facebook/dinov2-small", &hub).unwrap();
            assert_eq!(source.json("config.json").unwrap()["hidden_size"], 384);
            assert_eq!(source.optional_file("generation_config.json").unwrap(), None);
            let weights = source.weights().unwrap();
            assert_eq!(weights.info("embeddings.cls_token").unwrap().shape, [1, 1, 384]);
            // The digest that the Hub publishes for the file.
            let published = "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1";
            assert_eq!(crate::sha256(weights.path()).unwrap(), published);
        }
    }
}
