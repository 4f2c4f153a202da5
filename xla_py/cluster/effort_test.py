import subprocess
import sys
import threading
import time
import types

from xla_py.cluster import effort


def is_idle_during(work, monkeypatch):
    """Each span lasts one second on the meter's clock, however loaded the machine is."""
    meter, seconds = effort.Meter(), iter(range(4))
    with monkeypatch.context() as patch:
        clock = types.SimpleNamespace(**vars(time) | {"monotonic": lambda: next(seconds)})
        patch.setattr(effort, "time", clock)
        meter.look(1), meter.look(1)
        thread = threading.Thread(target=work)
        thread.start(), thread.join()
        meter.look(1)
    return meter.idle


def compute():
    while time.thread_time() < 0.1:
        pass


def test_what_counts_as_effort(monkeypatch, tmp_path):
    child = [sys.executable, "-c", "import time\nwhile time.process_time() < 0.2: pass"]
    assert is_idle_during(lambda: time.sleep(0.1), monkeypatch)
    assert not is_idle_during(compute, monkeypatch)
    assert not is_idle_during(lambda: subprocess.run(child, check=True), monkeypatch)
    assert not is_idle_during(lambda: (tmp_path / "x").write_bytes(bytes(1 << 17)), monkeypatch)


def test_the_meter_does_not_count_its_own_work(monkeypatch, tmp_path):
    def on_a_host_with_many_processes():
        (tmp_path / "x").write_bytes(bytes(1 << 20))
        return {}

    monkeypatch.setattr(effort, "_childrens_use", on_a_host_with_many_processes)
    assert is_idle_during(lambda: None, monkeypatch)
