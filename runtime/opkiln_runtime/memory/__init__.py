"""Open devices, and the tensors in their memory."""
