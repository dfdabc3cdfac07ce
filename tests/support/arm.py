"""Running saved kernels on an emulated Arm CPU, through the runtime's own build for Arm."""

import atexit
import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import rowmax_runtime
from support.arm_worker import send

GRAVITON_2, GRAVITON_3 = "cpu:neoverse-n1", "cpu:neoverse-v1"
_QEMU_CPUS = {GRAVITON_2: "neoverse-n1", GRAVITON_3: "max,sve256=on,pauth=off"}
_PREFIX = Path(sys.prefix, "arm")


def is_emulated(target):
    return target in _QEMU_CPUS and rowmax_runtime.cpu_features.architecture() != "aarch64"


def require():
    if not (_PREFIX / "installed").exists():
        pytest.skip("needs the Python for Arm that tools/arm-python installs")


@functools.cache
def _worker(target):
    require()
    command = ["qemu-aarch64", "-cpu", _QEMU_CPUS[target], "-L", _PREFIX / "aarch64-conda-linux-gnu/sysroot"]
    command += [_PREFIX / "bin/python3.11", "-c", "from support.arm_worker import serve; serve()"]
    folders = [str(Path(file).parents[1]) for file in (__file__, rowmax_runtime.__file__)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(folders)}
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    atexit.register(worker.communicate)
    return worker


def call(target, saved, *arguments, **named):
    """What the file `saved` gives for these arguments. Writes to them do not come back."""
    worker = _worker(target)
    send(worker.stdin, (saved, arguments, named))
    if not worker.stdout.peek():
        _worker.cache_clear()
        pytest.fail(f"the emulated process ended with status {worker.wait()}")
    result = pickle.load(worker.stdout)
    if isinstance(result, Exception):
        raise result
    return result
