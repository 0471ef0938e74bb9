"""Values to bytes and back. Only `tensors` imports torch."""
