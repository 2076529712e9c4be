"""Compiles a program with NVIDIA's compiler as CuPy would, which needs no GPU."""

from pathlib import Path

from nbgpu.kernels import CompileError, gpu


def compile_for_gpu(program, architecture="compute_80"):
    """Raise CompileError, with the compiler's message, unless it compiles."""
    import cupy
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy_backends.cuda.libs import nvrtc

    bundled = Path(cupy.__file__).parent / "_core/include/cupy/_cccl/libcudacxx"
    folders = [f"-I{folder}" for folder in (bundled, find_nvidia_header_directory("cudart"))]
    options = [f"-arch={architecture}", "--device-as-default-execution-space", *folders]
    unit = nvrtc.createProgram(gpu.compiler_text(program), "kernel.cu", (), ())
    try:
        if "<" in program.name:
            nvrtc.addNameExpression(unit, program.name)
        nvrtc.compileProgram(unit, [*gpu.compiler_options(program), *options])
    except nvrtc.NVRTCError:
        log = nvrtc.getProgramLog(unit)
        raise CompileError(f"{program.name} does not compile with NVRTC:\n{log}") from None
    finally:
        nvrtc.destroyProgram(unit)
