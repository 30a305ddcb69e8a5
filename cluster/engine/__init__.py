"""A replica's open requests, and the actors that it keeps alive to serve them."""
