import platform
import subprocess
import sys

import pytest

# A process of its own, because the heap's history decides what is new memory.
SCRIPT = """
import psutil
from batchwright.model.cpu.allocator import keep_freed_memory

def resident():
    return psutil.Process().memory_info().rss // 2**20

before = resident()
with keep_freed_memory():
    entered = resident()
    block = b"x" * 2**27
    del block
    freed = resident()
print(entered - before, freed - before, resident() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_memory_is_taken_on_use_kept_when_freed_and_given_back_at_the_end():
    output = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stdout
    on_entry, once_freed, at_the_end = map(int, output.split())
    assert on_entry < 16
    assert once_freed > 120
    assert at_the_end < 16
