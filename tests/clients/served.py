"""Runs `sconce serve` on loopback for a test. $SCONCE_UNDER_TEST names the command."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Server:
    process: subprocess.Popen[str]
    # It ends in /v1.
    url: str


@contextmanager
def serve(model: str | Path, *flags: str) -> Iterator[Server]:
    program = os.environ.get("SCONCE_UNDER_TEST", "sconce")
    device = os.environ.get("SCONCE_TEST_DEVICE", "cpu")
    command = [program, "serve", str(model), "--port", "0", "--device", device, "--dtype", "f32", "--strict", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = []
            for line in process.stderr or []:
                said.append(line)
                if line.startswith("ready at "):
                    yield Server(process, line.split()[2].rstrip(","))
                    return
            raise RuntimeError(f"the server never got ready: {''.join(said)}")
        finally:
            process.kill()
