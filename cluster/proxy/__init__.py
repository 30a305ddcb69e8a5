"""What Foredraft adds to each of Serve's proxies.

Serve gives a call one of a replica's places as soon as its headers arrive, and keeps it until the call ends. So what
can wait for long is handled here, with bounds of its own: a request that is still arriving, a health watch, a reader
that has stopped. The proxy also outlives a replica, so it is what can say that one is lost.
"""
