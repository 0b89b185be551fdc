"""The worker role. It owns what runs on its host: processes, ports, GPU memory and sleep."""
