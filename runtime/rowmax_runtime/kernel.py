"""A loaded kernel."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rowmax_runtime import arguments, caches, checks, container, cpu_features, devices, mapping, memory
from rowmax_runtime.arrays import as_result
from rowmax_runtime.direct import DirectEntry, Lender
from rowmax_runtime.errors import ArgumentTypeError, LoadError
from rowmax_runtime.gpu import DEVICE_TYPES, GpuEntry
from rowmax_runtime.plain import CpuExecutor, Executor, PlainEntry
from rowmax_runtime.queued import QueuedEntry
from rowmax_runtime.repeats.launches import launcher
from rowmax_runtime.repeats.shortcuts import Recent, is_array
from rowmax_runtime.repeats.writing import MISS
from rowmax_runtime.signature import Signature

Source = str | os.PathLike[str] | bytes | bytearray | memoryview
_Entry = Callable[[Sequence[Any], Any], list[Any]]
_MAP_FROM_BYTES = 1 << 20
_NO_NAMES: Mapping[str, Any] = {}


class Kernel:
    """A compiled function, made by `load`. Any number of threads may call it at once."""

    def __init__(
        self,
        contents: container.Contents,
        executor: Executor | None = None,
        *,
        most_threads: int | None = None,
    ) -> None:
        """`most_threads` limits the calls of a plain entry on a CPU, below `get_num_threads()`."""
        self._contents, contents = contents, _best_here(contents)
        self._description, self._target = contents.signature, contents.target
        self._defaults = contents.defaults
        try:
            self._signature = Signature(contents.signature)
            guards = checks.parse(contents.signature.get("checks") or (), self._signature)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise LoadError(f"the kernel's signature cannot be used: {error}") from None
        self.argument_count = len(self._signature.arguments)
        self._recent = Recent()
        self._entry: _Entry
        if executor is None:
            self._entry = _open(contents, self._signature, guards, most_threads)
        else:
            self._entry = PlainEntry(self._signature, guards, executor)

    @property
    def signature(self) -> dict[str, Any]:
        """The names, types and shapes of the arguments and results, and the checks on them."""
        return copy.deepcopy(self._description)

    @property
    def target(self) -> dict[str, Any]:
        """What the code in use was compiled for: name, driver, arch, chip and features."""
        return copy.deepcopy(self._target)

    def __call__(self, /, *given: Any, out: Any = None, **named: Any) -> Any:
        """Run the kernel. Returns its result, a tuple of several, or None if it has none.

        Results are the kind of array that the first argument is. The first result goes to `out`, if given.
        """
        values: Sequence[Any] = given
        if named or len(given) != self.argument_count:
            values = arguments.gather(self._signature, self._defaults, given, named)
        if not isinstance(entry := self._entry, DirectEntry):
            return self.run(values, out)
        whole = (*values, out)
        for shortcut in self._recent.shortcuts:
            if (results := shortcut(whole, _NO_NAMES)) is not MISS:
                return results
        results = self.run(values, out)
        self._remember(entry, values, out)
        return results

    def _remember(self, entry: DirectEntry, values: Sequence[Any], out: Any) -> None:
        """Let calls like this one, which has passed, skip the checks of their layout."""
        used = [*values, *[out] * (out is not None)]
        if not (values and all(map(is_array, used))) or type(values[0]) is list:
            return
        is_due = self._recent.is_due(tuple([getattr(value, "shape", None) for value in used]))
        if is_due and (repeatable := entry.repeatable(values, out)) is not None:
            launch = launcher(entry, repeatable, used, range(len(used)), None, None)
            self._recent.add((*values, out), _NO_NAMES, launch)

    @property
    def direct(self) -> DirectEntry | None:
        """The entry by addresses, for a front end that repeats calls."""
        return self._entry if isinstance(self._entry, DirectEntry) else None

    @property
    def queued(self) -> QueuedEntry | None:
        """The entry that launches on a GPU's stream, for a front end that repeats calls."""
        return self._entry.queued if isinstance(self._entry, GpuEntry) else None

    def open(self, device: int) -> None:
        """Load a GPU kernel's code on a device now, and not at its first call there."""
        if isinstance(self._entry, GpuEntry):
            self._entry.open(device)

    def run(self, values: Sequence[Any], out: Any, lend: Lender | None = None) -> Any:
        """A call with one value for each argument."""
        entry = self._entry
        results = entry(values, out, lend) if isinstance(entry, DirectEntry) else entry(values, out)
        if out is not None:
            results[0] = out
        if values and type(values[0]) is not np.ndarray:
            for index, result in enumerate(results):
                if type(result) is np.ndarray and result is not out:
                    results[index] = as_result(result, values[0])
        return results[0] if len(results) == 1 else tuple(results) or None

    def __reduce__(self) -> tuple[Callable[[Source], "Kernel"], tuple[bytes]]:
        """A pickle holds the saved file, so it is verified like one."""
        return load, (self._contents.sealed(),)

    def __copy__(self) -> "Kernel":
        return self  # Nothing in it can change.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Kernel":
        return self

    def __repr__(self) -> str:
        given = ", ".join(f"{a.name}: {a.dtype}{a.pattern()}" for a in self._signature.arguments)
        results = ", ".join(f"{r.dtype}{r.pattern()}" for r in self._signature.results)
        return f"<Kernel for {self._target.get('name')}: ({given}) -> ({results})>"


