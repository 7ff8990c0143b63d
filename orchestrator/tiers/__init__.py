"""The places that hold checkpoints: the nodes' memory, the nodes' disks, and the run's storage.

In each of them, a checkpoint is a `Location` with the same files under the same manifest. So
transfer.py copies and commits in all of them, and a restore reads from any.
"""
