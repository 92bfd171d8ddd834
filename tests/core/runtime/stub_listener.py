"""Uses a model over the stub CUDA libraries, and prints what they were asked, step by step."""

import ctypes
import gc
import json
import os
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from batchproof.bundle.folder import MODEL, open_bundle
from batchproof.runtime import cuda_thread
from batchproof.runtime.cuda import CudaRunner
from batchproof.runtime.devices import LIBRARIES
from batchproof.runtime.engine import Engine

steps, calls, reactions = {}, [], {}


def note(call, card=None):
    calls.append((call, card, threading.current_thread().name))


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int)
def listener(call, card):
    note(call.decode(), card)
    reactions.get(call.decode(), lambda: None)()


def listen(address):
    for name in LIBRARIES:
        ctypes.c_void_p.in_dll(ctypes.CDLL(name), "stub_listener").value = address


@contextmanager
def step(name):
    calls.clear()
    yield
    gc.collect()
    cuda_thread.call(0, lambda: None)
    steps[name] = calls.copy()
    reactions.clear()


def request_and_wait():
    del reactions["allocate"]
    cuda_thread.post(0, lambda: None).result(timeout=60)
    engines[0].run(rows)
    note("answered")


listen(ctypes.cast(listener, ctypes.c_void_p).value)
bundle = open_bundle(Path(sys.argv[1]))
rows, _ = bundle.manifest.probe_rows()
with step("load"):
    engines = [Engine(bundle, device=f"cuda:{card}") for card in (0, 1)]
with step("alternate"):
    for number in (0, 1, 0, 1):
        engines[number].run(rows)
with step("load beside requests"):
    reactions["allocate"] = request_and_wait
    reactions["capture"] = lambda: cuda_thread.post(0, lambda: note("answered"))
    runner = CudaRunner(bundle.read(MODEL), bundle.manifest, [1, 4, 16], 0)
with step("drop"):
    del runner
    engines.clear()
with step("fail to capture"):
    os.environ["STUB_NO_CAPTURE"] = "1"
    CudaRunner(bundle.read(MODEL), bundle.manifest, [1], 0)
listen(None)
print(json.dumps(steps))
