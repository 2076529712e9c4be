import base64
import copy
import dataclasses
import math
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nbgpu import kernels
from nbgpu.errors import UsageError
from nbgpu.kernels import Generator, multinomial_from_uniform, to_device
from nbgpu.kernels.sampling import mrg31k3p

stats = pytest.importorskip("scipy.stats")

M1, M2 = 2**31 - 1, 2**31 - 21069
A1 = np.array([[0, 2**22, 129], [1, 0, 0], [0, 1, 0]], object)
A2 = np.array([[2**15, 0, 32769], [1, 0, 0], [0, 1, 0]], object)
COUNTS = ["float32", "float64", "int64", "uint32"]
PUBLISHED = [12345] * 6  # the state whose first numbers its authors give
UNLIKELY = 1e-4  # seeds are fixed, so a test that passes once passes always


def jump(state, doublings):
    """Advance by 2**doublings steps, in Python's integers."""
    moved = []
    for matrix, modulus, words in ((A1, M1, state[:3]), (A2, M2, state[3:])):
        for _ in range(doublings):
            matrix = matrix.dot(matrix) % modulus
        moved += list(matrix.dot(np.array(words, object)) % modulus)
    return moved


class Reference:
    def __init__(self, state, substreams):
        self.states = [list(state)]
        while len(self.states) < substreams:
            self.states.append(jump(self.states[-1], 72))

    def next(self, i):
        a1, a2, a3, b1, b2, b3 = state = self.states[i % len(self.states)]
        a, b = (2**22 * a2 + 129 * a3) % M1, (2**15 * b1 + 32769 * b3) % M2
        state[:] = a, a1, a2, b, b1, b2
        return (a - b if a > b else a - b + M1) / 2**31

    def uniform(self, size):
        return [self.next(i) for i in range(size)]

    def normal(self, size):
        pairs = [(self.next(i), self.next(i)) for i in range(size)]
        return [math.sqrt(-2 * math.log(u)) * math.cos(2 * math.pi * v) for u, v in pairs]


def every_kind_of_draw(generator):
    chances = np.random.default_rng(0).dirichlet(np.ones(21), 300)
    draws = [
        generator.uniform(5000, low=-3.3, high=1.7),
        generator.uniform(5000, low=0.1, high=7, dtype="float64"),
        generator.normal(5000, mean=0.3, std=1.1),
        generator.normal(5000, dtype="float64"),
        generator.binomial(1, 0.3, 5000),
        generator.binomial(200, chances),
        generator.multinomial(1, chances),
        generator.multinomial(500, chances),
    ]
    return [draw.get().tobytes() for draw in draws]


def test_published_values(device):
    first = Generator(PUBLISHED, substreams=1).uniform(3, dtype="float64").get().tolist()
    assert first == [0.7353244530968368, 0.6142074400559068, 0.11007806099951267]
    assert mrg31k3p.jump_matrices(2**72)[0, 0, 0] == 1516919229
    assert mrg31k3p.jump_matrices(2**134)[1, 2, 2] == 1431130166


@pytest.mark.parametrize(
    ("state", "substreams"),
    [(PUBLISHED, 7), ([1] * 6, 150), ([M1 - 1] * 3 + [M2 - 1] * 3, 33), ([0, 0, 1, 1, 0, 0], 1)],
)
def test_draws_match_big_integers_and_carry_on(device, state, substreams):
    generator, reference = Generator(state, substreams), Reference(state, substreams)
    for size in (5, 0, 1000, 149, 3000):
        assert generator.uniform(size, dtype="float64").get().tolist() == reference.uniform(size)
    assert (generator.uniform((4, 25)).get().ravel() == np.float32(reference.uniform(100))).all()
    for dtype, tolerance in (("float64", 1e-14), ("float32", 1e-4)):
        drawn = generator.normal(2000, dtype=dtype).get()
        np.testing.assert_allclose(drawn, reference.normal(2000), rtol=0, atol=tolerance)


