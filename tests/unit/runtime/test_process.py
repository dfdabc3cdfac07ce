"""Threads, forks, memory and exit."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_array_equal
from unit.runtime.modules import normal, saved

import rowmax_runtime
from rowmax_runtime import ArgumentError, ArgumentTypeError

PRELUDE = """
import os, sys, numpy as np, rowmax_runtime as runtime
direct, plain = map(runtime.load, ["direct.vmfb", "plain.vmfb"])
small, large = np.ones((2, 3), "f4"), np.ones((1000, 1000), "f4")
def works():
    return all((kernel(x, x) == 2).all() for kernel in (direct, plain) for x in (small, large))
def threads():
    return len(os.listdir("/proc/self/task"))
def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")
"""
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def run(tmp_path):
    def run(script, threads="2"):
        for entry in "direct", "plain":
            (tmp_path / f"{entry}.vmfb").write_bytes(saved(entry))
        command = [
            sys.executable,
            "-W",
            "ignore::DeprecationWarning",
            "-c",
            PRELUDE + textwrap.dedent(script),
        ]
        environment = os.environ | {"ROWMAX_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": "1"}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.split()

    return run


@pytest.fixture
def restore_threads():
    before = rowmax_runtime.get_num_threads()
    yield
    rowmax_runtime.set_num_threads(before)


@pytest.mark.parametrize("entry", ["direct", "plain"])
def test_threads_call_one_kernel_while_the_count_changes(entry, restore_threads):
    add = rowmax_runtime.load(saved(entry))

    def work(seed):
        for step in range(60):
            x = normal(*((900, 1000) if step % 20 == 0 else (1 + seed, 1 + step)), seed=seed)
            assert_array_equal(add(x, x[0]), x + x[0])
            if step % 10 == seed:
                rowmax_runtime.set_num_threads(1 + (seed + step // 10) % 3)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


WATCHED = """
        import signal, threading, time
        from concurrent.futures import ThreadPoolExecutor
        from rowmax_runtime import invocation
        real, inside, most, pause = invocation._attempt, set(), [0], lambda: time.sleep(0.002)
        def attempt(session, *rest):
            inside.add(session)
            most[0] = max(most[0], sum({each.crew: each.cores for each in inside.copy()}.values()))
            pause()
            inside.remove(session)
            return real(session, *rest)
        invocation._attempt = attempt
