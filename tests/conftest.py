"""The fixtures and hooks of all tests. The fixtures are real: Redis servers, small models and our own processes."""

import asyncio
import inspect
import os
import secrets
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.parts import downloaded, missing, program
from tests.support.processes import Commands, RedisCluster, RedisServer

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of the many processes would compile our source again

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _timeout_of(item):
    """Return the seconds after which pytest-timeout fails a test."""
    marker = item.get_closest_marker("timeout")
    return float(marker.args[0] if marker else item.config.getini("timeout"))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run an `async def` test.

    A test that hangs is cancelled shortly before its time-out. Unlike pytest-timeout's signal, which interrupts
    whichever task is running, a cancellation shows where the test was waiting.
    """
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    asyncio.run(asyncio.wait_for(pyfuncitem.obj(**arguments), 0.9 * _timeout_of(pyfuncitem)))
    return True


def pytest_itemcollected(item):
    """Send the tests that share a module's fixture to one pytest-xdist worker, so that the fixture is set up once."""
    definitions = item._fixtureinfo.name2fixturedefs.values()
    if any(overridden[-1].scope == "module" for overridden in definitions):
        item.add_marker(pytest.mark.xdist_group(item.path.relative_to(item.config.rootpath).as_posix()))


def pytest_collection_modifyitems(config, items):
    """In a parallel run, start the long tests first, so that the workers end at about the same time.

    A test's time-out stands in for its length. A group of tests counts as long, because one worker runs all of it.
    """

    def expected_length(item):
        return _timeout_of(item), any(item.get_closest_marker(name) for name in ("slow", "xdist_group"))

    if hasattr(config, "workerinput"):
        items.sort(key=expected_length, reverse=True)


def pytest_collection_finish(session):
    """Without CUDA, fail a run of the GPU tests at once. Skipping them would look like a pass."""
    only_gpu_tests = session.items and all(item.get_closest_marker("gpu") for item in session.items)
    if only_gpu_tests and not session.config.option.collectonly:
        import torch

        if not torch.cuda.is_available():
            pytest.exit(
                f"No GPU test has run, because torch {torch.__version__} finds no CUDA device. "
                "`make test-gpu DEVICE=cpu` rehearses tests/gpu on the CPU.",
                returncode=pytest.ExitCode.TESTS_FAILED,
            )


@pytest.fixture(autouse=True)
def no_settings_from_the_shell(monkeypatch):
    for name in [name for name in os.environ if name.startswith("REWARDSTREAM_")]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True, scope="session")
def no_indexes_in_the_users_cache(tmp_path_factory):
    os.environ["HF_ASSETS_CACHE"] = str(tmp_path_factory.mktemp("assets"))


def _server(kind):
    if kind == "redis" and not shutil.which("redis-server"):
        missing("redis-server")
    with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder), kind) as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    """A Redis server that tests share. Each test keeps its keys apart with `run_name`."""
    yield from _server("redis")


@pytest.fixture
def own_redis_server():
    """A Redis server for one test, which may stop or reconfigure it."""
    yield from _server("redis")


@pytest.fixture(scope="session")
def fakeredis_server():
    yield from _server("fakeredis")


@pytest.fixture(scope="session")
def redis8_server():
    yield from _server(os.environ.get("TEST_REDIS_8") or missing("the path of a Redis 8 server in TEST_REDIS_8"))


@pytest.fixture(scope="session")
def valkey_server():
    yield from _server(os.environ.get("TEST_VALKEY") or missing("the path of a Valkey server in TEST_VALKEY"))


@pytest.fixture(scope="session")
def cluster_server(tmp_path_factory):
    program("redis-server")
    with RedisCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


_REAL_SERVERS = ["redis", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("redis8", "valkey", "cluster"))]


@pytest.fixture(params=_REAL_SERVERS)
def real_server(request):
    """Each real server in turn: the machine's Redis, Redis 8, Valkey and a Redis Cluster."""
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture(params=[*_REAL_SERVERS, "fakeredis"])
def any_server(request):
    """Each real server in turn, and then fakeredis."""
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """An S3-compatible server. Meanwhile no client finds the machine's credentials, or asks a cloud for some."""
    from tests.support.s3 import S3Server

    folder = tmp_path_factory.mktemp("s3")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"):
            patch.setenv(name, str(folder / "none"))
        with S3Server(folder) as server:
            yield server


@pytest.fixture
def run_name():
    """A run name that no other test has."""
    return f"test-{secrets.token_hex(4)}"


@pytest.fixture
def commands(tmp_path):
    """A runner of `rewardstream` commands in `tmp_path`. Their processes are killed when the test ends."""
    with Commands(tmp_path) as started:
        yield started


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of an untrained two-layer Llama, whose tokens are single characters."""
    from tests.support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def real_model():
    """The name of a small pretrained chat model, which has been downloaded."""
    return downloaded(REAL_MODEL)


@pytest.fixture(scope="session")
def installed_program(tmp_path_factory):
    """The path of a `rewardstream` that was installed from a wheel, outside the checkout."""
    from tests.support.wheel import install_wheel

    return install_wheel(tmp_path_factory.mktemp("wheel"))
