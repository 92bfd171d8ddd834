import shutil

import pytest

from tests.graphs import export, simple
from tests.wire import DOORS, through


@pytest.fixture(scope="session")
def slow_models(tmp_path_factory, models):
    """`slow` takes milliseconds for each row of one number, and `sums` is quick."""
    folder = tmp_path_factory.mktemp("slow")
    body = "e = Expand(x, size); s = Sin(e); y = ReduceMax(s, axes)"
    export(simple(1, body, size=[1, 2**20], axes=[1]), folder / "slow", arithmetic="float32")
    shutil.copytree(models / "sums", folder / "sums")
    return folder


@pytest.fixture(scope="session")
def asgi_door(models):
    with through("ASGI door", models) as pair:
        yield pair


@pytest.fixture(scope="session", params=DOORS)
def doors(request, server, client):
    """The shared models' server and its client, through each door in turn."""
    return request.getfixturevalue("asgi_door") if "ASGI" in request.param else (server, client)
