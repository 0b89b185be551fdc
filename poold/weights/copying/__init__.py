"""The two disks of a copy between hosts: what one holds, and where the files land on the other."""
