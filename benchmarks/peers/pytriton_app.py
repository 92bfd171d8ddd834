"""PyTriton with Triton's dynamic batcher, which by default takes whatever has queued."""

import os

import numpy as np
from plain_session import PORT, open_model
from pytriton.decorators import batch
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

model = open_model()


@batch
def infer(features):
    return {"probabilities": model(features)}


if __name__ == "__main__":
    config = TritonConfig(
        http_address="127.0.0.1", http_port=PORT, allow_grpc=False, allow_metrics=False
    )
    with Triton(config=config) as triton:
        triton.bind(
            model_name="model",
            infer_func=infer,
            inputs=[Tensor((int(os.environ["BENCH_WIDTH"]),), np.float32, "features")],
            outputs=[Tensor((-1,), np.float32, "probabilities")],
            config=ModelConfig(max_batch_size=1024),
        )
        triton.serve()
