//! Where Inception's weights and LPIPS's heads come from when no file is named. A mock stands for their authors.

use std::fs;
use std::process::Output;

use crate::downloads::mock::{Mock, Reply};
use crate::harness::*;

const INCEPTION: &str = "weights-inception-2015-12-05-6726825d.pth";

/// Runs `line` on a machine that has no Python and empty caches, with `mirror` as the web.
fn run(sandbox: &Sandbox, line: &str, mirror: &str) -> (Output, String) {
    let mut command = sandbox.command(line);
    for name in ["XDG_CACHE_HOME", "HOME", "VIRTUAL_ENV"] {
        command.env(name, sandbox.path("home"));
    }
    for name in
        ["TORCH_HOME", "CONDA_PREFIX", "PYTHONPATH", "PATH", "http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"]
    {
        command.env_remove(name);
    }
    let output = command.env("SCONCE_WEIGHTS_MIRROR", mirror).env("HF_TOKEN", "secret").output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    (output, stderr)
}

#[test]
fn the_files_of_pythons_packages_are_found() {
    let sandbox = Sandbox::new();
    let line = "compare @vision/images @vision/images --fid --lpips --vgg @adversarial/vgg.safetensors";
    for (place, file, setting) in [
        (format!("torch/hub/checkpoints/{INCEPTION}"), "fid/inception.safetensors", "`--inception`"),
        ("lib/python3.12/site-packages/lpips/weights/v0.1/vgg.pth".into(), "adversarial/heads.pth", "`--lpips`"),
    ] {
        let (output, stderr) = run(&sandbox, line, "none");
        assert!(output.status.code() == Some(2) && stderr.contains(setting), "{stderr}");
        sandbox.write(&format!("home/{place}"), fs::read(fixture(file)).unwrap());
    }
    let (output, stderr) = run(&sandbox, line, "none");
    assert!(output.status.success() && stderr.matches("is not the released file").count() == 2, "{stderr}");
}

#[test]
fn a_download_that_fails_its_checksum_is_not_kept_and_none_is_made_offline() {
    let (sandbox, mock) = (Sandbox::new(), Mock::start());
    mock.set_fault(|_, reply| {
        *reply = Reply { body: fs::read(fixture("fid/inception.safetensors")).unwrap(), ..Reply::new(200) }
    });
    let line = "compare @vision/images @vision/images --fid";
    let (_, stderr) = run(&sandbox, &format!("{line} --offline"), &mock.endpoint);
    assert!(stderr.contains("nothing may be downloaded") && mock.take_requests().is_empty(), "{stderr}");

    let (output, stderr) = run(&sandbox, line, &mock.endpoint);
    assert!(output.status.code() == Some(1) && stderr.contains("checksum 6726825d"), "{stderr}");
    let requests = mock.take_fetches(INCEPTION);
    assert!(requests.len() == 3 && requests.iter().all(|request| !request.headers.contains_key("authorization")));
    assert_eq!(sandbox.path("home/sconce/published").read_dir().unwrap().count(), 0);
}

#[test]
#[ignore = "needs the shared data"]
fn the_released_heads_are_downloaded_once_through_a_redirect_and_a_broken_connection() {
    let (sandbox, mock) = (Sandbox::new(), Mock::start());
    let heads = fs::read(shared("torch_checkpoints/lpips_v0.1_vgg.legacy.cuda0.pth")).unwrap();
    let (served, mut cut) = (heads.clone(), Some(100));
    mock.set_fault(move |request, reply| {
        *reply = match request.path.as_str() {
            "/vgg.pth" => Reply::new(302).with("location", "/raw/vgg.pth"),
            _ => Reply { body: served.clone(), cut: cut.take(), ..Reply::new(200) },
        }
    });
    for requests in [4, 0] {
        // The small VGG does not fit them, which shows that they were read.
        let (_, stderr) = run(&sandbox, &format!("{EVAL} --lpips --vgg @adversarial/vgg.safetensors"), &mock.endpoint);
        assert!(stderr.contains("lin0.model.1.weight has shape [1, 64, 1, 1]"), "{stderr}");
        assert_eq!(mock.take_requests().len(), requests);
    }
    assert!(fs::read(sandbox.path("home/sconce/published/vgg.pth")).unwrap() == heads);
}
