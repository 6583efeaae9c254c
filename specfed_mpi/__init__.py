"""Run an ensemble of LLMs that live on different machines, as one MPI job."""

__version__ = "0.1.0"
