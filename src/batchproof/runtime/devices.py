"""Choosing a device, and saying why a GPU cannot be used: the cause and the fix."""

import contextlib
import ctypes
import io
import os
import re
import sys
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

import onnxruntime as ort

from batchproof.errors import BatchproofError, DeviceError, first_line

_WINDOWS = sys.platform == "win32"
DRIVER = "nvcuda.dll" if _WINDOWS else "libcuda.so.1"
LIBRARIES = (
    ("cudart64_13.dll", "cublasLt64_13.dll", "cublas64_13.dll", "cudnn64_9.dll")
    if _WINDOWS
    else (
        "libcudart.so.13",
        "libcublasLt.so.13",
        "libcublas.so.13",
        "libcurand.so.10",
        "libcudnn.so.9",
    )
)
RUNTIME = LIBRARIES[0]
_CUDA_13 = 13000  # as cuDriverGetVersion spells it
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_PCI_DEVICES, _NVIDIA = Path("/sys/bus/pci/devices"), "0x10de"

_OUT_OF_MEMORY = re.compile(
    r"out of memory|Failed to allocate memory|ALLOC_FAILED|bad_alloc|smaller than requested bytes"
)
# Codes 900 to 910 are failures of a graph capture, which leave the device usable.
_DEVICE_FAILURE = re.compile(
    r"(CUDA|CUBLAS|CUDNN) failure (?!90\d|910)|CUDA error cudaError(?!Stream)"
)
_NO_CODE = re.compile(r"no kernel image|NoKernelImage|CUDA failure 209|ARCH_MISMATCH")
# onnxruntime puts a C++ signature before CUDA's own words, and the host's name after them.
_CUDA_WORDS = re.compile(r"(?:(?:CUDA|CUBLAS|CUDNN) failure \d+|CUDA error cudaError)[^;\n]*")


@dataclass(frozen=True)
class Driver:
    version: int
    cards: int
    status: int  # what cuInit returned


class DeviceLostError(DeviceError):
    """CUDA errors stick to a process: only a restart clears one."""


def choose_card(device: str) -> tuple[int | None, list[str]]:
    """The index of the GPU to use, or None for the CPU, and why `auto` settled for the CPU."""
    match = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,3}))?", device)
    if match is None:
        raise BatchproofError(f"The device is auto, cpu, cuda or cuda:N, not {device!r}.")
    if device == "cpu":
        return None, []
    card = int(match[1] or 0)
    problem = cuda_problem(card)
    if problem is None:
        return card, []
    if device == "auto" and not has_card():
        return None, []
    return None, [fall_back(device, problem)]


@cache
def has_card() -> bool:
    """Whether there is an NVIDIA GPU to give advice about, even one that has no driver."""
    with contextlib.suppress(OSError):
        if any(path.read_text().strip() == _NVIDIA for path in _PCI_DEVICES.glob("*/vendor")):
            return True
    driver = _ask_driver()
    return driver is not None and driver.status != _NO_DEVICE


def fall_back(device: str, problem: str) -> str:
    """The note with which `auto` settles for the CPU. A GPU that was asked for fails instead."""
    if device == "auto":
        return f"Running on the CPU. {problem}"
    raise DeviceError(f"Cannot use {device}. {problem} To run without a GPU, pass --device cpu.")


@cache
def cuda_problem(card: int) -> str | None:
    if "CUDAExecutionProvider" not in ort.get_available_providers():
        if any(metadata.distributions(name="onnxruntime-gpu")):
            return (
                "The CPU build of onnxruntime was installed over onnxruntime-gpu. Run: "
                "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
            )
        return "This onnxruntime has no CUDA support: replace it with onnxruntime-gpu."
    driver = _ask_driver()
    if driver is None:
        return (
            f"No NVIDIA driver was found ({DRIVER}). Install driver 580 or newer; in Docker, add "
            "--gpus all."
        )
    if driver.version < _CUDA_13:
        major, minor = divmod(driver.version // 10, 100)
        return (
            f"The NVIDIA driver supports CUDA {major}.{minor}, and onnxruntime needs CUDA 13. "
            "Install driver 580 or newer."
        )
    if driver.status not in (0, _NO_DEVICE):
        return (
            f"The NVIDIA driver does not start (CUDA error {driver.status}). Check nvidia-smi; "
            "after a driver upgrade, reboot."
        )
    if card >= driver.cards:
        return (
            f"There is no GPU {card}: the driver sees {driver.cards}. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES."
        )
    # At 1, cuBLAS may build a float64 product from narrower ones. Set before the library loads.
    os.environ["CUBLAS_EMULATE_DOUBLE_PRECISION"] = "0"
    if missing := missing_libraries():
        return (
            f"CUDA or cuDNN libraries are missing ({', '.join(missing)}). Run: "
            "pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )
    return None


def missing_libraries() -> list[str]:
    """Load the libraries that pip installed, and list those still not found."""
    with contextlib.redirect_stdout(io.StringIO()):  # It prints its failures and never raises.
        ort.preload_dlls()
    return [name for name in LIBRARIES if _load(name) is None]


def device_error(error: Exception) -> DeviceError | None:
    """The error as a fault of the device, or None if the model or its rows are to blame."""
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return DeviceError(
            "The device has no memory left. Stop other processes on it (see nvidia-smi for a "
            "GPU), use fewer workers, or export the model with a smaller --run-rows."
        )
    if _DEVICE_FAILURE.search(str(error)):
        return DeviceLostError(
            f"The GPU failed, and the process must restart: {cuda_words(error)}."
        )
    return None


def startup_problem(card: int, error: Exception) -> str:
    """Why a card failed its first run. A lack of memory is raised instead, since it may pass."""
    if isinstance(error, DeviceError):
        return str(error)
    if _NO_CODE.search(str(error)):
        return (
            f"onnxruntime {ort.__version__} has no code for GPU {card}: {cuda_words(error)}. "
            "Install a build for the card's compute capability."
        )
    if (fault := device_error(error)) and not isinstance(fault, DeviceLostError):
        raise fault from error
    return f"GPU {card} fails on a small test graph: {cuda_words(error)}."


def cuda_words(error: Exception) -> str:
    """CUDA's own words in an error of onnxruntime's or, if it has none, the first line."""
    found = _CUDA_WORDS.search(str(error))
    return found[0].rstrip(". ") if found else first_line(error)


def _ask_driver() -> Driver | None:
    library = _load(DRIVER)
    if library is None:
        return None
    version, cards = ctypes.c_int(), ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    status = library.cuInit(0)
    library.cuDeviceGetCount(ctypes.byref(cards))
    return Driver(version.value, cards.value, status)


def _load(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None
