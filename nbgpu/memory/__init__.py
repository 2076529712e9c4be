"""The change and the peak of memory over a run."""
