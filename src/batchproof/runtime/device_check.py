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
        for rows in map(slice, sizes):
            ours, right = run(take(inputs, rows)), take(expected, rows)
            wrong |= {name for name in right if changed_rows({name: ours[name]}, right).any()}
        return tuple(words for name, words in self.operations.items() if name in wrong)

    def manifest(self) -> Manifest:
        """What a runner needs to know of the graph. The probe is the cases."""
        sides = self.cases()
        inputs, outputs = (
            tuple(TensorSpec(name, x.dtype.name, x.shape[1:]) for name, x in side.items())
            for side in sides
        )
        given, expected = ({name: x.tobytes() for name, x in side.items()} for side in sides)
        return Manifest(
            arithmetic="exact",
            run_rows=ROWS,
            error=0,
            inputs=inputs,
            outputs=outputs,
            table=None,
            files={},
            probe=Probe(given, expected),
        )

    def build(self) -> bytes:
        import onnx.parser

        manifest, types = self.manifest(), {"float32": "float", "float64": "double"}
        inputs, outputs = (
            ", ".join(
                f"{types[s.dtype]}[batch, {str(s.shape).strip('(,)')}] {s.name}" for s in side
            )
            for side in (manifest.inputs, manifest.outputs)
        )
        header = f'<ir_version: 10, opset_import: ["": 18]> {self.file.stem}'
        model = onnx.parser.parse_model(f"{header} ({inputs}) => ({outputs}) {{{self.nodes}}}")
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(x, name) for name, x in self.constants().items()
        )
        return model.SerializeToString()
