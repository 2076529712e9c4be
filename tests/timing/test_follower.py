"""Following the user's lines exactly, beside debuggers, threads and forks."""

import bdb
import cProfile
import os
import sys
import textwrap
import threading

import psutil
import pytest

from nbgpu.hardware import host
from nbgpu.record.recorder import recording
from nbgpu.record.stacks import Reader


@pytest.fixture
def follow(tmp_path):
    """follow(source) runs it, and gives the number of each line as the run comes to it."""

    def run(source, **namespace):
        path = tmp_path / f"cell{len(list(tmp_path.iterdir()))}.py"
        path.write_text(textwrap.dedent(source).lstrip("\n"))
        code = compile(path.read_text(), str(path), "exec")
        with recording() as recorded:
            recorded.start(sys._getframe())
            exec(code, namespace)
            recorded.stop_following()
        run.recording = found = recorded.recording
        places = [found.places[each] for each in found.followed.at if each > 0]
        run.lines = [place.lines[-1] for place in places if place.lines[-1].file == str(path)]
        return [line.number for line in run.lines]

    return run


LOOP = """
    def double(x):
        return 2 * x
    for i in range(2):
        y = double(i)
"""
TURNS = [1, 3, 4, 2, 4, 3, 4, 2, 4, 3]


def test_it_follows_loops_and_functions_and_comes_back_to_the_caller(follow):
    assert follow(LOOP) == follow(LOOP) == TURNS
    assert follow.lines[3][1:] == (2, "return 2 * x", "double", False)
    hits = zip(follow.recording.places, follow.recording.hits, strict=True)
    assert [n for place, n in hits if place.lines and place.lines[-1] in follow.lines] == [
        1,
        3,
        2,
        2,
    ]


def test_a_statement_on_several_lines_is_one_line(follow):
    assert follow("x = max(\n  1,  \n  # why\n  sum(i for i in range(3)),\n)") == [1]
    assert follow.lines[0].source == "x = max( 1, sum(i for i in range(3)), )"


def test_a_decorator_belongs_to_the_definition_below_it(follow):
    follow("""
        def outer():
            @staticmethod
            def inner():
                pass
        outer()
    """)
    assert follow.lines[2][1:4] == (2, "@staticmethod def inner():", "outer")


def test_generators_and_exceptions_come_back_too(follow):
    numbers = follow("""
        def numbers():
            yield 1
            raise KeyError
        try:
            list(numbers())
        except KeyError:
            pass
    """)
    assert numbers[3:7] == [2, 5, 3, 5]


def test_generated_code_and_other_threads_are_not_followed(follow):
    source = """
        def work():
            return 1
        exec("def made(): return 1")
        made()
        thread = Thread(target=work); thread.start(); thread.join()
    """
    assert follow(source, Thread=threading.Thread) == [1, 3, 4, 5]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_not_followed(follow):
    source = """
        if not (child := os.fork()):
            os._exit(sys.gettrace() is not before)
        statuses.append(os.waitpid(child, 0)[1])
    """
    statuses = []
    assert follow(source, os=os, sys=sys, before=sys.gettrace(), statuses=statuses) == [1, 3]
    assert statuses == [0]


def test_a_debugger_and_a_profiler_keep_their_events(follow):
    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            if "cell" in frame.f_code.co_filename.rpartition("/")[2]:
                stops.append(frame.f_lineno)

    stops, profile = [], cProfile.Profile()
    assert Debugger().runcall(profile.runcall, follow, LOOP) == TURNS
    assert stops == [1, 3, 4, 2, 3, 4, 2, 3]
    calls = {getattr(entry.code, "co_name", ""): entry.callcount for entry in profile.getstats()}
    assert calls["double"] == 2


def test_a_run_inside_another_gets_its_own_part(follow):
    source = """
        before = 1
        with timer(trace=True) as inner:
            inside = 2
        after = [line.source for line in inner.trace.lines]
        found.append(after)
    """
    from nbgpu import timer

    found = []
    assert {1, 3, 4, 5} <= set(follow(source, timer=timer, found=found))
    assert found == [["inside = 2"]]


def test_reading_a_stack_parses_nothing(monkeypatch):
    """Another thread does that, and Python 3.11.7 fails if two threads parse at once."""
    with monkeypatch.context() as patch:
        patch.delattr("ast.parse")
        line = Reader().place(sys._getframe()).lines[-1]
    assert line.function == "test_reading_a_stack_parses_nothing" and "Reader()" in line.source


def test_a_library_that_nbgpu_calls_is_not_blamed():
    calls = (sys._getframe().f_code, __name__), (host.resident.__code__, host.__name__)
    users, ours = ((code, module, code.co_firstlineno, None) for code, module in calls)
    theirs = psutil.Process.memory_info.__code__, "psutil", 1, None
    assert Reader().place_of([users, theirs]).library
    assert not Reader().place_of([users, ours, theirs]).library


def test_a_tracer_that_starts_meanwhile_stays(follow):
    def tracer(*_):
        return None

    before = sys.gettrace()
    try:
        follow("sys.settrace(tracer)", sys=sys, tracer=tracer)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert [remark.id for remark in follow.recording.remarks] == ["debugger"]
