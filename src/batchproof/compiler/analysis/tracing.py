"""Looking inside a graph: every tensor's value, and a node's name in a message."""

import onnx

from batchproof.runtime.session import Session, open_session


def open_traced(model: onnx.ModelProto, threads: int = 1, optimise: bool = False) -> Session:
    """A session whose outputs are all of the graph's tensors."""
    outputs = model.graph.output
    declared, known = len(outputs), {output.name for output in outputs}
    names = [name for node in model.graph.node for name in node.output if name]
    outputs.extend(onnx.ValueInfoProto(name=name) for name in names if name not in known)
    try:
        return open_session(model.SerializeToString(), threads=threads, optimise=optimise)
    finally:
        del outputs[declared:]


def describe_node(op: str, name: str, output: str) -> str:
    return f"{op} node {name!r}" if name else f"the {op} node that computes {output!r}"
