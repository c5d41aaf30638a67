"""Figures, formatted tables and report files. The statistics in them come from `analysis`."""
