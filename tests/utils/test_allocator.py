import os
import platform
import subprocess
import sys

import pytest

# Counts the pages that a thread faults in when it fills a large block for the second time.
PROGRAM = """
import resource, sys, threading
from jaxpt.utils import process as allocator
allocator._MAX_CORES = 10**6
if sys.argv[1] == "keep":
    allocator.share_one_heap()
    allocator.keep_freed_blocks(2**28)
def fill():
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        b"x" * 2**27
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
threading.Thread(target=fill).start()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told")
def test_a_freed_block_is_used_again_without_page_faults():
    env = {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"}
    kept, usual = (
        int(subprocess.check_output([sys.executable, "-c", PROGRAM, mode], env=env))
        for mode in ("keep", "usual")
    )
    assert kept < usual / 10
