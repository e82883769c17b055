"""Reads users' files of rows and images, and converts them to shards with Ray Data."""
