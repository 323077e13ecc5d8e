from elastic_mpi.core.history.fold import History
from elastic_mpi.engine.scheduler.commands.metrics import _metrics


def test_repeated_work_is_an_outcome_of_its_own():
    history = History()
    work = {"since": 0.0, "sections": {"a": [4, 8.0]}, "repeated": {"a": [2, 3.0]}}
    history.apply({"t": 9.0, "kind": "work", **work})
    history.apply({"t": 9.0, "kind": "totals", "tasks": {"finished": 4, "repeated": 2}})
    found = {
        (sample.name.removeprefix("elastic_mpi_"), sample.labels["outcome"]): sample.value
        for family in _metrics(history)
        for sample in family.samples
        if sample.value and "outcome" in sample.labels
    }
    assert found == {
        ("tasks_total", "finished"): 4,
        ("tasks_total", "repeated"): 2,
        ("compute_seconds_total", "useful"): 8,
        ("compute_seconds_total", "repeated"): 3,
    }
