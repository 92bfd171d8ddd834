"""Installing and starting each server. All of them listen on loopback only."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from batchproof.runtime.cores import usable_cores
from benchmarks.formats import BINARY_TENSOR, LISTS, RAW, TENSOR, Format
from benchmarks.networks import LARGE, Network

ENVIRONMENTS = Path(__file__).parents[1] / "build" / "peers"


@dataclass(frozen=True)
class Peer:
    script: str
    requirements: tuple[str, ...]
    formats: dict[str, Format]

    def install(self) -> Path:
        """The Python of an environment of the peer's own."""
        folder = ENVIRONMENTS / self.script
        python, wanted = folder / "bin" / "python", " ".join(self.requirements)
        stamp = folder / "installed"
        if not stamp.exists() or stamp.read_text() != wanted:
            shutil.rmtree(folder, ignore_errors=True)
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            install = [python, "-m", "pip", "install", "-qq", "onnxruntime==1.32.*"]
            subprocess.run([*install, *self.requirements], check=True)
            stamp.write_text(wanted)
        return python


PEERS = {
    "FastAPI tutorial": Peer(
        "tutorial_app", ("fastapi==0.168.*", "uvicorn[standard]==0.58.*"), {"JSON": LISTS}
    ),
    "Mosec": Peer("mosec_app", ("mosec==0.9.8", "msgspec"), {"JSON": LISTS, "binary": RAW}),
    "MLServer": Peer("mlserver_app", ("mlserver==1.7.1", "uvloop<0.22"), {"JSON": TENSOR}),
    "PyTriton": Peer(
        "pytriton_app",
        ("nvidia-pytriton==0.7.0", "numpy<2"),
        {"JSON": TENSOR, "binary": BINARY_TENSOR},
    ),
    "LitServe": Peer("litserve_app", ("litserve==0.2.19",), {"JSON": LISTS}),
}


@contextmanager
def start_peer(peer: Peer, network: Network) -> Iterator[str]:
    port, *spare = _free_ports(3)
    env = os.environ | {
        "BENCH_MODEL": str(network.source),
        "BENCH_WIDTH": str(network.rows.shape[1]),
        "BENCH_THREADS": str(usable_cores() if network.name == LARGE else 1),
        "BENCH_PORT": str(port),
        "BENCH_SPARE_PORTS": " ".join(map(str, spare)),
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),  # PyTriton links libpython.
        "ORT_DISABLE_TELEMETRY": "1",
    }
    command = [peer.install(), Path(__file__).parent / "peers" / f"{peer.script}.py"]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        process = subprocess.Popen(
            command, env=env, cwd=folder, stdout=log, stderr=log, start_new_session=True
        )
        try:
            url = f"http://127.0.0.1:{port}"
            if not _wait_for(url, peer.formats["JSON"], network, process):
                sys.exit(f"{peer.script} did not start:\n{Path(log.name).read_text()}")
            yield url
        finally:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _wait_for(url: str, form: Format, network: Network, process: subprocess.Popen[bytes]) -> bool:
    body, headers = form.write(network.rows[:1])
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            answer = httpx.post(url + form.path, content=body, headers=headers, trust_env=False)
            if answer.is_success:
                return True
        time.sleep(0.2)
    return False


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]
