"""MLServer with adaptive batching, inferring in its own process to save a hop."""

import asyncio

import uvloop
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse
from plain_session import PORT, SPARE_PORTS, open_model


class Runtime(MLModel):
    async def load(self):
        self.model = open_model()
        return True

    async def predict(self, payload):
        outputs = self.model(NumpyCodec.decode_input(payload.inputs[0]))
        encoded = NumpyCodec.encode_output("probabilities", outputs)
        return InferenceResponse(model_name=self.name, outputs=[encoded])


async def main():
    settings = Settings(
        host="127.0.0.1",
        http_port=PORT,
        grpc_port=SPARE_PORTS[0],
        metrics_port=SPARE_PORTS[1],
        parallel_workers=0,
        debug=False,
    )
    model = ModelSettings(
        name="model", implementation=Runtime, max_batch_size=64, max_batch_time=0.001
    )
    await MLServer(settings).start([model])


if __name__ == "__main__":
    uvloop.install()
    asyncio.run(main())
