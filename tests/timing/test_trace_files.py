"""`read_trace`, the analysis and the pictures, on small files like those of PyTorch's profiler."""

import gzip
import json
import random
import re
from pathlib import Path

import pytest

import nbgpu
from nbgpu.record import files

ORIGIN = 1_712_195_495_505_582  # µs; a float of this size is good to a quarter of one
TEMPLATE = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::AUnaryFunctor<float, float, "
    "(anonymous namespace)::Mul<float> >, at::detail::Array<char*, 2> >(int, float)"
)


class Profile:
    """Events with times in µs."""

    def __init__(self, path):
        self.path, self.events = path, [{"ph": "M", "name": "process_name", "args": {"name": "a"}}]

    def add(self, category, name, start, length, thread=1, **args):
        event = {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": thread}
        self.events.append(event | {"ts": ORIGIN + start, "dur": length, "args": args})

    def launch(self, at, start, length, name="k", operator="aten::mm", kind="kernel", stream=7):
        correlation = len(self.events)
        if operator:
            self.add("cpu_op", operator, at, 8)
        self.add("cuda_runtime", "cudaLaunchKernel", at + 2, 4, correlation=correlation)
        self.add(kind, name, start, length, stream, correlation=correlation)

    def text(self):
        gpus = [{"id": 0, "name": "Tesla T4"}]
        return json.dumps({"deviceProperties": gpus, "traceEvents": self.events})

    def read(self):
        self.path.write_text(self.text())
        return nbgpu.read_trace(self.path)


@pytest.fixture
def profile(tmp_path):
    return Profile(tmp_path / "trace.json")


def starved(profile):
    for step in range(0, 100_000, 10_000):
        profile.add("user_annotation", "enumerate(DataLoader)#__next__", step, 8990)
        profile.launch(step + 8990, step + 9000, 1000)
    return profile


def totals(trace):
    return [(o.name, o.kind, o.count, round(o.total * 1e6)) for o in trace.operations]


def test_a_starved_gpu_names_what_it_waited_for(profile):
    trace = starved(profile).read()
    assert (trace.verdict, trace.span, trace.busy) == pytest.approx(("host-bound", 0.1, 0.01))
    assert trace.summary == "The GPU was busy 10% of the time. It waited 89.9 ms for data."
    assert "each sample cheaper" in trace.advice and trace.source == "trace.json (Tesla T4)"


def test_a_busy_gpu_is_the_limit(profile):
    for step in range(10):
        profile.launch(10 * step, 20 + 5000 * step, 5000, operator="aten::convolution")
    trace = profile.read()
    assert trace.verdict == "device-bound" and "`aten::convolution` (100%)" in trace.summary


def test_many_small_kernels_are_launch_bound(profile):
    for at in range(0, 20_000, 20):
        profile.launch(at, at + 10, 3)
    trace = profile.read()
    assert trace.verdict == "launch-bound" and "1,000 small kernels" in trace.summary
    profile.add("cpu_op", "tokenize", 20_000, 50_000)
    assert profile.read().verdict == "host-bound"


@pytest.mark.parametrize(("overlap", "verdict"), [(False, "copy-bound"), (True, "device-bound")])
def test_copies_dominate_unless_kernels_hide_them(profile, overlap, verdict):
    for at in range(0, 50_000, 5000):
        profile.launch(at, at + 10, 4000, "Memcpy HtoD", "aten::copy_", "gpu_memcpy", stream=9)
        profile.launch(at + 10, *((at + 20, 4900) if overlap else (at + 4010, 900)))
    assert profile.read().verdict == verdict


def test_thin_evidence_gives_no_verdict(profile):
    profile.launch(0, 10, 20)
    profile.launch(3000, 3010, 20)
    trace = profile.read()
    assert trace.verdict is None and "too short" in trace.summary
    profile.add("user_annotation", "compile_inner (dynamo_timed)", 4000, 2_000_000)
    trace = profile.read()
    assert trace.verdict is None and "Compiling took 2 s" in trace.summary


def test_launches_without_kernels_are_a_failed_profiler_and_no_idle_gpu(profile):
    profile.add("cpu_op", "aten::mm", 0, 100_000)
    assert (profile.read().verdict, profile.read().busy) == (None, 0)
    profile.add("cuda_runtime", "cudaLaunchKernel", 10, 5, correlation=1)
    trace = profile.read()
    assert (trace.verdict, trace.busy) == (None, None) and "unknown" in trace.summary


@pytest.mark.parametrize("seed", range(5))
def test_busy_is_the_union_of_device_work_in_any_order(profile, seed):
    draw, covered = random.Random(seed), set()
    for _ in range(60):
        start, length = draw.randrange(2000), draw.randrange(60)
        category = draw.choice(["kernel", "Kernel", "gpu_memcpy", "gpu_memset"])
        profile.add(category, "work", start, length, draw.randrange(12))
        profile.add(draw.choice(["cuda_sync", "gpu_user_annotation"]), "no work", start, 500, 7)
        covered.update(range(start, start + length))
    trace = profile.read()
    assert trace.busy == pytest.approx(len(covered) * 1e-6)
    assert sum(operation.count for operation in trace.operations) == 60
    assert "more streams" in str(trace)


def test_operations_have_readable_names_and_host_time_leaves_out_children(profile):
    profile.add("cpu_op", "aten::linear", 0, 100)
    profile.launch(10, 100, 400, TEMPLATE, "aten::addmm")
    profile.launch(200, 500, 300, TEMPLATE, operator=None)
    profile.launch(300, 800, 200, "ncclKernel_AllReduce(ncclWork*)", "c10d::allreduce_")
    assert totals(profile.read())[:4] == [
        ("aten::addmm", "kernel", 1, 400),
        ("vectorized_elementwise_kernel", "kernel", 1, 300),
        ("ncclKernel_AllReduce", "kernel", 1, 200),
        ("aten::linear", "host", 1, 92),
    ]


def test_work_is_queued_in_its_launch_even_if_the_gpus_clock_is_behind(profile):
    profile.launch(at=500, start=0, length=10)
    events = profile.read()._recording.events
    assert 502 <= round(events.queued[events.on_device][0] * 1e6) <= 506


@pytest.mark.parametrize(
    ("copy", "id", "advice"),
    [
        ("DtoH (Device -> Pageable)", "reads", "less often"),
        ("HtoD (Pageable -> Device)", "uploads", "from pinned memory"),
        ("HtoD (Pinned -> Device)", "uploads", "pinned already"),
    ],
)
def test_the_advice_for_a_stall_fits_its_copy(profile, copy, id, advice):
    for at in range(0, 100_000, 10_000):
        profile.add("cpu_op", "tokenize", at, 4900)
        profile.launch(at + 4990, at + 5000, 4900)
        profile.add("cpu_op", "aten::to", at + 5010, 4980)
        profile.add("cuda_runtime", "cudaMemcpyAsync", at + 5020, 5, correlation=at + 999)
        profile.add("gpu_memcpy", f"Memcpy {copy}", at + 9900, 5, 7, correlation=at + 999)
        profile.add("cuda_runtime", "cudaStreamSynchronize", at + 5030, 4900)
    found = {each.id: each for each in profile.read().findings}
    assert set(found) == {id, "host"} and advice in found[id].advice
    assert found[id].seconds == pytest.approx(0.049, rel=0.02)


def test_copies_within_the_device_need_no_pinned_memory(profile):
    for at in range(0, 50_000, 5000):
        profile.launch(at, at + 10, 4900, "Memcpy DtoD (Device -> Device)", None, "gpu_memcpy")
    trace = profile.read()
    assert trace.verdict == "copy-bound" and "pinned" not in trace.advice


def test_the_host_is_not_blamed_while_work_is_queued(profile):
    for at in range(0, 600_000, 100_000):
        profile.launch(at, at + 50, 15_000)
        profile.launch(at + 100, at + 84_000, 15_000)
    trace = profile.read()
    assert trace.verdict is None and "although work was queued" in trace.summary


def test_the_loaders_wait_includes_its_operators(profile):
    for at in range(0, 100_000, 10_000):
        profile.add("cpu_op", "aten::stack", at + 100, 8000)
    (finding,) = starved(profile).read().findings
    assert (finding.id, finding.seconds) == ("data", pytest.approx(0.0899, rel=1e-3))


def test_cutlass_kernels_keep_their_own_names(profile):
    for at, name in enumerate(("my::Gemm", "my::Attention")):
        kernel = f"void cutlass::device_kernel<{name}>({name}::Params)"
        profile.launch(at * 20, 100 + at * 900, 900 - at, kernel, operator=None)
    assert [name for name, *_ in totals(profile.read())[:2]] == ["Gemm", "Attention"]


def test_loading_a_kernel_and_lost_kernels_are_not_the_hosts_fault(profile):
    profile.launch(0, 10, 100)
    profile.launch(200_000, 200_010, 100)
    assert profile.read().verdict == "host-bound"
    profile.add("overhead", "Lazy Function Loading", 1000, 190_000)
    assert "loading kernels took 190 ms" in profile.read().summary
    profile.events.pop()
    profile.add("cuda_runtime", "cudaLaunchKernel", 1000, 5, correlation=999)
    trace = profile.read()
    assert trace.verdict is None and "the profiler lost" in trace.summary and not trace.findings


def test_an_accelerator_that_cannot_be_read_is_not_idle(profile):
    profile.add("cpu_op", "aten::mm", 0, 100_000)
    profile.add("mtia_ccp_events", "job", 5000, 90_000, 7)
    assert profile.read().busy is None


def near(row):
    return {k: pytest.approx(v, 1e-3, 1e-8) if type(v) is float else v for k, v in row.items()}


@pytest.mark.parametrize("name", ["cpu-device", "waits"])
def test_a_file_that_the_first_release_saved_opens_whole(name):
    """The files, and what their traces' `to_dict` gave, are from commit 44d2c58."""
    folder = Path(__file__).parent / "saved"
    then = json.loads((folder / f"{name}.expected.json").read_text())
    now = nbgpu.read_trace(folder / f"{name}.json").to_dict()
    figures = {key: then[key] for key in ("span", "busy", "verdict", "source", "estimated")}
    assert {key: now[key] for key in figures} == near(figures)
    assert set(then["remarks"]) <= set(now["remarks"])
    for table in ("lines", "operations", "stalls"):
        assert len(now[table]) == len(then[table])
        for row, old in zip(now[table], then[table], strict=True):
            assert {key: row[key] for key in old} == near(old)


def test_an_item_is_one_stall(profile):
    for at in (0, 1000):
        profile.add("cpu_op", "aten::item", at, 500)
        profile.add("cpu_op", "aten::_local_scalar_dense", at + 1, 490)
        profile.add("cuda_runtime", "cudaMemcpyAsync", at + 10, 300, correlation=at + 1)
        profile.add("gpu_memcpy", "Memcpy DtoH (Device -> Pageable)", at, 2, correlation=at + 1)
        profile.add("cuda_runtime", "cudaStreamSynchronize", at + 320, 100)
    profile.add("cuda_runtime", "cudaDeviceSynchronize", 2000, 50)
    stalls = [(s.source, s.count, round(s.total * 1e6)) for s in profile.read().stalls]
    assert stalls == [("aten::item", 2, 800), ("cudaDeviceSynchronize", 1, 50)]


@pytest.mark.parametrize(
    "write",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent=1).replace("\n", "\r\n").encode(),
        lambda text: json.dumps(json.loads(text)["traceEvents"][::-1]).encode(),
        lambda text: json.dumps(json.loads(text, parse_int=float)).encode(),
    ],
    ids=["gzip", "bom", "utf-16", "crlf", "bare list", "floats"],
)
def test_other_forms_of_a_file_read_the_same(profile, write):
    expected = starved(profile).read()
    profile.path.write_bytes(write(profile.text()))
    trace = nbgpu.read_trace(str(profile.path))
    assert (trace.summary, totals(trace)) == (expected.summary, totals(expected))


