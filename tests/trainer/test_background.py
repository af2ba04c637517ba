"""Publications and checkpoints are written while the trainer goes on."""

import asyncio
import errno
import os
import threading
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from infra.errors import RunError
from infra.output import OutputFolder
from tests.support.files import eval_lines, step_lines
from tests.support.processes import eventually
from tests.support.run import InProcessRun
from tests.support.training import Training, sampled, sampler_model
from trainer.checkpoints.folders import CheckpointFolders
from trainer.engine import checkpoint
from trainer.engine.weights import writer

WRITERS = {"checkpoint": (checkpoint, "save_file"), "publication": (writer, "save_weights")}


@pytest.fixture
def run(tmp_path, tiny_model, redis_server, run_name):
    return InProcessRun(tmp_path, tiny_model, redis_server, run_name)


@pytest.fixture
def slow_disk(monkeypatch):
    """Returns a function that makes one kind of write wait, after its first `free` calls, until `is_open` is set."""
    gate = SimpleNamespace(is_open=threading.Event(), calls=0, error=None)

    def hold(kind, free=0):
        write = getattr(*WRITERS[kind])

        def held(*args, **kwargs):
            gate.calls += 1
            if gate.calls > free and gate.is_open.wait(100) and gate.error:
                raise gate.error
            write(*args, **kwargs)

        monkeypatch.setattr(*WRITERS[kind], held)
        return gate

    yield hold
    gate.is_open.set()


def names(folder):
    return sorted(path.stem for path in folder.glob("[0-9]*"))


def test_copies_keep_the_values_of_their_step_while_the_next_one_trains(tiny_model, tmp_path, slow_disk):
    training, groups = Training(tiny_model, tmp_path, {"dtype": "bfloat16"}), sampled(sampler_model(tiny_model))
    training.publish()
    training.step(groups)
    expected = {name: tensor.detach().clone() for name, tensor in training.state.learner.trained.items()}
    gate = slow_disk("checkpoint")
    weights, saving = training.state.copy_weights(), training.state.begin_checkpoint(tmp_path)
    assert training.state.copy_weights() is None
    training.step(groups)
    training.state.copy_weights().discard()
    gate.is_open.set()
    saving.result()
    weights.write(tmp_path)
    for file, dtype in (("model-0", torch.float32), ("model", torch.bfloat16)):
        rounded = {name: tensor.to(dtype) for name, tensor in expected.items()}
        torch.testing.assert_close(load_file(tmp_path / f"{file}.safetensors"), rounded, rtol=0, atol=0)
    assert {float(v) for k, v in load_file(tmp_path / "optimizer-0.safetensors").items() if k.endswith("/step")} == {1}
    assert training.state.copy_weights() is not None, "the discarded copy has to be made again"


def test_a_server_of_another_user_can_read_a_publication(tiny_model, tmp_path):
    umask = os.umask(0o027)
    try:
        folder = Training(tiny_model, tmp_path).publish()
    finally:
        os.umask(umask)
    assert {path.name: path.stat().st_mode & 0o777 for path in folder.iterdir()} == {
        "model.safetensors": 0o640,
        "probe.json": 0o640,
    }


def test_a_checkpoint_that_a_kill_has_cut_off_frees_its_space_before_the_next_is_written(tmp_path):
    """Steps go on during a checkpoint, so the next trainer's first one may be of a later step."""
    killed, successor = (CheckpointFolders(OutputFolder(tmp_path), 2, lambda: None) for _ in range(2))
    (killed.begin(20) / "model-0.safetensors").touch()
    draft = successor.begin(23)
    assert list((tmp_path / "checkpoints").iterdir()) == [draft]


