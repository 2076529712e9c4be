import pytest

from nbgpu import UsageError
from nbgpu.binding.request import make_request
from nbgpu.units import format_duration, format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "gib"), [("20GB", 20), ("20 GiB", 20), ("20g", 20), ("1.5G", 1.5), ("512mb", 0.5)]
)
def test_sizes(text, gib):
    assert parse_size(text) == gib * 2**30


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("10m", 600), ("1.5 h", 5400), (2, 2)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


def test_formats():
    sizes = [None, 0, 1536, 416 << 20, 2**30 - 1, -(3 << 30)]
    assert list(map(format_size, sizes)) == [
        "unknown",
        "0 B",
        "1.5 KiB",
        "416 MiB",
        "1.0 GiB",
        "-3.0 GiB",
    ]
    spans = [None, 0, 2.5e-5, 0.2, 0.99999, 600]
    assert list(map(format_duration, spans)) == [
        "unknown",
        "0 s",
        "25 µs",
        "200 ms",
        "1 s",
        "10 min",
    ]


@pytest.mark.parametrize(
    ("target", "names"),
    [
        *[(two, ("2",)) for two in (2, "2", "02", "cuda:2", "cuda2", "gpu2", "GPU 2", "2,")],
        *[(pair, ("0", "1")) for pair in ("0,1", "0, 1", "0 1", [0, 1], range(2), "gpu0,cuda:1")],
        ("0/1", ("0/1",)),
        ("GPU-1A2b", ("gpu-1a2b",)),
        ("AUTO", ()),
    ],
)
def test_targets(target, names):
    assert make_request(target).names == names


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        *[(target, {}, "names no GPU") for target in ("", "-1", "0,,1", "1.5", None, True, [])],
        *[("auto", {"count": count}, "whole number") for count in (0, -1, 1.5, "2", True)],
        ("auto", {"min_free": "20"}, "no unit"),
        ("auto", {"min_free": "20 apples"}, "Cannot read"),
        ("auto", {"wait": -1}, "Cannot read"),
        ("auto", {"wait": float("nan")}, "Cannot read"),
        ("auto", {"limit": "0GB"}, "allow nothing"),
        ("0,1", {"count": 3}, "2 named"),
    ],
)
def test_nonsense(target, options, cause):
    with pytest.raises(UsageError, match=cause):
        make_request(target, **options)
