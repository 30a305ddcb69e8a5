"""The Serve application: its fronts, its config and the supervision of its actors."""
