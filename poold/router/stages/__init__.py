"""The stages that a request passes. `poold/router/pipeline.py` lists them in order."""
