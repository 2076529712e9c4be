"""Pick a free GPU, watch its memory and time cells truthfully: `%load_ext nbgpu`."""

__version__ = "0.1.0"
