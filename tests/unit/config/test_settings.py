import json
import os
from pathlib import Path

import click
import dask.config
import pytest
from distributed.utils import clean_dashboard_address
from hypothesis import given
from hypothesis import strategies as st

from elastic_mpi.cli.options import settings_options
from elastic_mpi.cli.section import choose_pool
from elastic_mpi.config.settings import DEFINITIONS, Settings, flag_of, read
from elastic_mpi.config.values import http_endpoints
from elastic_mpi.errors import ElasticMPIError


@pytest.fixture
def configure(monkeypatch):
    """Have Dask read a YAML file and variables, as it does when a process starts."""
    before = dict(dask.config.config)

    def configure(yaml="", **variables):
        folder = Path(os.environ["DASK_CONFIG"])
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "site.yaml").write_bytes(yaml.encode())
        for name, value in variables.items():
            monkeypatch.setenv(f"DASK_ELASTIC_MPI__{name}", value)
        dask.config.refresh(paths=[str(folder)])

    yield configure
    dask.config.config.clear()
    dask.config.config.update(before)


def from_flags(*arguments):
    @click.command()
    @settings_options(*DEFINITIONS, default_file=False)
    def command(settings):
        return settings

    return command.main(list(arguments), standalone_mode=False)


def test_a_flag_beats_a_variable_which_beats_yaml(configure):
    configure(
        "elastic-mpi:\n  lost-after: 1s\n  grace: 1s\n  idle-exit: 1s\n",
        LOST_AFTER="2s",
        GRACE="2s",
    )
    settings = from_flags("--lost-after", "3s")
    assert (settings.lost_after, settings.grace, settings.idle_exit) == (3, 2, 1)
    assert settings.death_timeout == 600


def test_a_flag_can_restore_a_default_that_the_site_changed(configure):
    configure("elastic-mpi:\n  keep: no\n  memory-limit: 4G\n  interface: ib0\n")
    settings = from_flags("--keep", "--memory-limit", "auto", "--host", "127.0.0.1")
    assert (settings.keep, settings.memory_limit, settings.interface) == (True, None, None)


def test_yaml_as_people_write_it(configure):
    lines = [
        "\ufeffelastic-mpi:",
        "  walltime: 12:00:00",
        "  death_timeout: 90",
        "  worker-port: 9000:9100",
        "  resources: {GPU: 1}",
        "  preload: [one, two]",
    ]
    configure("\r\n".join(lines))
    assert Settings.load() == Settings(
        walltime=43200,
        death_timeout=90,
        worker_port="9000:9100",
        resources={"GPU": 1},
        preload=("one", "two"),
    )


@pytest.mark.parametrize(
    ("yaml", "variables", "message"),
    [
        ("", {"LOST_AFTER": "soon"}, "DASK_ELASTIC_MPI__LOST_AFTER 'soon' is not a duration"),
        ("", {"LOST_AFTR": "1s"}, "LOST_AFTR is not a setting. Did you mean lost_after"),
        ("", {"NAME": "extra\r"}, "CRLF"),
        ("elastic-mpi:\n  nthreads: 0", {}, "elastic-mpi.nthreads in Dask's configuration '0'"),
        ("elastic-mpi:\n  sections: 2:8", {}, "YAML also reads 2:8 as that number"),
        ("elastic-mpi: fast", {}, "must hold names with values"),
    ],
)
def test_bad_configuration_names_its_source(configure, yaml, variables, message):
    configure(yaml, **variables)
    with pytest.raises(ElasticMPIError, match=message):
        Settings.load()


@pytest.mark.parametrize(
    ("text", "limit"),
    [("auto", None), ("0", 0), ("0.25", 0.25), ("1", 1.0), ("4G", 2**32), ("4e9", 4 * 10**9)],
)
def test_memory_limit_has_dasks_meanings(text, limit):
    parsed = from_flags("--memory-limit", text).memory_limit
    assert (parsed, type(parsed)) == (limit, type(limit))


@pytest.mark.parametrize(
    ("flag", "text", "fix"),
    [
        ("--memory-limit", "lots", "4GB"),
        ("--memory-limit", "4000", "Give a unit"),
        ("--worker-options", "{nthreads: 2}", "single quotes"),
        ("--worker-options", "[1]", "JSON object"),
        ("--resources", "GPU", "GPU=1"),
        ("--worker-port", "9100:9000", "lower port first"),
        ("--scheduler-port", "70000", "65535"),
        ("--protocol", "ucx", "elastic-mpi, tcp, tls"),
        ("--lost-after", "0", "longer than zero"),
        ("--scheduler-file", "", "shell variable"),
        ("--dashboard-address", "70000", "127.0.0.1:8787"),
        ("--dashboard-address", "-1", "127.0.0.1:8787"),
        ("--dashboard-address", "node:", "127.0.0.1:8787"),
        ("--dashboard-address", ":8787,", "127.0.0.1:8787"),
    ],
)
def test_a_bad_value_is_named_with_its_flag_and_a_fix(flag, text, fix):
    with pytest.raises(ElasticMPIError) as caught:
        from_flags(flag, text)
    assert str(caught.value).startswith(f"{flag} {text!r}")
    assert fix in str(caught.value)


def from_each_source(configure, name, text):
    """Give one setting as a keyword, as a flag, in a file and as a variable."""
    yield Settings.load(**{name: text})
    yield from_flags(text) if name == "scheduler_address" else from_flags(flag_of(name), text)
    configure(f"elastic-mpi:\n  {name}: {json.dumps(text)}")
    yield Settings.load()
    configure(**{name.upper(): text})
    yield Settings.load()


