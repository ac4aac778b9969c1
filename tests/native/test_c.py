"""The C library matches Python's results, meets its API contract, and installs.

scripts/test-native runs this again for the other targets in c_build.py.
"""

import json
import re
import shutil
import subprocess
from collections import Counter
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest
from helpers.c_build import BUILD_DIRECTORY, TARGET, build_programs, get_launcher, run_command
from helpers.damaged_models import (
    DAMAGED_FILE_COUNT,
    corrupt_members,
    load_members,
    read_model_bytes,
)
from helpers.directories import FIXTURES, ROOT
from helpers.reference import ALL_FEATURE_GROUPS, create_model_data

import nextloc_min
from nextloc_min import ModelFileError, _kernel, _modelfile
from nextloc_min.schema.step_rule import StepRule

OK, BAD_ARGUMENT, CANNOT_READ, BAD_MODEL, OLD_MODEL, NO_USER, NO_ANSWER = range(7)
CANNOT_WRITE, BAD_SNAPSHOT = 9, 10
EXAMPLE = BUILD_DIRECTORY / "library" / "nextloc-predict"
INTEGER_IDS = [*range(100, 196), -5, 0, 2**40, 2**63 + 1]
TEXT_IDS = [*(f"cell {i}" for i in range(96)), "007", "12", "Zürich", "a name that is not short"]
UNKNOWN_IDS = [7, "elsewhere", " 101 ", "102.0", "東京駅の八重洲口", "NA"]
START = 1_700_000_000
STAT_NAMES = "users events late repeated evicted expired scored accuracy stay_put unknown_share"


@pytest.fixture(scope="module", params=TARGET.isas_by_cpu or [None])
def cpu(request):
    build_programs()
    return request.param


FEATURE_GROUPS = {
    "plain": {},
    "timed": {"times": True, "geometry": "degrees", "embedding": 0, "catalog_only_count": 30},
    "all": ALL_FEATURE_GROUPS,
}


@pytest.fixture(
    params=[
        *("compact int8 plain", "compact float32 plain", "paper int8 plain", "paper float32 plain"),
        *("compact int8 timed", "compact float32 all", "paper int4 plain"),
    ]
)
def model_path(request, tmp_path):
    preset, precision, groups = request.param.split()
    is_int8 = precision == "int8"
    ids = INTEGER_IDS if is_int8 == (preset == "paper") else TEXT_IDS
    rule = StepRule(slot=60, max_gap=900) if is_int8 else StepRule(moves=True)
    model_data = create_model_data(
        preset, precision, window=4, hidden=70, rule=rule, ids=ids, **FEATURE_GROUPS[groups]
    )
    _modelfile.write_model(tmp_path / "m.npz", model_data)
    return tmp_path / "m.npz"


@pytest.fixture
def upgraded_path(tmp_path):
    _modelfile.write_model(tmp_path / "new.npz", _modelfile.read_model(FIXTURES / "compact-1.npz"))
    return tmp_path / "new.npz"


def run_driver(cpu, commands):
    """Runs tests/c/driver.c, and returns each command's status and result fields."""
    script = "".join("\t".join(map(str, fields)) + "\n" for fields in commands)
    lines = run_command(*get_launcher(cpu), BUILD_DIRECTORY / "driver", stdin=script).split("\n")[
        :-1
    ]
    assert len(lines) == len(commands)
    return [(int(status), fields) for status, *fields in (line.split("\t") for line in lines)]


def encode_ids(ids):
    return [f"#{id}" if isinstance(id, int) and id < 2**63 else id for id in ids]


def sample_items(rng, ids, count):
    return [ids[i] for i in rng.integers(len(ids), size=count)]


def generate_position(rng):
    """Returns a position near the models' locations, or None, and its driver field."""
    if rng.random() < 0.2:
        return None, "^nan,nan"
    lat, lon = rng.normal((47.377, 8.542), 0.003).tolist()
    return (lat, lon), f"^{lat},{lon}"


