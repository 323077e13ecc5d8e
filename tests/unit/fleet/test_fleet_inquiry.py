import pytest

from elastic_mpi.core.fleet.inquiry import BURST, EndsIn, Explain, Inquiry, Pace
from elastic_mpi.core.fleet.jobs import Listing, Phase
from elastic_mpi.core.pool.messages import SectionSpec
from elastic_mpi.core.pool.sections import Cause, PoolSection, SectionState
from elastic_mpi.fleet.slurm import Slurm


@pytest.fixture
def section():
    return PoolSection(
        "s", SectionSpec("l", "s", 2, "7", "slurm"), joined_at=10, state=SectionState.ACTIVE
    )


def listing(phase, **fields):
    return Listing("7", phase, **fields)


def test_a_running_job_dates_its_section_and_a_preempted_one_warns_it(section):
    inquiry = Inquiry()
    assert inquiry.read(section, listing(Phase.RUNNING, ends_in=99), 11) == [EndsIn(section, 99)]
    assert inquiry.read(section, listing(Phase.RUNNING, ends_in=9, cause=Cause.PREEMPTED), 12) == [
        EndsIn(section, 9),
        Explain(section, "its job was preempted", True),
    ]


@pytest.mark.parametrize("cause", sorted(set(Cause) - {Cause.REQUEUED, Cause.SUSPENDED}))
def test_every_ending_but_out_of_memory_is_a_cancellation(section, cause):
    inquiry = Inquiry()
    section.move(SectionState.LOST)
    assert inquiry.read(section, listing(Phase.ENDING), 11) == []
    assert inquiry.open_cases([section]) == [section]
    (found,) = inquiry.read(section, listing(Phase.ENDED, cause=cause), 12)
    assert found.cancellation == (cause is not Cause.OUT_OF_MEMORY)
    assert inquiry.open_cases([section]) == []


def test_a_failed_job_excuses_nothing(section):
    section.move(SectionState.LOST, "it vanished")
    (found,) = Inquiry().read(section, listing(Phase.ENDED, detail="exited with code 1"), 11)
    assert (found.cause, found.cancellation) == ("it vanished; its job exited with code 1", False)


def test_a_requeue_shows_in_the_restart_count_even_if_the_job_runs_again(section):
    inquiry = Inquiry()
    assert inquiry.read(section, listing(Phase.RUNNING, restarts=2), 11) == []
    section.move(SectionState.LOST)
    assert inquiry.read(section, listing(Phase.RUNNING, restarts=3, ends_in=99), 12) == [
        Explain(section, "its job was requeued", True)
    ]


def test_an_answer_from_before_a_section_joined_says_nothing_about_it(section):
    assert Inquiry().read(section, listing(Phase.QUEUED, restarts=1), asked_at=9) == []


def test_a_suspension_explains_a_silence_but_drains_nothing(section):
    inquiry = Inquiry()
    assert inquiry.read(section, listing(Phase.SUSPENDED), 11) == []
    section.move(SectionState.LOST)
    assert inquiry.read(section, listing(Phase.SUSPENDED), 40)[0].cancellation


@pytest.mark.parametrize(("restless", "an_hour"), [(False, 120), (True, 360)])
def test_slurm_is_asked_at_a_polite_rate_however_much_happens(restless, an_hour):
    tempo = Slurm.tempo
    pace = Pace(tempo.query_fastest, tempo.query_sustained, tempo.query_slowest)
    queries = 0
    for tick in range(36000):
        if restless or not tick:
            pace.note_activity(tick / 10)
        queries += pace.take_turn(tick / 10)
    assert an_hour - 1 <= queries <= an_hour + BURST
