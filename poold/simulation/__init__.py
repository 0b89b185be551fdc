"""The pool on a virtual clock: how many GPUs does a workload need?"""
