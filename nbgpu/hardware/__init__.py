"""The only code that touches NVML, libcuda and psutil."""
