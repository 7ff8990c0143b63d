"""One Checkpointer for a Ray driver and the user's own actors.

The driver is rank 0, and each worker is a further rank. All build the same plans, as the ranks of
any job do. The driver decides when, and passes each call on to its workers.
"""
