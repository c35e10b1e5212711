"""The tile IR: a whole kernel as typed data. Schedules build it, and targets print it."""
