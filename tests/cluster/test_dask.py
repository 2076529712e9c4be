import re
import shutil
import signal
import time

import pytest

pytestmark = pytest.mark.needs("distributed")

NO_NBGPU = "sys.modules['nbgpu'] = None"
DASK_CUDA = """
from distributed import WorkerPlugin
plugins = [type("CPUAffinity", (WorkerPlugin,), {"__module__": "dask_cuda.plugins"})()]
"""
NO_GRACE = "from nbgpu.cluster import on_worker; on_worker._GRACE_S = 0"
MASKS = "on_each(lambda: __import__('os').environ.get('CUDA_VISIBLE_DEVICES'))"


def uuids(*machines):
    return sorted(gpu["uuid"] for machine in machines for gpu in machine.spec["devices"])


def test_each_worker_gets_its_own_gpu_also_late_and_restarted(dask, host, tmp_path):
    east, west = host(2), host(2)
    first, *_ = dask.add(e0=east, e1=east, w0=west)
    for _ in range(2):
        assert dask.run("%gpu auto --cluster client").text.count("A100") == 3
    shutil.rmtree(tmp_path / "leases")
    dask.run("%gpu --cluster client")
    assert len(list(tmp_path.glob("leases/*.v1"))) == 3
    dask.add(w1=west)
    first.kill()
    dask.run("while len(client.nthreads()) > 3: time.sleep(0.05)")
    dask.add(e0=east)
    offered = dask.value("on_each(cuda_uuids)")
    assert sorted(offered["e0"] + offered["e1"]) == uuids(east)
    assert sorted(offered["w0"] + offered["w1"]) == uuids(west)

    dask.add(NO_GRACE, extra=west)
    assert dask.value("on_each(cuda_uuids)")["extra"] is None
    assert "No GPU is free" in dask.run("%gpu --cluster client").text

    dask.run("%gpumem --once --cluster client -v memory")
    assert sorted(dask.value("[device.uuid for _, device in memory.devices]")) == uuids(east, west)
    assert dask.run("%gpu release --cluster client").text.count("not bound") == 5
    assert set(dask.value(MASKS).values()) == {None}


def test_too_few_gpus_leaves_nothing_bound(dask, host):
    east = host(1)
    dask.add(e0=east, e1=east, w0=host(1))
    message = dask.fail("%gpu auto --cluster client").traceback
    assert "1 of 3 workers could not be bound, so nothing has changed" in message
    assert "Gave up after 1 ms" in dask.fail("%gpu auto --wait 1ms --cluster client").traceback
    assert set(dask.value(MASKS).values()) == {None}
    dask.run("%gpu auto --share --cluster client")
    dask.fail("%gpu auto -n 2 --cluster client")
    assert set(dask.value(MASKS).values()) == {"0"}


FULL_DISK = """
from nbgpu.binding import inventory
def fail(*_):
    raise OSError(28, "No space left on device")
inventory.as_devices = fail
"""


def test_a_workers_own_os_error_is_no_silence(dask, host):
    east = host(3)
    dask.add(good=east)
    dask.run("%gpu auto --cluster client\nimport warnings\nwarned = []")
    dask.run("warnings.showwarning = lambda message, *_: warned.append(str(message))")
    dask.add(FULL_DISK, late=east)
    dask.run("while not any('nbgpu' in each for each in warned): time.sleep(0.05)")
    assert "worker late got no GPU, and runs on the CPU. OSError" in dask.value("str(warned)")
    assert dask.value(MASKS) == {"good": "0", "late": ""}
    assert "No space left" in dask.run("%gpu release --cluster client").text
    message = dask.fail("%gpu auto --cluster client").traceback
    assert "1 of 2 workers could not be bound" in message and "No space left" in message
    assert set(dask.value(MASKS).values()) == {None}


def test_odd_workers_cost_one_row_each(dask, host):
    east = host(4)
    _, stopped = dask.add(good=east, stopped=east)
    dask.add(DASK_CUDA, placed=east)
    dask.add(NO_NBGPU, bare=east)
    dask.run("job = lambda: client.submit(time.sleep, 0.1, workers='good')")
    dask.run("from nbgpu.cluster import remote\nremote._PING_EVERY_S = 0.2")
    stopped.send_signal(signal.SIGSTOP)
    for cell in ("%gpu auto --cluster client", "%%gputime --cluster client\nf = job()"):
        text = dask.run(cell).text
        assert "good" in text
        assert text.count("it does not answer") == text.count("nbgpu is not installed there") == 1
    stopped.kill()
    dask.run("while len(client.nthreads()) > 3: time.sleep(0.05)")
    assert "nbgpu is not installed there" in dask.run("%gpumem --once --cluster client").text
    dask.add(NO_NBGPU, late_and_bare=east)
    masks = dask.value(MASKS)
    assert masks.pop("good").isdigit()
    assert masks == {"placed": None, "bare": None, "late_and_bare": None}


