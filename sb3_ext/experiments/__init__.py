"""Sweeps over Zoo runs, and reports on them."""
