"""Builds the C library and its test programs for the target that NEXTLOC_C_TARGET names."""

import os
import subprocess
from dataclasses import dataclass, field
from functools import cache

from helpers.directories import ROOT


@dataclass
class Target:
    triplet: str = ""  # of a cross compiler
    emulator: str = ""
    isas_by_cpu: dict = field(default_factory=dict)  # expected instruction sets, fastest first
    sanitizers: str = ""


TARGETS = {
    "native": Target(),
    "aarch64": Target(
        "aarch64-linux-gnu",
        "qemu-aarch64",
        {"cortex-a53": ["neon", "portable"], "cortex-a76": ["neondot", "neon", "portable"]},
    ),
    "armv7": Target("arm-linux-gnueabihf", "qemu-arm", {"cortex-a7": ["portable"]}),
    "nehalem": Target("", "qemu-x86_64", {"Nehalem": ["portable"]}),
    "address": Target(sanitizers="address,undefined,float-cast-overflow"),
    "thread": Target(sanitizers="thread"),
}
NAME = os.environ.get("NEXTLOC_C_TARGET", "native")
TARGET = TARGETS[NAME]
# Persistent, for incremental builds. An emulated x86-64 CPU runs the native binaries.
BUILD_DIRECTORY = ROOT / "build" / f"c-{NAME if TARGET.triplet or TARGET.sanitizers else 'native'}"


def run_command(*command, stdin="", **environment):
    """Returns the standard output of `command`, which must exit with status 0."""
    process = subprocess.run(
        list(map(str, command)),
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        env=os.environ | environment,
    )
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr
    return process.stdout


@cache
def build_programs():
    flags, options = "-Werror", ["-DCMAKE_BUILD_TYPE=Release"]
    if TARGET.sanitizers:
        flags += f" -O1 -g1 -fsanitize={TARGET.sanitizers} -fno-sanitize-recover=all"
        flags, options = f"{flags} -D_GLIBCXX_ASSERTIONS", ["-DCMAKE_BUILD_TYPE=None"]
    if TARGET.triplet:
        options.append(f"-DCMAKE_TOOLCHAIN_FILE={ROOT}/csrc/cmake/{NAME}.cmake")
    if TARGET.triplet or TARGET.sanitizers:  # one translation unit compiles faster
        options += ["-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0"]
    options += ["-S", ROOT / "tests/c", "-B", BUILD_DIRECTORY]
    run_command("cmake", *options, CFLAGS=flags, CXXFLAGS=flags)
    run_command("cmake", "--build", BUILD_DIRECTORY, "--parallel", 2)


def get_launcher(cpu):
    """The command prefix that runs a program of this target on `cpu`, or natively for None."""
    if TARGET.sanitizers:
        return ["setarch", "-R"]  # GCC 12's sanitizers fail intermittently under ASLR
    sysroot = ["-L", f"/usr/{TARGET.triplet}"] if TARGET.triplet else []
    return [TARGET.emulator, "-cpu", cpu, *sysroot] if cpu else []
