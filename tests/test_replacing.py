"""Writing a file whole or not at all: on a full disk, under signals, and from threads."""

import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from halfwise._core import _files

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="It needs files with no name.")

# The module is run by its path, since importing halfwise takes seconds.
SCRIPT = """
import os, runpy, signal, sys, threading
replacing = runpy.run_path(sys.argv[1])["replacing"]
def stop(*_):
    signal.raise_signal(int(sys.argv[2]))
def save():
    with replacing("out", "model") as file:
        file.write(b"new")
"""


@pytest.fixture(autouse=True)
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").write_bytes(b"old")
    return tmp_path / "out"


@pytest.fixture(params=["unnamed", "named"])
def _drafts(request, monkeypatch):
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def save(path, data=b"new"):
    with _files.replacing(path, "model") as file:
        file.write(data)


@pytest.mark.parametrize(
    ("number", "steps"),
    [
        (signal.SIGTERM, "os.fsync = stop; save()"),
        (signal.SIGTERM, "os.replace = stop; save()"),
        (signal.SIGHUP, "os.replace = stop; save()"),
        (signal.SIGTERM, "vars(os).pop('O_TMPFILE', 0); os.fsync = stop; save()"),
        pytest.param(signal.SIGKILL, "os.fsync = stop; save()", marks=linux_only),
        pytest.param(
            signal.SIGTERM,
            "os.fsync = stop; threading.Thread(target=save).start()",
            marks=linux_only,
        ),
    ],
)
def test_a_signal_ends_the_process_and_leaves_no_draft(out, number, steps):
    script = f"{SCRIPT}signal.signal(signal.SIGHUP, signal.SIG_DFL); {steps}"
    done = subprocess.run([sys.executable, "-c", script, _files.__file__, str(int(number))])
    assert done.returncode == -number
    assert (os.listdir(), out.read_bytes()) == (["out"], b"old")


def test_the_programs_own_handler_stays_in_charge(out):
    calls = []
    before = signal.signal(signal.SIGTERM, lambda *_: calls.append(1))
    try:
        with _files.replacing(out, "model") as file:
            signal.raise_signal(signal.SIGTERM)
            file.write(b"new")
        signal.raise_signal(signal.SIGTERM)
        assert (calls, out.read_bytes()) == ([1, 1], b"new")
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        save(out)
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.usefixtures("_drafts")
def test_a_thread_saves_through_a_link_and_keeps_the_permissions(out):
    out.chmod(0o640)
    os.symlink("out", "link")
    with ThreadPoolExecutor() as pool:
        pool.submit(save, "link").result()
    assert (out.read_bytes(), out.stat().st_mode & 0o777) == (b"new", 0o640)
    assert sorted(os.listdir()) == ["link", "out"]


@pytest.mark.usefixtures("_drafts")
@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT, errno.EFBIG])
def test_a_full_disk_is_named_with_its_folder(out, number):
    with pytest.raises(OSError, match="no room") as caught, _files.replacing("out", "report"):
        raise OSError(number, os.strerror(number))
    assert str(caught.value).startswith(f"Cannot save the report in {out.parent}:")
    assert (caught.value.errno, os.listdir(), out.read_bytes()) == (number, ["out"], b"old")
