"""Inherited masks, on a machine whose NVML, bus and fastest-first orders all differ."""

import pytest

from standin import spec

# NVML order 0 1 2 3; bus order 2 0 3 1; fastest first 3 1 0 2. A later GPU has more memory.
SCRAMBLED = {
    "devices": [
        {"pci_bus_id": f"0000:{bus}:00.0", "speed_rank": rank, "total_mib": 40000 + 1000 * index}
        for index, (bus, rank) in enumerate([("3B", 2), ("D8", 1), ("1A", 3), ("86", 0)])
    ]
}
UUIDS = [gpu["uuid"] for gpu in spec.load(SCRAMBLED)["devices"]]
BY_BUS = "PCI_BUS_ID"


def test_named_gpus_are_the_ones_that_cuda_gets(on):
    k = on(SCRAMBLED)
    k.run("%gpu 2,3")
    assert k.mask() == "0,2"
    assert k.offered() == [2, 3]


@pytest.mark.parametrize(
    ("mask", "order", "allowed"),
    [
        ("2,3", None, [0, 2]),
        ("2,3", "FASTEST_FIRST", [0, 2]),
        ("0,1", BY_BUS, [0, 2]),
        ("1, +0", BY_BUS, [0, 2]),
        ("1gpu2,-1,2", BY_BUS, [0]),
        ("3,9,0", None, [2]),
        ("3,9,0", BY_BUS, [1]),
        (f"{UUIDS[1]},{UUIDS[0][:12]}", None, [0, 1]),
        (f"{UUIDS[0]},2,{UUIDS[3]}", BY_BUS, [0]),
    ],
)
def test_auto_stays_inside_the_inherited_mask(on, mask, order, allowed):
    k = on(SCRAMBLED, CUDA_VISIBLE_DEVICES=mask, CUDA_DEVICE_ORDER=order)
    assert k.value("[d.index for d in nbgpu.list_devices() if d.allowed]") == allowed
    assert "outside this job's CUDA_VISIBLE_DEVICES" in k.fail("%gpu 3").traceback
    k.run(f"%gpu {allowed[0]}\n%gpu release")
    assert k.mask() == mask
    k.run(f"%gpu {allowed[0]}\n%gpu auto -n {len(allowed)}")
    assert k.value("os.environ.get('CUDA_DEVICE_ORDER')") == order
    assert k.machine.calls(k.pid)["cuInit"] == 0
    assert sorted(k.offered()) == allowed


@pytest.mark.parametrize("mask", ["", "-1", "NoDevFiles", "0,0", "9", "GPU-nope"])
def test_a_mask_that_allows_nothing_binds_the_cpu(on, mask):
    k = on(SCRAMBLED, CUDA_VISIBLE_DEVICES=mask)
    assert f"CPU: CUDA_VISIBLE_DEVICES={mask!r} allows no GPU" in k.run("%gpu auto").text
    k.fail("%gpu 0")
    assert k.offered() == []


@pytest.mark.parametrize("old_spelling", [False, True])
def test_an_inherited_mig_slice(on, old_spelling):
    gpu = spec.load("mig")["devices"][0]
    mask = f"MIG-{gpu['uuid']}/3/0" if old_spelling else gpu["mig"][2]["uuid"]
    k = on("mig", CUDA_VISIBLE_DEVICES=mask)
    k.run("%gpu auto")
    assert k.offered() == ["0/2"]


def test_cpu_hides_every_gpu_and_unloading_restores(fresh):
    k = fresh("server8", CUDA_DEVICE_ORDER="FASTEST_FIRST")
    k.run("before = dict(os.environ)\n%gpu auto --limit 1GB\n%unload_ext nbgpu")
    assert k.value("dict(os.environ) == before")
    k.run("%load_ext nbgpu\n%gpu auto\n%gpu none")
    assert k.offered() == []
    assert "until the kernel is restarted" in k.run("%gpu auto").text


def test_children_inherit_the_binding_and_may_bind_again(on):
    k = on(SCRAMBLED)
    k.run("%gpu 1\n%gpu\n%gpumem --once")
    k.run("""
        import multiprocessing, subprocess
        with multiprocessing.get_context("fork").Pool(1) as pool:
            forked = pool.apply(cuda_offers)
        code = "import nbgpu; print(nbgpu.bind().devices[0].uuid)"
        spawned = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    """)
    assert k.value("forked, spawned") == ([UUIDS[1][4:]], UUIDS[1])
