import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic_mpi.config.units import format_duration, format_size, parse_duration, parse_size

DURATIONS = {
    "90": 90,
    "90s": 90,
    "250ms": 0.25,
    " 2H ": 7200,
    "1.5 hours": 5400,
    "1h30m": 5400,
    "10:30": 630,
    "12:00:00": 43200,
    "1-12": 129600,
    "1-12:30": 131400,
    "1-12:00:00": 129600,
}
SIZES = {
    "4GB": 4 * 10**9,
    "4 gb": 4 * 10**9,
    "4 GiB": 4 * 2**30,
    "4G": 4 * 2**30,
    "4000M": 4000 * 2**20,
    "1.5kB": 1500,
    "4e9": 4 * 10**9,
    "4\N{NO-BREAK SPACE}GB": 4 * 10**9,
}


@pytest.mark.parametrize(("text", "seconds"), DURATIONS.items())
def test_durations_as_people_and_slurm_write_them(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(("text", "size"), SIZES.items())
def test_sizes_as_people_and_slurm_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "soon", "-5s", "1h30", "1,5h", "nan", "inf", "2 moons"])
def test_a_doubtful_duration_is_refused(text):
    with pytest.raises(ValueError, match="Write it like 90s"):
        parse_duration(text)


@pytest.mark.parametrize("text", ["", "lots", "-4GB", "4,5GB", "GB", "inf", "4GB each"])
def test_a_doubtful_size_is_refused(text):
    with pytest.raises(ValueError, match="Write it like 4GB"):
        parse_size(text)


@given(st.floats(1, 1e8))
def test_a_printed_duration_can_be_pasted_into_a_flag(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.06)


@given(st.integers(0, 10**17))
def test_a_printed_size_can_be_pasted_into_a_flag(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.01)
