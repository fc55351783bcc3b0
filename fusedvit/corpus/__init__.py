"""Folders of pictures and videos in, one embeddings file for each out."""