def test_the_default_has_15360_substreams(device):
    drawn = Generator(PUBLISHED).uniform(15361, dtype="float64").get()
    last = Reference(mrg31k3p.advance(PUBLISHED, 15359 * 2**72), 1)
    assert drawn[-2:].tolist() == [last.next(0), 0.6142074400559068]


def test_jumped_starts_the_next_stream_wherever_its_parent_is(cpu):
    parent = Generator([99] * 6, substreams=3)
    parent.uniform(10)
    second = jump([99] * 6, 134)
    for child, state in ((parent.jumped(), second), (parent.jumped(2), jump(second, 134))):
        assert child.uniform(8, dtype="float64").get().tolist() == Reference(state, 3).uniform(8)
    assert repr(parent.jumped().jumped()) == repr(parent.jumped(2))
    assert repr(parent) == "Generator(seed=(99, 99, 99, 99, 99, 99), substreams=3)"


def test_whole_number_seeds_give_unrelated_numbers(cpu):
    seeds = [0, 1, 2, 3, 4, 100, 200, M2, M2 + 1, 2**64 + 1]
    draws = [Generator(seed, 64).uniform(20_000, dtype="float64").get() for seed in seeds]
    assert np.abs(np.corrcoef(draws) - np.eye(len(seeds))).max() < 4.5 / math.sqrt(20_000)
    # Evenly spaced states can pass that, though the first and third add up to twice the second.
    assert stats.kstest((draws[1] + draws[3] - 2 * draws[2]) % 1, "uniform").pvalue > UNLIKELY
    assert Generator(np.int8(1), 64).uniform(9, dtype="float64").tolist() == draws[1][:9].tolist()


def test_a_seed_means_the_same_state_with_every_numpy():
    assert mrg31k3p.from_seed(1) == (
        1835504128,
        1731038950,
        1320224557,
        182578928,
        321059915,
        1226144110,
    )


def test_every_device_gives_the_same_bits(device, use):
    here = every_kind_of_draw(Generator(7, substreams=1500))
    use("cpu")
    assert here == every_kind_of_draw(Generator(7, substreams=1500))


def test_any_launch_shape_gives_the_same_bits(cpu, monkeypatch):
    expected = Generator(7, substreams=1500).normal(5000).get()
    odd = dataclasses.replace(cpu.tuning, sampling_threads=5, substreams_per_thread=3)
    monkeypatch.setattr(cpu, "tuning", odd)
    assert (Generator(7, substreams=1500).normal(5000).get() == expected).all()


@pytest.mark.parametrize(
    "clone", [lambda g: pickle.loads(pickle.dumps(g)), copy.copy, copy.deepcopy]
)
@pytest.mark.parametrize("drawn", [0, 1, 17])
def test_a_copy_carries_on_alone_even_on_another_device(shipped_device, use, clone, drawn):
    generator = Generator(5, substreams=7)
    for _ in range(drawn):
        generator.uniform(3)
    twin, expected = clone(generator), generator.uniform(20).get()
    use("gpu-plan")
    assert (twin.uniform(20).get() == expected).all()
    assert (twin.uniform(20).get() == generator.uniform(20).get()).all()


def test_uniforms_stay_below_the_upper_bound(device):
    largest = [0, 0, 1, 0, 0, 129 * pow(32769, -1, M2) % M2]  # both recurrences give 129 next
    assert Generator(largest, 1).uniform(1, dtype="float64").item() == M1 / 2**31
    assert Generator(largest, 1).uniform(1).item() == np.nextafter(np.float32(1), np.float32(0))
    narrow = Generator().uniform(1000, low=2**24, high=2**24 + 4).get()
    assert set(narrow.tolist()) == {2**24, 2**24 + 2}
    assert Generator().uniform(2, low=3, high=3).get().tolist() == [3, 3]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_uniform_and_normal_distributions(shipped_device, dtype):
    generator = Generator(2024)
    uniform = generator.uniform((20, 15360), low=-2, high=5, dtype=dtype).get()
    normal = generator.normal((20, 15360), mean=3, std=0.5, dtype=dtype).get()
    for drawn, law in ((uniform, stats.uniform(-2, 7)), (normal, stats.norm(3, 0.5))):
        assert drawn.dtype == dtype
        assert stats.kstest(drawn.ravel(), law.cdf).pvalue > UNLIKELY
        for first, second in ((drawn[1:], drawn[:-1]), (drawn[:, 1:], drawn[:, :-1])):
            assert stats.pearsonr(first.ravel(), second.ravel())[1] > UNLIKELY


