"""The device APIs, behind one interface."""
