"""Formats the result of latency.py as text."""

from nextloc_min._io import format_table

DISTILLED_NAME = "nextloc-min distilled"


def print_table(title, rows, key_suffixes):
    """Print the metrics in `rows` whose keys end with one of `key_suffixes`."""
    keys = [key for key in next(iter(rows.values())) if key.endswith(key_suffixes)]
    headers = [key.removesuffix("_us").replace("_", " ") for key in keys]
    cells = [
        [name, *(f"{row[key]:.2f}" for key in keys)] for name, row in rows.items() if keys[0] in row
    ]
    print(f"\n{format_table([[title, *headers], *cells])}")


def print_comparison(report):
    print_table("speedup over the fastest peer", report["times_fastest_peer"], "_us")
    for library, speedups in report["times_library"].items():
        print_table(f"speedup over {library} at its fastest", speedups, "_us")
    print("\nFastest peer:")
    for key, name in report["fastest_peer"].items():
        print(f"  {key.removesuffix('_us').replace('_', ' ')}: {name}")
    versions = ", ".join(f"{name} {version}" for name, version in report["peer_versions"].items())
    print(f"Versions: {versions}.")
    print(f"Top-1 agreement with our float32: {min(report['peers_agree'].values()):.1%} or more.")
    if report["forced_isa"]:
        limits = report["peers_limited_to_avx2"]
        if limited := [name for name in limits if limits[name]]:
            print(f"Limited to AVX2 by masking CPUID: {', '.join(limited)}.")
        if unlimited := [name for name in limits if not limits[name]]:
            print(f"NOT limited to {report['forced_isa']}: {', '.join(unlimited)}.")
    if DISTILLED_NAME in report["results"]:
        print(f"{DISTILLED_NAME} is a NARROWER NETWORK than the peers', and they could run it too.")
    if not report["same_model_as_peers"]:
        print("A comparison of DIFFERENT MODELS: the peers run the paper's network.")


def print_report(report):
    print(f"{report['cpu']}, kernel {report['kernel']}\n{report['model']}\nTop 5, one thread.")
    print_table("microseconds per window", report["results"], "_us")
    print_table("after `import numpy`", report["results"], ("_ms", "_mb"))
    if report["peers_agree"]:
        print_comparison(report)
    if report["excluded_peers"]:
        print("\nExcluded peers:")
        for name, reason in report["excluded_peers"].items():
            print(f"  {name}: {reason}")
    print(f"\nSpeedup with two threads: {report['two_threads']:.2f}x.")
