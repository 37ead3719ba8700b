"""Writes PyTorch tensors over one another. The argument is the library that tensors.c makes."""

import ctypes
import importlib
import sys

torch = importlib.import_module("torch")
write_over = ctypes.CDLL(sys.argv[1]).write_over
write_over.argtypes, write_over.restype = [ctypes.c_uint64, ctypes.c_uint64, ctypes.c_size_t], None

for count in (1, 1000, 30_000_000):
    for origin, place in (("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")):
        source, target = torch.rand(count, device=origin), torch.zeros(count, device=place)
        torch.cuda.synchronize()
        write_over(source.data_ptr(), target.data_ptr(), count * source.element_size())
        if not torch.equal(source.to(place), target):
            sys.exit(f"{count} numbers from {origin} to {place} are wrong")
