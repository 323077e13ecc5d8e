"""`--worker-class` and `--worker-options` mean what they mean to dask-mpi, or are refused."""

import asyncio
import inspect
import os

import dask.config
import pytest
from distributed import Nanny, Worker

from elastic_mpi.config.settings import Settings
from elastic_mpi.engine.worker.options import worker_class_and_options
from elastic_mpi.errors import ElasticMPIError


class Tuned(Worker):
    def __init__(self, *args, **kwargs):
        self.tuning = kwargs.pop("tuning")
        super().__init__(*args, **kwargs)


def chosen(worker_class="distributed.Nanny", **options):
    return worker_class_and_options(Settings(worker_class=worker_class, worker_options=options))


def test_a_nanny_stands_for_the_worker_that_it_would_start():
    assert chosen() == (Worker, {})
    assert chosen(port=1, worker_port=2, lifetime="1h") == (Worker, {"port": 2, "lifetime": "1h"})
    options = {"worker_class": f"{__name__}.Tuned", "tuning": 3}
    assert worker_class_and_options(Settings(worker_options=options)) == (Tuned, {"tuning": 3})


def test_a_nannys_env_and_config_are_set_where_the_worker_is_made(monkeypatch, tmp_path):
    monkeypatch.setenv("FLAVOUR", "plain")
    worker_class, options = chosen(env={"FLAVOUR": 7}, config={"flavour": "mint"})
    assert (options, os.environ["FLAVOUR"]) == ({}, "plain")

    async def make():
        await worker_class("tcp://127.0.0.1:1", local_directory=str(tmp_path)).close()

    with dask.config.set(flavour="plain"):
        asyncio.run(make())
        assert (os.environ["FLAVOUR"], dask.config.get("flavour")) == ("7", "mint")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"worker_class": "nowhere.Worker"}, "'nowhere.Worker' cannot be imported"),
        ({"worker_class": "os.getcwd"}, "not a Dask worker class"),
        ({"lifetme": "1h"}, "Did you mean 'lifetime'"),
        ({"worker_class": "distributed.Worker", "env": {}}, "'env', which Worker does not take"),
        ({"env": "A=1"}, "must be a JSON object"),
        ({"preload_nanny": "x"}, "Use --preload"),
    ],
)
def test_what_cannot_work_is_refused_before_any_worker_starts(arguments, message):
    with pytest.raises(ElasticMPIError, match=message):
        chosen(**arguments)


def parameters(function):
    return set(inspect.signature(function).parameters) - {"self"}


@pytest.mark.core
def test_dask_still_has_the_nanny_arguments_that_are_translated():
    assert parameters(Nanny) - parameters(Worker) - {"reconnect"} == {
        *("worker_class", "worker_port", "env", "config", "worker_kwargs"),
        *("quiet", "listen_address", "preload_nanny", "preload_nanny_argv"),
    }