@pytest.mark.parametrize(
    "name",
    [
        "dashboard_address",
        "host",
        "interface",
        "local_directory",
        "protocol",
        "scheduler_address",
        "scheduler_port",
        "worker_port",
    ],
)
def test_an_empty_value_is_no_value_where_dask_reads_it_so(configure, name):
    assert list(from_each_source(configure, name, "")) == [Settings()] * 4


def test_an_empty_value_leaves_the_choice_to_the_site(configure):
    configure("elastic-mpi:\n  interface: ib0\n")
    assert Settings.load(interface="", host="", dashboard_address=False) == Settings(
        interface="ib0"
    )


@pytest.mark.parametrize(
    "text", ["8787", ":0", "localhost", "127.0.0.1:8787", "8787,8887", "localhost:1,:2"]
)
def test_a_dashboard_address_means_what_it_does_to_dask(configure, text):
    for settings in from_each_source(configure, "dashboard_address", text):
        assert clean_dashboard_address(settings.dashboard_address) == clean_dashboard_address(text)


@pytest.mark.parametrize(
    "value",
    [
        8787,
        ("localhost", 8787),
        ("localhost",),
        ("::1", 0),
        [1, ":2"],
        [["a", "1"], ("", 2), ["b"]],
    ],
)
def test_a_dashboard_address_may_have_any_of_dasks_types(value):
    settings = Settings.load(dashboard_address=value)
    expected = clean_dashboard_address(value)
    assert clean_dashboard_address(http_endpoints(settings.dashboard_address)) == expected
    assert from_flags(*settings.as_flags("dashboard_address")) == settings


def test_a_dashboard_address_loses_the_scheme_that_dask_would_refuse():
    assert (
        from_flags("--dashboard-address", "http://localhost:1").dashboard_address == "localhost:1"
    )


@given(st.sampled_from(sorted(DEFINITIONS)), st.text() | st.text("0123456789.:-=eGs², "))
def test_any_text_is_read_or_refused_in_words(name, text):
    try:
        read(DEFINITIONS[name].kind, flag_of(name), text)
    except ElasticMPIError as error:
        assert str(error).startswith(flag_of(name))
        assert "invalid literal" not in str(error)


def test_paths_are_expanded_and_absolute(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    settings = from_flags("--scheduler-file=~/mes données/s.json", "--local-directory", "a b")
    assert settings.scheduler_file == tmp_path / "mes données" / "s.json"
    assert settings.state_folder == tmp_path / "mes données" / "s.json.state"
    assert settings.local_directory == tmp_path / "a b"


def test_settings_survive_being_handed_on_as_flags():
    settings = from_flags(
        *("tcp://127.0.0.1:1", "--no-keep", "--inclusive-workers", "--memory-limit", "0.5"),
        *("--resources", "GPU=1 MEMORY=1e10", "--preload", "a", "--preload", "b c.py"),
        *("--worker-options", json.dumps({"lifetime": "1h"}), "--sections", "2:8"),
        *("--walltime", "1-12:00:00", "--keep-limit", "4G", "--worker-port", "9000:9100"),
    )
    assert from_flags(*settings.as_flags(*DEFINITIONS)) == settings
    assert Settings().as_flags(*DEFINITIONS) == []


def test_worker_options_win_over_flags():
    settings = from_flags("--nthreads", "1", "--worker-options", '{"nthreads": 3}')
    assert (settings.nthreads, settings.worker_options) == (3, {})


def test_an_address_joins_a_pool_unless_a_file_is_named():
    joining = choose_pool(from_flags("127.0.0.1:8786"))
    assert (joining.scheduler, joining.scheduler_file) == (False, None)
    filed = choose_pool(from_flags("127.0.0.1:8786", "--scheduler-file", "s.json"))
    assert (filed.scheduler, filed.scheduler_address) == (True, None)
    own = choose_pool(from_flags("127.0.0.1:8786", "--scheduler-port", "8786"))
    assert (own.scheduler, own.scheduler_address) == (True, None)


@pytest.mark.parametrize(
    ("scripts", "sections", "expected"),
    [
        (1, [2, 8], [(2, 8)]),
        (2, (2, 8), [(2, 8), (2, 8)]),
        (2, "0:4", [(0, 4), (0, 4)]),
        (2, [2, 8], [(2, 2), (8, 8)]),
        (2, [(0, 8), "1:2"], [(0, 8), (1, 2)]),
        (2, None, [(1, 1), (1, 1)]),
    ],
)
def test_sections_hold_for_all_scripts_or_are_given_for_each(scripts, sections, expected):
    settings = Settings.load(sbatch=["a.sh", "b.sh"][:scripts], sections=sections)
    assert [settings.bounds_of(place, 1) for place in range(scripts)] == expected


def test_flags_that_are_repeated(caplog):
    both = ("--sbatch", "a.sh", "--sections", "2", "--sbatch", "b.sh", "--sections", "8")
    settings = from_flags(*both, "--resources", "GPU=1", "--resources", "DISK=2")
    assert [script.name for script in settings.sbatch] == ["a.sh", "b.sh"]
    assert (settings.sections, settings.resources) == (((2, 2), (8, 8)), {"GPU": 1, "DISK": 2})
    assert not caplog.text
    assert from_flags("--sections", "2", "--sections", "8").sections == ((8, 8),)
    assert "--sections is given more than once" in caplog.text
    with pytest.raises(ElasticMPIError, match="3 times for 2 job scripts"):
        from_flags(*both, "--sections", "1")
