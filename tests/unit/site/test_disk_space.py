"""The room in a folder, with stand-ins for the site's commands and for the kernel's answer."""

import os
import shutil
import struct

import pytest

from elastic_mpi.site import disk_space
from elastic_mpi.site.disk_space import free_bytes

KIB = 1024
USER = f"Disk quotas for user ada (uid {os.geteuid()}): "
GROUP = f"Disk quotas for group lab (gid {os.getegid()}): "
OTHER_GROUP = f"Disk quotas for group guests (gid {os.getegid() + 1}): "
HEADER = "     Filesystem  kbytes   quota   limit   grace   files   quota   limit   grace"


@pytest.fixture
def mounted(tmp_path, monkeypatch):
    """Makes a folder that the table of mounts shows on a given kind of file system."""

    def mount(kind, device="server:/export"):
        folder = tmp_path / "my disk" / "state"
        folder.mkdir(parents=True)
        at = str(folder.parent).replace(" ", r"\040")
        lines = ["/dev/root / ext4", f"auto {at} autofs", f"{device} {at} {kind}", f"x {at}2 tmpfs"]
        (tmp_path / "mounts").write_text("".join(f"{line} rw 0 0\n" for line in lines))
        monkeypatch.setattr(disk_space, "MOUNTS", tmp_path / "mounts")
        (tmp_path / "link").symlink_to(folder)
        return tmp_path / "link"

    return mount


def printing(*lines):
    return "\n".join(["cat <<'END'", *lines, "END"])


def as_on_the_disk(folder):
    return pytest.approx(shutil.disk_usage(folder).free, rel=0.2)


def test_without_a_quota_the_disk_decides(tmp_path):
    assert free_bytes(tmp_path) == as_on_the_disk(tmp_path)
    with pytest.raises(FileNotFoundError):
        free_bytes(tmp_path / "missing")


@pytest.mark.parametrize(
    ("user", "group", "left"),
    [
        ("  /lustre 100 300 400 - 5 0 0 -", "  /lustre 900 0 0 - 5 6 7 -", 200),
        ("  /lustre 100 0 400 - 5 0 0 -", "  /lustre 900 0 0 - 5 0 0 -", 300),
        ("  /lustre 100 300 400 - 5 0 0 -", "  /lustre 900 950 0 - 5 0 0 -", 50),
        ("/a/long/name/2\n      100 300 400 - 5 0 0 -", "/a/long/name/2\n  9 0 0 - 5 0 0 -", 200),
        ("  /lustre [100] 300 400 - [5] 0 0 -", "  /lustre [0] [0] [0] - [0] [0] [0] -", 200),
        ("  /lustre 350* 300 400 6d23h 5 0 0 -", "  /lustre 900 0 0 - 5 0 0 -", 0),
    ],
)
def test_on_lustre_the_nearest_limit_decides(mounted, stand_in, tmp_path, user, group, left):
    stand_in(
        "lfs",
        f"""case "$*" in
        "quota -u {os.geteuid()} {tmp_path}/my disk") {printing(USER, HEADER, user)}\n;;
        "quota -g {os.getegid()} {tmp_path}/my disk") {printing(GROUP, HEADER, group)}\n;;
        esac""",
    )
    assert free_bytes(mounted("lustre")) == left * KIB


NFS_TABLES = printing(
    f"{USER}none",
    *(GROUP, HEADER, "server:/a/long/export", "    100     300     400       5   0   0"),
    *(OTHER_GROUP, HEADER, "server:/a/long/export", "    90     100     100    5   0   0"),
)


def test_on_nfs_only_the_group_of_a_new_file_counts(mounted, stand_in):
    stand_in("quota", f"{NFS_TABLES}\nexit 1")
    assert free_bytes(mounted("nfs4")) == 200 * KIB


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second group")
def test_a_folder_that_passes_on_its_group_has_that_quota(mounted, stand_in):
    stand_in("quota", NFS_TABLES)
    folder = mounted("nfs")
    os.chown(folder, -1, os.getegid() + 1)
    folder.chmod(0o2770)
    assert free_bytes(folder) == 10 * KIB


def test_on_a_local_disk_the_kernel_is_asked(mounted, monkeypatch):
    def quotactl(command, device, owner, found):
        if (command, device, owner) != (0x800007 << 8, b"/dev/sdb1", os.geteuid()):
            return -1
        found.raw = struct.pack("8QI4x", 400, 300, 100 * KIB, 9, 8, 7, 0, 0, 63)
        return 0

    monkeypatch.setattr(disk_space, "_quotactl", quotactl)
    assert free_bytes(mounted("xfs", "/dev/sdb1")) == 200 * KIB


def test_a_site_need_not_have_the_command(mounted, monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    folder = mounted("lustre")
    assert free_bytes(folder) == as_on_the_disk(folder)
    assert not caplog.records


def test_a_command_that_hangs_is_given_up_with_one_warning(mounted, stand_in, monkeypatch, caplog):
    stand_in("quota", "exec sleep 1000")
    monkeypatch.setattr(disk_space, "COMMAND_TIMEOUT", 0.1)
    folder = mounted("nfs")
    assert [free_bytes(folder), free_bytes(folder)] == [as_on_the_disk(folder)] * 2
    assert caplog.text.count("so only the disk's size counts") == 1
