"""What a client remembers for a successor is all that it needs, and no more."""

from elastic_mpi.core.failover.submissions import ANY_GRAPH, Submissions


def submit(memory, graph_id, *keys, size=1):
    memory.sent(graph_id, f"graph {graph_id}", size)
    memory.confirmed(graph_id, keys)


def test_a_graph_is_remembered_until_it_is_settled_even_with_no_future():
    memory = Submissions()
    submit(memory, "a", "x")
    memory.released(["x"])
    assert list(memory.graphs) == ["a"]
    memory.settled(["a"])
    assert not memory.graphs and not memory.held


def test_one_that_is_settled_before_it_is_confirmed_is_not_forgotten_too_soon():
    memory = Submissions()
    memory.sent("a", "graph", 1)
    memory.settled(["a"])
    memory.confirmed("a", ["x"])
    assert memory.held["x"].graph == "graph"


def test_settled_graphs_stay_within_a_limit_and_their_futures_keep_their_marks():
    memory = Submissions(spare_bytes=10)
    for number in range(100):
        submit(memory, str(number), number, size=4)
        memory.uses(str(number), ["earlier"])
        memory.settled([str(number)])
    submit(memory, "huge", "huge", size=11)
    memory.settled(["huge"])
    assert list(memory.graphs) == ["98", "99"]
    assert (memory.held[0].graph_id, memory.held[0].aliases) == ("0", ("earlier",))
    memory.released([*range(100), "huge"])
    assert not memory.graphs and not memory.held


def test_a_key_has_the_mark_of_the_graph_that_has_made_it_since_its_last_release():
    memory = Submissions()
    submit(memory, "first", "x")
    submit(memory, "again", "x")
    memory.obtained(["x", "scattered"])
    assert [each.graph_id for each in memory.held.values()] == ["first", ANY_GRAPH]
    memory.released(["x"])
    submit(memory, "anew", "x")
    assert memory.held["x"].graph_id == "anew"


def test_a_new_coordinator_must_settle_the_spare_graphs_again():
    memory = Submissions(spare_bytes=4)
    submit(memory, "a", "x", size=4)
    memory.settled(["a"])
    memory.coordinator_changed()
    submit(memory, "b", "y", size=4)
    memory.settled(["b"])
    assert list(memory.graphs) == ["a", "b"]
