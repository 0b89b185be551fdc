"""Prints the requirements of the installed vLLM that its environment does not meet, except those for a GPU."""

import re
from importlib.metadata import PackageNotFoundError, requires, version

from packaging.requirements import Requirement

# PyTorch must stay the one that the borrowed kernels were built for. The others are for CUDA, images and sound.
LEFT_OUT = re.compile(
    r"torch.*|nvidia-.*|flashinfer-.*|.*-kernels|pynv.*|tilelang|nvtx|fastsafetensors|instanttensor|tokenspeed-.*"
)


def is_met(needed):
    try:
        return needed.specifier.contains(version(needed.name), prereleases=True)
    except PackageNotFoundError:
        return False


if __name__ == "__main__":
    for each in map(Requirement, requires("vllm")):
        applies = not each.marker or each.marker.evaluate({"extra": ""})
        if applies and not LEFT_OUT.fullmatch(each.name.lower()) and not is_met(each):
            print(f"{each.name}{each.specifier}")
