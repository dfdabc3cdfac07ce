"""Calls a kernel on a GPU. Host arrays are copied there and back; device tensors stay where they are."""

import functools
from collections.abc import Sequence
from typing import Any

from rowmax_runtime import arguments, arrays, buffers, devices, dlpack, memory, plain, streams
from rowmax_runtime.arrays import Array
from rowmax_runtime.checks import Check
from rowmax_runtime.errors import ArgumentError, ArgumentTypeError, LoadError
from rowmax_runtime.signature import Parameter, Shape, Signature, Sizes

DEVICE_TYPES = {"cuda": dlpack.CUDA, "hip": dlpack.ROCM}


class _DeviceTensor:
    """Another library's tensor in device memory, which is alive as long as this is."""

    def __init__(self, value: Any, name: str, driver: str) -> None:
        self.value = arrays.without_grad(value, name) if arrays.is_torch(value) else value
        self.name, self.driver = name, driver
        self._capsule = dlpack.export(self.value, name, stream=streams.DEFAULT_STREAM[driver])
        tensor = dlpack.tensor_in(self._capsule)
        self.dtype = dlpack.dtype_of(tensor, name)
        self.address: int = tensor.data + tensor.byte_offset
        self.shape: Shape = tuple(tensor.shape[: tensor.ndim])
        if tensor.strides:
            self.strides: Shape = tuple(step * self.dtype.itemsize for step in tensor.strides[: tensor.ndim])
        else:
            self.strides = memory.contiguous_strides(self.shape, self.dtype.itemsize)

    def packed(self, shape: Shape) -> "_DeviceTensor":
        """The leading `shape` of this tensor, contiguous and aligned. Its library makes any copy."""
        shape = shape[len(shape) - len(self.shape) :]
        tensor = self
        if shape != self.shape:
            tensor = _DeviceTensor(self.value[tuple(map(slice, shape))], self.name, self.driver)
        if tensor._is_packed():
            return tensor
        library = arrays.namespace(tensor.value)
        if library is not None:
            flat = library.asarray(library.reshape(tensor.value, (-1,)), copy=True)
            tensor = _DeviceTensor(library.reshape(flat, shape), self.name, self.driver)
        if not tensor._is_packed():
            raise ArgumentError(
                f"{self.name} is not contiguous and aligned to {memory.ALIGNMENT} bytes, and its library "
                "makes no such copy; pass one"
            )
        return tensor

    def _is_packed(self) -> bool:
        contiguous = memory.is_contiguous(self.shape, self.strides, self.dtype.itemsize)
        return 0 in self.shape or (contiguous and self.address % memory.ALIGNMENT == 0)


