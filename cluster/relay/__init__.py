"""How streams get from a replica to a proxy: in one Ray call for all of them, not in one message each.

Serve spends most of a millisecond on each item of a streaming call. So the proxy makes a unary call instead, which
Serve routes, counts and cancels as any other, and names an *inbox* in it. The stream writes to an *outlet*, and the
replica's *courier* for that proxy takes what all outlets have to their inboxes. The call returns once the stream's
last message has been delivered.
"""
