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
        problem = (
            _unchecked_indices(manifest, model)
            or (_has_trees(model) if device == "auto" else None)
            or _cannot_compute(card, misrounded)
            or (_cannot_compute(card, miscomputed) if manifest.precision != "full" else None)
            or _rounding_problem(manifest, card)
        )
        if problem is None:
            return card, notes
        notes = [fall_back(device, problem)]
    if problem := _rounding_problem(manifest, None):
        raise DeviceError(f"{problem} Check that onnxruntime is its makers' own build.")
    return None, notes


def _unchecked_indices(manifest: Manifest, model: bytes) -> str | None:
    """From format 2 a graph checks its own indices. A trained model's are all constants."""
    if manifest.format > 1 or manifest.table or not any(_may_hold(model, op) for op in _INDEXING):
        return None
    return (
        "This model is in bundle format 1 and looks values up by index, so a GPU could answer a "
        "row whose index is out of range. Export it again to run it on one."
    )


def _has_trees(model: bytes) -> str | None:
    return "CUDA has no kernel for trees." if _may_hold(model, "TreeEnsembleRegressor") else None


def _may_hold(model: bytes, op: str) -> bool:
    """Serving has no `onnx` to parse with, so this looks for the bytes of a node's `op_type`."""
    return b"\x22%c%s" % (len(op), op.encode()) in model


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
