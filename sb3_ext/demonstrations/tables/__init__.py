"""Reads logs that have a row for each step and named columns: CSV, Parquet or a DataFrame."""
