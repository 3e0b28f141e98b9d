"""One rank of a check of the Python package on CUDA arrays, made with the driver alone."""

import ctypes
import os
from ctypes import byref, c_size_t, c_void_p

import numpy as np

import ringmend

DLPACK_CUDA = 2


class DeviceArray:
    """float32 numbers on a GPU. It offers only DLPack, and whatever is set on it later."""

    def __init__(self, pointer, count, device):
        self.pointer, self.count, self.device = pointer, count, device

    def __dlpack__(self, **_):
        capsule = np.zeros(self.count, np.float32).__dlpack__()
        find = ctypes.pythonapi.PyCapsule_GetPointer
        find.restype, find.argtypes = c_void_p, [ctypes.py_object, ctypes.c_char_p]
        tensor = find(capsule, b"dltensor")  # It begins with the data, and then the device.
        c_void_p.from_address(tensor).value = self.pointer.value
        (ctypes.c_int * 2).from_address(tensor + 8)[:] = DLPACK_CUDA, self.device
        return capsule


class Driver:
    def __init__(self, device):
        self.device, self.library = device, ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)
        context = c_void_p()
        self.call("cuDevicePrimaryCtxRetain", byref(context), device)
        self.call("cuCtxSetCurrent", context)

    def call(self, name, *arguments):
        assert getattr(self.library, name)(*arguments) == 0, name

    def write_late(self, values, stream):
        """An array that has its values only after a pause on `stream`."""
        array = DeviceArray(c_void_p(), len(values), self.device)
        self.call("cuMemAlloc_v2", byref(array.pointer), c_size_t(values.nbytes))
        self.call("cuLaunchHostFunc", stream, ctypes.CDLL(None).usleep, c_void_p(200_000))
        source = c_void_p(values.ctypes.data)
        self.call("cuMemcpyAsync", array.pointer, source, c_size_t(values.nbytes), stream)
        return array

    def read(self, array, stream):
        values = np.zeros(array.count, np.float32)
        target = c_void_p(values.ctypes.data)
        self.call("cuMemcpyAsync", target, array.pointer, c_size_t(values.nbytes), stream)
        return values


def main():
    driver = Driver(int(os.environ["LOCAL_RANK"]))
    side = c_void_p()
    driver.call("cuStreamCreate", byref(side), 1)
    namings = [
        (None, {}),
        (None, {"__cuda_array_interface__": {"stream": 1}}),
        (side, {"__cuda_array_interface__": {"stream": side.value}}),
        (side, {"__cuda_stream__": lambda: (0, side.value)}),
    ]
    with ringmend.init() as group:
        for turn, (stream, attributes) in enumerate(namings):
            x = driver.write_late(np.full(3, group.rank + 1, np.float32), stream)
            vars(x).update(attributes)
            if turn % 2:
                group.all_reduce(x, async_op=True).wait()
            else:
                group.all_reduce(x)
            assert driver.read(x, stream).tolist() == [3, 3, 3], attributes
    print("passed")


if __name__ == "__main__":
    main()
