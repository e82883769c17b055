"""What a checkpoint holds, and how it is saved, found, verified and loaded. Nothing here is pickled."""
