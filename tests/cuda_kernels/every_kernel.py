"""Calls that between them launch every shipped kernel of the GPU's plan. No value is read."""

import itertools

import numpy as np

from nbgpu import kernels

CPU_ONLY = {"clear", "copy", "winograd_fused"}  # CuPy does the first two on a GPU


def convolve(x, w_shape, **options):
    w = kernels.zeros(w_shape)
    y = kernels.conv2d(x, w, **options)
    assert kernels.conv2d_grad_input(y, w, x.shape, **options).shape == x.shape
    assert kernels.conv2d_grad_weight(y, x, w.shape, **options).shape == w.shape
    return y


def launch_all(with_blas=True):
    x, deep = kernels.zeros((2, 3, 20, 40))[..., ::2], kernels.zeros((1, 130, 5, 6))
    for filters, method in itertools.product((1, 4, 20), ("direct", "tiled")):
        y = convolve(x, (filters, 3, 3, 3), mode="same", stride=2, method=method)
    for method in ("direct", "tiled", *(["gemm"] if with_blas else [])):
        convolve(x, (6, 1, 2, 3), padding=2, stride=(3, 1), dilation=2, groups=3, method=method)
    convolve(x, (20, 3, 3, 3), padding=1, method="winograd")
    convolve(deep, (3, 130, 3, 3), method="winograd")  # several turns through shared memory
    convolve(deep, (20, 130, 1, 2), method="tiled")
    for side in (3, 7):
        convolve(kernels.zeros((2, 3, 40, 37)), (3, 1, side, side), padding=1, groups=3)
    kernels.Generator(substreams=70).uniform(10_000)  # threads that jump ahead
    generator = kernels.Generator()
    for real, count in (("float32", "int64"), ("float64", "uint32")):
        p = kernels.to_device(np.full((300, 4), 0.25), dtype=real)
        generator.round(generator.normal(100, dtype=real))
        generator.binomial(5, p, dtype=count)
        generator.multinomial(5, p, dtype=count)
        kernels.multinomial_from_uniform(p, generator.uniform(300, dtype=real), count)
    for dtype in ("float16", "float32", "float64"):
        kernels.contains_nan(kernels.zeros((3, 5), dtype).T[::2])
    kernels.spin(0.001)
    return y