def assert_binomial(drawn, n, p):
    law = stats.binom(n, p)
    edges = np.unique(law.ppf([0.0002, 0.002, *np.linspace(0.02, 0.98, 40), 0.998, 0.9998]))
    edges = edges[edges < n]
    expected = np.diff([0, *law.cdf(edges), 1]) * drawn.size
    observed = np.bincount(np.searchsorted(edges, drawn), minlength=len(expected))
    assert stats.chisquare(observed, expected).pvalue > UNLIKELY
    assert 0 <= drawn.min() <= drawn.max() <= n


@pytest.mark.parametrize(
    ("n", "p"),
    [
        *[(1, 0.3), (2, 0.5), (19, 0.5), (20, 0.5), (100, 0.0999), (100, 0.1), (100, 0.93)],
        *[(1000, 0.7), (10**6, 3e-6), (10**6, 0.01), (2**31 - 1, 0.5), (2**31 - 1, 1 - 1e-9)],
    ],
)
def test_binomial_distribution(shipped_device, n, p):
    assert_binomial(Generator(n % 1000 + 1).binomial(n, p, 400_000).get(), n, p)


@pytest.mark.parametrize("n", [1, 30])
def test_binomial_with_a_chance_for_each_element(device, n):
    chances = to_device([0.0, 9, 1.0, 9, 0.25, 9, np.nan, 9])[::2]
    drawn = Generator().binomial(n, chances, (20_000, 4)).get()
    assert (drawn[:, [0, 1, 3]] == [0, n, 0]).all()
    assert_binomial(drawn[:, 2], n, 0.25)
    assert Generator().binomial(n, chances).get().tolist() == drawn[0].tolist()


@pytest.mark.parametrize("n", [1, 5, 10**6])
def test_multinomial_distribution(shipped_device, n):
    chances = [0.5, 0, 0.05, 0.3, 0.15, 0]
    counts = Generator(n).multinomial(n, chances, 100_000).get()
    assert (counts.sum(axis=1) == n).all() and not counts[:, [1, 5]].any()
    for column in (0, 2, 3, 4):
        assert_binomial(counts[:, column], n, chances[column])
    assert_binomial(counts[:, 0] + counts[:, 4], n, 0.65)  # so columns covary as they should


@pytest.mark.parametrize("n", [0, 1, 4])
def test_multinomial_takes_each_rows_own_chances(device, n):
    rows = np.eye(3, dtype=np.float32)[[[2, 0], [1, 1]]]
    for given in (rows, to_device(rows), to_device(rows.T.copy()).T):
        assert (Generator().multinomial(n, given).get() == n * rows).all()


def test_one_multinomial_draw_is_that_of_the_next_uniform(cpu):
    p = to_device(np.random.default_rng(0).dirichlet(np.ones(9), 50), dtype="float32")
    expected = multinomial_from_uniform(p, Generator().uniform(50)).get()
    assert (Generator().multinomial(1, p).get() == expected).all()


@pytest.mark.parametrize("dtype", COUNTS)
def test_result_types(shipped_device, dtype):
    p = to_device([[0.2, 0.8], [0.3, 0.7]], dtype="float32")
    for u, picks in ((0.31, [1, 1]), (0.21, [1, 0])):
        rows = multinomial_from_uniform(p, to_device([u, u], dtype="float32"), dtype).get()
        assert rows.dtype == dtype and (rows == np.eye(2)[picks]).all()
    for counts in (
        Generator().binomial(3, 1, 2, dtype=dtype),
        Generator().multinomial(3, [1], dtype=dtype),
    ):
        assert counts.dtype == dtype and (counts.get() == 3).all()


