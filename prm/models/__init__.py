"""The decoder, and how it is sharded, stored and exchanged."""
