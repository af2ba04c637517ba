"""The format of the weight store at a URL, on a local folder. test_weights_url.py has runs on a real S3 server."""

import errno
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from infra.errors import InputError, RunError
from infra.settings.load import settings_of
from infra.weights.remote import codec, manifest, uploader
from infra.weights.remote.address import StoreAddress
from infra.weights.remote.bucket import Bucket, StoreUnavailable
from infra.weights.remote.downloader import Downloader, WeightsMissing
from infra.weights.remote.uploader import Uploader, namespace_in

WORDS = 2**14


@given(st.integers(0, 300), st.sampled_from([0, 0.01, 0.24, 0.26, 1]), st.booleans(), st.integers(0, 2**32))
def test_any_change_of_any_bits_is_restored_exactly(values, share, has_base, seed):
    rng = np.random.default_rng(seed)
    old, other = rng.integers(2**16, size=(2, 2 * values), dtype=np.uint16)
    new = np.where(rng.random(len(old)) < share, other, old).view(np.uint8)
    restored = old.copy().view(np.uint8)
    codec.apply(codec.encode(new, old.view(np.uint8) if has_base else None), restored)
    assert restored.tobytes() == new.tobytes()


class Trainer:
    """An uploader of made-up weights, of which each step changes one value in a hundred."""

    def __init__(self, folder, output="out"):
        self.folder, self.is_replaced, self.steps = folder, False, 0
        self.rng = np.random.default_rng(0)
        self.weights = self.rng.integers(2**16, size=WORDS, dtype=np.uint16)
        namespace = namespace_in(folder / output / "weights.token")
        self.uploader = Uploader(Bucket(f"file://{folder}/store"), namespace, folder / "trainer", self._fence)

    def publish(self, count=1):
        for _ in range(count):
            self.weights += self.rng.random(WORDS) < 0.01
            self.files = {"model": self.weights.tobytes(), "probe.json": b"1" * self.steps, "adapter/config": b"odd"}
            self.id = self.uploader.new_id(self.steps)
            with self.uploader.writing(self.id) as draft:
                (draft / "adapter").mkdir()
                for name, content in self.files.items():
                    (draft / name).write_bytes(content)
            self.upload(self.id)
            self.steps += 1

    def upload(self, publication_id):
        self.uploader.upload(publication_id)
        if self.uploader.is_full_set_due:
            self.uploader.upload_full_set()
            self.uploader.remove_old_uploads()

    def objects(self, pattern="*"):
        return sorted(self.folder.glob(f"store/rewardstream-*/{pattern}"))

    def _fence(self):
        if self.is_replaced:
            raise RunError("replaced")


class Worker:
    """A downloader that notes the objects that it reads."""

    def __init__(self, folder, cache="worker"):
        bucket, self.read = Bucket(f"file://{folder}/store"), []
        read = bucket.read
        bucket.read = lambda name: (self.read.append(name), read(name))[1]
        self.downloader = Downloader(bucket, folder / cache)

    def catch_up(self, trainer):
        """Assert that the worker gets the trainer's files, and return the kinds of upload that it has read parts of."""
        self.read.clear()
        self.downloader.download(trainer.id)
        with self.downloader.reading(trainer.id) as self.copy:
            assert {name: (self.copy / name).read_bytes() for name in trainer.files} == trainer.files
        return {name.split(".")[1] for name in self.read if name.endswith(".zst")}


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "PART_BYTES", WORDS)  # two parts
    monkeypatch.setattr(uploader, "MOST_DELTAS", 4)
    return Trainer(tmp_path)


@pytest.fixture
def worker(tmp_path):
    return Worker(tmp_path)


def test_a_worker_that_keeps_up_reads_only_deltas_and_neither_the_store_nor_a_cache_grows(trainer, worker, tmp_path):
    trainer.publish()
    assert worker.catch_up(trainer) == {"full"}
    for _ in range(10):
        trainer.publish(2)
        assert worker.catch_up(trainer) == {"delta"}
        assert len(trainer.objects("*.full.json")) <= 2 and len(trainer.objects("*.delta.json")) <= 8
        assert len(list(tmp_path.glob("*/rewardstream-*/publications/*"))) == 2
    assert sum(path.stat().st_size for path in trainer.objects(f"{trainer.id}.delta.*.zst")) < 2 * WORDS / 50


def test_a_late_worker_and_one_that_has_fallen_behind_start_from_the_newest_full_set(trainer, worker, tmp_path):
    trainer.publish()
    worker.catch_up(trainer)
    trainer.publish(14)
    assert worker.catch_up(trainer) == Worker(tmp_path, "late").catch_up(trainer) == {"full", "delta"}
    assert min(name.split("/")[1][:6] for name in worker.read if name.endswith(".zst")) == "000012"


