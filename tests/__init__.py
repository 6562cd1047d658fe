"""Run these with `python -m unittest` from the top folder."""