@pytest.mark.parametrize(("p_type", "u_type"), [("f4", "f4"), ("f4", "f8"), ("f8", "f4")])
def test_from_uniform_is_the_first_cumulative_sum_above_u(device, p_type, u_type):
    rng = np.random.default_rng(1)
    for rows, columns in ((1, 1), (300, 1), (129, 16), (47, 37), (400, 64), (17, 1000)):
        p = rng.dirichlet(np.ones(columns), rows).astype(p_type)
        sums = p.cumsum(axis=1)
        u = rng.random(rows) * 0.99
        if columns > 1:  # at a boundary, and just below one
            edges = sums[np.arange(rows), rng.integers(columns - 1, size=rows)].astype(u_type)
            u[::3], u[1::3] = edges[::3], np.nextafter(edges, edges * 0)[1::3]
        u = u.astype(u_type)
        picked = multinomial_from_uniform(to_device(p.T).T, to_device(u[::-1])[::-1])
        assert picked.dtype == p_type
        assert (picked.get() == np.eye(columns)[(sums > u[:, None]).argmax(axis=1)]).all()


@pytest.mark.parametrize("zeros", [0, 29])
def test_a_column_with_no_chance_is_never_picked(device, zeros):
    cases = [
        ([0, 0.5, 0.5], 0.0, [0, 1, 0]),
        ([0, 0.5, 0.5], -1.0, [0, 1, 0]),
        ([0.5, 0, 0.5], 0.5, [0, 0, 1]),
        ([0.5, 0.4, 0], 0.95, [0, 1, 0]),
        ([0.5, 0.5, 0], np.nan, [0, 1, 0]),
        ([np.nan, -1, 1], 0.5, [0, 0, 1]),
        ([0, 0, 0], 0.5, [0, 0, 0]),
    ] * 5
    p, u, expected = (np.float32(part) for part in zip(*cases, strict=True))
    p, expected = (np.pad(part, [(0, 0), (0, zeros)]) for part in (p, expected))
    assert (multinomial_from_uniform(to_device(p), to_device(u)).get() == expected).all()


def test_empty_and_scalar_sizes(shipped_device):
    generator = Generator(PUBLISHED)
    assert generator.uniform((3, 0)).shape == generator.normal((3, 0)).shape == (3, 0)
    assert generator.binomial(2, kernels.empty((0, 2))).shape == (0, 2)
    for n in (1, 2):
        assert generator.multinomial(n, kernels.empty((0, 2))).shape == (0, 2)
    for shape in ((0, 3), (3, 0)):
        p, u = kernels.empty(shape), kernels.empty(shape[0])
        assert multinomial_from_uniform(p, u).shape == shape
    assert generator.uniform((), dtype="float64").item() == 0.7353244530968368
    assert generator.binomial(5, 1.0).shape == ()


