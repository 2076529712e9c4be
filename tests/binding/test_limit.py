import pytest

ALLOCATE = {
    "cupy": "import cupy; cupy.empty({} << 30, 'u1');",
    "torch": "import torch; torch.empty({} << 30, dtype=torch.uint8, device='cuda');",
}
LIBRARIES = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ALLOCATE]


# Each also changes the limit once the library has started.
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("stage", ["not imported", "imported"])
def test_the_pool_is_capped_and_can_be_changed(fresh, library, stage):
    k, allocate = fresh("single"), ALLOCATE[library].format
    k.run(f"import {library}" if stage == "imported" else "")
    k.run("%gpu auto --limit 4GB")
    k.run(allocate(3))
    assert k.fail(allocate(5)).error_name == "OutOfMemoryError"
    k.run("%gpu auto --limit 12GB")
    k.run(allocate(5))
    k.run("%gpu release")
    k.run(allocate(20))
    k.run("%gpu auto --limit 30GB")
    assert k.fail(allocate(31)).error_name == "OutOfMemoryError"


@pytest.mark.torch
def test_a_pytorch_that_reads_no_variable_is_capped_when_it_is_imported(fresh):
    k, allocate = fresh("single"), ALLOCATE["torch"].format
    k.run("from nbgpu.frameworks.torch import binding\nbinding._READS_FRACTION = (99,)")
    k.run("finders = sys.meta_path.copy()\n%gpu auto --limit 1GB\n%gpu release")
    assert k.value("sys.meta_path == finders")
    k.run("from nbgpu.binding import binder, request")
    as_command = "binder.fulfil(request.make_request('auto', limit='1GB', caller='command'))"
    assert "PyTorch is not capped" in k.run(as_command).text
    assert "PyTorch is not capped" not in k.run("%gpu auto --limit 4GB").text
    assert not k.value("'torch' in sys.modules or 'PYTORCH_CUDA_ALLOC_CONF' in os.environ")
    assert k.fail(allocate(5)).error_name == "OutOfMemoryError"
    k.run(allocate(3))
    assert "_ImportWatcher" not in k.value("str(sys.meta_path)")


@pytest.mark.cupy
def test_it_says_where_it_could_not(fresh):
    k = fresh("single")
    k.run("import cupy\ncupy.cuda.set_allocator(None)")
    assert (
        "CuPy is not capped: it does not use its default pool" in k.run("%gpu auto --limit 4g").text
    )


@pytest.mark.needs("jax")
def test_jax_reads_the_cap_and_the_users_own_values_stand(fresh):
    k = fresh("single")
    k.run("%gpu auto --limit 20GB\nfrom jaxlib.xla_client import generate_pjrt_gpu_plugin_options")
    options = k.value("generate_pjrt_gpu_plugin_options()")
    assert (options["memory_fraction"], options["preallocate"]) == (0.25, False)
    k.run("%gpu release\n%env XLA_CLIENT_MEM_FRACTION=0.5\n%env XLA_PYTHON_CLIENT_PREALLOCATE=true")
    assert "your own XLA_CLIENT_MEM_FRACTION stands" in k.run("%gpu auto --share --limit 20GB").text
    options = k.value("generate_pjrt_gpu_plugin_options()")
    assert (options["memory_fraction"], options["preallocate"]) == (0.5, True)
    k.run("del os.environ['XLA_CLIENT_MEM_FRACTION']\nimport jax\njax.devices()")
    assert "JAX is not capped: it has already started" in k.run("%gpu auto --limit 1GB").text