def generate_query(rng, predictor, subject, ids, now=None, **options):
    """Returns a random query's driver fields, and the result of `predictor` for it.

    `subject` is a window for a Model, or a user for a Tracker. If `now` is given, half of the
    queries have a query time after it.
    """
    k, coverage = int(rng.choice([1, 5, 80, 500])), sample_items(rng, [None, None, 0.3, 0.9], 1)[0]
    allowed = sample_items(rng, ids, rng.integers(30)) if rng.random() < 0.3 else None
    fields = [k, coverage or "-"]
    if now and rng.random() < 0.5:
        options["at"] = now + int(rng.integers(400))
        fields.append(f"?{1000 * options['at']}")
    if coverage and rng.random() < 0.3:
        options["least"] = 0.02
        fields.append("<0.02")
    for i, field in enumerate(encode_ids(subject if isinstance(subject, list) else [subject])):
        fields += [field, f"@{1000 * options['times'][i]}"] if "times" in options else [field]
    fields += [] if allowed is None else ["|", *encode_ids(allowed)]
    try:
        if coverage:
            return fields, predictor.candidates(subject, coverage, k, allowed=allowed, **options)
        return fields, predictor.predict(subject, k, allowed=allowed, **options)
    except (ValueError, KeyError) as error:
        return fields, error


def assert_reply_matches(reply, expected, model):
    status, fields = reply
    if isinstance(expected, Exception):
        assert status in (NO_USER, NO_ANSWER) and fields == [expected.args[0]]
        return
    assert status == OK, fields
    texts, numbers, probabilities = fields[::3], fields[1::3], list(map(float, fields[2::3]))
    for text, number in zip(texts, numbers, strict=True):
        is_int64 = text.lstrip("-").isdigit() and str(int(text)) == text and int(text) < 2**63
        assert number == (text if is_int64 else "0")
    expected_probabilities = {str(location): probability for location, probability in expected}
    if not TARGET.emulator:
        assert list(zip(texts, probabilities, strict=True)) == list(expected_probabilities.items())
        return
    # Float rounding differs between CPUs, which can change a quantized state by one. Nearly tied
    # locations may then swap ranks, also across the end of the list.
    tolerance = 1e-5 if model.precision == "float32" else 2e-3
    assert probabilities == pytest.approx(list(expected_probabilities.values()), abs=tolerance)
    assert (
        texts[:1] == list(expected_probabilities)[:1]
        and len(set(texts) - set(expected_probabilities)) <= 1
    )
    for text, probability in zip(texts, probabilities, strict=True):
        assert probability == pytest.approx(
            expected_probabilities.get(text, probabilities[-1]), abs=tolerance
        )


@pytest.mark.parametrize("load", ["load", "load_memory"])
def test_window_predictions_match_python(cpu, model_path, load):
    model, rng = nextloc_min.load(model_path), np.random.default_rng(0)
    ids = [*model.locations[:4] * 8, *model.locations[-4:] * 4, *UNKNOWN_IDS]
    queries = [
        generate_query(rng, model, sample_items(rng, ids, rng.integers(9)), ids) for _ in range(200)
    ]
    for _ in range(200):
        times = (START + rng.integers(5000, size=rng.integers(1, 9)).cumsum()).tolist()
        queries.append(
            generate_query(
                rng, model, sample_items(rng, ids, len(times)), ids, times[-1], times=times
            )
        )
    loaded, *replies = run_driver(
        cpu, [[load, model_path], *(["window", *fields] for fields, _ in queries)]
    )
    assert loaded == (
        OK,
        [TARGET.isas_by_cpu.get(cpu, _kernel.get_supported_isas())[0], "100", "4"],
    )
    for reply, (_, expected) in zip(replies, queries, strict=True):
        assert_reply_matches(reply, expected, model)
    statuses = Counter(status for status, _ in replies)
    assert statuses[OK] > 100 and statuses[NO_ANSWER]


