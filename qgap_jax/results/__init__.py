"""The result of a run: its layout, its file, and how results are selected and combined."""
