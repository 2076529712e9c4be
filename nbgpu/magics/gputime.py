from IPython.core.magic import magics_class

from nbgpu.magics.base import Magic


@magics_class
class GpuTimeMagic(Magic):
    pass
