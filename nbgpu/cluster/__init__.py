"""The three jobs over the workers of a Dask cluster."""

from importlib.util import find_spec

from nbgpu.errors import UnavailableError

if find_spec("distributed") is None:
    raise UnavailableError('`--cluster` needs Dask: pip install "dask[distributed]"')

from nbgpu.cluster.placement import bind, release, survey
from nbgpu.cluster.stopwatch import time_call

__all__ = ["bind", "release", "survey", "time_call"]
