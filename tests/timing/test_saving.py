"""`--save`, `save` and `load`: whole runs on the stand-in, and what can go wrong with a file."""

import json
import os
import pickle
from dataclasses import replace
from pathlib import Path

import pytest

import nbgpu
from nbgpu.record import files
from nbgpu.result import Setup
from nbgpu.timing.values import Line, Note, Timing

HOSTILE = "<img src=x onerror=alert(1)> </code><script>alert(2)</script> \x1b[31m 卷积 \ud800"
TIMING = Timing(
    total=2.0,
    returned=1.0,
    backlog=0.0,
    device="GPU 0",
    samples=(1.0, 2.0, 3.0),
    notes=(Note("noisy", HOSTILE),),
    lines=(Line(1, HOSTILE, 1.0, 2.0),),
    setup=Setup(cell=f"x = 1\n{HOSTILE}", gpus=(HOSTILE,), versions=(("torch", "2.6.0"),)),
)
CELLS = {
    "repeated": "%%gputime -r 3 -n 1 --warmup 0 --save {} -v result\nnet(batch);",
    "traced": "%%gputime --trace --save {} -v result\nmodels.train(net, 8)",
    "memory": "%%gpumem --lines --save {} -v result\nmodels.train(net, 4)",
    "stacked": "%%gputime --trace --save {} -v result\n%%gpumem --lines\nmodels.train(net, 4)",
    "fit": "%%gpumem --fit n --save {} -v result\ntorch.empty(n, 1 << 20, device='cuda');",
}


@pytest.fixture(scope="module")
def shell(module_kernel, module_machine):
    started = module_kernel(module_machine("single"), SOME_TOKEN="kept-in-the-environment")
    started.run("""
        import os, time, torch, models, nbgpu
        net, batch = models.ConvNet(32).cuda(), torch.ones(4, 3, 16, 16, device="cuda")
        net.ph = net.head  # the name of a key of every event
        password = "kept-in-a-variable"
        models.train(net, 2)
    """)
    return started


@pytest.mark.torch
@pytest.mark.parametrize("kind", CELLS)
def test_a_saved_run_shows_as_it_did_in_a_process_without_a_gpu(shell, kind):
    shell.run(CELLS[kind].format(f"{kind}.json"))
    path = shell.folder / f"{kind}.json"
    loaded = nbgpu.load(path)
    assert str(loaded) == shell.value("str(result)")
    assert repr(loaded.setup) == shell.value("repr(result.setup)")
    assert shell.value(f"nbgpu.load('{kind}.json') == result")
    assert loaded.setup.cell.strip() == CELLS[kind].splitlines()[-1]
    facts = loaded.setup.facts
    assert "A100" in facts["GPU"] and facts["torch"] and facts["cudnn.benchmark"] == "False"
    assert "kept-in" not in path.read_text()
    categories = {event["cat"] for event in json.loads(path.read_text())["traceEvents"]}
    assert ("kernel" in categories) == (kind in ("traced", "stacked"))


@pytest.mark.torch
def test_two_stacked_runs_are_explained_by_name_and_from_files(shell):
    shell.run("""
        %%gpumem --lines --save before.json
        %%gputime --trace --name before
        models.train(net, 8, batch=4, delay=0.08)
    """)
    shell.run("torch.set_float32_matmul_precision('high')")
    shell.run("""
        %%gputime --trace --name after --save after.json.gz
        %%gpumem --lines
        # Its lines have moved.
        models.train(net, 16, batch=64)
    """)
    shell.run("torch.set_float32_matmul_precision('highest')")
    text = shell.run("%gputime --compare before after -v c --save both.html").text
    comparison = nbgpu.compare(shell.folder / "before.json", shell.folder / "after.json.gz")
    assert comparison.summary == shell.value("c.summary") and text.startswith(comparison.summary)
    assert "faster a step" in text and "the wait for data fell" in text and "peak rose" in text
    assert dict(comparison.context) == {
        "TF32 in products": ("False", "True"),
        "batch shape": ("4×3×16×16", "64×3×16×16"),
    }
    found = {(each.by, each.name): each for each in comparison.differences}
    assert found["role at the peak", "activations"].change > 0
    assert found["layer at the peak", "blocks.*"].change > 0
    assert found["line on the host", "time.sleep(self.delay)"].after == 0
    assert "role at the peak" in (shell.folder / "both.html").read_text()
    alone = nbgpu.compare(*(timing.memory for timing in comparison.timings))
    assert str(alone).startswith("The peak rose") and alone.peaks == comparison.peaks


