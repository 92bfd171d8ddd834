"""A PyTorch module as ONNX."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from batchproof.compiler.frontend.imported import Imported, Library, RawColumns
from batchproof.compiler.ir.graph import OPSET
from batchproof.errors import BatchproofError, first_line
from batchproof.schema.tensor_input import as_numpy
from batchproof.tensors import Array

INSTALL = "Install it with: pip install 'batchproof[hub]'"


def import_module(module: Any, rows: Any) -> Imported:
    """`rows` is an array for its only input, or a dict of arrays by the names of its arguments."""
    import torch

    if any(part.training for part in module.modules()):
        raise BatchproofError("The module is in training mode. Call its eval() first.")
    given = as_numpy(rows if isinstance(rows, Mapping) else {"input": rows})
    if not all(hasattr(x, "shape") and len(x) for x in given.values()):
        raise BatchproofError(
            "A module does not say what it takes. Pass some of its rows as `calibrate`: an array, "
            "or a dict of arrays by the names of its arguments."
        )
    dtype = next((x.dtype for x in module.parameters()), torch.float32)

    def tensors(arrays: Sequence[Any]) -> list[Any]:
        made = (torch.as_tensor(np.array(array)) for array in arrays)
        return [x.to(dtype) if x.is_floating_point() else x for x in made]

    def call(*inputs: Any) -> Any:
        named = isinstance(rows, Mapping)
        return module(**dict(zip(given, inputs, strict=True))) if named else module(*inputs)

    def scores(columns: RawColumns) -> Array:
        arrays = [*columns.values()]
        if len(arrays) > len(given):  # They are a table's columns.
            arrays = [np.array(arrays, float).T]
        with torch.no_grad():
            outputs = torch.utils._pytree.tree_leaves(call(*tensors(arrays)))
        return np.asarray(next(x for x in outputs if x.is_floating_point()))

    example = tensors([np.asarray(x)[[0, -1]] for x in given.values()])
    file = to_onnx(module, call, dict(zip(given, example, strict=True)), open_axes=[0])
    return Imported(file=file, inputs=[], library=Library(f"torch {torch.__version__}", scores))


def to_onnx(
    module: Any,
    call: Any,
    example: Mapping[str, Any],
    open_axes: Sequence[int],
    *,
    traceable: bool = False,
) -> onnx.ModelProto:
    """The graph of `call`, a function of the example's tensors that uses the module's weights.

    TorchScript's exporter takes a fifth of the time, but keeps only the branches that the example
    took. So it is for a model that is `traceable`: one known not to branch on its input's shape.
    """
    import torch

    if find_spec("onnxscript") is None:
        raise BatchproofError(f"PyTorch needs onnxscript to write ONNX. {INSTALL}")

    class Called(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.module = module

        def forward(self, *inputs: Any) -> Any:
            return call(*inputs)

    arguments = Called().eval(), example, open_axes
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns of packages that it lacks.
    with warnings.catch_warnings(action="ignore"), one_thread():
        if traceable:
            with suppress(Exception):  # It is deprecated, and may lack an operator or be gone.
                return _by_torchscript(*arguments)
        try:
            return _by_dynamo(*arguments)
        except Exception as error:  # The exporter wraps whatever the module raised.
            reason = first_line(error.__cause__ or error)
            raise BatchproofError(f"PyTorch cannot write the model as ONNX: {reason}.") from error


def _by_dynamo(
    module: Any, example: Mapping[str, Any], open_axes: Sequence[int]
) -> onnx.ModelProto:
    import torch
    from onnxscript import optimizer

    axes, has_norms = dict.fromkeys(open_axes, torch.export.Dim.DYNAMIC), _has_batch_norm(module)
    program = torch.onnx.export(
        module,
        tuple(example.values()),
        input_names=list(example),
        output_names=["output"],
        dynamic_shapes=((axes,) * len(example),),
        dynamo=True,
        optimize=not has_norms,  # It would fold them itself, and round the result to float32.
        verbose=False,
    )
    if has_norms:
        optimizer.fold_constants(program.model)
        optimizer.remove_unused_nodes(program.model)
    model: onnx.ModelProto = program.model_proto
    return model


def _by_torchscript(
    module: Any, example: Mapping[str, Any], open_axes: Sequence[int]
) -> onnx.ModelProto:
    import torch

    file, axes = io.BytesIO(), {axis: f"axis_{axis}" for axis in open_axes}
    torch.onnx.export(
        module,
        tuple(example.values()),
        file,
        input_names=list(example),
        output_names=["output"],
        dynamic_axes=dict.fromkeys(example, axes),
        dynamo=False,
        do_constant_folding=not _has_batch_norm(module),  # as above
        opset_version=OPSET,
    )
    return onnx.load_from_string(file.getvalue())


def _has_batch_norm(module: Any) -> bool:
    import torch

    return any(isinstance(x, torch.nn.modules.batchnorm._BatchNorm) for x in module.modules())


def load_pretrained(folder: Path, auto_class: str) -> Any:
    """A transformers model in float32, with no code run and no pickle opened."""
    import torch
    import transformers

    model, loading = getattr(transformers, auto_class).from_pretrained(
        folder,
        trust_remote_code=False,
        use_safetensors=True,
        dtype=torch.float32,
        output_loading_info=True,
    )
    # transformers would draw them at random. A bare encoder's pooler is never used.
    missing = sorted(key for key in loading["missing_keys"] if not key.startswith("pooler."))
    if missing and not model.config.is_encoder_decoder:
        raise BatchproofError(f"The model's file has no weights for {missing[0]}.")
    return model.eval()


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' warnings and progress bars."""
    with warnings.catch_warnings(action="ignore"):
        from transformers.utils import logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        yield


@contextmanager
def one_thread() -> Iterator[None]:
    """PyTorch's threads spin while they wait for each other, which is very slow on busy cores."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