"""


def test_the_count_caps_the_process_however_many_threads_call(run):
    script = """
        for count in (None, 1, 3):
            count and runtime.set_num_threads(count)
            most[0] = 0
            with ThreadPoolExecutor(6) as pool:
                assert all(pool.map(lambda _: works(), range(24)))
            print(most[0])
        barrier = threading.Barrier(3)
        pause = lambda: barrier.wait(60)  # Small calls do run side by side.
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda _: direct(small, small), range(3)))
    """
    assert run(WATCHED + script) == ["2", "1", "3"]


def test_a_handler_may_call_or_wait_for_calls_and_an_interrupted_call_gives_up_its_turn(run):
    script = """
        def handler(*_):
            with ThreadPoolExecutor(1) as pool:
                print(pool.submit(works).result(60), works())
            raise KeyboardInterrupt
        def pause():
            global pause
            pause = lambda: None
            signal.raise_signal(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, handler)
        try:
            direct(small, small)
        except KeyboardInterrupt:
            print(ThreadPoolExecutor(1).submit(works).result(60), len(invocation.running))
    """
    assert run(WATCHED + script, threads="1") == ["True", "True", "True", "0"]


def test_the_thread_count_must_be_a_positive_integer(restore_threads, monkeypatch):
    for count, error in (0, ArgumentError), (1.5, ArgumentTypeError), (True, ArgumentTypeError):
        with pytest.raises(error, match="thread count"):
            rowmax_runtime.set_num_threads(count)
    monkeypatch.setattr(rowmax_runtime.devices, "_threads", None)
    monkeypatch.setenv("ROWMAX_NUM_THREADS", "many")
    with pytest.raises(ArgumentError, match="ROWMAX_NUM_THREADS is 'many'"):
        rowmax_runtime.get_num_threads()


@linux
def test_changing_the_thread_count_leaks_and_pins_nothing(run):
    script = """
        print(runtime.get_num_threads())
        counts = {}
        for count in [1, 2, 5, 1000] * 5:
            runtime.set_num_threads(count)
            assert works()
            counts[runtime.get_num_threads()] = threads()
        tasks = map(int, os.listdir("/proc/self/task"))
        assert all(os.sched_getaffinity(task) == os.sched_getaffinity(0) for task in tasks)
        print(counts[1] < 10, 2 <= counts[5] - counts[2] <= 4, max(counts))
    """
    assert run(script, threads="3") == ["3", "True", "True", "64"]


def test_results_and_errors_outlive_the_threads_that_made_them(run):
    script = """
        for count in range(2, 8):
            runtime.set_num_threads(count)
            kept = [plain(large), direct(large)]
            try:
                plain(np.ones((13013, 80), "f4"))
            except runtime.ArgumentError as error:
                kept += [error, kept]
            runtime.set_num_threads(1)
            assert works() and (kept[0] == 101).all()
    """
    assert run(script) == []


@linux
def test_the_default_count_follows_the_affinity(run):
    script = """
        runtime.devices._threads = None
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(runtime.get_num_threads(), works())
    """
    assert run(script, threads="") == ["1", "True"]


@linux
def test_a_forked_child_runs_the_parents_kernels_and_exits(run):
    script = """
        kept = plain(large)
        assert works()
        if os.fork() == 0:
            import signal
            signal.alarm(60)
            assert works()
            runtime.set_num_threads(3)
            assert works() and kept[0, 0] == 101
            del direct, plain, kept
            sys.exit()
        print(os.wait()[1], works())
    """
    assert run(script) == ["0", "True"]


@linux
def test_a_child_forked_while_other_threads_hold_the_locks_and_call(run):
    script = """
        import signal, threading, time
        kept = plain(large)
        runtime.set_num_threads(3)  # Only `kept` now holds the old workers.
        held, done = threading.Barrier(4), threading.Event()
        def hold(lock):
            with lock:
                held.wait()
                time.sleep(0.1)
            while not done.is_set():
                assert works()
        for lock in runtime.devices._lock, runtime.buffers._loan.lock, runtime.team._loading:
            threading.Thread(target=hold, args=[lock]).start()
        held.wait()
        for _ in range(5):
            if os.fork() == 0:
                signal.alarm(30)
                del kept
                os._exit(not (works() and runtime.load("plain.vmfb")(small)[0, 0] == 101))
            print(os.wait()[1])
        done.set()
    """
    assert run(script) == ["0"] * 5


def test_exit_is_silent_while_daemon_threads_call(run):
    script = """
        import threading
        started = threading.Barrier(4)
        def loop(kernel, x):
            started.wait()
            while True:
                kernel(x, x)
        for arguments in (direct, small), (direct, large), (plain, large):
            threading.Thread(target=loop, args=arguments, daemon=True).start()
        started.wait()
        print(works())
    """
    assert run(script) == ["True"]


@linux
def test_memory_stays_flat_and_exit_is_silent(run):
    script = """
        def calls(count):
            row = np.ones((1, 1000), "f4")
            for step in range(count):
                direct(small, small)
                if step % 20 == 0:
                    plain(small, small)
                    direct(row[:, : step // 20 % 1000])
                if step % 1000 == 0:
                    works()
        calls(21_000)
        before = resident()
        calls(100_000)
        print(resident() - before < 2 << 20, "iree.compiler" in sys.modules, "torch" in sys.modules)
        cycle = [plain(small), direct, plain]
        cycle.append(cycle)
        sys.kept = cycle
    """
    assert run(script) == ["True", "False", "False"]
