"""Writes tests/fixtures/hub/etags.json: the Hub's ETag for each file of the `tied` Qwen3 model.

python tests/reference/hub_checksums.py
"""

import json
from pathlib import Path

from huggingface_hub.utils.sha import git_hash, sha_fileobj

FIXTURES = Path(__file__).parents[1] / "fixtures"


def etag(path: Path) -> str:
    if path.suffix != ".safetensors":
        return git_hash(path.read_bytes())
    with path.open("rb") as file:
        return sha_fileobj(file).hex()


def main() -> None:
    etags = {path.name: etag(path) for path in sorted((FIXTURES / "qwen3/tied").iterdir())}
    (FIXTURES / "hub").mkdir(exist_ok=True)
    (FIXTURES / "hub/etags.json").write_text(json.dumps(etags, indent=2) + "\n")


if __name__ == "__main__":
    main()
