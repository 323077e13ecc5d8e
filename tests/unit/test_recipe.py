import asyncio
import inspect
import os

import dask.config
import pytest
from distributed import Nanny, Scheduler, Worker
from distributed.diagnostics.plugin import Environ

from elastic_mpi.engine.recipe import worker_recipe
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.settings import Settings


class Tuned(Worker):
    def __init__(self, *args, **kwargs):
        self.tuning = kwargs.pop("tuning")
        super().__init__(*args, **kwargs)


def recipe(worker_class="distributed.Nanny", **options):
    return worker_recipe(Settings(worker_class=worker_class, worker_options=options))


def test_a_nanny_stands_for_the_worker_that_it_would_start():
    assert recipe() == (Worker, {})
    assert recipe(port=1, worker_port=2, lifetime="1h") == (Worker, {"port": 2, "lifetime": "1h"})
    options = {"worker_class": f"{__name__}.Tuned", "tuning": 3}
    assert worker_recipe(Settings(worker_options=options)) == (Tuned, {"tuning": 3})


def test_a_nannys_env_and_config_are_set_where_the_worker_is_made(monkeypatch, tmp_path):
    monkeypatch.setenv("FLAVOUR", "plain")
    worker_class, options = recipe(env={"FLAVOUR": 7}, config={"flavour": "mint"})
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
        recipe(**arguments)


def parameters(function):
    return set(inspect.signature(function).parameters) - {"self"}


@pytest.mark.core
def test_dask_still_has_the_nanny_arguments_that_the_recipe_translates():
    assert parameters(Nanny) - parameters(Worker) - {"reconnect"} == {
        *("worker_class", "worker_port", "env", "config", "worker_kwargs"),
        *("quiet", "listen_address", "preload_nanny", "preload_nanny_argv"),
    }


@pytest.mark.core
def test_dask_still_has_what_the_stand_in_nanny_hooks_into():
    assert parameters(Scheduler.register_nanny_plugin) == {"comm", "plugin", "name", "idempotent"}
    assert parameters(Scheduler.unregister_nanny_plugin) == {"comm", "name"}
    assert parameters(Scheduler.restart_workers) >= {"workers", "on_error", "stimulus_id"}
    assert parameters(Worker.handle_scheduler) == {"comm"}
    assert "self.handle_scheduler" in inspect.getsource(Worker._register_with_scheduler)
    assert "nanny.env.update" in inspect.getsource(Environ.setup)
