"""The local tier: a run's snapshots on the nodes' own disks, in a folder of `snapshot_path`.

On each disk, that folder is laid out as a run. It has the shards of the node's own ranks and of the
node before it, and every manifest. Only a snapshot's sequence number orders it there.
"""
