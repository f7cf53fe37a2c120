"""A seeded soak: clients use streams, counters and guards while the servers suffer faults.

The seed fixes the faults and the clients' choices, though not how they interleave.
"""
