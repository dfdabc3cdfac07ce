"""IREE's devices and the threads behind them, and the contexts in which modules run."""

import ctypes
import math
import operator
import os
import re
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from rowmax_runtime import interrupts, vendors
from rowmax_runtime.bindings import rt
from rowmax_runtime.errors import ArgumentError, ArgumentTypeError, LoadError
from rowmax_runtime.signature import Signature, Sizes

WEIGHTS = "weights"  # The scope of the parameters that a module may name.
MAX_THREADS = 64  # The most workers that one of IREE's executors has.
# Waking the workers costs about as much as this many multiply-adds, or bytes read from memory, on one core.
_INLINE_COST = 4 << 20
# After Ctrl-C a worker fails all that is queued, by recursion.
_STACK_BYTES, _IREES_STACK_BYTES = 8 << 20, 128 << 10
# The HIP driver's own allocator keeps a buffer of every size that it has seen, and waits for ever for one of
# no bytes. Behind this cache, which has limits, it does neither.
_HIP_ALLOCATOR = "caching:device_local=64mib;64mib;64"
_PLACEHOLDER_BYTES = 64

T = TypeVar("T")
R = TypeVar("R")

# Results and kernels may outlive the interpreter's shutdown, which the bindings would report as leaks.
rt.disable_leak_checker()
_instance = rt.VmInstance()
_lock = threading.RLock()
_threads: int | None = None
is_capped = False
"""Whether a count was asked for. The default is all the usable cores, to which the system holds us anyway."""
_devices: dict[str, Any] = {}
_pools: "weakref.WeakSet[Pool[Any]]" = weakref.WeakSet()


class Program:
    """A module, which contexts on any number of devices share."""

    def __init__(self, vmfb: memoryview, weights: Sequence[Any] = ()) -> None:
        """Weight n is the parameter "n". On a CPU, contexts use aligned ones where they lie."""
        self._arrays = [array.reshape(-1) for array in weights]
        self._weights = _lend(self._arrays) if weights else None
        self._vmfb = vmfb
        self._shared = None if re.search(re.escape(interrupts.MARK), vmfb) else _read_module(vmfb)

    def start(self, name: str, device: Any, watch: interrupts.Watch) -> tuple[Any, Any]:
        """New state for the module on a device, and an exported function to call in it."""
        module = self._shared or _read_module(watch.write_into(self._vmfb))
        function = module.lookup_function(name)
        if function is None:
            raise LoadError(f"the kernel has no function {name!r}, though its signature names one")
        try:
            modules = [rt.create_hal_module(_instance, device), module]
            if self._weights is not None:
                provider = self._weights.create_provider(scope=WEIGHTS)
                modules.insert(0, rt.create_io_parameters_module(_instance, provider))
            return rt.VmContext(_instance, modules), function
        except (IndexError, RuntimeError, ValueError) as error:
            if "'io_parameters'" in str(error):
                raise LoadError(
                    "the kernel reads weights from a parameter archive, which rowmax does not load; put them "
                    "in the module first, with rowmax-opt --iree-io-import-parameters=paths=model=FILE"
                ) from None
            raise LoadError(f"the kernel cannot run on this device: {error}") from None


def _read_module(vmfb: bytes | memoryview) -> Any:
    try:
        return rt.VmModule.copy_buffer(_instance, vmfb)
    except (RuntimeError, ValueError) as error:
        raise LoadError(f"IREE's runtime cannot read this kernel; compile it again: {error}") from None


def _lend(arrays: Sequence[Any]) -> Any:
    """Parameters over memory that the caller keeps alive.

    IREE may drop its last reference to one on a worker thread, which must not free a Python object. So the
    index is never freed, and holds only addresses.
    """
    index = rt.ParameterIndex()
    for number, array in enumerate(arrays):
        index.add_buffer(str(number), (ctypes.c_uint8 * array.nbytes).from_address(array.ctypes.data))
    keep_for_ever(index)
    return index


class DeviceUser:
    """Keeps a device open until all else that this object holds is gone.

    IREE's buffers do not keep their device alive, and freeing one after its device is a crash.
    """

    # These are the class's, since a module's names may be gone when the last instance goes.
    process = object()  # A forked child has another.
    abandoned: ClassVar[list[object]] = []

    def __init__(self, device: Any) -> None:
        self.device, self._born_in = device, self.process

    def __del__(self) -> None:
        if self.__dict__.get("_born_in") is self.process:
            self._release()
        elif "device" in self.__dict__:  # The device's threads and locks are the parent's.
            self.abandoned.append(self.__dict__.copy())

    def _release(self) -> None:
        device = self.device
        self.__dict__.clear()
        del device


class Session(DeviceUser):
    """A module's state on the device that `find_device(*which)` gives. One thread may use it at a time."""

    cores = crew = 0
    """How many of the CPU's cores a call keeps busy, and a number that sessions on the same threads share."""

    def __init__(self, program: Program, name: str, find_device: Callable[..., Any], *which: Any) -> None:
        super().__init__(find_device(*which))
        watch = interrupts.Watch()
        self.context, self.function = program.start(name, self.device, watch)
        self.watch = watch  # Last, so that it is freed after the context.


class CpuSession(Session):
    """On `threads` workers, by default `get_num_threads()`, or with 1 on the caller's thread and its team."""

    def __init__(self, program: Program, name: str, threads: int | None, team_size: int = 1) -> None:
        default = get_num_threads()  # This also reads the environment, for `is_capped`.
        threads = threads or default
        super().__init__(program, name, cpu, threads)
        self.cores, self.crew = max(threads, team_size), id(self.device if threads > 1 else self)

    def placeholder(self) -> Any:
        """A buffer that no kernel touches, but by which IREE orders them."""
        allocate = self.device.allocator.allocate_buffer
        return allocate(rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, _PLACEHOLDER_BYTES).ref


