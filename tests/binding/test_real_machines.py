"""Choices on the figures of real cards, and where the driver hides or keeps something.

The figures in RECORDED are restated from the `nvidia-smi -q` captures of
github.com/utkuozdemir/nvidia_gpu_exporter (commit e656cd81a180, MIT licence).
"""

import ast

import pytest

from nbgpu.binding import mask


def processes(kind, **sizes):
    first = 3900000 + 100 * len(kind)
    listed = enumerate(sizes.items(), first)
    return [{"pid": pid, "name": name, "mib": mib, "kind": kind} for pid, (name, mib) in listed]


def card(**keys):
    return {"devices": [keys]}


def h200_in_slices(*burning, driver="590.48.01"):
    shared = {"total_mib": 71424, "gpu_instance": 1, "other_used_mib": 35 if burning else 22}
    small = {"total_mib": 16384, "other_used_mib": 9}
    slices = [shared, shared | {"processes": list(burning)}, {"total_mib": 33280}, small, small]
    return card(total_mib=143771, reserved_mib=614, mig=slices) | {"driver_version": driver}


BURN = processes("compute", memhog=2194, memhog2=1170, gpu_burn=13526)
L40S = {"total_mib": 46068, "reserved_mib": 609}
RTX_2080 = {"total_mib": 8192, "reserved_mib": 408, "display": True}
GNOME = processes("graphics", shell=176, Xwayland=3)
PLASMA = processes("both", kwin=51) + processes("graphics", plasmashell=120, Xwayland=4)
WINDOWS = processes("both", **{f"program{n}.exe": None for n in range(19)})
NO_SIZES = {"process_memory": False}
GH200 = {"total_mib": 97871, "numa_node": 1, "other_used_mib": 70000}
UNSEEN = "used by a process that cannot be seen from here"
# name: (machine, why its GPU is busy)
RECORDED = {
    "idle L40S, whose load lags": (card(**L40S, utilization=100), None),
    "L40S that encodes video": (
        card(**L40S, utilization=9, other_used_mib=16, processes=processes("compute", ffmpeg=538)),
        "used by ffmpeg (pid 3900700, 538 MiB)",
    ),
    "RTX 2080 under GNOME": (card(**RTX_2080, other_used_mib=35, processes=GNOME), None),
    "RTX 4080 under Plasma": (
        card(total_mib=16376, display=True, other_used_mib=244, processes=PLASMA),
        None,
    ),
    "Windows desktop": (card(**RTX_2080, other_used_mib=797, processes=WINDOWS) | NO_SIZES, None),
    "Windows that encodes video": (
        card(**RTX_2080, processes=WINDOWS + processes("compute", ffmpeg=None)) | NO_SIZES,
        "used by ffmpeg (pid 3900700)",
    ),
}
MADE_UP = {
    "another container's job": (
        card(utilization=100, other_used_mib=38000),
        f"{UNSEEN} (37.1 GiB, 100% load)",
    ),
    "the same, beside an idle X server": (
        card(utilization=60, other_used_mib=900, processes=processes("graphics", Xorg=4)),
        f"{UNSEEN} (900 MiB, 60% load)",
    ),
    "the same, on a desktop": (
        card(**RTX_2080, utilization=100, other_used_mib=7000),
        "over half full (6.8 GiB in use)",
    ),
    "a desktop's own load, with its screen asleep": (
        card(utilization=40, other_used_mib=244, processes=PLASMA),
        None,
    ),
    "WSL's own load": (card(utilization=100, other_used_mib=1150) | NO_SIZES, None),
    "a large desktop": (card(**RTX_2080, processes=processes("graphics", shell=4400)), None),
    "a large desktop of unknown size": (
        card(**RTX_2080, utilization=95, other_used_mib=4400, processes=WINDOWS) | NO_SIZES,
        None,
    ),
    "a large desktop, from a container": (
        card(**RTX_2080, utilization=30, other_used_mib=4400),
        None,
    ),
    "idle GH200": (card(**GH200), None),
    "working GH200": (card(**GH200, utilization=99), f"{UNSEEN} (68.4 GiB, 99% load)"),
}


def become(kernel, spec):
    kernel.machine.update(**{"process_memory": True, "driver_version": "580.65.06"} | spec)


def test_each_card_is_listed_bound_measured_and_timed(on):
    k = on("single")
    for name, (spec, busy) in (RECORDED | MADE_UP).items():
        become(k, spec)
        k.run("%gpu -v listed\n%gpumem --once -v usage\n%gputime 1 + 1")
        assert k.value("listed.devices[0].busy") == busy, name
        assert k.value("usage[0].used == listed.devices[0].memory_used"), name
        if busy:
            assert busy in k.fail("%gpu auto").traceback, name
        else:
            assert "GPU 0 is cuda:0" in k.run("%gpu auto\n%gpu release").text, name


def test_the_pages_that_a_numa_node_keeps_count_as_free(on):
    k = on(card(**GH200))
    assert "68.4 GiB is the system's cache" in k.run("%gpu").text
    k.run("%gpu auto --min-free 90GB")


def test_memory_without_load_or_owner_is_pointed_out_and_chosen_last(on):
    k = on({"devices": [{"other_used_mib": 38000}, {}]})
    assert k.run("%gpu").text.count("37.1 GiB is held by no listed process") == 1
    assert "GPU 1 is cuda:0" in k.run("%gpu auto").text