@pytest.mark.parametrize("magic", ["%%gputime", "%%gpumem", "%%gpumem --fit n"])
def test_a_bad_path_is_refused_before_the_cell_runs(cpu, magic):
    for path in ("missing/run.json", ".", "new/", os.devnull):
        assert "Cannot write" in cpu.fail(f"{magic} --save {path}\nruns.append(1)").traceback
    assert cpu.value("runs") == []


@pytest.mark.parametrize("magic", ["%%gputime", "%%gpumem"])
def test_a_failed_cell_spares_the_file_and_a_new_folder_does_not_move_it(cpu, magic):
    cpu.run("import os; os.makedirs('inner', exist_ok=True)")
    cpu.run(f"{magic} --save 'my run.json'\nos.chdir('inner')")
    cpu.run("os.chdir('..')")
    cpu.fail(f"{magic} --save 'my run.json'\n1 / 0")
    assert "chdir" in nbgpu.load(cpu.folder / "my run.json").setup.cell
    assert not list(cpu.folder.rglob("*.part"))


def test_the_results_of_with_blocks_are_saved_and_compared(cpu):
    cpu.run("""
        with nbgpu.track_memory() as m, nbgpu.timer() as t: pass
        m.save("m.json"), t.save("t.json")
    """)
    assert cpu.value("nbgpu.load('t.json').total == t.total")
    assert "is unchanged" in cpu.value("nbgpu.compare(m, 'm.json').summary")
    assert "nothing to compare" in cpu.fail("%gputime --compare m.json t.json").traceback
    assert "No such file" in cpu.fail("%gputime --compare m.json typo.json").traceback
    assert "without a trace" in cpu.fail("nbgpu.read_trace('t.json')").traceback


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
@pytest.mark.parametrize("name", ["run.json", "run.json.gz", "run.html"])
def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch, name, error):
    def fail(descriptor):
        raise error

    TIMING.save(path := tmp_path / name)
    earlier = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises((KeyboardInterrupt, nbgpu.UsageError)):
        replace(TIMING, total=5.0).save(path)
    assert path.read_bytes() == earlier and list(tmp_path.iterdir()) == [path]


def test_saving_again_keeps_a_link_and_the_files_mode(tmp_path):
    (path := tmp_path / "private.json").touch(0o600)
    (link := tmp_path / "link.json").symlink_to(path)
    TIMING.save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert nbgpu.load(path) == TIMING


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[:-3], "cut short"),
        (lambda data: b'{"nbgpuFormat": %d, "all": "new"}' % (files.FORMAT + 1), "Upgrade nbgpu"),
        (lambda data: pickle.dumps(TIMING), "no JSON file"),
        (lambda data: data.replace(b'"timing"', b'"pathlib:Path"'), "damaged"),
        (lambda data: data.replace(b'"total": 2.0', b'"total": "2"'), "total: expected float"),
        (lambda data: data.replace(b'"total": 2.0', b'"total": NaN'), "total: expected float"),
        (lambda data: data.replace(b'"total": 2.0,', b""), "damaged.*total"),
    ],
)
def test_a_bad_file_gets_one_clear_message(tmp_path, damage, message):
    TIMING.save(path := tmp_path / "run.json")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(nbgpu.UsageError, match=message):
        nbgpu.load(path)


def test_a_file_of_format_2_opens():
    """It is from `%%gputime --trace --save` stacked on `%%gpumem --lines`, on the CPU device."""
    timing = nbgpu.load(Path(__file__).parent / "saved" / "format-2.json")
    assert timing.trace.steps.count == 3 and timing.trace.operations[0].count == 3
    assert timing.memory.peak == 400_384 and "to_device" in timing.memory.at_peak[0].source
    assert nbgpu.compare(timing, timing).summary.endswith("The peak is unchanged.")


def test_a_page_has_the_code_and_the_versions_as_text(tmp_path):
    TIMING.save(path := tmp_path / "run.HTML")
    page = path.read_text(encoding="utf-8")
    assert "x = 1" in page and "2.6.0" in page and "卷积" in page and "default-src 'none'" in page
    assert "<img" not in page and "<script" not in page and page.count("&lt;img") == 4
    with pytest.raises(nbgpu.UsageError, match=r"Give a \.json file"):
        nbgpu.load(path)