class Pool(Generic[T]):
    """Sessions that no thread is using.

    A session goes back to the very list that it came from. When the devices change the list is replaced,
    so one that was in use then is dropped.
    """

    def __init__(self, create: Callable[[], T], threaded: bool = False) -> None:
        self.create, self.threaded = create, threaded
        self.idle: list[T] = []
        with _lock:
            _pools.add(self)

    def run(self, work: Callable[[T], R]) -> R:
        """Lend a session to `work`, whose buffers are all freed before the session can be."""
        idle = self.idle
        try:
            session = idle.pop()
        except IndexError:
            session = self.create()
        try:
            result = work(session)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            if isinstance(error, ArgumentError):  # After any other failure its state is in doubt.
                idle.append(session)
            raise
        idle.append(session)
        return result


def set_num_threads(count: int) -> None:
    """Run CPU kernels on at most this many threads at once, however many threads call, from now on."""
    global _threads, is_capped
    if isinstance(count, bool) or not hasattr(count, "__index__"):
        raise ArgumentTypeError(f"the thread count is {count!r}; it must be an integer")
    if count < 1:
        raise ArgumentError(f"the thread count is {count}; it must be at least 1")
    count = min(operator.index(count), MAX_THREADS)
    with _lock:
        is_capped = True
        if count != _threads:
            _devices.pop(f"local-task:{_threads}", None)
            _threads = count
            for pool in _pools:
                if pool.threaded:
                    pool.idle = []


def get_num_threads() -> int:
    """The thread count: what was set, else ROWMAX_NUM_THREADS, else the cores this process may use."""
    global _threads, is_capped
    with _lock:
        if _threads is None:
            text = os.environ.get("ROWMAX_NUM_THREADS", "").strip()
            if text and not re.fullmatch(r"0*[1-9][0-9]{0,8}", text):
                raise ArgumentError(f"ROWMAX_NUM_THREADS is {text!r}; it must be an integer, at least 1")
            _threads, is_capped = min(int(text) if text else _usable_cores(), MAX_THREADS), bool(text)
        return _threads


def cost(signature: Signature, sizes: Sizes, input_bytes: int) -> float:
    """How long a call takes on one core, in multiply-adds and bytes read from memory."""
    if signature.work is None:
        return math.inf
    work = 1
    for factor in signature.work:
        work *= factor.value(sizes)
    # Decoding is bound by memory, but reads no more of a large cache than it computes on.
    return work + min(input_bytes, 4 * work)


def deserves_threads(cost: float) -> bool:
    """Whether a call is long enough to gain from the worker threads."""
    return cost > _INLINE_COST


def cpu(threads: int | None) -> Any:
    """The device with this many workers, or `get_num_threads()`. That for 1 runs on the calling thread."""
    with _lock:
        threads = threads or get_num_threads()
        driver = "local-task" if threads > 1 else "local-sync"
        name = f"{driver}:{threads}"
        if name not in _devices:
            # A group count, unlike the default topology, leaves the workers unpinned. They do not spin:
            # with a worker on every core, that only keeps the caller from running.
            _configure_workers(threads, _STACK_BYTES)
            try:
                _devices[name] = create_driver(driver).create_default_device()
            finally:
                _configure_workers(0, _IREES_STACK_BYTES)  # Others may use IREE too.
        return _devices[name]


def _configure_workers(count: int, stack_bytes: int) -> None:
    rt.parse_flags(f"--task_topology_group_count={count}", f"--task_worker_stack_size={stack_bytes}")


def gpu(driver_name: str, index: int) -> Any:
    """A GPU, which must be current. It is never closed: even at exit a traceback may hold its buffers."""
    name = f"{driver_name}:{index}"
    with _lock:
        if name not in _devices:
            count = gpu_count(driver_name)
            if index >= count:
                raise LoadError(f"the {driver_name} driver finds {count} devices, so there is no {name}")
            driver = _devices[driver_name]
            try:
                options = {"allocators": [_HIP_ALLOCATOR]} if driver_name == "hip" else {}
                _devices[name] = driver.create_device(driver.query_available_devices()[index], **options)
            except (RuntimeError, ValueError) as error:
                raise LoadError(f"the device {name} cannot be opened: {error}") from None
            keep_for_ever(_devices[name])
        return _devices[name]


def gpu_count(driver_name: str) -> int:
    """How many devices a driver finds."""
    with _lock:
        try:
            if driver_name not in _devices:
                vendors.open_library(driver_name)
                _devices[driver_name] = create_driver(driver_name)
            return len(_devices[driver_name].query_available_devices())
        except (IndexError, RuntimeError, ValueError) as error:
            reason = re.sub(r"^.*?: [A-Z_]+; ", "", str(error).splitlines()[0]).rstrip(": ")
            raise LoadError(f"the {driver_name} driver is not available here: {reason}") from None


def create_driver(name: str) -> Any:
    """A driver of our own. IREE's cached one would keep the first thread count for ever."""
    return rt.create_hal_driver(name)


def keep_for_ever(value: object) -> None:
    """Stop an object from being destroyed, even when the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        # A container's quota: threads beyond it only get the whole process throttled.
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = map(int, file.read().split())
    except (OSError, ValueError):
        return cores
    return max(1, min(cores, math.ceil(quota / period)))


def _forget_parent() -> None:
    global _lock
    _lock, DeviceUser.process = threading.RLock(), object()
    # The devices' threads do not exist in a forked child, and destroying a device would wait for them.
    keep_for_ever([dict(_devices), [pool.idle for pool in _pools]])
    _devices.clear()
    for pool in _pools:
        pool.idle = []


keep_for_ever(DeviceUser.abandoned)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_forget_parent
    )