@pytest.mark.parametrize("name", ["saved.json", "saved.json.gz"])
def test_a_saved_trace_reads_back(profile, tmp_path, name):
    trace = starved(profile).read()
    trace.save(tmp_path / name)
    again = nbgpu.read_trace(tmp_path / name)
    assert (again.summary, totals(again)) == (trace.summary, totals(trace))
    with (gzip.open if name.endswith(".gz") else open)(tmp_path / name) as file:
        assert {event["ph"] for event in json.load(file)["traceEvents"]} == {"X"}
    with pytest.raises(nbgpu.UsageError, match="Cannot write"):
        trace.save(tmp_path / "missing" / name)
    assert {path.name for path in tmp_path.iterdir()} == {"trace.json", name}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"name,time\n", "no JSON file"),
        (lambda data: data[:-40], "cut short"),
        (lambda data: data[:-2], "cut short"),
        (lambda data: gzip.compress(data)[:-20], "cut short"),
        (lambda data: gzip.compress(data)[:-8] + bytes(8), "damaged"),
        (lambda data: data + data, "no valid JSON"),
        (lambda data: b'{"schema": "1.0.1", "nodes": [{"id": 1}]}', "has no timeline"),
        (lambda data: data.replace(b'"dur"', b'"d"'), "an event has no 'dur'"),
        (lambda data: data.replace(b'"dur": 1000', b'"dur": NaN'), "not a number"),
        (lambda data: data.replace(b'"dur": 1000', b'"dur": [1]'), "not a number"),
        (lambda data: b"[" * 100_000 + b"]" * 100_000, "damaged"),
        (lambda data: data[:-1] + b', "nbgpu": {"context": 1}}', "damaged"),
    ],
)
def test_a_bad_file_gets_one_clear_message(profile, damage, message):
    profile.path.write_bytes(damage(starved(profile).text().encode()))
    with pytest.raises(nbgpu.UsageError, match=message) as raised:
        nbgpu.read_trace(profile.path)
    assert str(profile.path) in str(raised.value) and "\n" not in str(raised.value)