def test_workers_that_share_a_cache_download_once_and_the_last_one_removes_it(trainer, tmp_path):
    trainer.publish(2)
    workers = [Worker(tmp_path) for _ in range(3)]
    with ThreadPoolExecutor() as threads:
        assert sum(map(bool, threads.map(lambda worker: worker.catch_up(trainer), workers))) == 1
    for worker in workers:
        assert worker.copy.exists()
        worker.downloader.close()
    assert not list((tmp_path / "worker").iterdir())


def test_a_worker_that_has_waited_for_a_shared_cache_does_not_replace_later_weights(trainer, worker, tmp_path):
    trainer.publish()
    overtaken, waiting = trainer.id, Worker(tmp_path)
    trainer.publish()
    worker.catch_up(trainer)
    assert not waiting.downloader.download(overtaken, is_newest=lambda: False)
    assert waiting.downloader.download(trainer.id, is_newest=lambda: False), "a copy that is there is used"
    assert worker.copy.exists() and not waiting.read


def test_the_store_does_not_grow_while_steps_change_no_published_value(trainer):
    for version in range(20):
        with trainer.uploader.writing(publication_id := trainer.uploader.new_id(version)) as draft:
            (draft / "model").write_bytes(trainer.weights.tobytes())
        trainer.upload(publication_id)
    assert len(trainer.objects("*.delta.json")) <= 8


def test_a_store_that_loses_some_requests_does_not_make_an_upload_or_a_download_start_again(
    trainer, worker, monkeypatch
):
    files, seen = fsspec.get_filesystem_class("file"), set()

    def lose_the_first(method):
        def request(self, path, *arguments):
            if (method, path) not in seen:
                seen.add((method, path))
                raise OSError("503 Service Unavailable")
            return method(self, path, *arguments)

        return request

    monkeypatch.setattr("infra.weights.remote.bucket._RETRY_SECONDS", (0, 0))
    for name in ("cat_file", "pipe_file"):
        monkeypatch.setattr(files, name, lose_the_first(getattr(files, name)))
    trainer.publish()
    seen.clear()
    assert worker.catch_up(trainer) == {"full"}


def test_a_full_set_that_is_uploaded_again_rewrites_only_its_damaged_files(trainer, worker):
    """A worker may be reading the others."""
    trainer.publish()
    for path in trainer.objects():
        os.utime(path, (0, 0))
    flip_a_bit(damaged := trainer.objects("*.00001.zst")[0])
    trainer.uploader.upload_full_set()
    assert [path for path in trainer.objects() if path.stat().st_mtime] == [damaged]
    worker.catch_up(trainer)


def test_a_copy_stays_as_it_is_while_a_sampler_reads_it(trainer, worker):
    trainer.publish()
    worker.catch_up(trainer)
    with worker.downloader.reading(trainer.id) as folder:
        before = trainer.files["model"]
        trainer.publish()
        worker.catch_up(trainer)
        assert (folder / "model").read_bytes() == before


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, (0, 0))


