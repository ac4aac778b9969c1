"""Estimates multiply-adds per cycle for each Arm inner loop with llvm-mca. Nothing is timed.

python bench/arm_loops.py [--source CHECKOUT] [--mca llvm-mca] [--compiler aarch64-linux-gnu-g++]

The kernels are compiled with the flags of the build. llvm-mca assumes that every load hits the L1
cache, so a real core is slower, especially for a single window.
"""

import argparse
import re
import subprocess
from pathlib import Path

from nextloc_min._io import format_table

CORES_BY_ISA = {
    "neon": ("cortex-a53", "cortex-a55", "cortex-a72", "neoverse-n1"),
    "neondot": ("cortex-a55", "neoverse-n1"),
}
INTEGER_MULTIPLY_ADDS = {"smull": 8, "smull2": 8, "smlal": 8, "smlal2": 8, "sdot": 16}
MULTIPLY_ADDS = INTEGER_MULTIPLY_ADDS | {"fmla": 4}  # per instruction
ITERATION_COUNT = 200


def compile_functions(source_directory, compiler, isa):
    """Returns {function name: lines of assembly} for one instruction set."""
    rows = (source_directory / "csrc/math/instruction_sets.txt").read_text().splitlines()
    flags = [
        flag for row in rows if row.startswith(("all ", f"{isa} ")) for flag in row.split()[2:]
    ]
    command = [compiler, "-std=c++20", "-O3", "-fPIC", *flags, f"-DNEXTLOC_ISA={isa}", "-S", "-o-"]
    command += ["-Icsrc", "csrc/math/kernels.cpp"]
    assembly = subprocess.check_output(command, cwd=source_directory)
    text = subprocess.check_output("c++filt", input=assembly).decode()
    text = text.replace(f"nextloc::{isa}::(anonymous namespace)::", "")
    matches = re.findall(r"^(?:void )?(\w[^\n(]*)\([^\n]*:\n(.*?)\.cfi_endproc", text, re.M | re.S)
    return {name: [line.strip() for line in body.splitlines()] for name, body in matches}


def count_multiply_adds(loop):
    return sum(MULTIPLY_ADDS.get(line.split()[0], 0) for line in loop)


def find_inner_loops(lines):
    """Yields the instructions of each loop that contains no label."""
    label = None
    for index, line in enumerate(lines):
        if line.endswith(":"):
            label, begin = line[:-1], index + 1
        elif line and line.split()[-1] == label:
            body = lines[begin : index + 1]
            yield [text for text in body if text and not text.startswith((".", "//", "#"))]


def estimate_throughput(mca, core, loop):
    """Returns the multiply-adds per cycle of `loop` on `core`."""
    command = [mca, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATION_COUNT}"]
    report = subprocess.check_output(command, input="\n".join(loop), text=True)
    cycle_count = int(re.search(r"Total Cycles: +(\d+)", report)[1])
    return count_multiply_adds(loop) * ITERATION_COUNT / cycle_count


def select_loops(functions):
    """Yields (function name, loop) for full-width panels.

    These are the tallest tile, which batches use, and the one-row tile and the recurrence, which
    single windows use.
    """
    tiles = [re.fullmatch(r"compute_tile<(.*), (\d+), (\d+)>", name) for name in functions]
    shapes = sorted((tile[1], int(tile[2]), int(tile[3])) for tile in tiles if tile)
    largest_by_policy = {shape[0]: shape for shape in shapes}
    for policy, max_row_count, vector_count in largest_by_policy.values():
        for row_count in (max_row_count, 1):
            name = f"compute_tile<{policy}, {row_count}, {vector_count}>"
            # rbit is in the loop for sparse inputs, which iterates over a mask.
            loops = (x for x in find_inner_loops(functions[name]) if "rbit" not in str(x))
            yield name, max(loops, key=count_multiply_adds)
    max_vector_count = max(vector_count for _, _, vector_count in shapes)
    for name, lines in functions.items():
        if re.fullmatch(rf"run_recurrence\w*<\w+(, {max_vector_count})?>", name):
            loop = max(find_inner_loops(lines), key=count_multiply_adds, default=[])
            if any(line.split()[0] in INTEGER_MULTIPLY_ADDS for line in loop):
                yield name, loop


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--source", type=Path, default=Path(__file__).parents[1])
    parser.add_argument("--mca", default="llvm-mca", help="newer versions model these cores better")
    parser.add_argument("--compiler", default="aarch64-linux-gnu-g++")
    args = parser.parse_args()
    version = re.search(r"version \S+", subprocess.check_output([args.mca, "--version"], text=True))
    print(f"Estimates, not timings: multiply-adds per cycle, by llvm-mca {version[0]}.\n")
    all_cores = CORES_BY_ISA["neon"]
    rows = [["", *all_cores]]
    for isa, cores in CORES_BY_ISA.items():
        for name, loop in select_loops(compile_functions(args.source, args.compiler, isa)):
            cells = [
                f"{estimate_throughput(args.mca, core, loop):.1f}" if core in cores else ""
                for core in all_cores
            ]
            rows.append([f"{isa} {name}", *cells])
    print(format_table(rows))


if __name__ == "__main__":
    main()
