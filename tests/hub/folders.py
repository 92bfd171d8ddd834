"""Small models laid out as Hugging Face's are, with an ONNX file so that no PyTorch is needed."""

import json

import numpy as np
import onnx
from safetensors.numpy import save_file

from tests.bert import WIDTH, bert, tokenizer_json

MODULES = "sentence_transformers.models."
EMBEDDER = {
    "config.json": {"architectures": ["BertModel"], "matryoshka_dimensions": [4]},
    "modules.json": [
        {"path": "", "type": f"{MODULES}Transformer"},
        {"path": "1_Pooling", "type": f"{MODULES}Pooling"},
        {"path": "2_Normalize", "type": f"{MODULES}Normalize"},
    ],
    "1_Pooling/config.json": {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False},
    "sentence_bert_config.json": {"max_seq_length": 12},
    "config_sentence_transformers.json": {"prompts": {"query": "late ", "passage": "paid "}},
}
RERANKER = {
    "config.json": {
        "architectures": ["BertForSequenceClassification"],
        "id2label": {"0": "LABEL_0"},
        "max_position_embeddings": 16,
        "sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity",
    }
}


def scoring():
    model = bert()
    constants = {"cls": np.array(0), "head": np.linspace(-1, 1, WIDTH, dtype="f4")[:, None]}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in constants.items())
    model.graph.node.append(
        onnx.helper.make_node("Gather", ["last_hidden_state", "cls"], ["c"], axis=1)
    )
    model.graph.node.append(onnx.helper.make_node("MatMul", ["c", "head"], ["logits"]))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("logits", 1, ["N", 1]))
    return model


def folder_of(path, model, files):
    for name, content in {**files, "tokenizer.json": json.loads(tokenizer_json())}.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            save_file(content, path / name)
        else:
            (path / name).write_text(json.dumps(content))
    onnx.save(model, path / "model.onnx")
    return path
