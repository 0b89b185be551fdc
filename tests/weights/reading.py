"""Reads a spec's files as its engine would."""

from attrs import evolve

from poold.weights import arrival
from poold.weights.files import read_files


async def inspect_files(spec, environ, **options):
    return await read_files(evolve(spec.files, **options), environ)


async def fetch_files(spec, environ, progress, **options):
    return await read_files(evolve(spec.files, **options), environ, progress)


def has_local_files(spec):
    return arrival.has_local_files(spec.files)
