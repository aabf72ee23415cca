import json
import os
import socket
import subprocess
import sys
import time

import pytest
from etils import epath

from jaxpt.storage import lease
from jaxpt.utils.errors import JaxptError, UserError


def leave_record(folder, host, pid, age=0):
    record = {"host": host, "pid": pid, "id": "other", "renewed": time.time() - age}
    (folder / "lease.json").write_text(json.dumps(record))


def can_take(folder):
    try:
        with lease.Lease(epath.Path(folder)).held():
            return json.loads((folder / "lease.json").read_text())["id"] != "other"
    except UserError:
        return False


def test_another_hosts_lease_holds_until_it_expires(tmp_path):
    leave_record(tmp_path, "elsewhere", 1)
    assert not can_take(tmp_path)
    leave_record(tmp_path, "elsewhere", 1, age=lease.EXPIRY_SECONDS + 1)
    assert can_take(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_reused_process_id_does_not_hold_a_local_folder(tmp_path):
    leave_record(tmp_path, socket.gethostname(), os.getpid())
    assert can_take(tmp_path)


def test_without_locks_the_owners_process_decides(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "is_local", lambda path: False)
    monkeypatch.setattr(lease, "SETTLING_SECONDS", 0)
    leave_record(tmp_path, socket.gethostname(), os.getpid())
    assert not can_take(tmp_path)
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        pass
    leave_record(tmp_path, socket.gethostname(), ended.pid)
    assert can_take(tmp_path)


def test_an_owner_that_was_replaced_finds_out_and_leaves_the_new_record(tmp_path):
    with lease.Lease(epath.Path(tmp_path)).held() as held:
        held.check()
        leave_record(tmp_path, "elsewhere", 1)
        with pytest.raises(JaxptError, match="taken over"):
            held.check()
    assert not can_take(tmp_path)
