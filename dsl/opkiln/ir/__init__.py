"""The typed IR: what checking produces, and what the reference and code generation consume."""
