"""Uses verbs in a parent, and in workers made in each of multiprocessing's ways."""

import ctypes
import multiprocessing
import sys


def copy(size: int) -> int:
    return int(ctypes.CDLL(sys.argv[1]).copy(size))


if __name__ == "__main__":
    assert copy(1000) == 1000
    for method in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context(method).Pool(2) as pool:
            assert pool.map(copy, [10, 200, 3000, 40000]) == [10, 200, 3000, 40000]
    assert copy(1000) == 1000
