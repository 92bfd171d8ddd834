"""The Dockerfile, built and run by buildah on the root folder that `.ci/base-root` makes."""

import json
import os
import re
import signal
import subprocess

import httpx
import numpy as np
import pytest

from batchproof.bundle.folder import sha256
from batchproof.serving import Server
from batchproof_training.demo import breast_cancer
from tests.core.bundle.test_folder import ANSWERS_HASH
from tests.wire import eventually, predict


@pytest.fixture
def buildah(program, folder_in, root, tmp_path):
    base = folder_in("BATCHPROOF_BASE_ROOT")
    env = {"PATH": os.environ["PATH"], "STORAGE_DRIVER": "vfs", "BUILDAH_ISOLATION": "chroot"}
    command = [program("buildah"), f"--root={tmp_path}/store", f"--runroot={tmp_path}/run"]

    def buildah(*arguments, **background):
        if background:
            return subprocess.Popen([*command, *arguments], env=env, **background)
        return subprocess.check_output([*command, *arguments], env=env, text=True).strip()

    def container(device):
        empty = buildah("from", "scratch")
        buildah("add", empty, base, "/")
        buildah("commit", "--rm", empty, "base")
        arguments = "--build-arg=BASE=base", f"--build-arg=DEVICE={device}"
        buildah("build", "--format=docker", "--pull-never", *arguments, "--tag=image", root)
        return buildah("from", "--pull-never", "image")

    buildah.container = container
    yield buildah
    buildah("rm", "--all")
    buildah("rmi", "--all")


@pytest.mark.slow
def test_the_cpu_image_gives_the_pinned_bits_and_stops_on_sigterm(buildah, tmp_path):
    container = buildah.container("cpu")
    config = json.loads(buildah("inspect", "image"))["Docker"]["config"]
    assert buildah("run", container, "id", "-u") == "10001"
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in config["Env"]
    # This user can write only temporary files and the log, so a read-only root takes nothing away.
    search = "find / -xdev -writable ! -type l ! -path '/dev*' ! -path '/proc*' 2>/dev/null; true"
    assert set(buildah("run", container, "sh", "-c", search).split()) <= {
        "/decisions",
        "/tmp",
        "/var/tmp",
        "/run/lock",
    }

    loopback = "--env=BATCHPROOF_HOST=127.0.0.1", "--env=BATCHPROOF_PORT=0"
    with (
        (tmp_path / "log").open("wb") as log,
        buildah("run", *loopback, container, *config["Entrypoint"], stderr=log) as process,
    ):
        server = Server(process, tmp_path / "log")
        eventually(lambda: server.events("serving") or process.poll() is not None)
        assert server.events("serving"), server.log.read_text()
        try:
            rows = np.column_stack(list(breast_cancer().values())[:-1]).tolist()
            with httpx.Client(base_url=server.url, trust_env=False) as client:
                answers = predict(client, "breast-cancer/versions/1", rows).json()["predictions"]
            port = f"--env=BATCHPROOF_PORT={httpx.URL(server.url).port}"
            buildah("run", port, container, *config["Healthcheck"]["Test"][1:])
        finally:
            os.kill(server.events("serving")[0]["pid"], signal.SIGTERM)
    assert (
        sha256(np.float32([[*a["probabilities"].values()] for a in answers]).tobytes())
        == ANSWERS_HASH
    )
    assert (process.returncode, len(server.events("stopped"))) == (0, 1)


FIND_LIBRARIES = """
import ctypes, pathlib, onnxruntime
from batchproof.runtime.devices import missing_libraries
print("missing", missing_libraries())
try:
    ctypes.CDLL(pathlib.Path(onnxruntime.__file__).parent / "capi/libonnxruntime_providers_cuda.so")
except OSError as error:
    print(error)
"""


@pytest.mark.skipif(not os.environ.get("BATCHPROOF_GPU_IMAGE"), reason="it takes gigabytes")
def test_the_gpu_image_has_every_cuda_library_but_the_drivers(buildah):
    container = buildah.container("gpu")
    found = buildah("run", container, "python3", "-c", FIND_LIBRARIES)
    assert found.startswith("missing []\nlibcuda.so.1: cannot open")
    script = (
        "cd /opt/batchproof/lib/*/site-packages; "
        "LD_LIBRARY_PATH=$(ls -d nvidia/*/lib | paste -sd:) "
        "ldd onnxruntime/capi/libonnxruntime_providers_cuda.so"
    )
    linked = buildah("run", container, "sh", "-c", script)
    assert re.findall(r"(\S+) => not found", linked) == ["libcuda.so.1"]
