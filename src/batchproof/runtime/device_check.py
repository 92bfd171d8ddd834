"""A small graph that a device must get right before it serves a model that rests on it.

Serving has no `onnx` package, so each graph is stored beside the module that describes it. After a
change there, run that module to write it again: `python -m batchproof.runtime.rounding`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from batchproof.bundle.manifest import Manifest, Probe, TensorSpec
from batchproof.runtime.runners import open_runner
from batchproof.tensors import Tensors, changed_rows, count_rows, take

# A prime width reaches both the vector loop of a kernel and its scalar tail.
ROWS, WIDTH = 16, 67


@dataclass(frozen=True)
class DeviceCheck:
    file: Path
    nodes: str  # in ONNX's text syntax
    operations: Mapping[str, str]  # each output, and how a message names it
    constants: Callable[[], Tensors]
    cases: Callable[[], tuple[Tensors, Tensors]]  # the inputs, and the right outputs

    def failures(self, card: int | None, form: Callable[[bytes], bytes] = bytes) -> tuple[str, ...]:
        """The operations that a GPU, or the CPU, gets wrong when it runs them as a model."""
        inputs, expected = self.cases()
        # Libraries pick one kernel for a single row, and another for many.
        sizes = [1, count_rows(inputs)]
        run = open_runner(form(self.file.read_bytes()), self.manifest(), sizes, card, threads=1).run
        wrong = set()
        for size in sizes:
            ours, right = run(take(inputs, slice(size))), take(expected, slice(size))
            wrong |= {name for name in right if changed_rows({name: ours[name]}, right).any()}
        return tuple(words for name, words in self.operations.items() if name in wrong)

    def manifest(self) -> Manifest:
        """What a runner needs to know of the graph. The probe is the cases."""
        inputs, outputs = self.cases()
        return Manifest(
            arithmetic="exact",
            run_rows=ROWS,
            error=0,
            inputs=_specs(inputs),
            outputs=_specs(outputs),
            table=None,
            files={},
            probe=Probe(_as_bytes(inputs), _as_bytes(outputs)),
        )

    def build(self) -> bytes:
        import onnx.parser

        inputs, outputs = map(_declarations, self.cases())
        header = f'<ir_version: 10, opset_import: ["": 18]> {self.file.stem}'
        model = onnx.parser.parse_model(f"{header} ({inputs}) => ({outputs}) {{{self.nodes}}}")
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(x, name) for name, x in self.constants().items()
        )
        return model.SerializeToString()


def _specs(tensors: Tensors) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(name, x.dtype.name, x.shape[1:]) for name, x in tensors.items())


def _as_bytes(tensors: Tensors) -> dict[str, bytes]:
    return {name: x.tobytes() for name, x in tensors.items()}


def _declarations(tensors: Tensors) -> str:
    """In ONNX's text syntax, such as `float[batch, 2, 3] x`."""
    declared = []
    for name, x in tensors.items():
        kind = "float" if x.dtype == "float32" else "double"
        declared.append(f"{kind}[batch, {', '.join(map(str, x.shape[1:]))}] {name}")
    return ", ".join(declared)
