"""The kernel IR: the statements that one work-item runs, for any dialect to print."""
