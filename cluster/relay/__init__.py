"""How streams get from a replica to a proxy: in one Ray call for all of them, not in one message each.

Serve spends most of a millisecond on each item of a streaming call. So the proxy makes a unary call instead, which Serve
routes, counts and cancels as any other, and names an *inbox* in it. The replica's *courier* for that proxy delivers the
stream's messages there, together with those of the other streams. The call returns once the last has been delivered.
"""
