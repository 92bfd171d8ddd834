"""A model's nodes and constants, for a server that has no `onnx`. The rest is kept unread."""

from functools import cache
from typing import Any


def read_outline(model: bytes) -> Any:
    return _model_type().FromString(model)


@cache
def _model_type() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="f")
    field = descriptor_pb2.FieldDescriptorProto
    tensor = file.message_type.add(name="Tensor").field
    tensor.add(name="dims", number=1, type=field.TYPE_INT64, label=field.LABEL_REPEATED)
    tensor.add(name="data_type", number=2, type=field.TYPE_INT32)
    tensor.add(name="name", number=8, type=field.TYPE_STRING)
    tensor.add(name="raw_data", number=9, type=field.TYPE_BYTES)
    node = file.message_type.add(name="Node").field
    node.add(name="input", number=1, type=field.TYPE_STRING, label=field.LABEL_REPEATED)
    node.add(name="output", number=2, type=field.TYPE_STRING, label=field.LABEL_REPEATED)
    node.add(name="op_type", number=4, type=field.TYPE_STRING)
    graph = file.message_type.add(name="Graph").field
    graph.add(name="node", number=1, type_name="Node", label=field.LABEL_REPEATED)
    graph.add(name="initializer", number=5, type_name="Tensor", label=field.LABEL_REPEATED)
    file.message_type.add(name="Model").field.add(name="graph", number=7, type_name="Graph")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))