def test_bad_arguments_are_refused_and_cost_no_numbers(refused):
    g, p, u = Generator(PUBLISHED), kernels.empty((2, 3)), kernels.empty(2)
    for pattern, call in {
        "seed must be a whole number of at least 0, not -1": lambda: Generator(-1),
        "seed must be a whole number .* not 1.5": lambda: Generator(1.5),
        "one whole number or six": lambda: Generator([1, 2, 3]),
        "all be 0": lambda: Generator([0, 0, 0, 1, 1, 1]),
        r"seed\[5\]": lambda: Generator([1, 1, 1, 1, 1, M2]),
        "substreams must be": lambda: Generator(substreams=0),
        "jumps must be": lambda: g.jumped(-1),
        "size must be": lambda: g.uniform(-1),
        "not 1000000.0": lambda: g.uniform(1e6),
        "float32 or float64, not int32": lambda: g.uniform(1, dtype="int32"),
        "above high": lambda: g.uniform(1, low=2),
        "high must be a finite": lambda: g.uniform(1, high=np.inf),
        "high - low": lambda: g.uniform(1, low=-3e38, high=3e38),
        "mean must be a finite": lambda: g.normal(1, mean=np.nan),
        "std must not": lambda: g.normal(1, std=-1),
        "n must be": lambda: g.binomial(-1, 0.5),
        "from 0 to 1": lambda: g.binomial(1, np.nan),
        "must end in the shape of p": lambda: g.binomial(1, p, (3, 2)),
        "cannot count": lambda: g.binomial(2**25, 0.5, dtype="float32"),
        "add up to 1": lambda: g.multinomial(1, [0.5, 0.6]),
        "a row of probabilities": lambda: g.multinomial(1, 1.0),
        "from 1 to .* columns": lambda: g.multinomial(1, []),
        r"size must be \(2,\)": lambda: g.multinomial(1, p, 5),
        "each of p's 2 rows, not 1": lambda: multinomial_from_uniform(p, u[:1]),
        r"shape \(rows, columns\)": lambda: multinomial_from_uniform(u, u),
        "int64 or uint32, not int8": lambda: multinomial_from_uniform(p, u, "int8"),
    }.items():
        refused(UsageError, pattern, call)
    refused(MemoryError, "no room", lambda: g.uniform(10**15))
    assert g.uniform(1, dtype="float64").item() == 0.7353244530968368


# Two of Generator(5, substreams=2) as each release pickled them: one fresh, one after 3 numbers.
PICKLES = {
    "38d4a8d": """
        gASVQgEAAAAAAABdlCiMF25iZ3B1Lmtlcm5lbHMuZ2VuZXJhdG9ylIwJR2VuZXJhdG9ylJOUKYGUfZQojAZfc3RhcnSU
        KEsFSwVLBUsFSwVLBXSUjAtfc3Vic3RyZWFtc5RLAowGX3N0YXRllE51YmgDKYGUfZQoaAYoSwVLBUsFSwVLBUsFdJRo
        CEsCaAmMFm51bXB5Ll9jb3JlLm11bHRpYXJyYXmUjAxfcmVjb25zdHJ1Y3SUk5SMBW51bXB5lIwHbmRhcnJheZSTlEsA
        hZRDAWKUh5RSlChLAUsGSwKGlGgQjAVkdHlwZZSTlIwCdTSUiYiHlFKUKEsDjAE8lE5OTkr/////Sv////9LAHSUYolD
        MIUCQAEV0uNxhQJAAfFt4ToFAAAAxY7OWYabBgDx7p8aBQAFACaBuEgFAAAAWQEwM5R0lGJ1YmUu""",
    "44d2c58": """
        gASVSwEAAAAAAABdlCiMIG5iZ3B1Lmtlcm5lbHMuc2FtcGxpbmcuZ2VuZXJhdG9ylIwJR2VuZXJhdG9ylJOUKYGUfZQo
        jAZfc3RhcnSUKEsFSwVLBUsFSwVLBXSUjAtfc3Vic3RyZWFtc5RLAowGX3N0YXRllE51YmgDKYGUfZQoaAYoSwVLBUsF
        SwVLBUsFdJRoCEsCaAmMFm51bXB5Ll9jb3JlLm11bHRpYXJyYXmUjAxfcmVjb25zdHJ1Y3SUk5SMBW51bXB5lIwHbmRh
        cnJheZSTlEsAhZRDAWKUh5RSlChLAUsGSwKGlGgQjAVkdHlwZZSTlIwCdTSUiYiHlFKUKEsDjAE8lE5OTkr/////Sv//
        //9LAHSUYolDMIUCQAEV0uNxhQJAAfFt4ToFAAAAxY7OWYabBgDx7p8aBQAFACaBuEgFAAAAWQEwM5R0lGJ1YmUu""",
}


