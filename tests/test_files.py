import multiprocessing
import os
import sys
from pathlib import Path

import pytest

from sb3_ext.common.files import atomic_write

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="It forks."), pytest.mark.filterwarnings("ignore:.*fork")]
PATH = Path("model[1].zip")


def write(content):
    with atomic_write(PATH) as file:
        file.write(content)


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_the_permissions_stay_and_half_a_file_is_private(mode):
    write(b"old")
    PATH.chmod(mode)
    with atomic_write(PATH) as file:
        assert os.fstat(file.fileno()).st_mode & 0o077 == 0
    assert PATH.stat().st_mode & 0o777 == mode


def test_a_killed_writers_file_is_cleared_and_a_live_ones_is_not():
    def die():
        with atomic_write(PATH):
            os._exit(1)

    for _ in range(2):
        (child := multiprocessing.get_context("fork").Process(target=die)).start()
        child.join()
        assert len(os.listdir()) == 1
    with atomic_write(PATH) as slow:
        write(b"quick")
        slow.write(b"slow")
    assert os.listdir() == [PATH.name] and PATH.read_bytes() == b"slow"
