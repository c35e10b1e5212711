"""What the passes need to know about the IR. Nothing here changes an op."""
