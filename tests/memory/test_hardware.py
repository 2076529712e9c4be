"""On a real GPU: what the stand-in driver cannot confirm, for each library that is installed."""

import pytest

from nbgpu.units import MIB

pytestmark = pytest.mark.gpu

TAKE = {
    "cupy": "import cupy\ndef take(size): return cupy.zeros(size, 'u1')",
    "torch": "import torch\ndef take(size): return torch.zeros(size // 4, device='cuda')",
    "jax": "import jax\ndef take(size): return jax.numpy.zeros(size, 'u1').block_until_ready()",
    "numba": "from numba import cuda\ndef take(size): return cuda.device_array(size, 'u1')",
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.needs(n)) for n in TAKE])
def test_a_librarys_array_is_tracked_and_found(kernel, name):
    notebook = kernel(JAX_PLATFORMS=None, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    notebook.run(f"%gpu auto --share\n{TAKE[name]}\ntake(1024);")
    notebook.run("%%gpumem -v m\nheld = {'a': [take(2**28)]}")
    notebook.run("%gpumem vars -v found")
    assert notebook.value("found[0].name, found[0].size") == ("held", 256 * MIB)
    assert 250 * MIB < notebook.value("m.delta") <= notebook.value("m.peak")


@pytest.mark.needs("cupy")
def test_the_panel_records_the_load_of_known_work(kernel):
    notebook = kernel()
    notebook.run("""
        %gpu auto --share
        import cupy, nbgpu, time
        from nbgpu import kernels
        kernels.spin(0.001)
        %gpumem
    """)
    notebook.run("""
        began = time.time()
        kernels.spin(6)
        cupy.cuda.Device().synchronize()
        busy = [r for r in nbgpu.memory_history() if began + 2 < r["time"] < began + 6]
    """)
    records = notebook.value("[record for record in busy if record['uuid'] != 'cpu']")
    assert records
    if all(record["load"] is None for record in records):
        pytest.skip("the driver gives no load for this device")
    assert max(record["load"] or 0 for record in records) >= 90
    # Not every GPU has these sensors. Where NVML itself gives a figure, so must every record.
    notebook.run(f"""
        import pynvml
        gpu = pynvml.nvmlDeviceGetHandleByUUID({records[0]["uuid"]!r})
    """)
    for key, call, low, high in [
        ("power", "PowerUsage(gpu)", 1, 2000),  # watts
        ("temperature", "Temperature(gpu, pynvml.NVML_TEMPERATURE_GPU)", 5, 110),
    ]:
        direct = notebook.finish(notebook.start(f"pynvml.nvmlDeviceGet{call}"))
        found = [record[key] for record in records]
        if direct.ok:
            assert None not in found and low < min(found) <= max(found) < high, key
        else:
            assert (direct.error_name, set(found)) == ("NVMLError_NotSupported", {None})


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.needs(n)) for n in TAKE][:2])
def test_the_peak_its_line_and_what_free_returns_match_known_work(kernel, name):
    notebook = kernel()
    notebook.run(f"%gpu auto --share\n{TAKE[name]}\nweights = take(2**26)\ntake(2**30);")
    for options in ("", "", "--lines"):
        notebook.run(f"%%gpumem {options} -v m\nkept = take(2**27)\ntake(2**28)\ndel kept")
        assert notebook.value("m.delta, m.peak, m.exact") == (0, 448 * MIB, True)
    alive = notebook.value("[(each.number is None, each.size >> 20) for each in m.at_peak]")
    assert [sum(size for old, size in alive if old == before) for before in (0, 1)] == [384, 64]
    assert notebook.value("[line.peak >> 20 for line in m.lines[:3]]") == [192, 448, 192]

    notebook.run("%gpumem free\ntake(2**30)\nsmall = take(2**25)")
    notebook.run("(lambda held: lambda: held)(take(2**30))")  # cached, and not printed
    notebook.run("%gpumem vars -v found\n%gpumem free -v freed")
    assert notebook.value("found.pins[0].name, found.pins[0].stuck") == ("small", 992 * MIB)
    promised, returned = notebook.value("found.freeable, freed.returned")
    assert promised == 1024 * MIB and abs(returned - promised) <= 8 * MIB
