"""Requirements on a problem's loops: smooth pieces for the search, and exact figures for the verdict."""
