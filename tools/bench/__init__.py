"""Comparing the speed of servers, or of one server's modes."""
