"""A real Grid Engine for one test: Debian's programs, with all its files in the test's folder."""

import re
from pathlib import Path

from harness.waiting import wait_until

PROGRAMS, SHARED = Path("/usr/lib/gridengine"), Path("/usr/share/gridengine")

# It insists on the name that its address resolves to.
_AS_LOCALHOST = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh"]
_PARALLEL = """
    pe_name mpi; slots 99; user_lists NONE; xuser_lists NONE; start_proc_args NONE;
    stop_proc_args NONE; allocation_rule $pe_slots; control_slaves FALSE; job_is_first_task TRUE;
    urgency_slots min; accounting_summary FALSE; qsort_args NONE"""


def _edited(text, **settings):
    for name, value in settings.items():
        text, count = re.subn(rf"(?m)^{name}\s.*$", f"{name} {value}", text)
        assert count == 1, name
    return text


class GridEngine:
    """One node with four slots. The caller has moved to a network of its own."""

    def __init__(self, processes):
        self._processes, root = processes, processes.folder / "sge"
        self._env = {"SGE_ROOT": str(root), "SGE_CELL": "default", "SGE_ND": "1"}
        self._env |= {"SGE_QMASTER_PORT": "6444", "SGE_EXECD_PORT": "6445"}
        self._lay_out(root)
        self._start("sge_qmaster")
        wait_until(lambda: self._run("qconf", "-as", "localhost").code == 0, "its master")
        self._configure("-Ap", "\n".join(part.strip() for part in _PARALLEL.split(";")))
        queue = {"qname": "all.q", "hostlist": "localhost", "pe_list": "mpi", "slots": 4}
        queue |= {"notify": "00:00:30", "load_thresholds": "NONE", "tmpdir": "/tmp"}
        self._configure("-Aq", _edited(self.call("qconf", "-sq"), **queue))
        pace = {"schedule_interval": "0:0:1"}
        self._configure("-Msconf", _edited(self.call("qconf", "-ssconf"), **pace))
        self._start("sge_execd")

    def call(self, *argv):
        done = self._run(*argv)
        assert done.code == 0, done.output
        return done.output

    def _lay_out(self, root):
        for folder in ("default/common", "spool", "qmaster/job_scripts", "execd"):
            (root / folder).mkdir(parents=True)
        (root / "default/common/act_qmaster").write_text("localhost\n")
        places = {"spooling_params": root / "spool", "qmaster_spool_dir": root / "qmaster"}
        bootstrap = (SHARED / "default-bootstrap").read_text()
        bootstrap = _edited(bootstrap, admin_user="none", binary_path=PROGRAMS, **places)
        (root / "default/common/bootstrap").write_text(bootstrap)
        own = {"execd_spool_dir": root / "execd", "mailer": "/bin/true", "login_shells": "none"}
        defaults = (SHARED / "default-configuration").read_text()
        (root / "configuration").write_text(_edited(defaults, min_uid=0, min_gid=0, **own))
        self.call("spoolinit", "berkeleydb", "libspoolb", root / "spool", "init")
        for kind, source in {
            "configuration": root / "configuration",
            "complexes": SHARED / "util/resources/centry",
            "usersets": SHARED / "util/resources/usersets",
            "managers": "root",
        }.items():
            self.call("spooldefaults", kind, source)

    def _configure(self, flag, text):
        (path := self._processes.folder / "sge" / "change").write_text(f"{text}\n")
        self.call("qconf", flag, path)

    def _start(self, daemon):
        self._processes.start(daemon, [*_AS_LOCALHOST, PROGRAMS / daemon], self._env)

    def _run(self, program, *arguments):
        argv = [*_AS_LOCALHOST, PROGRAMS / program, *arguments]
        return self._processes.run(program, argv, self._env)