def load(source: Source) -> Kernel:
    """Load a saved kernel from a path or from bytes. Raises LoadError if it cannot run on this machine."""
    return Kernel(read(source))


def read(source: Source) -> container.Contents:
    """Verify a saved kernel and take it apart. This needs no device."""
    if isinstance(source, (bytes, bytearray, memoryview)):
        return container.unseal(bytes(source))
    if not isinstance(source, (str, os.PathLike)):
        raise ArgumentTypeError(f"load got a {type(source).__name__}; it takes a path or bytes")
    try:
        with open(source, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > _MAP_FROM_BYTES and (pages := mapping.mapped(file)) is not None:
                data = memoryview(pages)
            elif file.seekable():  # Into aligned memory, so that weights need no second copy.
                storage = memory.aligned_empty((size,), np.dtype(np.uint8)).data
                data = storage[: file.readinto(storage)]
            else:
                data = memoryview(file.read())
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot read {source}: {getattr(error, 'strerror', None) or error}") from error
    return container.unseal(data, os.fspath(source))


def _best_here(contents: container.Contents) -> container.Contents:
    """The first variant that suits this machine, or else the code that they all improve on."""
    for variant in contents.variants:
        needs = set(variant.target["features"]) - set(contents.target["features"])
        if variant.target.get("cores") in (None, os.cpu_count()) and cpu_features.surely_has(needs):
            return variant
    return contents


def _open(
    contents: container.Contents,
    signature: Signature,
    guards: Sequence[checks.Check],
    most_threads: int | None,
) -> _Entry:
    target = contents.target
    driver = target.get("driver")
    if driver in DEVICE_TYPES:
        try:
            return GpuEntry(contents, signature, guards)
        except LoadError as error:
            raise LoadError(f"this kernel is for {target.get('name')}, but {error}") from None
    if driver != "local":
        raise LoadError(f"this kernel needs the driver {driver!r}; this runtime has local, cuda and hip")
    _require_cpu(target)
    program = devices.Program(contents.vmfb, contents.weights)
    if signature.direct:
        read = checks.positions_read(contents.signature.get("checks") or (), signature)
        return DirectEntry(program, signature, guards, read)
    if not signature.caches:
        return PlainEntry(signature, guards, CpuExecutor(program, signature, most_threads))
    module = CpuExecutor(program, Signature(caches.of_module(contents.signature)), most_threads)
    return PlainEntry(signature, guards, caches.Extender(signature, module))


def _require_cpu(target: Mapping[str, Any]) -> None:
    built = f"this kernel was compiled for {target.get('chip')} ({target.get('arch')})"
    remedy = 'compile it again on this machine with target="cpu", or for a CPU that it can stand in for'
    if target.get("arch") != cpu_features.architecture():
        raise LoadError(f"{built}, but this machine is {cpu_features.architecture()}; {remedy}")
    if missing := cpu_features.missing_features(target.get("features", ())):
        raise LoadError(f"{built}, and this machine's CPU lacks {', '.join(missing)}; {remedy}")
