"""From a lowered block to the tile IR functions that compute it at one point."""
