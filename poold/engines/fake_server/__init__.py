"""A stand-in for vLLM's server that needs no GPU or model, and is as strict as vLLM.

It imports nothing else of poold, so that it starts fast and shares no mistake with the code that it tests.
"""
