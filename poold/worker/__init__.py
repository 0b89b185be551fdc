"""The worker owns what does exist on its host: processes, ports, GPU memory and sleep."""
