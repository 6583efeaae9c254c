"""Constrained output on llguidance. docs/constrained-output.md has the definition."""
