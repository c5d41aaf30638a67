"""Statistics of results, as arrays and DataFrames. Figures and text tables are in `reporting`."""
