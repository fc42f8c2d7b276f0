#!/usr/bin/env python3
"""Time Sconce's training beside PyTorch's on this machine, and print the table of docs/benchmarks.md.

python benchmarks/compare.py --sconce target/release/sconce [--cpu]
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

PEER = [sys.executable, str(Path(__file__).with_name("torch_peer.py"))]
# A job's arguments, and the peer's modes to compare it with.
GPU_JOBS = {
    "decoder --size XL --batch 64": ["eager", "compile"],
    "decoder --size B --batch 64": ["compile"],
    "mae --batch 256": ["compile"],
    "recipe --size XL --batch 64": ["sdpa"],
}
CPU_JOBS = {"decoder --size S --batch 4": ["sdpa"], "recipe --size S --batch 2": ["sdpa"]}


def measure(command: list[str], cpu: bool) -> dict[str, Any]:
    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if cpu else {})
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout)


def cell(figures: dict[str, Any]) -> str:
    memory = f", {figures['peak_gib']:.1f} GiB" if "peak_gib" in figures else ""
    return f"{figures['images_per_s']:,.{0 if memory else 2}f} images/s{memory}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sconce", default="sconce", help="the command to time")
    parser.add_argument("--cpu", action="store_true")
    args = parser.parse_args()
    print("| Job | Device | Sconce | PyTorch mode | PyTorch | Ratio |\n|---|---|---|---|---|---|")
    for job, modes in (CPU_JOBS if args.cpu else GPU_JOBS).items():
        device = "cpu" if args.cpu else "cuda:0"
        ours = measure([args.sconce, "bench", *job.split(), "--device", device, "--strict", "--json"], args.cpu)
        for mode in modes:
            peer = measure([*PEER, *job.split(), "--mode", mode], args.cpu)
            ratio = ours["images_per_s"] / peer["images_per_s"]
            print(f"| `{job}` | {ours['device']} | {cell(ours)} | {mode} | {cell(peer)} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
