"""Where a model's files are: names, folders and the hub's client. `text/hub.py` is the way in."""