def test_a_bad_path_gets_one_too(tmp_path):
    for path, message in [(tmp_path / "no", "Cannot read"), (tmp_path, "Cannot read"), (3, "path")]:
        with pytest.raises(nbgpu.UsageError, match=message):
            nbgpu.read_trace(path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_size_limit_also_holds_once_unpacked(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(files, "LARGEST_FILE", 1024)
    (tmp_path / "large").write_bytes(pack(b"[" + b" " * 1024 + b"]"))
    with pytest.raises(nbgpu.UsageError, match=r"larger than 1\.0 KiB"):
        nbgpu.read_trace(tmp_path / "large")


def test_the_timeline_puts_each_event_in_its_place(profile):
    trace = starved(profile).read()
    assert re.search(r"aten::mm.{1,8}1 ms at 9 ms", trace._repr_html_(), re.S)
    (row,) = re.findall(r"GPU 0 stream 7 \|(.*)\|", str(trace))
    assert len(row.split()) == 10 and row[:5].isspace() and not row.endswith(" ")


def test_names_from_a_file_stay_text(profile):
    name = "<img src=x onerror=alert(1)></title> `$a$` \x1b[31m \ud800"
    for category in ("kernel", "cpu_op", "user_annotation"):
        profile.add(category, name, 0, 100_000 if category != "kernel" else 9000, name)
    trace = profile.read()
    html = trace._repr_html_()
    assert "<img" not in html and "&lt;img" in html and "$a$" not in html
    assert b"\x1b" not in f"{trace}{html}".encode()


def test_many_events_are_merged_into_a_small_output(profile):
    for i in range(20_000):
        name = f"aten::{'<&>' * 40}{i % 500}"
        profile.add("cpu_op", name, 20 * i, 8, thread=i % 5)
        profile.add("kernel", name, 20 * i, 4, thread=i % 9)
    html = profile.read()._repr_html_()
    assert len(html.encode()) < 300_000
