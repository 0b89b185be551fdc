"""The names of the engines that every release has."""

from enum import StrEnum


class EngineName(StrEnum):
    VLLM = "vllm"
    LLAMACPP = "llamacpp"
