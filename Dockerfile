# Any base with Python 3.11 or newer and venv. CUDA comes from pip, and the driver from the host.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
# gpu or cpu
ARG DEVICE=gpu
ENV PIP_NO_CACHE_DIR=1
RUN python3 -m venv /opt/batchproof
COPY deploy/requirements-${DEVICE}.txt /tmp/requirements.txt
RUN /opt/batchproof/bin/pip install --no-deps -r /tmp/requirements.txt
WORKDIR /source
COPY pyproject.toml README.md ./
COPY src src
COPY training training
COPY service service
RUN /opt/batchproof/bin/pip install --no-deps . && /opt/batchproof/bin/pip uninstall -y pip setuptools

FROM ${BASE}
COPY --from=build /opt/batchproof /opt/batchproof
COPY models/breast-cancer /models/breast-cancer
# A new Docker volume for the decision log takes this folder's owner.
RUN install -d -o 10001 -g 10001 -m 700 /decisions
# GKE mounts the driver under /usr/local/nvidia, and leaves the library path to the image.
ENV PATH=/opt/batchproof/bin:/usr/local/bin:/usr/bin:/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PYTHONDONTWRITEBYTECODE=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    BATCHPROOF_MODELS=/models \
    BATCHPROOF_HOST=0.0.0.0 \
    BATCHPROOF_PORT=8000
USER 10001:10001
VOLUME /models
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=60s CMD ["python3", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['BATCHPROOF_PORT']), 5); c.request('GET', '/v2/health/ready'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["batchproof", "serve"]
