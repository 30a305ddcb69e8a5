"""How `make test-gpu` spends its ten minutes. It needs only the standard library and pytest."""
