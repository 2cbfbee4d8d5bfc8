"""Code that more than one algorithm family builds on."""
