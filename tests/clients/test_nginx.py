"""The manual's nginx configuration, before two replicas of which one is killed. It needs `nginx` on the path."""

import re
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
from served import ROOT, Server, serve

MODEL = ROOT / "tests/fixtures/qwen3/tied"


def configuration(folder: Path, port: int, replicas: list[Server]) -> Path:
    [text] = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)
    addresses = [f"127.0.0.1:{port}", *(replica.url.split("/")[2] for replica in replicas)]
    for index, address in enumerate(addresses):
        text = text.replace(f"127.0.0.1:{8000 + index}", address)
    paths = "".join(f"{kind}_temp_path {folder};" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"])
    user = f"user {folder.owner()} {folder.group()};"
    main = f"{user} daemon off; master_process off; pid {folder}/pid; error_log {folder}/errors; events {{}}"
    (folder / "nginx.conf").write_text(f"{main} http {{ access_log off; {paths} {text} }}")
    return folder / "nginx.conf"


def finished(replica: Server) -> int:
    text = urllib.request.urlopen(replica.url.replace("/v1", "/metrics")).read().decode()
    return sum(int(count) for count in re.findall(r'finished_reason="length"\} (\d+)', text))


def test_no_request_is_lost_with_a_replica(tmp_path: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

    def ask(_: int) -> str:
        return client.completions.create(model="any", prompt="this", temperature=0, max_tokens=12).choices[0].text

    with serve(MODEL) as first, serve(MODEL) as second:
        nginx = subprocess.Popen(["nginx", "-c", configuration(tmp_path, port, [first, second])])
        try:
            while nginx.poll() is None and not (tmp_path / "pid").exists():
                time.sleep(0.05)
            assert nginx.poll() is None and ask(0)
            with ThreadPoolExecutor(8) as pool:
                texts = pool.map(ask, range(300))
                while finished(first) < 30:
                    time.sleep(0.01)
                assert 0 < finished(second) < 250
                first.process.kill()
                assert len(set(texts)) == 1
            chunks = client.completions.create(model="any", prompt="this", temperature=0, max_tokens=12, stream=True)
            assert "".join(chunk.choices[0].text for chunk in chunks) == ask(0)
            assert first.url in (tmp_path / "errors").read_text()
        finally:
            nginx.kill()