def test_long_ids_and_a_stored_id_with_a_nul_are_refused(cpu, tmp_path):
    _modelfile.write_model(tmp_path / "m.npz", create_model_data(ids=["a", "a\0b"]))
    long_id = "x" * (_kernel.MAX_ID_BYTES + 1)
    commands = [
        ["load", tmp_path / "m.npz"],
        ["track", 0, 0, 0],
        ["update", long_id, "a", "-"],
        ["update", "u", long_id, "-"],
        ["window", 5, "-", long_id],
        ["window", 5, "-", "a"],
    ]
    replies = run_driver(cpu, commands)
    assert [status for status, _ in replies] == [OK] * 2 + [BAD_ARGUMENT] * 4
    assert all("at most 256" in fields[0] for _, fields in replies[2:5])
    assert "NUL" in replies[5][1][0]


def test_window_with_positions_matches_a_python_tracker(cpu, tmp_path):
    """In Python, only a Tracker accepts both a location id and a position."""
    _modelfile.write_model(tmp_path / "m.npz", create_model_data(**ALL_FEATURE_GROUPS))
    model, rng = nextloc_min.load(tmp_path / "m.npz"), np.random.default_rng(0)
    ids, commands, expected = [*range(6), 77, "elsewhere", "gym"], [], []
    for trial in range(100):
        tracker, steps, now = nextloc_min.Tracker(model), [], START
        for location in sample_items(rng, ids, rng.integers(1, model.window + 1)):
            now, (fix, field) = now + int(rng.integers(1, 300)), generate_position(rng)
            tracker.update("ann", location, now if trial % 4 else None, fix)
            steps += [*encode_ids([location]), field, *[f"@{1000 * now}"] * bool(trial % 4)]
        fields, reply = generate_query(rng, tracker, "ann", ids, now if trial % 4 else None)
        user = fields.index("ann")
        commands.append(["window", *fields[:user], *steps, *fields[user + 1 :]])
        expected.append(reply)
    _, *replies = run_driver(cpu, [["load", tmp_path / "m.npz"], *commands])
    for reply, expected_reply in zip(replies, expected, strict=True):
        assert_reply_matches(reply, expected_reply, model)


def test_tracker_replay_matches_python(cpu, model_path, tmp_path):
    model, rng = nextloc_min.load(model_path), np.random.default_rng(0)
    history = 3 if "times" in model.info()["uses"] else None
    tracker = nextloc_min.Tracker(model, capacity=7, idle=1000, history=history)
    ids, users = [*model.locations[:6] * 12, *UNKNOWN_IDS], [*range(5), "ann", "Åsa", "x" * 40]
    commands, expected, now = [["load", model_path], ["track", 7, 1000, history or 0]], [], START
    for step in range(600):
        now += 5000 if step == 300 else int(rng.integers(20))
        (user,), (location,) = sample_items(rng, users, 1), sample_items(rng, ids, 1)
        time = now - 40 * (rng.random() < 0.1)
        fix, field = generate_position(rng)
        for _ in range(1 + (step % 50 == 0)):
            commands.append(["update", *encode_ids([user, location]), 1000 * time, field])
            expected.append((OK, [str(int(tracker.update(user, location, time, fix)))]))
        if step % 97 == 0:
            commands.append(["forget", *encode_ids([user])])
            expected.append((OK if tracker.forget(user) else NO_USER, []))
        if step == 200:  # C restores Python's snapshot here, and its own at step 400
            tracker.save(tmp_path / "python.state")
            commands.append(["restore", tmp_path / "python.state"])
            expected.append((OK, []))
        if step == 400:
            commands += [["save", tmp_path / "c.state"], ["restore", tmp_path / "c.state"]]
            expected += [(OK, [])] * 2
            windows = {tracked_user: tracker.window(tracked_user) for tracked_user in tracker}
        fields, reply = generate_query(rng, tracker, user, ids, now)
        commands.append(["user", *fields])
        expected.append(reply)
    _, _, *replies, (_, stats) = run_driver(cpu, [*commands, ["stats"]])
    for reply, expected_reply in zip(replies, expected, strict=True):
        if isinstance(expected_reply, tuple):
            assert reply == expected_reply
        else:
            assert_reply_matches(reply, expected_reply, model)
    counts = {name: tracker.stats()[name] for name in STAT_NAMES.split()}
    assert dict(zip(counts, map(float, stats), strict=True)) == counts
    assert all(counts[name] for name in STAT_NAMES.split()[:7])
    saved = nextloc_min.Tracker.restore(tmp_path / "c.state", model)
    assert {tracked_user: saved.window(tracked_user) for tracked_user in saved} == windows
    commands = [
        ["load", model_path],
        ["track", 0, 0, 0],
        ["save", model_path],
        ["restore", model_path],
    ]
    assert [status for status, _ in run_driver(cpu, commands)[2:]] == [CANNOT_WRITE, BAD_SNAPSHOT]


