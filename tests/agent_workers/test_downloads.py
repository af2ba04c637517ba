"""An agent worker that downloads its weights, with a stand-in for vLLM. test_weights_url.py has whole runs."""

import threading

from agent_workers.publications import Publications
from infra.messages.types import Progress
from infra.weights.remote.bucket import Bucket
from infra.weights.remote.uploader import Uploader
from tests.agent_workers.test_vllm_protocol import start  # noqa: F401
from tests.support.vllm import FakeVllm, made_up_probe


async def test_a_server_generates_although_each_download_ends_after_the_next_announcement(
    start,  # noqa: F811
    tmp_path,
    monkeypatch,
):
    uploader = Uploader(Bucket(f"file://{tmp_path}/store"), "0" * 16, tmp_path / "trainer", lambda: None)
    announcements = [Progress(policy_version=version, weights=uploader.new_id(version)) for version in range(3)]
    for progress in announcements:
        with uploader.writing(progress.weights) as folder:
            made_up_probe(progress.policy_version).save(folder)
        uploader.upload(progress.weights)
    has_begun, may_end = ([threading.Event() for _ in announcements] for _ in range(2))
    read = Bucket.read

    def read_slowly(bucket, name):
        if name.endswith(".zst"):
            has_begun[version := int(name.partition("/")[2][:6])].set()
            may_end[version].wait(60)
        return read(bucket, name)

    monkeypatch.setattr(Bucket, "read", read_slowly)
    settings = f"trainer.weights_url=file://{tmp_path}/store", f"trainer.weights_cache={tmp_path}/worker"
    async with FakeVllm(0) as server, start([server], *settings) as run:
        try:
            await run.lease.publish(announcements[0])
            for version in (0, 1):
                await run.until(has_begun[version].is_set)
                await run.lease.publish(announcements[version + 1])
                may_end[version].set()
                run.ask(version)
                await run.finish()
                assert server.version == announcements[version].weights
            publications = Publications(run.config, run.broker, print)
            assert not await publications.may_replace(server.version, announcements[0]), "a server never goes back"
        finally:
            for event in may_end:
                event.set()
