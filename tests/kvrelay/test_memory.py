"""These change the whole process, so each runs in one of its own."""

import subprocess
import sys


def printed_by(program):
    return int(subprocess.check_output([sys.executable, "-c", program], timeout=60))


def test_holes_in_the_heap_go_back_to_the_system():
    freed_mib = printed_by("""
import asyncio, psutil
from kvrelay import memory
memory._COLLECT_INTERVAL_S = 0.01
tables = [bytearray(b"x" * size) for _ in range(1000) for size in (64 << 10, 1 << 10)]
before = psutil.Process().memory_info().rss
del tables[::2]
async def main():
    await asyncio.wait([asyncio.create_task(memory.collect_by_the_clock())], timeout=0.2)
asyncio.run(main())
print(before - psutil.Process().memory_info().rss >> 20)
""")
    assert freed_mib > 40


def test_larger_batches_make_a_full_collection_due_no_later_than_by_default():
    program = """
import gc
from kvrelay import memory
gc.freeze()
gc.collect()
{}
kept, before = [], gc.get_stats()[2]["collections"]
while gc.get_stats()[2]["collections"] == before:
    kept += [[] for _ in range(100)]
print(len(kept))
"""
    ours = printed_by(program.format("memory.collect_in_larger_batches()"))
    assert ours <= printed_by(program.format(""))


def test_large_requests_copies_get_no_new_pages():
    num_faults = printed_by("""
import resource
from kvrelay import memory
memory.reuse_freed_pages()
def serve():
    return [b"x" * (3 << 20) for _ in range(4)] and resource.getrusage(0).ru_minflt
before = serve()
print([serve() for _ in range(10)][-1] - before)
""")
    assert num_faults < 100
