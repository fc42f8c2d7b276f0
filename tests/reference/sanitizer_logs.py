"""Captures real compute-sanitizer logs into tests/fixtures/sanitize. Needs a GPU, nvcc and compute-sanitizer.

Also prints whether a 4-byte overrun of a pooled allocation is seen, with and without padding.
"""

import json
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures" / "sanitize"

# As in crates/runtime/src/sanitize/tool.rs. A test compares the two.
OPTIONS = "--error-exitcode 86 --target-processes all --show-backtrace device --launch-timeout 0".split()
OPTIONS += ["--force-blocking-launches"]
PADDING = ["--padding", "512"]

PLAIN = "clean write read shared misaligned helper flood api trap exit3 segfault no_cuda".split()
CASES = {name: ("memcheck", ["./faults", name]) for name in PLAIN} | {
    "write_exit3": ("memcheck", ["./faults", "write", "exit3"]),
    "pool": ("memcheck", ["./faults", "pool", "512"]),
    "planted_bad": ("memcheck", ["./faults", "planted", "128"]),
    "planted_good": ("memcheck", ["./faults", "planted", "127"]),
    "no_line_info": ("memcheck", ["./faults_bare", "write"]),
    "missing": ("memcheck", ["./missing"]),
    "child": ("memcheck", ["sh", "-c", "./faults write; true"]),
    "race": ("racecheck", ["./faults", "race"]),
    "race_clean": ("racecheck", ["./faults", "clean"]),
    "uninitialized": ("initcheck", ["./faults", "uninitialized"]),
    "copy_uninitialized": ("initcheck", ["./faults", "copy_uninitialized"]),
    "mask": ("synccheck", ["./faults", "mask"]),
}


def sanitize(folder: Path, arguments: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["compute-sanitizer", *arguments], cwd=folder, capture_output=True, text=True)


def capture(folder: Path, name: str) -> dict[str, object]:
    tool, command = CASES[name]
    options = ["--tool", tool, *OPTIONS, *(PADDING if tool == "memcheck" else [])]
    done = sanitize(folder, [*options, "--log-file", str(FIXTURES / f"{name}.log"), *command])
    return {"options": " ".join(options), "code": done.returncode, "stdout": done.stdout}


def overrun(folder: Path, size: int) -> str:
    seen = [sanitize(folder, [*OPTIONS, *pad, "./faults", "pool", str(size)]).returncode == 86 for pad in ([], PADDING)]
    return f"overrun of {size} pooled bytes: seen without padding {seen[0]}, with padding {seen[1]}"


def main() -> None:
    FIXTURES.mkdir(parents=True, exist_ok=True)
    # A neutral folder keeps this machine's paths out of the logs.
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(8) as pool:
        folder = Path(name)
        shutil.copy(ROOT / "tests/reference/sanitizer_faults.cu", folder / "faults.cu")
        shutil.copy(ROOT / "crates/runtime/src/sanitize/planted.cu", folder)
        for flags in (["-lineinfo", "-o", "faults"], ["-o", "faults_bare"]):
            subprocess.run(["nvcc", "-arch=native", "faults.cu", "-lnvrtc", "-lcuda", *flags], cwd=folder, check=True)
        runs = dict(zip(CASES, pool.map(lambda case: capture(folder, case), CASES), strict=True))
        (FIXTURES / "runs.json").write_text(json.dumps(runs, indent=1) + "\n")
        print(*pool.map(lambda size: overrun(folder, size), [100, 256, 512, 1024]), sep="\n")


if __name__ == "__main__":
    main()