def test_who_else_computes_once_this_process_does(machine, script):
    cases = {name: spec for name, (spec, _) in (RECORDED | MADE_UP).items()}
    code = f"""
        import standin
        from nbgpu.hardware import bare_cuda, nvml
        bare_cuda.create_context()
        found = {{}}
        for name, spec in {cases!r}.items():
            standin.Machine.attach().update(**{{"process_memory": True}} | spec)
            found[name] = tuple(nvml.probes()[0].neighbours())
        print({{name: others for name, others in found.items() if any(others)}})
    """
    assert ast.literal_eval(script(code, machine("single"))) == {
        "L40S that encodes video": (1, 0),
        "Windows that encodes video": (1, 0),
        "another container's job": (0, 38000 << 20),
        "the same, beside an idle X server": (0, 900 << 20),
    }


def test_a_hidden_job_earns_the_note_and_lagging_load_does_not(fresh):
    k = fresh(card(utilization=100, other_used_mib=38000))
    k.run("%gpu auto --share\nfrom nbgpu.hardware import bare_cuda\nbare_cuda.create_context()")
    assert "[shared-gpu]" in k.run("%gputime 1 + 1").text
    become(k, card(utilization=100))
    assert "[shared-gpu]" not in k.run("%gputime 1 + 1").text


def test_this_processs_own_work_is_no_hidden_job(machine, script):
    code = """
        import nbgpu
        from nbgpu.hardware import bare_cuda, nvml
        bare_cuda.allocate(bare_cuda.create_context(), 50 << 30)
        print(nbgpu.list_devices()[0].busy, any(nvml.probes()[0].neighbours()))
    """
    for hiding in ({}, {"list_clients": False}, {"pid_offset": 5000000}):
        assert script(code, machine(card(utilization=100) | hiding)) == "None False\n"


def test_slices_that_share_memory_are_chosen_last(on):
    k = on(h200_in_slices(*BURN))
    table = k.run("%gpu -v listed").text
    assert "shares its memory with 0/1" in table and table.count("gpu_burn") == 1
    used = k.value("[device.memory_used >> 20 for device in listed.devices[:3]]")
    assert used == [16925 + 18, 16925, 16925]  # the whole card's has the shared memory once
    assert "GPU 0/2 is cuda:0" in k.run("%gpu auto").text
    assert "GPU 0/0 is cuda:0" in k.run("%gpu auto --min-free 40GB").text
    k.run("%gpu release")
    become(k, h200_in_slices())
    assert "GPU 0/2 is cuda:0" in k.run("%gpu auto").text


def test_a_slice_whose_memory_is_filled_from_outside_is_busy(on):
    k = on(card(mig=[{"other_used_mib": 16925}, {"total_mib": 16384, "other_used_mib": 9}]))
    assert "GPU 0/1 is cuda:0" in k.run("%gpu auto").text


def test_from_r570_a_process_may_have_one_slice_of_each_gpu_instance(on):
    k = on(h200_in_slices(driver="565.57.01"))
    assert "before driver 570" in k.fail("%gpu 0/2,0/3").traceback
    become(k, h200_in_slices())
    assert "share their memory" in k.fail("%gpu 0/0,0/1").traceback
    assert k.fail("%gpu auto -n 5 --wait").error_name == "BindingError"
    k.run("%gpu auto -n 4")
    assert k.offered() == ["0/2", "0/3", "0/4", "0/0"]


def test_a_number_in_the_mask_allows_all_of_that_cards_slices(on):
    k = on(h200_in_slices(), CUDA_VISIBLE_DEVICES="0")
    allowed = k.value("[d.label for d in nbgpu.list_devices() if d.allowed]")
    assert allowed == ["0/0", "0/2", "0/3", "0/4"]


def test_a_gpu_that_is_lost_keeps_its_number_and_name(on):
    k = on({"devices": [{}, {}]})
    k.run("%gpu 1")
    k.machine.update(faults=[{"call": "nvmlDevice*", "device": 1, "error": "GpuIsLost"}])
    table, memory = k.run("%gpu").text, k.run("%gpumem --once").text
    assert "A100" in table.splitlines()[2] and "Not bound" not in table
    assert "GPU 1" in memory and "GPU is lost" in memory and "GPU-" not in memory


@pytest.mark.parametrize(
    ("variables", "refused"),
    [
        ({}, True),
        ({"SLURM_GPUS_ON_NODE": "0"}, True),
        ({"SLURM_GPUS_ON_NODE": "1"}, False),
        ({"SLURM_JOB_GPUS": "0"}, False),
        ({"CUDA_VISIBLE_DEVICES": "0"}, False),
        ({"SLURM_JOB_ID": ""}, False),
    ],
)
def test_a_slurm_job_that_was_granted_no_gpu(variables, refused):
    assert bool(mask.job_without_gpu({"SLURM_JOB_ID": "812"} | variables)) == refused


def test_such_a_job_gets_a_gpu_only_by_naming_it(on):
    k = on({"devices": [{}, {}]}, SLURM_JOB_ID="812")
    assert "Ask Slurm for one with `--gres=gpu:1`" in k.fail("%gpu auto").traceback
    assert k.mask() is None
    assert "Warning: Slurm job 812 was granted no GPU" in k.run("%gpu 1").text
    k.run("%gpu release\n%env CUDA_VISIBLE_DEVICES=0,1")
    assert "Warning" not in k.run("%gpu auto").text
    assert "Running on the CPU" in on({"devices": []}, SLURM_JOB_ID="812").run("%gpu auto").text
