"""The magic's line, and the arguments of the functions."""

import pytest

import nbgpu
from nbgpu.magics.gputime import GpuTimeMagic


def split_options(line):
    return GpuTimeMagic.parser.split_options(line, str, statement=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--line", "Did you mean `--lines`?"),
        ("--budgte 2s", "Did you mean `--budget`?"),
        ("-h", "`%gputime?`"),
        ("-r 0", "whole number"),
        ("-r -1", "whole number"),
        ("-n 1.5", "whole number"),
        ("-r", "expected one argument"),
        ("--budget 2", "no unit"),
        ("--budget 0s", "longer than 0"),
        ("-v 1x", "variable's name"),
        ("--name ''", "must be some text"),
        ("--name 'two words", "quot"),
        ("--name two words", "quotes around"),
        ("--lines -r 3", "--lines and -r do not go together"),
        ("--trace -r 3", "--trace and -r do not go together"),
        ("--trace --lines", "--trace and --lines do not go together"),
        ("--warmup 3", "Add -r, -n or --budget"),
        ("-r 3 --warmup 1.5", "whole number from 0 up"),
        ("--cold -n 5", "one loop"),
        ("--bytes missing", "NameError"),
        ("--bytes 2*", "no Python expression"),
        ("--bytes (2", "never closed"),
        ("-n 12345678901234567890", "too large"),
        ("--bytes 4XB", "size such as"),
        ("--flops 0", "above 0"),
        ("--flops runs", "one number"),
        ("--compare", "runs no code"),
        ("x = 1", "only options"),
        ("--cluster nobody", "no variable called 'nobody'"),
        *[
            (f"--cluster runs {other}", "do not go together")
            for other in ("-r 2", "-n 2", "--budget 1s", "--lines", "--trace", "--cold", "--events")
        ],
    ],
)
def test_bad_options_are_refused_before_the_cell_runs(cpu, options, message):
    reply = cpu.fail(f"%%gputime {options}\nruns.append(1)")
    assert reply.error_name == "UsageError" and message in reply.traceback
    assert "\n" not in reply.traceback and cpu.value("runs") == []


def test_a_line_with_no_statement_is_refused(cpu):
    assert "nothing to time" in cpu.fail("%gputime -r 3  # later").traceback


@pytest.mark.parametrize(
    ("line", "words", "rest"),
    [
        ("-qv t  f( 1 )", ["-qv", "t"], "f( 1 )"),
        ("-r5 -n 2 x -o", ["-r5", "-n", "2"], "x -o"),
        ("--budget 2 s f()", ["--budget=2s"], "f()"),
        ("--budget 2s s = 1", ["--budget=2s"], "s = 1"),
        ("--name='a b' 'c'", ["--name=a b"], "'c'"),
        ("--bytes d['a b'].size f()", ["--bytes=d['a b'].size"], "f()"),
        ("--flops (2 * n) (f)()", ["--flops=(2 * n)"], "(f)()"),
        ("--name “my run” f()", ["--name=my run"], "f()"),
        ("--name Bob's f('x')", ["--name=Bob's"], "f('x')"),
        ("--name batch#2 f()", ["--name=batch#2"], "f()"),
        ("--bytes 4 GB x + 1", ["--bytes=4GB"], "x + 1"),
        ("--bytes 4 GB (x + 1).sum()", ["--bytes=4GB"], "(x + 1).sum()"),
        ("--bytes 4 b + 1", ["--bytes=4"], "b + 1"),
        ("-r 3 s = 1", ["-r", "3"], "s = 1"),
        ("-o -- -x", ["-o"], "-x"),
    ],
)
def test_options_part_from_the_statement(line, words, rest):
    assert split_options(line) == (words, rest)


def test_every_option_with_a_value_takes_it_along():
    for action in GpuTimeMagic.parser._actions:
        _, rest = split_options(f"{action.option_strings[0]} a b")
        assert rest == ("a b" if action.nargs == 0 else "b")


