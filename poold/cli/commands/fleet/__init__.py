"""The commands about the hosts and their disks."""
