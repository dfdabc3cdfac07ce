"""Runs iree-compile. This is the one module that knows its flags.

The compiler runs in a subprocess because some inputs crash it or never finish.
"""

from __future__ import annotations

import functools
import importlib.util
import json
import math
import os
import re
import shlex
import subprocess
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from rowmax import cache, limits, stops, tools
from rowmax.errors import ArgumentError, CompileError
from rowmax_runtime import container, cpu_features

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = [
    "build",
    "compile_count",
    "compile_host",
    "compile_module",
    "dump_module",
    "flags",
    "known_cpus",
    "probe_cpu",
]

_DEFAULT_TIME_LIMIT_SECONDS = 300.0
_DIAGNOSTIC_CHARACTERS = 4000
# What a worker thread of IREE's runtime has by default.
_STACK_BYTES = 128 * 1024
_DRIVERS = {"cpu": "local", "rocm": "hip", "cuda": "cuda"}
_DUMPED = (".s", ".ptx", ".rocmasm", ".optimized.ll")
_UNLISTED_CHIPS = {"sm_90a": 227 * 1024, "sm_100": 227 * 1024}
"""Those that LLVM knows and IREE does not, with the shared memory that a workgroup may take."""

IN_ORDER = ("--iree-hal-memoization=false", "--iree-hal-indirect-command-buffers=false")
"""The host program records each command where it runs, even if all sizes are static."""
FROM_HAL = ("--compile-from=hal",)
"""The input is the "hal.mlir" of a dump, in which the kernels are compiled already."""
FROM_SOURCES = ("--compile-from=executable-sources",)
"""The input is what `compile_host` gave."""
_TO_SOURCES = "--compile-to=executable-sources"

_compiled: list[None] = []  # Appending is atomic, unlike adding to a number.