class GpuEntry:
    """Calls the plain function on the device that holds the arguments, or on the first that can run it."""

    def __init__(
        self, program: devices.Program, signature: Signature, checks: Sequence[Check], driver: str
    ) -> None:
        self._signature, self._checks, self._driver = signature, checks, driver
        self._function, self._returned = program.function(signature.function), plain.returned_by(signature)
        self._pools = [
            devices.Pool(functools.partial(plain.open_session, program, devices.gpu, driver, index))
            for index in range(devices.gpu_count(driver))
        ]
        failure = LoadError(f"the {driver} driver finds no device")
        for index, pool in enumerate(self._pools):
            try:
                pool.idle.append(pool.create())
            except LoadError as error:
                failure = error
            else:
                self._default_index = index
                return
        raise failure

    def __call__(self, values: Sequence[Any], out: Any) -> list[Any]:
        """The results: device tensors if the first argument is one, else NumPy arrays."""
        index = self._device_index(values, out)
        if index is None:
            return plain.PlainEntry(self._signature, self._checks, self._run_on_copies)(values, out)
        return self._run_on_device(values, out, index)

    def _device_index(self, values: Sequence[Any], out: Any) -> int | None:
        names = [*self._signature.positions, "out"]
        first: tuple[str, int] | None = None
        for name, place in zip(names, map(arrays.device_of, [*values, out]), strict=True):
            if place is None:
                continue
            if place[0] != DEVICE_TYPES[self._driver]:
                wanted = arrays.device_name(DEVICE_TYPES[self._driver])
                raise ArgumentError(
                    f"{name} is on {arrays.device_name(place[0])}; this kernel needs {wanted}"
                )
            first = first or (name, place[1])
            if place[1] != first[1]:
                raise ArgumentError(
                    f"{first[0]} is on device {first[1]} but {name} is on device {place[1]}; they must match"
                )
        return None if first is None else first[1]

    def _invoke(self, index: int, views: list[Any]) -> list[Any]:
        pool = self._pools[index]
        idle = pool.idle
        try:
            session = idle.pop()
        except IndexError:
            session = pool.create()
        try:
            return buffers.invoke(session[1], self._function, views, self._returned)
        finally:
            idle.append(session)

    def _run_on_copies(self, inputs: list[Array], sizes: Sizes) -> list[Array]:
        device = devices.gpu(self._driver, self._default_index)
        outputs = self._invoke(self._default_index, [buffers.upload(device, array) for array in inputs])
        pairs = zip(outputs, self._returned, strict=True)
        return [buffers.download(device, view, parameter.dtype) for view, parameter in pairs]

    def _run_on_device(self, values: Sequence[Any], out: Any, index: int) -> list[Any]:
        signature, device = self._signature, devices.gpu(self._driver, index)
        place = DEVICE_TYPES[self._driver], index
        tensors: list[Any] = [
            self._accept(parameter, value, index)
            for parameter, value in zip(signature.arguments, values, strict=True)
        ]
        sizes = signature.bind([tensor.shape for tensor in tensors])
        written = [self._destination(values[i], signature.arguments[i].name) for i in signature.written]
        target = None if out is None else self._destination(out, "out")
        if target is not None:
            shapes = signature.result_shapes(sizes) if signature.results_are_known else None
            arguments.check_out(signature, target.dtype, target.shape, shapes[0] if shapes else None)
        for check in self._checks:
            check(tensors, sizes)

        views = []
        for position, parameter in enumerate(signature.arguments):
            tensor = tensors[position]
            if isinstance(tensor, _DeviceTensor):
                shape, _ = parameter.collapsed(tensor.shape, tensor.strides)
                tensors[position] = tensor = tensor.packed(shape)
                views.append(buffers.borrow(device, tensor.address, shape, tensor.dtype))
            else:
                views.append(buffers.upload(device, plain.compact(parameter, tensor)))
        streams.wait_for_producers(self._driver, index)
        outputs = self._invoke(index, views)
        lent = {tensor.address for tensor in tensors if isinstance(tensor, _DeviceTensor)}

        def fetch(position: int, model: Any) -> Any:
            """An output as the kind of array that `model` is, and where that is."""
            view, dtype = outputs[position], self._returned[position].dtype
            if arrays.device_of(model) is None:
                return buffers.download(device, view, dtype)
            library = arrays.namespace(model)
            if library is None:
                raise ArgumentTypeError(
                    f"a {type(model).__name__} has no __array_namespace__ to make results with"
                )
            offer = buffers.offer(device, view, dtype, place)
            is_argument = offer.address in lent and position < len(signature.results)
            tensor = library.from_dlpack(offer)
            return library.asarray(tensor, copy=True) if is_argument else tensor

        def store(destination: Any, position: int) -> None:
            value = destination.value if isinstance(destination, _DeviceTensor) else destination
            update = fetch(position, value)
            if isinstance(destination, _DeviceTensor):
                source = _DeviceTensor(update, destination.name, self._driver)
                if (source.address, source.strides) == (destination.address, destination.strides):
                    return
            value[...] = update

        count = len(signature.results)
        results = [out if i == 0 and target is not None else fetch(i, values[0]) for i in range(count)]
        for position, destination in enumerate(written, count):
            store(destination, position)
        if target is not None:
            arguments.check_out(signature, target.dtype, target.shape, tuple(outputs[0].shape))
            store(target, 0)
        # The library's copies read buffers that IREE is about to reuse.
        streams.wait_for_producers(self._driver, index)
        return results

    def _accept(self, parameter: Parameter, value: Any, index: int) -> Any:
        if arrays.device_of(value) is None:
            return arguments.accept(parameter, value)
        tensor = _DeviceTensor(value, parameter.name, self._driver)
        if parameter.dtype in arguments.INDEX_TYPES and not parameter.written:
            # Lengths, offsets and page ids are checked on the host.
            tensor, device = tensor.packed(tensor.shape), devices.gpu(self._driver, index)
            streams.wait_for_producers(self._driver, index)
            view = buffers.borrow(device, tensor.address, tensor.shape, tensor.dtype)
            return arguments.accept(parameter, buffers.download(device, view, tensor.dtype))
        if tensor.dtype != parameter.dtype:
            raise arguments.wrong_type(parameter, parameter.name, tensor.dtype)
        return tensor

    def _destination(self, value: Any, name: str) -> Any:
        if arrays.device_of(value) is None:
            return arguments.writable(value, name)
        tensor = _DeviceTensor(value, name, self._driver)
        arguments.require_distinct_elements(name, tensor.shape, tensor.strides, tensor.dtype.itemsize)
        return tensor
