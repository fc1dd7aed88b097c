import os
import sys
from dataclasses import replace

import psutil
import pytest
import torch
from PIL import Image

from drno.core import passes, store
from drno.core.cluster import Workers, start_local
from drno.core.errors import DrnoError
from drno.core.hooks import Push
from drno.core.model import Model
from drno.core.passes import Job, residuals, run
from drno.core.pictures import Picture
from drno.core.queries import Query, chat
from drno.core.tiny import tiny, tiny_folder

ray = pytest.importorskip("ray")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def spread(folder):
    start_local(num_cpus=2, num_gpus=0, object_store_memory=100 * 2**20)
    model = Model(folder, dtype="float32")
    model.workers = Workers(model, "local")
    yield model
    model.workers.stop()
    ray.shutdown()


@pytest.fixture
def jobs(folder, tmp_path, monkeypatch):
    "Plain, steered and generating jobs on image files, in twelve shards, with an empty store."
    monkeypatch.setenv("DRNO_HOME", str(tmp_path / "store"))
    monkeypatch.setattr(passes, "SHARD_QUERIES", 1)
    model, push, made = Model(folder), Push(2, torch.linspace(-1, 1, 32), 2.0), []
    for colour in ("red", "green", "blue"):
        Image.new("RGB", (32, 32), colour).save(file := tmp_path / f"{colour}.png")
        for word in ("colour", "shape", "circle", "square"):
            job = Job(Query(chat(model, f"What {word}?", Picture(file)), Picture(file), (10, 11)))
            made += [job, replace(job, pushes=(push,)), replace(job, new_tokens=4, seed=1)]
    return made


def assert_as_alone(results, folder, jobs):
    with store.unstored():
        alone = run(Model(folder, dtype="float32"), jobs)
    assert [r.get("text") for r in results] == [r.get("text") for r in alone]
    torch.testing.assert_close([r["watched"] for r in results], [r["watched"] for r in alone], atol=1e-4, rtol=0)


def pids(model):
    return ray.get([replica.__ray_call__.remote(lambda _: os.getpid()) for replica in model.workers.replicas])


def test_two_workers_give_the_results_of_one_process(spread, folder, jobs):
    assert_as_alone(run(spread, jobs), folder, jobs)
    with store.unstored():
        alone = residuals(Model(folder, dtype="float32"), jobs, [1, 4])
    torch.testing.assert_close(residuals(spread, jobs, [1, 4]), alone, atol=1e-4, rtol=0)
    assert len(set(pids(spread))) == 2 and "hf" not in vars(spread)
    assert len(list(store.home().glob("images/*/*"))) == 3


def test_a_local_cluster_stays_on_loopback_and_has_no_dashboard(spread):
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    alive = [process for process in family if process.status() != psutil.STATUS_ZOMBIE]
    hosts = {c.laddr.ip.removeprefix("::ffff:") for process in alive for c in process.net_connections() if c.laddr}
    assert hosts and hosts <= {"127.0.0.1", "::1"}
    assert not [process for process in alive if any(word.endswith("dashboard.py") for word in process.cmdline())]


def test_few_shards_are_in_flight(spread, jobs):
    shards = iter([job] for job in jobs)
    next(spread.workers.map(shards))
    assert len(jobs) - len(list(shards)) == 5  # two for each worker, and the one that waits


def test_workers_write_nothing_when_the_driver_does_not(spread, jobs):
    with store.unstored():
        run(spread, jobs[:3])
    assert not store.home().exists()


def test_a_fault_on_a_worker_arrives_as_its_own_message(spread):
    with pytest.raises(DrnoError, match=r"^A prompt of .* context window") as caught:
        run(spread, [Job(Query(chat(spread, "red " * 3000)))])
    assert type(caught.value) is DrnoError


def test_killing_a_worker_loses_nothing(spread, folder, jobs):
    spread.workers.replicas or spread.workers.start()
    before = pids(spread)

    def shards():
        for i, job in enumerate(jobs):
            if i == 0:
                psutil.Process(before[0]).suspend()  # so that it dies holding shards
            if i == 4:
                psutil.Process(before[0]).kill()
            yield [job]

    assert_as_alone([result for [result] in spread.workers.map(shards())], folder, jobs)
    assert before[0] not in pids(spread)


def test_a_model_object_takes_over_the_slots(spread, folder, jobs):
    model = Model(*tiny())
    model.workers = Workers(model, "local")
    assert_as_alone(run(model, jobs[:3]), folder, jobs[:3])
    assert not spread.workers.replicas
    model.workers.stop()


def test_without_ray_the_message_names_the_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(DrnoError, match=r"drno\[ray\]"):
        Workers(Model(folder))
