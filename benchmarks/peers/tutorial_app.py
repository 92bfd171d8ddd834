"""FastAPI as tutorials write it."""

import numpy as np
import uvicorn
from fastapi import FastAPI
from plain_session import PORT, open_model
from pydantic import BaseModel

app = FastAPI()
model = open_model()


class Request(BaseModel):
    instances: list[list[float]]


@app.post("/predict")
def predict(request: Request):
    return {"predictions": model(np.array(request.instances, np.float32)).tolist()}


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=PORT, access_log=False)
