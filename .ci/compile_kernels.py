#!/usr/bin/env python3
"""Compile every CUDA kernel with NVRTC, as the runtime does, for Ampere, Hopper and Blackwell.

A source lists the constants to try in lines of the form `// variant: NAME=VALUE ...`, and says `// target: sm_90a` if
it is for Hopper alone. A warning is an error.
"""

import argparse
import ctypes
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

KERNELS = Path(__file__).resolve().parent.parent / "crates/kernels/src"
# The runtime gives a type as its number, which C++ does not take everywhere that it takes the name.
ELEMENTS = {"F32": "0", "BF16": "1", "F16": "2"}


def compile_source(nvrtc: ctypes.CDLL, source: Path, options: list[str]) -> tuple[bool, str]:
    """Return whether `source` compiled, and the compiler's log."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
    encoded = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    status = nvrtc.nvrtcCompileProgram(program, len(options), encoded)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return status == 0, log.value.decode()


def directives(source: Path, name: str) -> list[str]:
    return re.findall(rf"^// {name}: (.*)$", source.read_text(), re.MULTILINE)


def definition(constant: str) -> str:
    name, value = constant.split("=")
    return f"-D{name}={ELEMENTS.get(value, value)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", help="the path of libnvrtc.so")
    parser.add_argument("--only", default="", help="compile only sources whose name contains this")
    parser.add_argument("--targets", nargs="+", default=["sm_80", "sm_90", "sm_120"])
    parser.add_argument("--resources", action="store_true", help="print each kernel's registers and spills")
    args = parser.parse_args()
    nvrtc = ctypes.CDLL(args.library)
    common = ["--std=c++17", "-default-device", *{f"-I{header.parent}" for header in KERNELS.rglob("*.cuh")}]
    common += ["--ptxas-options=-v"] if args.resources else []

    def check(source: Path, variant: str, target: str) -> bool:
        options = [*common, f"--gpu-architecture={target}", *map(definition, variant.split())]
        compiled, log = compile_source(nvrtc, source, options)
        if log.strip() or not compiled:
            print(f"{source.name} {variant} {target}\n{log}")
        return compiled and "warning" not in log

    jobs = [
        (source, variant, target)
        for source in sorted(KERNELS.rglob("*.cu"))
        if args.only in source.name
        for variant in directives(source, "variant") or [""]
        for target in directives(source, "target") or args.targets
    ]
    with ThreadPoolExecutor(2) as pool:
        passed = sum(pool.map(lambda job: check(*job), jobs))
    print(f"kernels: {passed} passed, {len(jobs) - passed} failed")
    return 0 if jobs and passed == len(jobs) else 1


if __name__ == "__main__":
    sys.exit(main())