@pytest.mark.parametrize("release", PICKLES)
def test_a_generator_pickled_by_an_earlier_release_carries_on(cpu, release):
    fresh, used = pickle.loads(base64.b64decode(PICKLES[release]))
    reference = Reference([5] * 6, 2)
    assert fresh.uniform(3, dtype="float64").tolist() == reference.uniform(3)
    assert used.uniform(9, dtype="float64").tolist() == reference.uniform(9)
    assert used.jumped().uniform(1, dtype="float64").item() == 0.8402282623574138


@pytest.mark.parametrize("name", ["cpu", "gpu-plan"])
def test_threads_that_share_a_fresh_generator_get_different_numbers(use, monkeypatch, name):
    use(name)
    make_states = mrg31k3p.substream_states
    monkeypatch.setattr(
        mrg31k3p, "substream_states", lambda *given: time.sleep(0.05) or make_states(*given)
    )
    shared, alone = Generator(substreams=4), Generator(substreams=4)
    with ThreadPoolExecutor(8) as pool:
        drawn = list(pool.map(lambda _: shared.uniform(400).tolist(), range(40)))
    assert sorted(drawn) == sorted(alone.uniform(400).tolist() for _ in range(40))


@pytest.mark.parametrize("size", [7 * 32, 7 * 32 + 1, 7 * 64, 5003])
def test_threads_that_jump_ahead_draw_the_same_numbers(device, use, size):
    def draws():
        g = Generator(3, substreams=7)
        arrays = g.uniform(size), g.normal(size), g.binomial(1, 0.5, size), g.binomial(9, 0.5, size)
        return [each.tolist() for each in (*arrays, g.round(arrays[1]), g.uniform(7))]

    here = draws()
    use("cpu")
    assert here == draws()


def test_a_long_draw_has_enough_threads_for_a_large_gpu(use, monkeypatch):
    use("gpu-plan")
    threads = []
    monkeypatch.setattr(
        "nbgpu.kernels.plan.launcher",
        lambda *_: lambda grid, block, *_: threads.append(math.prod(grid) * math.prod(block)),
    )
    Generator().uniform(10**7)
    assert threads[0] >= 132 * 2048  # what an H100 holds at once


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_rounding_leaves_every_float16_alone(shipped_device, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    with np.errstate(invalid="ignore"):
        x = to_device(every.astype(dtype))
    rounded, nan = Generator().round(x.T).get().T, np.isnan(every)
    assert rounded.dtype == np.float16 and np.isnan(rounded[nan]).all()
    assert (rounded.view(np.uint16) == every.view(np.uint16))[~nan].all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounding_picks_a_neighbour_with_the_chance_that_makes_it_unbiased(shipped_device, dtype):
    tiny, count = 2.0**-24, 40_000
    for low, high, chance in [
        (1, 1 + 2**-10, 0.25),
        (2 - 2**-10, 2, 0.9),
        (-1024, -1025, 0.01),
        (0, tiny, 0.3),
        (-5 * tiny, -6 * tiny, 0.5),
        (1023 * tiny, 1024 * tiny, 0.7),
        (65504, 65536, 0.125),
    ]:
        x = to_device(np.full(count, low + chance * (high - low), dtype))
        rounded = Generator().round(x, dtype="float16").get().astype(float)
        assert set(rounded) == {low, np.inf if high == 65536 else high}
        assert stats.binomtest(int((rounded != low).sum()), count, chance).pvalue > UNLIKELY


def test_rounding_at_the_extremes(refused):
    values = [65536, -1e30, 1e300, 1e-300, -1e-42, 2 - 1e-13]
    rounded = Generator().round(to_device(values)).get()
    assert rounded.tolist() == [np.inf, -np.inf, np.inf, 0, 0, 2] and np.signbit(rounded[4])
    assert Generator().round(kernels.empty((0, 3))).shape == (0, 3)
    x = kernels.zeros(3)
    refused(UsageError, "dtype must be float16", lambda: Generator().round(x, "float32"))
    refused(UsageError, "not int32", lambda: Generator().round(kernels.empty(3, "int32")))
    refused(UsageError, "to_device", lambda: Generator().round(np.ones(3)))
