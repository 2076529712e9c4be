"""A library that fails costs only its own reading, and leaves a trace."""

import pytest

LISTEN = """
import io, logging, nbgpu
heard = io.StringIO()
logging.getLogger("nbgpu").addHandler(logging.StreamHandler(heard))
logging.getLogger("nbgpu").setLevel(logging.DEBUG)
"""


@pytest.mark.needs("jax")
def test_a_private_name_that_moved_costs_only_that_library(kernel):
    shell = kernel()
    shell.run(f"{LISTEN}\nimport jax\ndel jax._src.xla_bridge.backends_are_initialized")
    shown = shell.run("%gputime -v t 1 + 1").text
    assert "[library-failed] JAX could not be asked" in shown and "restart" not in shown
    assert "no device to wait for" not in shown
    assert "AttributeError: module 'jax._src.xla_bridge'" in shell.value("heard.getvalue()")
    assert "JAX could not be asked" in shell.run("nbgpu.synchronize()").stderr
    assert shell.value("nbgpu.frameworks.missing_private_names('jax')") == [
        "jax._src.xla_bridge:backends_are_initialized"
    ]


@pytest.mark.cupy
def test_a_cupy_that_is_too_new_for_the_driver_leaves_the_gpu_timed(kernel, machine):
    shell = kernel(machine("single"))
    shell.run("""
        import cupy, standin
        cupy.zeros(1)
        def too_new():
            raise cupy.cuda.runtime.CUDARuntimeError(35)
        cupy.cuda.get_current_stream = too_new
    """)
    shown = shell.run("%gputime -v t standin.enqueue(50)").text
    assert "CuPy could not be asked" in shown and "cudaErrorInsufficientDriver" in shown
    assert shell.value("t.total") >= 0.05


@pytest.mark.parametrize(
    "module",
    [pytest.param(name, marks=pytest.mark.needs(name)) for name in ("jax", "numba", "torch")],
)
def test_the_private_names_exist_in_the_tested_releases(script, module):
    code = f"""
        import {module}
        from nbgpu import frameworks
        assert frameworks.adapter({module!r}).private_names()
        print(frameworks.missing_private_names({module!r}))
    """
    assert script(code) == "[]\n"


@pytest.mark.parametrize(("setting", "printed"), [("1", True), ("0", False), (None, False)])
def test_a_variable_prints_the_log(script, setting, printed):
    code = """
        import sys
        sys.stderr = sys.stdout
        from nbgpu import log
        with log.suppressed("dividing"):
            1 / 0
    """
    output = script(code, NBGPU_DEBUG=setting)
    assert ("dividing failed" in output and "ZeroDivisionError" in output) == printed


def test_a_child_forked_inside_a_timer_starts_with_an_open_gate(script):
    code = """
        import os, nbgpu
        from nbgpu import quiet
        def is_open():
            with quiet.background_turn() as allowed:
                return allowed
        with nbgpu.timer():
            child = os.fork()
            inside = is_open()
        if child:
            os.wait()
        print(inside, is_open(), flush=True)
    """
    assert script(code) == "True True\nFalse True\n"
