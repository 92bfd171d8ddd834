"""How a model is run, for each device and arithmetic."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from batchproof.bundle.manifest import Manifest
from batchproof.runtime.binding import BoundRunner, UnboundRunner
from batchproof.runtime.cuda import CudaRunner
from batchproof.runtime.session import open_session, run_session
from batchproof.tensors import Tensors


@dataclass(frozen=True)
class Runner:
    run: Callable[[Tensors], Tensors]
    metadata: Mapping[str, str]  # what the ONNX file carries
    notes: Sequence[str] = ()


def open_runner(
    model: bytes, manifest: Manifest, sizes: Sequence[int], card: int | None, *, threads: int
) -> Runner:
    """Runs are padded to one of `sizes`, except an exact model's on the CPU.

    Rows that cannot be padded in length always run as they come.
    """
    if card is not None:
        on_card = CudaRunner(model, manifest, sizes, card)
        return Runner(on_card, on_card.session.get_modelmeta().custom_metadata_map, on_card.notes)
    session = open_session(model, threads=threads)
    metadata = session.get_modelmeta().custom_metadata_map
    if manifest.arithmetic == "exact":
        names = [spec.name for spec in manifest.graph_outputs]
        return Runner(partial(run_session, session, names=names), metadata)
    if manifest.length and not manifest.length.padding:
        return Runner(UnboundRunner(session, manifest), metadata)
    return Runner(BoundRunner(session, manifest, sizes), metadata)