DAMAGE = {"a bit": flip_a_bit, "cut off": lambda path: os.truncate(path, path.stat().st_size // 2), "gone": os.unlink}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["delta.json", "delta.00001.zst"])
def test_a_damaged_delta_is_never_used_and_a_full_set_mends_it(trainer, worker, name, damage):
    trainer.publish()
    worker.catch_up(trainer)
    trainer.publish()
    DAMAGE[damage](*trainer.objects(f"{trainer.id}.{name}"))
    with pytest.raises(WeightsMissing):
        worker.catch_up(trainer)
    trainer.uploader.upload_full_set()
    assert "full" in worker.catch_up(trainer)
    trainer.publish()
    assert worker.catch_up(trainer) == {"delta"}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_copy_is_made_again_on_either_side(trainer, worker, tmp_path, damage):
    trainer.publish()
    worker.catch_up(trainer)
    DAMAGE[damage](worker.copy / "model")
    with pytest.raises(FileNotFoundError):
        worker.downloader.reading(trainer.id)
    assert worker.catch_up(trainer) == {"full"}
    DAMAGE[damage](worker.copy / "model")
    trainer.publish()
    assert worker.catch_up(trainer) == {"full", "delta"}
    DAMAGE[damage](*tmp_path.glob("trainer/*/publications/*/model"))
    with pytest.raises(RunError, match="the trainer's copy of the weights"):
        trainer.uploader.upload_full_set()
    trainer.publish()
    assert worker.catch_up(trainer) == {"delta"}


def test_a_full_disk_is_named_in_the_cache_and_in_the_store(trainer, worker, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    trainer.publish()
    monkeypatch.setattr(manifest.Part, "write", fail)
    with pytest.raises(RunError, match=r"/worker/.*No space left.*trainer\.weights_cache"):
        worker.catch_up(trainer)
    assert not list(tmp_path.glob("worker/*/publications/*"))
    monkeypatch.setattr(fsspec.get_filesystem_class("file"), "pipe_file", fail)
    with pytest.raises(RunError, match=r"/store: .*No space left"):
        trainer.publish()


def test_a_manifest_cannot_name_a_file_outside_the_copy(trainer, worker, tmp_path):
    trainer.publish()
    [path] = trainer.objects("*.json")
    path.write_text(path.read_text().replace("adapter/config", "../../../../outside"))
    with pytest.raises(WeightsMissing):
        worker.catch_up(trainer)
    assert not (tmp_path / "outside").exists()


def test_a_new_trainer_removes_what_the_old_one_left_and_the_old_one_removes_nothing(trainer, worker, tmp_path):
    trainer.publish(2)
    trainer.objects("*.delta.json")[0].unlink()  # as if it had been killed before it wrote the manifest
    successor, trainer.is_replaced = Trainer(tmp_path), True
    successor.publish()
    assert {path.name.split(".")[0] for path in successor.objects()} == {successor.id}
    with pytest.raises(RunError, match="replaced"):
        trainer.uploader.clear()
    worker.catch_up(successor)


def test_other_runs_and_other_files_at_the_same_url_are_left_alone(trainer, worker, tmp_path):
    trainer.publish()
    shutil.copytree(tmp_path / "out", tmp_path / "copied")
    ours = trainer.objects()[0].parent
    foreign = [tmp_path / "store/notes.txt", ours / "notes.txt", ours / f"{trainer.id}.full.json.backup"]
    for path in foreign:
        path.touch()
    for output in ("copied", "another"):
        (other := Trainer(tmp_path, output)).publish(10)
        other.uploader.clear()
    worker.catch_up(trainer)
    trainer.uploader.clear()
    assert {*(tmp_path / "store").rglob("*")} == {ours, *foreign}


@pytest.mark.parametrize(
    ("text", "url", "options"),
    [
        ("s3://KEY:a/b+c?d@e@bucket/run", "s3://bucket/run", {"key": "KEY", "secret": "a/b+c?d@e"}),
        (" S3://KEY:a%2Fb@bucket/run?anon=false\n", "s3://bucket/run", {"key": "KEY", "secret": "a/b", "anon": False}),
        ("s3://bucket/a@b?key=KEY&secret=1234", "s3://bucket/a@b", {"key": "KEY", "secret": "1234"}),
        ("sftp://KEY:word@host:22/run", "sftp://KEY:word@host:22/run", {}),
        ("/mnt/a:b@c", "/mnt/a:b@c", {}),
    ],
)
def test_a_url_gives_the_driver_its_credentials_and_never_shows_them(text, url, options):
    address = StoreAddress.parse(text)
    address.options.pop("config_kwargs", None)
    assert (address.url, address.options) == (url, options)
    assert "KEY" not in f"{address} {address!r} {address.redact(text)}"


def test_a_drivers_error_loses_the_credentials_of_the_url_and_the_environment(tmp_path, monkeypatch):
    def refuse(*_):
        raise RuntimeError("neither in-the-url nor in-the-environment is known")

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "in-the-environment")
    monkeypatch.setattr(fsspec.get_filesystem_class("file"), "cat_file", refuse)
    with pytest.raises(StoreUnavailable, match=r"neither \*\*\* nor \*\*\* is known") as raised:
        Bucket(f"file://{tmp_path}?token=in-the-url").read("a")
    assert raised.value.__suppress_context__ and "in-the" not in str(raised.value)


@pytest.mark.parametrize("url", ["bucket/hidden", "s3:/hidden", "file://hidden", "s3://"])
def test_a_text_that_is_no_url_is_refused_without_being_repeated(url):
    with pytest.raises(InputError, match=r"trainer\.weights_url: expected a URL") as raised:
        settings_of({"trainer": {"steps": 1, "weights_url": url}})
    assert "hidden" not in str(raised.value)


def test_a_missing_driver_is_named(monkeypatch):
    with pytest.raises(InputError, match="no driver for s4://"):
        Bucket("s4://bucket").check(for_writing=False)
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(InputError, match="pip install gcsfs"):
        Bucket("gs://bucket").check(for_writing=False)
