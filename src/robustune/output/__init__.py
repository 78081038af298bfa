"""What leaves the library: saved files, C code, plots and reports."""

from robustune.output.c_export import export_c
from robustune.output.saving import load, save

__all__ = ["export_c", "load", "save"]
