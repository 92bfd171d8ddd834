"""The files under deploy/, checked by the real tools and schemas."""

import os
import re
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import yaml

from batchproof import replay
from tests.loans import loans, records
from tests.wire import eventually, flood, instances, metric, predict, serving


def test_the_alerts_fire_for_the_bad_model_alone_on_metrics_that_exist(program, root, client):
    cases = root / "tests/shipping/alert_cases.yaml"
    subprocess.run([program("promtool"), "test", "rules", cases], check=True)
    predict(client, "sums", [[1, 2, 3]])
    scraped = client.get("/metrics").text
    names = re.findall(r"batchproof_\w+", (root / "deploy/alerts.yaml").read_text())
    assert [name for name in names if name not in scraped] == []


def compose_config(program, root, key):
    command = [program("docker-compose"), "-f", root / "deploy/compose.yaml", "config"]
    env = os.environ | {"BATCHPROOF_API_KEY": key}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def test_compose_does_not_start_without_a_key(program, root):
    refused = compose_config(program, root, "")
    assert (refused.returncode != 0, "BATCHPROOF_API_KEY" in refused.stderr) == (True, True)


def test_a_server_set_up_as_by_compose_needs_the_key_and_logs_to_the_volume(
    program, root, models, tmp_path
):
    """`tmp_path` stands for the volume. The flag that `serving` adds overrides the device."""
    config = yaml.safe_load(compose_config(program, root, "secret").stdout)
    service = config["services"]["batchproof"]
    # Compose 1 prints a mount as text, and Compose 2 as a mapping.
    mounts = dict(
        mount.split(":")[:2] if isinstance(mount, str) else (mount["source"], mount["target"])
        for mount in service["volumes"]
    )
    (volume,) = config["volumes"]
    env = {
        name: str(tmp_path) if value == mounts[volume] else value
        for name, value in service["environment"].items()
    }
    with serving(models / "sums", env=os.environ | env) as (_, client):
        assert predict(client, "sums", [[1, 2, 3]]).status_code == 401
        client.headers["authorization"] = "Bearer secret"
        assert predict(client, "sums", [[1, 2, 3]]).status_code == 200
    assert replay(tmp_path, models).same == 1


def volume_at(path, pod):
    (name,) = (m["name"] for m in pod["containers"][0]["volumeMounts"] if m["mountPath"] == path)
    return next(volume for volume in pod["volumes"] if volume["name"] == name)


def test_pods_wait_for_their_models_and_can_write_what_they_must(root):
    deployment, *_ = yaml.safe_load_all((root / "deploy/kubernetes/batchproof.yaml").read_text())
    ours = deployment["spec"]["template"]["spec"]
    for pod in (ours, yaml.safe_load((root / "deploy/kserve.yaml").read_text())["spec"]):
        probe = pod["containers"][0]["startupProbe"]
        assert probe["periodSeconds"] * probe["failureThreshold"] >= 300
        assert "emptyDir" in volume_at("/tmp", pod)

    (container,) = ours["containers"]
    log = dict(flag.split("=") for flag in container["args"])["--decision-log"]
    assert "persistentVolumeClaim" in volume_at(log, ours)
    (key,) = (x for x in container["env"] if x["name"] == "BATCHPROOF_API_KEY")
    assert not key["valueFrom"]["secretKeyRef"].get("optional")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_kubernetes_objects_fit_their_schemas_and_probe_real_routes(root, client):
    import kubernetes_validate

    texts = [
        (root / "deploy" / f).read_text() for f in ("kubernetes/batchproof.yaml", "kserve.yaml")
    ]
    runtime = yaml.safe_load(texts[1])["spec"]
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "spec": {key: runtime[key] for key in ("containers", "volumes")},
    }
    for item in [*yaml.safe_load_all(texts[0]), pod | {"metadata": {"name": "kserve"}}]:
        kubernetes_validate.validate(item, "1.32", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(pod | {"spec": {"container": []}}, "1.32", strict=True)
    for path in re.findall(r"httpGet: \{path: ([\w/]+)", "".join(texts)):
        assert client.get(path).is_success


def test_the_inference_service_selects_the_kserve_runtime(root):
    runtime, service = (
        yaml.safe_load((root / "deploy" / name).read_text())["spec"]
        for name in ("kserve.yaml", "kserve-service.yaml")
    )
    model = service["predictor"]["model"]
    selectable = [kind["name"] for kind in runtime["supportedModelFormats"] if kind["autoSelect"]]
    assert model["modelFormat"]["name"] in selectable
    assert model.get("protocolVersion", "v1") in runtime["protocolVersions"]


@pytest.mark.slow
def test_restarting_a_replica_behind_nginx_fails_no_request_and_changes_no_bit(
    program, root, models, tmp_path
):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        ports = [listener.getsockname()[1] for listener in held]
    site = re.sub(
        r":800(\d)", lambda m: f":{ports[int(m[1])]}", (root / "deploy/nginx.conf").read_text()
    )
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    folders = "".join(f"{kind}_temp_path {tmp_path};" for kind in kinds)
    (config := tmp_path / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {tmp_path}/pid; events {{}}"
        f"http {{ access_log off; {folders}\n{site} }}"
    )

    def replica(number, threads):
        flags = f"--port={ports[number]}", f"--threads={threads}", "--drain-seconds=1"
        return serving(models / "batch-exact", *flags)

    url, path = f"http://127.0.0.1:{ports[0]}", "/v1/models/batch-exact:predict"
    requests = [(path, instances([row])) for row in records(loans(200))]
    done = threading.Event()

    def load():
        while not done.is_set():
            assert flood(url, requests, clients=8) == expected

    with replica(1, 1) as (first, _), ThreadPoolExecutor() as pool, ExitStack() as stack:
        expected = flood(first.url, requests, clients=1)
        assert {status for status, _ in expected} == {200}
        nginx = stack.enter_context(
            subprocess.Popen([program("nginx"), "-e", "stderr", "-c", config])
        )
        stack.callback(nginx.terminate)
        eventually((tmp_path / "pid").exists)
        loading = pool.submit(load)
        try:
            for _ in range(3):
                with replica(2, 3) as (_, client):
                    eventually(
                        lambda c=client: (
                            metric(c, "batchproof_requests_total") > 200 or loading.done()
                        )
                    )
        finally:
            done.set()
        loading.result()