class Target(Protocol):
    """What this module reads of a `rowmax.target.Target`, which is made with its help."""

    @property
    def kind(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def chip(self) -> str: ...
    @property
    def arch(self) -> str: ...
    @property
    def features(self) -> frozenset[str]: ...
    @property
    def ptx(self) -> tuple[str, int] | None: ...


def build(
    mlir: str,
    target: Target,
    signature: Mapping[str, Any],
    defaults: Mapping[str, NDArray[Any]] | None = None,
    *,
    extra_flags: Sequence[str] = (),
) -> bytes:
    """Compile a module into a file that `rowmax_runtime.load` and iree-run-module both run."""
    description = {
        "name": target.name,
        "driver": _DRIVERS[target.kind],
        "arch": target.arch,
        "chip": target.chip,
        "features": sorted(target.features),
    }
    # A module with a direct entry has only our own kernels, which look for Ctrl-C themselves.
    compile = _compile_stoppable if target.kind == "cpu" and not signature.get("direct") else compile_module
    vmfb = compile(mlir, target, extra_flags=extra_flags)
    if target.kind != "cpu":
        limits.check_gpu_module(vmfb, target.kind)
    elif signature.get("direct") and limits.may_exceed(mlir):
        compile_host(mlir, target, extra_flags=extra_flags)
    return container.seal(vmfb, description, defaults or {}, signature=signature)


def compile_module(mlir: str, target: Target, *, extra_flags: Sequence[str] = ()) -> bytes:
    """The plain vmfb of a module."""
    arguments = [*flags(target), *extra_flags]
    return cache.fetch(_key("vmfb", mlir, target, arguments), lambda: _compile(mlir, arguments))


def compile_host(mlir: str, target: Target, *, extra_flags: Sequence[str] = ()) -> str:
    """The module once IREE has decided what each launch takes, which must be within its limits."""
    sources = compile_module(mlir, target, extra_flags=[*extra_flags, _TO_SOURCES]).decode()
    limits.check_text(sources, target.kind)
    return sources


def _compile_stoppable(mlir: str, target: Target, *, extra_flags: Sequence[str]) -> bytes:
    """A vmfb in which Ctrl-C also stops the kernels that IREE generates."""
    arguments = [*flags(target), *extra_flags]

    def produce() -> bytes:
        lowered = _compile(mlir, [*arguments, f"--compile-to={stops.PHASE}"]).decode()
        limits.check_text(lowered, target.kind)
        rest = [
            *(flag for flag in arguments if "--compile-from" not in flag),
            f"--compile-from={stops.PHASE}",
        ]
        try:
            return _attempt(stops.make_stoppable(lowered), rest)
        except CompileError:
            _attempt(mlir, arguments)  # Its diagnostic points into the caller's text.
            raise

    return cache.fetch(_key(stops.fingerprint(), mlir, target, arguments), produce)


def dump_module(mlir: str, target: Target, *, extra_flags: Sequence[str] = ()) -> dict[str, str]:
    """What the compiler made on the way, by file name.

    That is the assembly (*.s, *.ptx or *.rocmasm), the LLVM IR (*.optimized.ll), and the module after
    two of IREE's phases ("stream.mlir" and "hal.mlir").
    """
    arguments = [*flags(target), *extra_flags]

    def produce() -> bytes:
        with tools.scratch_folder() as folder:
            dumps = ["--iree-hal-dump-executable-intermediates-to=.", "--dump-compilation-phases-to=."]
            _compile(mlir, [*arguments, *dumps, "--iree-hal-dump-executable-binaries-to=."], folder)
            files = {}
            for path in sorted(Path(folder).iterdir()):
                phase = re.search(r"\.\d+\.((stream|hal)\.mlir)$", path.name)
                if phase or path.name.endswith(_DUMPED):
                    files[phase[1] if phase else path.name] = path.read_text("utf-8", "replace")
        return zlib.compress(json.dumps(files).encode(), 1)

    packed = cache.fetch(_key("dump", mlir, target, arguments), produce)
    return dict(json.loads(zlib.decompress(packed)))


def compile_count() -> int:
    """How often this process has really compiled a module, rather than found it in the cache."""
    return len(_compiled)


def flags(target: Target) -> list[str]:
    """The flags that make iree-compile compile for a target."""
    # By default IREE would silently compute a user's f64 in f32.
    return [*_target_flags(target), "--iree-input-demote-f64-to-f32=false"]


def _target_flags(target: Target) -> list[str]:
    if target.kind == "rocm":
        return ["--iree-hal-target-device=hip", f"--iree-rocm-target={target.chip}"]
    if target.ptx is not None:
        chip, version = target.ptx
        if chip in _UNLISTED_CHIPS:
            return [f"--iree-hal-target-device={_cuda_device(chip, version)}"]
        return [
            "--iree-hal-target-device=cuda",
            f"--iree-cuda-target={chip}",
            f"--iree-cuda-target-features=+ptx{version}",
        ]
    return [
        *_cpu_flags("host" if target.name == "cpu" else target.chip, target.arch),
        f"--iree-llvmcpu-stack-allocation-limit={_STACK_BYTES}",
        "--iree-llvmcpu-debug-symbols=false",
    ]


def _cuda_device(chip: str, version: int) -> str:
    """A chip's description in full. IREE's own kernels get Ampere's matrix instructions."""
    processor = (
        "compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, "
        "subgroup = shuffle|arithmetic, dot = dp4xi8toi32, "
        "mma = [<NV_MMA_SYNC_F32_16x8x16_F16>, <NV_MMA_SYNC_F16_16x8x16_F16>, "
        "<NV_MMA_SYNC_F32_16x8x16_BF16>], "
        "subgroup_size_choices = [32], max_workgroup_sizes = [1024, 1024, 64], "
        f"max_thread_count_per_workgroup = 1024, max_workgroup_memory_bytes = {_UNLISTED_CHIPS[chip]}, "
        "max_workgroup_counts = [2147483647, 65535, 65535]"
    )
    info = f'#iree_gpu.target<arch = "{chip}", features = "+ptx{version}", wgp = <{processor}>>'
    executable = f'#hal.executable.target<"cuda", "cuda-nvptx-fb", {{iree_codegen.target_info = {info}}}>'
    return f'#hal.device.target<"cuda", [{executable}]> : !hal.device'


def known_cpus(arch: str) -> list[str]:
    """LLVM's names for the CPUs of an architecture."""

    def produce() -> bytes:
        # The compiler has no flag for this, but lists the names when it is given a wrong one.
        done = _run("module {}", [*_cpu_flags("unknown", arch), "--compile-to=preprocessing"])
        names = re.search(rb"List of accepted CPUs: (.*)", done.stderr + done.stdout)
        if not names:
            raise CompileError(f"iree-compile did not list its CPUs:\n{_diagnostic(done.stderr)}")
        return names[1].strip()

    return cache.fetch(cache.key("cpus", _version(), arch), produce).decode().split(", ")


def probe_cpu(chip: str, arch: str) -> tuple[str, frozenset[str]]:
    """LLVM's name for a CPU ("host" is this one), and the features that it will use."""

    def produce() -> bytes:
        done = _run("module {}", [*_cpu_flags(chip, arch), "--compile-to=preprocessing"])
        found = re.search(rb'cpu = "([^"]*)", cpu_features = "([^"]*)"', done.stdout)
        if not found:
            raise CompileError(f"iree-compile cannot describe the CPU {chip}:\n{_diagnostic(done.stderr)}")
        return found[1] + b" " + found[2]

    # Machines of different kinds may share one cache folder.
    machine = cpu_features.fingerprint() if chip == "host" else ""
    answer = cache.fetch(cache.key("cpu", _version(), arch, chip, machine), produce)
    name, _, switches = answer.decode().partition(" ")
    enabled = {switch[1:]: switch[0] == "+" for switch in switches.split(",") if switch}  # The last wins.
    return name, frozenset(feature for feature, on in enabled.items() if on)


def _cpu_flags(chip: str, arch: str) -> list[str]:
    return [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-triple={arch}-unknown-unknown-eabi-elf",
        f"--iree-llvmcpu-target-cpu={chip}",
    ]


def identity(target: Target) -> list[str]:
    """All but the module that the compiler's output depends on."""
    return [_version(), target.name, target.chip, ",".join(sorted(target.features))]


def _key(product: str, mlir: str, target: Target, arguments: Sequence[str]) -> str:
    return cache.key(product, *identity(target), mlir, *arguments)


@functools.cache
def _package() -> Path:
    # Importing iree.compiler would load all of LLVM, which a cache hit does not need.
    spec = importlib.util.find_spec("iree.compiler")
    if spec is None or not spec.submodule_search_locations:
        raise CompileError("IREE's compiler is not installed; install the package iree-base-compiler")
    return Path(next(iter(spec.submodule_search_locations)))


@functools.cache
def _version() -> str:
    return (_package() / "version.py").read_text()


def _executable() -> str:
    # The script of the same name on PATH starts a second Python first.
    return str(_package() / "_mlir_libs" / "iree-compile")


def _time_limit() -> float:
    text = os.environ.get("ROWMAX_COMPILE_TIMEOUT")
    try:
        seconds = float(text) if text else _DEFAULT_TIME_LIMIT_SECONDS
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise ArgumentError(f"ROWMAX_COMPILE_TIMEOUT is {text!r}; it must be seconds, above 0 and up to 1e6")
    return seconds


def _run(
    mlir: str, arguments: Sequence[str], folder: str | None = None
) -> subprocess.CompletedProcess[bytes]:
    command = [_executable(), "-", *arguments]
    limit = _time_limit()
    # IREE pastes the paths of its linker and of its temporary files, unquoted, into a shell command.
    linker = shlex.quote(str(Path(command[0]).with_name("iree-lld")))
    environment = {"IREE_LLVM_EMBEDDED_LINKER_PATH": linker, **os.environ, "TMPDIR": "."}
    try:
        return tools.run(command, mlir.encode(), limit, environment=environment, folder=folder)
    except subprocess.TimeoutExpired as error:
        problem = f"did not finish in {limit:g} s (ROWMAX_COMPILE_TIMEOUT sets the limit)"
        raise _failure(problem, error.stderr or b"", mlir, arguments) from None
    except OSError as error:
        raise CompileError(f"cannot run {command[0]}: {error}") from None


def _compile(mlir: str, arguments: Sequence[str], folder: str | None = None) -> bytes:
    if FROM_HAL[0] not in arguments and _TO_SOURCES not in arguments:
        _compiled.append(None)
    return _attempt(mlir, arguments, folder)


def _attempt(mlir: str, arguments: Sequence[str], folder: str | None = None) -> bytes:
    # The input is always verified. Verifying again after each of IREE's passes takes a quarter of the time,
    # so that is done only for a dump, and to explain a failure.
    done = _run(mlir, [*arguments, f"--verify={str(folder is not None).lower()}"], folder)
    if done.returncode and folder is None:
        done = _run(mlir, arguments)
    if done.returncode or not done.stdout:
        problem = f"crashed with signal {-done.returncode}" if done.returncode < 0 else "failed"
        raise _failure(problem, done.stderr, mlir, arguments)
    return done.stdout


def _diagnostic(stderr: bytes) -> str:
    text = stderr.decode(errors="replace").strip()
    return text if len(text) <= _DIAGNOSTIC_CHARACTERS else text[:_DIAGNOSTIC_CHARACTERS] + " [...]"


def _failure(problem: str, stderr: bytes, mlir: str, arguments: Sequence[str]) -> CompileError:
    try:
        handle, path = tempfile.mkstemp(prefix="rowmax-reproducer-", suffix=".mlir")
        command = shlex.join([_executable(), path, *arguments, "-o", os.devnull])
        # The notes go last so that the diagnostic's line numbers hold.
        notes = [*command.splitlines(), *stderr.decode(errors="replace").splitlines()]
        with open(handle, "w", encoding="utf-8") as file:
            file.write(mlir + "\n" + "".join(f"// {line}\n" for line in notes))
        where = f"The reproducer, with the command and the whole diagnostic at its end, is {path}"
    except OSError as error:
        where = f"No reproducer could be written: {error}"
    return CompileError("\n".join(filter(None, [f"iree-compile {problem}", _diagnostic(stderr), where])))