async def test_steps_go_on_during_a_checkpoint_and_the_journal_stays_until_it_is_whole(run, slow_disk, tmp_path):
    run.configure(range(8), "trainer.steps=4")
    run.config = run.config.changed(trainer=run.config.trainer.model_copy(update={"checkpoint_every": 2}))
    gate, training = slow_disk("checkpoint"), asyncio.create_task(run.train())
    await eventually(lambda: len(names(tmp_path / "out/archive")) == 4)
    await asyncio.sleep(0.3)
    assert gate.calls == 1 and len(step_lines(tmp_path)) == 3, "the second checkpoint waits for the first"
    assert (len(names(tmp_path / "out/journal")), names(tmp_path / "out/checkpoints")) == (4, [])
    gate.is_open.set()
    await training
    assert (names(tmp_path / "out/journal"), names(tmp_path / "out/checkpoints")) == ([], ["000002", "000004"])


async def test_only_a_checkpoint_that_training_does_not_wait_for_is_copied(run, monkeypatch):
    begin, save, live, are_copies = checkpoint.CheckpointWriter.begin, checkpoint.save_file, set(), []

    def note_and_begin(self, *args, **kwargs):
        for parameter in self._learner.trained.values():
            live.update(tensor.data_ptr() for tensor in (parameter, *self._learner.optimizer.state[parameter].values()))
        return begin(self, *args, **kwargs)

    def note_and_save(tensors, *args, **kwargs):
        are_copies.append({tensor.data_ptr() not in live for tensor in tensors.values()})
        save(tensors, *args, **kwargs)

    monkeypatch.setattr(checkpoint.CheckpointWriter, "begin", note_and_begin)
    monkeypatch.setattr(checkpoint, "save_file", note_and_save)
    run.configure(range(8), "trainer.steps=3")
    run.config = run.config.changed(trainer=run.config.trainer.model_copy(update={"checkpoint_every": 2}))
    await run.train()
    assert are_copies == [{True}, {True}, {False}, {False}]


@pytest.mark.slow
async def test_a_slow_publication_is_overtaken_within_the_staleness_bound(run, slow_disk, tmp_path):
    data = {"train": "train.jsonl", "eval": "eval.jsonl"}
    run.configure(range(8), "trainer.steps=6", "trainer.max_staleness=3", "trainer.eval_every=5", data=data)
    gate, training = slow_disk("publication", free=1), asyncio.create_task(run.train())
    await eventually(lambda: len(step_lines(tmp_path)) == 4)
    await asyncio.sleep(0.3)
    assert len(step_lines(tmp_path)) == 4 and run.added(run.keys.prompts) == 6 + 4 * 4
    gate.is_open.set()
    await training
    assert gate.calls <= 5, "the versions 2 and 3 are skipped"
    assert [line["staleness/max"] for line in step_lines(tmp_path)][:4] == [0, 1, 2, 3]
    assert max(line["staleness/max"] for line in step_lines(tmp_path)) == 3
    assert [line["step"] for line in eval_lines(tmp_path)] == [0, 5, 6]


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRITERS)
async def test_a_full_disk_in_the_background_stops_the_run_and_it_resumes(run, slow_disk, tmp_path, kind):
    run.configure(range(8), "trainer.steps=3")
    gate = slow_disk(kind, free=2)
    gate.error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    gate.is_open.set()
    with pytest.raises(RunError, match=r"No space left on device\. Nothing is lost"):
        await run.train()
    gate.error = None
    run.server.client.delete(*run.stored_keys())  # so that the next workers need not wait for the leases of these
    await run.train()
    assert [line["step"] for line in step_lines(tmp_path)] == [1, 2, 3]


async def test_a_trainer_that_is_replaced_while_it_writes_a_checkpoint_changes_nothing(run, slow_disk, tmp_path):
    run.configure(range(8), "trainer.steps=1")
    gate, training = slow_disk("checkpoint"), asyncio.create_task(run.train())
    await eventually(lambda: step_lines(tmp_path))
    (tmp_path / "out/trainer.token").write_text("a successor")
    gate.is_open.set()
    with pytest.raises(RunError, match="taken over"):
        await training
    assert (names(tmp_path / "out/journal"), names(tmp_path / "out/checkpoints")) == (["000001"], [])