def test_timing_waits_for_futures_and_devices_and_names_the_slowest(dask, host):
    dask.add(quick=host(1), slow=host(1))
    dask.run("%gpu auto --cluster client\nclient.run(queue, 1)")
    dask.run("earlier = client.submit(time.sleep, 1)")
    reply = dask.run("""
        %%gputime --cluster client -v t --name job
        a = client.submit(time.sleep, 0.2, workers="quick")
        b = client.submit(queue, 1000, workers="slow")
    """)
    total, returned, backlog = dask.value("t.total, t.returned, t.backlog")
    assert total >= 1 and total > returned and backlog > 0
    assert dask.value("[(w.name, w.tasks) for w in t.workers]") == [("slow", 1), ("quick", 1)]
    assert "the slowest was worker slow" in reply.text and "<table" in reply.html
    assert "job" in dask.run("%gputime --compare").text

    failing = "%%gputime --cluster client\nc = client.submit(lambda: {}['missing'])"
    assert dask.fail(failing).error_name == "KeyError"
    dask.run("nbgpu.cluster.stopwatch._STALL_CHECK_S = 0.1")
    stuck = "%%gputime --cluster client\nd = client.submit(abs, 1, workers='nobody')"
    assert "No total: no live worker is running 1 of its" in dask.run(stuck).text


def test_the_live_table_is_fresh_or_dated_and_rests(dask, host):
    east = host(1)
    dask.add(e0=east)
    dask.run("%gpumem --cluster client\nimport ipywidgets, threading")
    (bundle,) = dask.run("%gpumem --cluster client").displays
    for kind in ("text/plain", "text/html"):
        assert re.search(r"Not live · read at \d{4}-", bundle[kind])
    threads = "[t.name for t in threading.enumerate()].count('nbgpu-live-table')"
    model = bundle["application/vnd.jupyter.widget-view+json"]["model_id"]
    dask.run(f"""
        box = ipywidgets.widget_serialization["from_json"]("IPY_MODEL_{model}", None)
        table, (status, wake) = box.children[-2], box.children[-1].children
        from nbgpu.report import live_table
        live_table._REFRESH_S = 0.05
    """)

    def until(expression):  # without running a cell, which would wake it
        while not dask.value(expression):
            time.sleep(0.05)

    def use(gib):
        east.update(0, other_used_mib=gib << 10)
        return f"'>{gib}.0 GiB' in table.value"

    until(f"{threads} == 1")
    until(use(12))
    dask.run("with nbgpu.timer(): during = status.value")
    assert "resting during a timing" in dask.value("during")
    until("'resting' not in status.value")

    dask.run("%config GpuMemMagic.rest_after = 0")
    until("'resting until' in status.value and 'ng-resting' in box._dom_classes")
    resting, grown = dask.value("status.value"), use(13)
    time.sleep(1)
    assert dask.value(f"status.value, {grown}") == (resting, False)
    dask.value("wake.click()")
    until(grown)
    dask.run(f"while not ({use(14)}): time.sleep(0.05)")  # a cell wakes it, and keeps it awake

    dask.run("%config GpuMemMagic.rest_after = 600\nclient.close()")
    until("'needs a running Client' in status.value")
    assert dask.value("'--ng-seen 0s 0s' in status.value and '14.0 GiB' in table.value")
    assert dask.run("%gpumem stop").stdout == "Stopped.\n"
    until(f"{threads} == 0")
    assert "stopped" in dask.value("status.value")


def test_a_local_cluster_is_refused_without_its_workers_tracebacks(kernel, machine):
    k = kernel(machine({"devices": [{"other_used_mib": 70000}]}))
    k.run("""
        from distributed import Client
        client = Client(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")
        logged = lambda: str(client.get_worker_logs())
    """)
    try:
        assert "No GPU is free" in k.fail("%gpu auto --cluster client").traceback
        assert "Run Failed" not in k.value("logged()")
    finally:
        k.run("client.shutdown()")


def test_dask_starts_after_the_gpus_are_hidden(script, machine):
    code = """
        import nbgpu
        nbgpu.bind("cpu")
        from distributed.system_monitor import SystemMonitor
        SystemMonitor().update()
    """
    script(code, machine("single"))


def test_what_is_not_a_usable_cluster_is_refused(dask):
    dask.run("threads = Client(LocalCluster(n_workers=1, processes=False, **loopback))")
    for line, cause in {
        "%gpu auto --cluster nothing": "no variable called 'nothing'",
        "%gpu auto --cluster time": "needs a dask.distributed Client",
        "%gpu 0 --cluster client": "goes with",
        "%gpu auto --cluster threads": "processes=True",
        "threads.close()\n%gpu --cluster threads": "running Client",
    }.items():
        assert cause in dask.fail(line).traceback
