"""Choosing a device on which a bundle keeps its promise."""

from collections.abc import Callable
from functools import cache

from batchproof.bundle.manifest import Manifest
from batchproof.errors import DeviceError
from batchproof.runtime.devices import choose_card, fall_back, startup_problem
from batchproof.runtime.integers import miscomputed
from batchproof.runtime.rounding import misrounded

# Their CPU kernels fail on an index out of range. A CUDA kernel cannot, and answers anyway.
_INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")


def place(manifest: Manifest, model: bytes, device: str) -> tuple[int | None, list[str]]:
    """The index of the GPU to use, or None for the CPU, and why `auto` settled for the CPU."""
    card, notes = choose_card(device)
    if card is not None:
        problem = _gpu_problem(manifest, model, card, required=device != "auto")
        if problem is None:
            return card, notes
        notes = [fall_back(device, problem)]
    if problem := _rounding_problem(manifest, None):
        raise DeviceError(f"{problem} Check that onnxruntime is its makers' own build.")
    return None, notes


def _gpu_problem(manifest: Manifest, model: bytes, card: int, *, required: bool) -> str | None:
    # From format 2 a graph checks its own indices. A trained model's are all constants.
    unchecked = manifest.format < 2 and not manifest.table
    if unchecked and any(_may_contain(model, op) for op in _INDEXING):
        return (
            "This model is in bundle format 1 and looks values up by index, so a GPU could answer "
            "a row whose index is out of range. Export it again to run it on one."
        )
    if not required and _may_contain(model, "TreeEnsembleRegressor"):
        return "CUDA has no kernel for trees."
    if problem := _cannot_compute(card, misrounded):
        return problem
    if manifest.precision != "full" and (problem := _cannot_compute(card, miscomputed)):
        return problem
    return _rounding_problem(manifest, card)


def _may_contain(model: bytes, op: str) -> bool:
    """Serving has no `onnx` to parse with, so this looks for the bytes of a node's `op_type`."""
    tag = b"\x22"  # protobuf's for field 4, with a length
    return tag + bytes([len(op)]) + op.encode() in model


@cache
def _cannot_compute(card: int, check: Callable[[int], object]) -> str | None:
    """Only a run shows whether the libraries have code for a card, and a device check is one."""
    try:
        check(card)
    except Exception as error:  # onnxruntime's exceptions share no other base.
        return startup_problem(card, error)
    return None


def _rounding_problem(manifest: Manifest, card: int | None) -> str | None:
    if manifest.arithmetic == "exact" and (wrong := misrounded(card)):
        fault = "does not round as IEEE 754 says, so it serves no exact model"
    elif manifest.precision != "full" and (wrong := miscomputed(card)):
        fault = f"does not compute as ONNX says, so it serves no {manifest.precision} model"
    else:
        return None
    device = "The CPU" if card is None else f"GPU {card}"
    return f"{device} {fault}. It gives other bits for {', '.join(wrong)}."
