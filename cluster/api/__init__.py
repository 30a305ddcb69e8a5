"""What a call means, with no Ray and no wire format: its checks, its prompt, its text and its receipt."""