def test_quiet_store_and_return(cpu):
    assert cpu.run("%gputime -q -v t x = 1").displays == []
    assert cpu.run("u = %gputime -o 1 + 1").displays == []
    assert cpu.value("isinstance(t, nbgpu.Timing) and isinstance(u, nbgpu.Timing)")
    (shown,) = cpu.run("%%gputime -o  # a comment\n1 + 1").results
    assert "total" in shown


def test_counts_give_rates(cpu):
    reply = cpu.run("%gputime -v t --bytes 1MB --flops '2 * 10**9' time.sleep(0.02)")
    assert cpu.value("t.bytes_per_second * t.total") == pytest.approx(10**6)
    assert cpu.value("t.flops_per_second * t.total") == pytest.approx(2e9)
    assert "MB/s" in reply.text and "GFLOP/s" in reply.text


def test_a_size_may_have_a_space_or_come_from_a_variable(cpu):
    reply = cpu.run("%%gputime -v t --bytes 1 GB\npass")
    assert "1,000,000,000 bytes a run" in reply.text
    cpu.run("n = 12\n%gputime -v t --bytes $n --flops {n * 2} pass")
    assert cpu.value("t.bytes, t.flops") == (12, 24)


def test_labels_that_look_like_a_size_stay_apart(cpu):
    cpu.run("%gputime --name 1 pass\n%gputime --name b pass\n%gputime --compare 1 b -q -v c")
    assert cpu.value("[t.name for t in c.timings]") == ["1", "b"]


def test_a_count_may_use_what_the_cell_assigns(cpu):
    for size in (5, 7):
        cpu.run(f"%gputime -v t --bytes len(y) y = bytes({size})")
        assert cpu.value("t.bytes") == size
    reply = cpu.fail("%gputime -v kept --bytes y.size y = 1")
    assert "AttributeError" in reply.traceback and cpu.value("kept.bytes") is None


def test_site_defaults_give_way(kernel):
    shell = kernel()
    shell.run("%config GpuTimeMagic.defaults = '-r 3'")
    shell.run("%gputime -v a pass\n%gputime -v b -r 2 pass\n%gputime -v c --lines pass")
    assert shell.value("[len(t.samples) for t in (a, b, c)]") == [3, 2, 0]


@pytest.mark.parametrize("question", ["%%gputime?", "%gputime?"])
def test_help_has_every_option_and_examples(terminal, question):
    shown = terminal(question)
    assert all(option in shown for option in GpuTimeMagic.parser.options)
    assert "examples:" in shown and "%gputime --compare direct fft" in shown


def test_options_and_labels_complete(cpu):
    assert "--lines" in cpu.complete("%%gputime --li")
    assert {"--cold", "--compare"} <= set(cpu.complete("%gputime --co"))
    cpu.run("%gputime --name winograd long_variable = 1")
    assert "winograd" in cpu.complete("%gputime --compare wino")
    assert "long_variable" in cpu.complete("%gputime -r 3 long_v")


@pytest.mark.parametrize(
    "arguments",
    [
        {"samples": 0},
        {"samples": True},
        {"loops": 2.5},
        {"warmup": -1},
        {"warmup": False},
        {"budget": -1},
        {"budget": "soon"},
        {"bytes": float("nan")},
        {"flops": "many"},
        {"name": 3},
        {"cold": True, "loops": 2},
    ],
)
def test_benchmark_refuses_bad_arguments_before_any_call(arguments):
    with pytest.raises(nbgpu.UsageError):
        nbgpu.benchmark(pytest.fail, **arguments)


def test_benchmark_refuses_what_it_cannot_call():
    async def coroutine():
        pass

    with pytest.raises(nbgpu.UsageError, match="lambda"):
        nbgpu.benchmark(42)
    with pytest.raises(nbgpu.UsageError, match="await"):
        nbgpu.benchmark(coroutine)
