"""What leaves the library: saved files, C code, plots and reports."""
