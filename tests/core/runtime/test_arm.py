"""The engine on an emulated ARM processor, in the root that `.ci/arm-root` makes."""

import os
import pickle
import subprocess
from itertools import product
from pathlib import Path

import pytest

from batchproof.bundle.folder import open_bundle, write_bundle
from batchproof.compiler.judge.distance import NARROW
from batchproof.runtime.engine import Engine
from batchproof.schema import schema_for
from batchproof.tensors import changed_rows
from benchmarks.float64 import widened
from tests import images
from tests.graphs import UNSTABLE, export
from tests.operators import CASES, NARROW_CASES

pytestmark = pytest.mark.slow

ROWS = 16

ON_ARM = """
import pathlib, pickle, platform, sys
from batchproof.bundle.folder import open_bundle
from batchproof.errors import BatchproofError
from batchproof.runtime.engine import Engine
assert platform.machine() == "aarch64"
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        engine = Engine(open_bundle(path), device="cpu", threads=2)
        rows = pickle.loads((path / "rows").read_bytes())
        (path / "outputs").write_bytes(pickle.dumps(engine.run(rows)))
    except BatchproofError as error:
        (path / "refused").write_text(str(error))
"""


@pytest.fixture
def emulator(program):
    if not (arm := os.environ.get("BATCHPROOF_ARM_ROOT")):
        give_up = pytest.fail if os.environ.get("BATCHPROOF_CI") else pytest.skip
        give_up("BATCHPROOF_ARM_ROOT is not set")
    python = Path(arm, "usr/bin/python3")
    return [program("qemu-aarch64"), "-L", arm, "-cpu", "neoverse-n1", python, "-s", "-B"]


def stage(bundle, folder):
    """Write the bundle and rows for it, and give this machine's outputs."""
    manifest = bundle.manifest
    write_bundle(folder, manifest, {name: bundle.read(name) for name in manifest.files})
    stats = bundle.stats().columns
    rows = schema_for(manifest.inputs, manifest.table, manifest.length, stats=stats).generate(
        ROWS, 3
    )
    (folder / "rows").write_bytes(pickle.dumps(rows))
    return Engine(bundle, device="cpu", threads=1).run(rows)


def outcome(folder, expected):
    """How many rows changed on ARM, or why the bundle was refused there."""
    if (folder / "refused").exists():
        return (folder / "refused").read_text()
    return int(changed_rows(expected, pickle.loads((folder / "outputs").read_bytes())).sum())


def test_exact_bundles_give_the_same_float64_bits_on_arm(emulator, root, ready, tmp_path):
    """One test, because the emulated Python takes seconds to start."""
    stored = {str(p.relative_to(root)): open_bundle(p) for p in root.glob("tests/stored/*/*")}
    exact = {name: b for name, b in stored.items() if b.manifest.arithmetic == "exact"}
    exact["ready"] = open_bundle(ready)
    for number, (name, build) in enumerate(CASES.items()):
        exact[name] = export(build(), tmp_path / f"case{number}", arithmetic="exact")
    for (name, build), precision in product(NARROW_CASES.items(), NARROW):
        exact[name, precision] = export(build(), tmp_path / precision / name, precision=precision)
    # Along an open length, the values in between have no shape that a manifest could state.
    bundles = {name: b if b.manifest.length else widened(b) for name, b in exact.items()}
    controls = {f"float32 {name}": build for name, (build, _) in UNSTABLE.items()}
    for name, build in controls.items():
        bundles[name] = export(build(), tmp_path / name, arithmetic="float32")

    folders = {name: tmp_path / "staged" / str(number) for number, name in enumerate(bundles)}
    here = {name: stage(bundle, folders[name]) for name, bundle in bundles.items()}
    env = {"PYTHONPATH": str(root / "src"), "ORT_DISABLE_TELEMETRY": "1"}
    subprocess.run([*emulator, "-c", ON_ARM, tmp_path / "staged"], env=env, check=True)

    found = {name: outcome(folders[name], here[name]) for name in bundles}
    assert {name: found[name] for name in exact if found[name]} == {}
    # Which float32 kernels differ from ARM's depends on this processor.
    assert max(found[name] for name in controls) > ROWS / 2


def test_image_files_give_the_same_bits_on_arm(emulator, root, tmp_path):
    env = {"PYTHONPATH": str(root / "src"), "ORT_DISABLE_TELEMETRY": "1"}
    images.check_same_bits(emulator, env, images.exported(tmp_path / "o", resample="bicubic"))