def test_example_output_matches_the_cli(cpu, model_path, command):
    window = [str(location) for location in nextloc_min.load(model_path).locations[-5:]]
    output = run_command(*get_launcher(cpu), EXAMPLE, model_path, *window)
    assert output.count("\n") == 5
    assert output == command("predict", "--model", model_path, "--", *window).stdout


@pytest.mark.parametrize("name", ["compact-1.npz", "paper-1.npz"])
def test_format_1_model_needs_upgrade_and_keeps_its_predictions(cpu, name, tmp_path, command):
    example = [*get_launcher(cpu), EXAMPLE, FIXTURES / name, "1"]
    process = subprocess.run(example, capture_output=True, text=True)
    assert (
        process.returncode == 1 and not process.stdout and "nextloc-min upgrade" in process.stderr
    )
    assert run_driver(cpu, [["load_memory", FIXTURES / name]])[0][0] == OLD_MODEL

    assert command("upgrade", FIXTURES / name, "-o", tmp_path / "new.npz").returncode == 0
    recorded = json.loads((FIXTURES / "answers.json").read_text())[name]
    requests = [["window", 3, "-", *encode_ids(window)] for window, _ in recorded]
    _, *replies = run_driver(cpu, [["load", tmp_path / "new.npz"], *requests])
    for (_, fields), (_, expected) in zip(replies, recorded, strict=True):
        actual = dict(zip(fields[::3], map(float, fields[2::3]), strict=True))
        assert actual == pytest.approx(
            {str(id): probability for id, probability in expected}, abs=2e-3
        )


@pytest.mark.parametrize("test_name", ["null_pointers", "invalid_values", "lifetimes", "threads"])
def test_api_contract(cpu, upgraded_path, test_name):
    run_command(*get_launcher(cpu), BUILD_DIRECTORY / "api_contract", upgraded_path, test_name)


@pytest.mark.skipif(bool(TARGET.emulator or TARGET.sanitizers), reason="it limits address space")
def test_allocation_failure_returns_a_status(cpu, upgraded_path):
    run_command(BUILD_DIRECTORY / "api_contract", upgraded_path, "out_of_memory")


