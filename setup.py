"""Builds the Python extension. csrc/CMakeLists.txt builds the C library."""

import os
import platform
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from itertools import chain
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension, build_ext
from setuptools import setup

KERNEL_SOURCE = "csrc/math/kernels.cpp"  # compiled once for each instruction set of the target
ISA_TABLE = "csrc/math/instruction_sets.txt"
ISA_ROWS = [line.split() for line in Path(ISA_TABLE).read_text().splitlines() if line[:1].isalpha()]
ISAS = {name: (target_macro, flags) for name, target_macro, *flags in ISA_ROWS}
COMPILE_FLAGS = ["-ffunction-sections", "-pthread", *ISAS.pop("all")[1]]
# The kernels throw nothing, so they need no unwind tables.
KERNEL_FLAGS = ["-O3", "-fno-exceptions", "-fno-asynchronous-unwind-tables", "-fomit-frame-pointer"]
# LTO makes the extension 20% smaller, and the other flags save a few KB more. They are for GCC
# only: Clang's LTO needs a matching linker.
LTO_FLAGS = [
    *("-flto", "-flto-partition=one", "-fmerge-constants", "-fomit-frame-pointer", "-fno-plt"),
    *("-fno-reorder-blocks-and-partition", "-fno-align-jumps", "-fno-align-functions"),
    "-fno-asynchronous-unwind-tables",
]
USER_FLAGS = os.environ.get("NEXTLOC_FLAGS", "").split()  # such as -Werror or a sanitizer
# Symbols are stripped unless USER_FLAGS has -g. Apple's linker ignores -s.
STRIP_FLAGS = [] if any(flag.startswith("-g") for flag in USER_FLAGS) else ["-s", "-Wl,-x"]
GC_SECTIONS_FLAG = "-Wl,-dead_strip" if platform.system() == "Darwin" else "-Wl,--gc-sections"

# One set of flags cannot serve two architectures: build for this Mac's.
if sysconfig.get_platform().endswith("universal2"):
    os.environ["ARCHFLAGS"] = f"-arch {platform.machine()}"


def find_sources(pattern: str) -> set[str]:
    """Return the files under csrc that match `pattern`, except those of the C interface."""
    return {path for path in glob(f"csrc/**/{pattern}", recursive=True) if "csrc/c/" not in path}


# To keep the extension small, only the numerical loops use -O3. The rest of the prediction, update
# and load paths uses -O2, and the remainder is compiled for size.
O3_SOURCES = {
    *(f"csrc/features/{name}.cpp" for name in ("extractor", "spatial_features", "time_features")),
    *(f"csrc/model/{name}.cpp" for name in ("copy_head", "dwell_head", "rnn")),
    *("csrc/math/matrix.cpp", "csrc/inference/ranking.cpp", "csrc/tracking/user_store.cpp"),
}
SIZE_OPTIMIZED_SOURCES = {
    *(f"csrc/python/{name}.cpp" for name in ("model_file", "module", "training")),
    *(f"csrc/base/{name}.cpp" for name in ("error", "json", "npz")),
    *(f"csrc/inference/{name}.cpp" for name in ("route", "workspace")),
    *("csrc/config/model_config.cpp", "csrc/math/dispatch.cpp", "csrc/tracking/transfer.cpp"),
    *("csrc/model/training_batch.cpp", "csrc/tracking/segment_records.cpp"),
}
O2_SOURCES = find_sources("*.cpp") - O3_SOURCES - SIZE_OPTIMIZED_SOURCES - {KERNEL_SOURCE}
SOURCES_BY_LEVEL = {"-O3": O3_SOURCES, "-O2": O2_SOURCES, "-Os": SIZE_OPTIMIZED_SOURCES}


class BuildExtension(build_ext):
    def build_extension(self, extension: Pybind11Extension) -> None:
        macros, flags = self.get_predefined_macros(), extension.extra_compile_args
        # A sanitizer's build need not be small.
        uses_lto = "__clang__" not in macros and not any("sanitize" in flag for flag in flags)
        lto_flags = LTO_FLAGS if uses_lto else []
        # The linker keeps the first copy of a template instantiation, so -O2 precedes -Os.
        units = {
            level: (sources, [level, *flags, *lto_flags])
            for level, sources in SOURCES_BY_LEVEL.items()
        }
        for isa, (target_macro, isa_flags) in ISAS.items():
            if target_macro == "-" or target_macro in macros:  # LTO must not mix target flags
                kernel_flags = [*KERNEL_FLAGS, *isa_flags, f"-DNEXTLOC_ISA={isa}"]
                units[isa] = {KERNEL_SOURCE}, flags + kernel_flags

        def compile_unit(name: str) -> list[str]:
            """Compiling the sources as one unit parses each header once."""
            sources, unit_flags = units[name]
            path = Path(self.build_temp, f"unit_{name}.cpp")
            path.parent.mkdir(parents=True, exist_ok=True)
            # The bindings are first, because Python.h must precede every standard header.
            ordered = sorted(sources, key=lambda source: ("/python/" not in source, source))
            path.write_text("".join(f'#include "{x.removeprefix("csrc/")}"\n' for x in ordered))
            return self.compiler.compile(
                [str(path)],
                output_dir=self.build_temp,
                include_dirs=extension.include_dirs,
                extra_postargs=unit_flags,
            )

        with ThreadPoolExecutor(int(os.environ.get("NEXTLOC_BUILD_JOBS", "2"))) as executor:
            extension.extra_objects = list(chain(*executor.map(compile_unit, units)))
        extension.extra_link_args += lto_flags
        super().build_extension(extension)

    def get_predefined_macros(self) -> list[str]:
        # The platform's name may differ from the target: 32-bit Raspberry Pi OS reports aarch64.
        command = [
            *self.compiler.compiler_so_cxx,
            *USER_FLAGS,
            "-dM",
            "-E",
            "-x",
            "c++",
            os.devnull,
        ]
        return subprocess.check_output(command, text=True).split()


kernel = Pybind11Extension(
    "nextloc_min._kernel",
    [],  # BuildExtension compiles the sources
    depends=[ISA_TABLE, *sorted(find_sources("*.h") | find_sources("*.cpp"))],
    include_dirs=["csrc"],
    cxx_std=20,
    extra_compile_args=COMPILE_FLAGS + USER_FLAGS,
    extra_link_args=["-pthread", GC_SECTIONS_FLAG, *STRIP_FLAGS, *USER_FLAGS],
)
setup(ext_modules=[kernel], cmdclass={"build_ext": BuildExtension})
