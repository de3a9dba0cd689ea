from types import SimpleNamespace

import pytest

from riva_kit.training import threads


@pytest.fixture
def machine(monkeypatch):
    """A simulated machine with 8 CPUs, of which this process may use the first 4 with 4 threads."""
    machine = SimpleNamespace(now=0.0, process_seconds=0.0, cpu_seconds=[0.0] * 8, thread_count=4)

    def advance(seconds, process_load, other_load):
        machine.now += seconds
        machine.process_seconds += seconds * process_load
        loads = [(process_load + other_load) / 4] * 4 + [1.0] * 4
        machine.cpu_seconds = [used + seconds * load for used, load in zip(machine.cpu_seconds, loads, strict=True)]

    def list_cpu_times(percpu):
        return [SimpleNamespace(user=seconds, nice=0, system=0) for seconds in machine.cpu_seconds]

    machine.advance = advance
    fakes = {
        "time": SimpleNamespace(monotonic=lambda: machine.now, process_time=lambda: machine.process_seconds),
        "os": SimpleNamespace(sched_getaffinity=lambda pid: {0, 1, 2, 3}),
        "psutil": SimpleNamespace(cpu_times=list_cpu_times),
        "torch": SimpleNamespace(
            get_num_threads=lambda: machine.thread_count,
            set_num_threads=lambda count: setattr(machine, "thread_count", count),
        ),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(threads, name, fake)
    return machine


@pytest.mark.parametrize(("other_load", "expected"), [(0, 4), (0.1, 4), (0.5, 3), (1, 3), (2, 2), (3.9, 1)])
def test_thread_count_is_that_of_the_free_cpus_and_is_restored(machine, other_load, expected):
    with threads.ThreadLimiter() as limiter:
        machine.advance(2, 4 - other_load, other_load)
        limiter.update()
        assert machine.thread_count == expected
    assert machine.thread_count == 4


def test_thread_count_recovers_when_the_other_process_ends(machine):
    limiter, thread_counts = threads.ThreadLimiter(), []
    for seconds, other_load in [(0.1, 2), (2, 2), (2, 0)]:
        machine.advance(seconds, 2, other_load)
        limiter.update()
        thread_counts.append(machine.thread_count)
    assert thread_counts == [4, 2, 4]