def corrupt_model(rng, original, arrays, kind):
    data = bytearray(original)
    if kind == "truncated":
        return data[: rng.integers(len(data))]
    if kind == "members":
        return corrupt_members(rng, arrays)
    # The zip directory has no CRC.
    start = original.index(b"PK\x01\x02") if kind == "directory" else 0
    data[rng.integers(start, len(data))] ^= 1 << int(rng.integers(8))
    return data


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["compact-1.npz", "paper-1.npz", "every group"])
def test_corrupt_model_loads_only_if_python_loads_it(cpu, name, tmp_path):
    original, arrays = read_model_bytes(name, upgraded=True), load_members(name, upgraded=True)
    rng, known_ids, commands, loads = np.random.default_rng(0), arrays["locations"][:8], [], []
    steps = [
        field
        for i, id in enumerate(known_ids)
        for field in (id, f"@{i}000000", generate_position(rng)[1])
    ]
    kinds = rng.choice(["truncated", "flipped", "directory", "members"], DAMAGED_FILE_COUNT // 2)
    for trial, kind in enumerate(kinds):
        file = tmp_path / f"{trial}.npz"
        file.write_bytes(corrupt_model(rng, original, arrays, kind))
        commands += [[["load", "load_memory"][trial % 2], file], ["window", 99, "-", *steps]]
        try:
            loads.append(bool(nextloc_min.load(file)))
        except ModelFileError:
            loads.append(False)
    replies = run_driver(cpu, commands)
    for loaded, (status, _), (_, fields) in zip(loads, replies[::2], replies[1::2], strict=True):
        assert status in ([OK] if loaded else [BAD_MODEL, OLD_MODEL])
        assert 0 <= sum(map(float, fields[2::3])) <= 1.001
    assert 0 < sum(loads) < len(loads) / 2
    shutil.rmtree(tmp_path)


@pytest.mark.skipif(bool(TARGET.sanitizers), reason="a sanitized library is not for installing")
@pytest.mark.skipif(not shutil.which("pkg-config"), reason="pkg-config is not installed")
def test_program_builds_against_the_installed_library(cpu, upgraded_path, tmp_path):
    run_command("cmake", "--install", BUILD_DIRECTORY, "--prefix", tmp_path, "--strip")
    (pc_path,) = tmp_path.rglob("nextloc.pc")
    library_directory, tool_prefix = pc_path.parents[1], TARGET.triplet and f"{TARGET.triplet}-"
    shared_library = library_directory / "libnextloc.so"
    assert shared_library.stat().st_size <= 600_000
    exported = run_command(
        f"{tool_prefix}nm", "--dynamic", "--defined-only", shared_library
    ).split()[2::3]
    header_text = (ROOT / "csrc/nextloc.h").read_text()
    assert "nextloc_load" in exported and all(f"{name}(" in header_text for name in exported)

    def run_pkg_config(*options):
        return run_command("pkg-config", *options, "nextloc", PKG_CONFIG_PATH=str(pc_path.parent))

    assert run_pkg_config("--modversion").strip() == nextloc_min.__version__
    expected = run_command(*get_launcher(cpu), EXAMPLE, upgraded_path, 10001)
    program = tmp_path / "program"
    compiler = [f"{tool_prefix}gcc", "-std=c99", "-Wpedantic", "-Werror", "-o", program]
    for linking, options in [(f"-Wl,-rpath,{library_directory}", []), ("-static", ["--static"])]:
        flags = run_pkg_config("--cflags", "--libs", *options).split()
        run_command(*compiler, ROOT / "csrc/examples/predict.c", linking, *flags)
        assert run_command(*get_launcher(cpu), program, upgraded_path, 10001) == expected

    (example_source,) = re.findall(r"```c\n(.*?)```", (ROOT / "docs/c.md").read_text(), re.DOTALL)
    (tmp_path / "app.c").write_text(example_source.replace("model.npz", str(upgraded_path)))
    run_command(*compiler, tmp_path / "app.c", linking, *flags)
    assert run_command(*get_launcher(cpu), program)


def test_local_times_match_python(cpu, tmp_path):
    _modelfile.write_model(path := tmp_path / "m.npz", create_model_data(times=True))
    model, offsets = nextloc_min.load(path), [-4 * 3600] * 2 + [-5 * 3600] * 2
    seconds = [START + 40_000 * i for i in range(4)]
    pairs = list(zip(seconds, offsets, strict=True))
    times = [datetime.fromtimestamp(time, timezone(timedelta(0, offset))) for time, offset in pairs]
    fields = [f"{1000 * time},{offset}" for time, offset in pairs]
    window = [field for i in range(3) for field in (f"#{i}", f"@{fields[i]}")]
    commands = [["load", path], ["track", 0, 0, 0]]
    commands += [["update", "a", f"#{i}", fields[i]] for i in range(3)]
    commands += [
        ["window", 5, "-", f"?{fields[3]}", *window],
        ["user", 5, "-", f"?{fields[3]}", "a"],
    ]
    *replies, (invalid_status, _) = run_driver(cpu, [*commands, ["update", "a", "#1", "0,86400"]])
    expected = model.predict([0, 1, 2], times=times[:3], at=times[3])
    assert expected != model.predict([0, 1, 2], times=seconds[:3], at=seconds[3])
    for reply in replies[-2:]:
        assert_reply_matches(reply, expected, model)
    assert invalid_status == BAD_ARGUMENT
